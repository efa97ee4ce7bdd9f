"""How vLLM must be set up and asked, wherever it runs, to sample the trainer's policy exactly."""

import math
from typing import Any

import torch

from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import InputError
from llm_rl.policy.description import ModelDescription, cache_bytes_per_token, compute_dtype
from llm_rl.records import Episode, Group
from llm_rl.sampling.protocol import Request

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MAX_SEQUENCES = {"cpu": 256, "cuda": 1024}
_CPU_BLOCK_TOKENS = 32  # a group shares only whole blocks of its prompt, and the default is 128


def engine_arguments(
    recipe: Recipe, model: ModelDescription, dtype: torch.dtype, longest_rollout: int
) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "model": model.base,
        "dtype": str(dtype).removeprefix("torch."),
        "max_model_len": longest_rollout,
        "tensor_parallel_size": recipe.sampling.tensor_parallel,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "worker_extension_cls": "llm_rl.sampling.vllm.worker_extension.WorkerExtension",
    }
    if revision := model.revisions.get(model.base):
        arguments["revision"] = revision
    if lora := recipe.model.lora:
        rank = next(rank for rank in _LORA_RANKS if rank >= lora.rank)
        return arguments | {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank}
    # Starting from noise saves a load, and makes a weight that the sync never reaches show in the first gap.
    return arguments | {"load_format": "dummy"}


def check_tensor_parallel(recipe: Recipe, model: ModelDescription, devices: int = 0, their_name: str = "") -> None:
    size, heads = recipe.sampling.tensor_parallel, getattr(model.config.get_text_config(), "num_attention_heads", 0)
    for count, name in ((devices, their_name), (heads, "attention heads")):
        if count % size:
            raise InputError(f"sampling.tensor_parallel={size} must divide the number of {name}, which is {count}.")


def step_sequences(recipe: Recipe, ranks: Ranks) -> int:
    """One engine's part of a step."""
    engines = max(ranks.size // recipe.sampling.tensor_parallel, 1)
    return math.ceil(recipe.sampling.prompts_per_step / engines) * recipe.sampling.group_size


def concurrent_sequences(recipe: Recipe, ranks: Ranks) -> int:
    return min(max(step_sequences(recipe, ranks), 64), _MAX_SEQUENCES[ranks.device.type])


def gpu_arguments(share: float, options: Any) -> dict[str, Any]:
    """`options` is the installed release's `EngineArgs`."""
    arguments: dict[str, Any] = {"gpu_memory_utilization": share}
    # From 0.34 this is on by default. It caps torch's allocator for the whole process, even while vLLM sleeps.
    if hasattr(options, "enable_extensible_kv_cache"):
        arguments["enable_extensible_kv_cache"] = False
    return arguments


def cpu_cache_bytes(recipe: Recipe, model: ModelDescription, ranks: Ranks, longest_rollout: int) -> int:
    """For each worker: a step's completions, and each prompt once. On a CPU, vLLM does not size its cache itself."""
    config, per_token = recipe.sampling, cache_bytes_per_token(model.config, compute_dtype(recipe.model, ranks.device))
    sequences = concurrent_sequences(recipe, ranks)
    own = min(config.max_new_tokens, longest_rollout) + 2 * _CPU_BLOCK_TOKENS
    tokens = sequences * own + math.ceil(sequences / config.group_size) * longest_rollout
    return min(tokens * per_token // config.tensor_parallel, int(config.share_or_default * ranks.memory_bytes))


def cpu_arguments(recipe: Recipe, model: ModelDescription, ranks: Ranks, longest_rollout: int) -> dict[str, Any]:
    return {
        "enforce_eager": True,
        "block_size": _CPU_BLOCK_TOKENS,
        "gpu_memory_utilization": recipe.sampling.share_or_default,
        "kv_cache_memory_bytes": cpu_cache_bytes(recipe, model, ranks, longest_rollout),
        # After a part of a prompt, vLLM rewinds the request's random generator, which a CPU's cannot do.
        "enable_chunked_prefill": False,
    }


def sampling_parameters(request: Request, stop_ids: frozenset[int]) -> dict[str, Any]:
    return {
        # vLLM refuses several greedy completions of one prompt; they would be equal anyway.
        "n": request.count if request.temperature else 1,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "max_tokens": request.max_new_tokens,
        "seed": request.seed,
        "stop_token_ids": sorted(stop_ids),
        "logprobs": 0 if request.needs_logprobs else None,
    }


def group_of(
    request: Request, outputs: list[tuple[list[int], list[float]]], stop_ids: frozenset[int], version: int
) -> Group:
    completions = [
        Episode(token_ids, logprobs, "length" if token_ids[-1] not in stop_ids else "end_token")
        for token_ids, logprobs in outputs
    ]
    return Group(request.prompt, completions * (request.count // len(completions)), version)
