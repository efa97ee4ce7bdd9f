"""The engine arguments and sampling parameters with which vLLM, in-process or as a server, samples our policy."""

import math
from typing import Any

import torch

from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import InputError
from llm_rl.policy.description import ModelDescription, cache_bytes_per_token, compute_dtype
from llm_rl.sampling.open_group import OpenGroup
from llm_rl.sampling.protocol import derive_seed

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MAX_SEQUENCES = {"cpu": 256, "cuda": 1024}
_CPU_BLOCK_TOKENS = 32  # a group shares only whole blocks of its prompt, and the default is 128


def engine_arguments(
    recipe: Recipe, model: ModelDescription, dtype: torch.dtype, longest_rollout: int
) -> dict[str, Any]:
    """Returns the engine arguments that do not depend on the device."""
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
    # Starting from random weights saves a load. And if the sync misses a weight, the first sampler gap shows it.
    return arguments | {"load_format": "dummy"}


def check_tensor_parallel(recipe: Recipe, model: ModelDescription, devices: int = 0, label: str = "") -> None:
    """Raises `InputError` unless `sampling.tensor_parallel` divides the heads, and the `devices` that `label` names."""
    size = recipe.sampling.tensor_parallel
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 0)
    for count, name in ((devices, label), (heads, "attention heads")):
        if count % size:
            raise InputError(f"sampling.tensor_parallel={size} must divide the number of {name}, which is {count}.")


def step_sequences(recipe: Recipe, ranks: Ranks) -> int:
    """Returns how many sequences one engine samples in a step."""
    engines = max(ranks.size // recipe.sampling.tensor_parallel, 1)
    return math.ceil(recipe.sampling.prompts_per_step / engines) * recipe.sampling.group_size


def concurrent_sequences(recipe: Recipe, ranks: Ranks) -> int:
    """Returns how many sequences one engine may decode at once."""
    return min(max(step_sequences(recipe, ranks), 64), _MAX_SEQUENCES[ranks.device.type])


def gpu_arguments(share: float, options: Any) -> dict[str, Any]:
    """Returns the engine arguments for a GPU. `options` is the installed release's `EngineArgs` class."""
    arguments: dict[str, Any] = {"gpu_memory_utilization": share}
    # From 0.34 this is on by default. It caps torch's allocator for the whole process, even while vLLM sleeps.
    if hasattr(options, "enable_extensible_kv_cache"):
        arguments["enable_extensible_kv_cache"] = False
    return arguments


def cpu_cache_bytes(recipe: Recipe, model: ModelDescription, ranks: Ranks, longest_rollout: int) -> int:
    """Returns the size of each worker's KV cache, which vLLM does not choose itself on a CPU.

    It has room for a step's replies, and for each prompt once.
    """
    config = recipe.sampling
    per_token = cache_bytes_per_token(model.config, compute_dtype(recipe.model, ranks.device))
    sequences = concurrent_sequences(recipe, ranks)
    per_reply = min(config.max_new_tokens, longest_rollout) + 2 * _CPU_BLOCK_TOKENS
    tokens = sequences * per_reply + math.ceil(sequences / config.group_size) * longest_rollout
    return min(tokens * per_token // config.tensor_parallel, int(config.share_or_default * ranks.memory_bytes))


def cpu_arguments(recipe: Recipe, model: ModelDescription, ranks: Ranks, longest_rollout: int) -> dict[str, Any]:
    """Returns the engine arguments for a CPU."""
    return {
        "enforce_eager": True,
        "block_size": _CPU_BLOCK_TOKENS,
        "gpu_memory_utilization": recipe.sampling.share_or_default,
        "kv_cache_memory_bytes": cpu_cache_bytes(recipe, model, ranks, longest_rollout),
        # After each chunk of a prompt, vLLM rewinds the request's random generator. A CPU's cannot be rewound.
        "enable_chunked_prefill": False,
    }


def sampling_parameters(group: OpenGroup, index: int, end_ids: frozenset[int]) -> dict[str, Any]:
    """Returns the `SamplingParams` that start or continue episode `index`."""
    request = group.request
    drawn = len(group.episodes[index].token_ids)
    return {
        "temperature": request.temperature,
        "top_p": request.top_p,
        "max_tokens": group.tokens_left(index),
        # With its first seed, a continued episode would reuse the random numbers of its first tokens.
        "seed": derive_seed(request.seed, index, drawn) if drawn else request.seed + index,
        "stop_token_ids": sorted(end_ids),
        "logprobs": 0 if request.needs_logprobs else None,
    }
