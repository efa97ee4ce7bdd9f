"""vLLM inside the training process, one engine a rank."""

import logging
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from llm_rl.config import Recipe
from llm_rl.errors import InputError, TrainingError, first_line
from llm_rl.policy.description import cache_bytes_per_token
from llm_rl.policy.lora import write_adapter
from llm_rl.policy.model import Policy
from llm_rl.ranks import Ranks
from llm_rl.records import Completion, Group
from llm_rl.sampling.protocol import Request, Sampler

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MAX_SEQUENCES = {"cpu": 256, "cuda": 1024}
_CPU_BLOCK_TOKENS = 128
_WAY_OUT = "sampling.backend=embedded runs without vLLM."


def prepare_environment() -> None:
    """Must run before vLLM is imported."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")


class VllmSampler(Sampler):
    def __init__(self, policy: Policy, recipe: Recipe, ranks: Ranks, longest_rollout: int) -> None:
        prepare_environment()
        import vllm.distributed

        self._vllm, self._model = vllm, policy.model
        self._stop_ids = policy.description.stop_ids
        self._adapter_settings = policy.adapter.settings if policy.adapter else None
        self._adapters = tempfile.TemporaryDirectory(prefix="llm-rl-adapters-")
        self._adapter_request: Any = None
        self._version: int | None = None
        self._asleep = False
        self.sleeps = ranks.device.type == "cuda"
        try:
            self._llm = vllm.LLM(**_engine_arguments(vllm, policy, recipe, ranks, longest_rollout))
        except (ValueError, AssertionError, NotImplementedError) as error:  # how vLLM refuses a model or a setting
            vllm.distributed.cleanup_dist_env_and_memory()
            raise InputError(
                f"vLLM could not start: {first_line(error)}\n"
                f"If it lacks memory, change sampling.memory_share. {_WAY_OUT}"
            ) from error

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self._version = None
        if self._asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up(tags=["weights"])
        if self._adapter_settings:
            self._load_adapter(list(weights))
        else:
            self._load_full(weights)
        if self._asleep:
            self._llm.wake_up()
            self._asleep = False
        if not self._llm.reset_prefix_cache():
            raise TrainingError("vLLM did not clear its prefix cache, so it would sample from the old weights.")
        self._version = version

    def sample(self, requests: Sequence[Request]) -> list[Group]:
        if self._version is None:
            raise TrainingError("vLLM was asked to sample without current weights.")
        # vLLM refuses several greedy completions of one prompt; they would be equal anyway.
        counts = [request.count if request.temperature else 1 for request in requests]
        settings = [
            self._vllm.SamplingParams(
                n=count,
                temperature=request.temperature,
                max_tokens=request.max_new_tokens,
                seed=request.seed,
                stop_token_ids=sorted(self._stop_ids),
                logprobs=0,
                detokenize=False,
            )
            for request, count in zip(requests, counts, strict=True)
        ]
        prompts = [{"prompt_token_ids": request.prompt.token_ids} for request in requests]
        results = self._llm.generate(prompts, settings, lora_request=self._adapter_request, use_tqdm=False)
        return [
            Group(
                request.prompt, [self._completion(o) for o in result.outputs] * (request.count // count), self._version
            )
            for request, count, result in zip(requests, counts, results, strict=True)
        ]

    def release_memory(self) -> None:
        if self.sleeps and not self._asleep:
            # Level 2 discards the weights, which is right only where all of them will be sent again.
            self._llm.sleep(level=1 if self._adapter_settings else 2)
            self._asleep, self._version = True, None

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()
        self._adapters.cleanup()

    def _completion(self, output: Any) -> Completion:
        token_ids = list(output.token_ids)
        logprobs = [choices[token].logprob for token, choices in zip(token_ids, output.logprobs, strict=True)]
        return Completion(token_ids, logprobs, truncated=token_ids[-1] not in self._stop_ids)

    def _load_full(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        # vLLM reads checkpoint names, and may hold on to a tensor until the rest of its layer has come.
        pending = (
            (checkpoint_name, converted.clone())
            for name, tensor in weights
            for checkpoint_name, converted in revert_weight_conversion(self._model, {name: tensor}).items()
        )
        with _loader_warnings() as warnings:
            try:
                self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": pending})
            except (ValueError, KeyError) as error:
                raise TrainingError(f"vLLM refused a weight ({first_line(error)[:200]}). {_WAY_OUT}") from error
        # vLLM raises for a name that it does not know, but only warns of a weight that it did not get.
        missed = [record.getMessage() for record in warnings if "were not loaded" in record.getMessage()]
        missed += [f"{name} was not read" for name, _ in pending]
        if missed:
            raise TrainingError(f"vLLM did not take all weights ({missed[-1][:200]}). {_WAY_OUT}")

    def _load_adapter(self, weights: list[tuple[str, Tensor]]) -> None:
        from vllm.lora.request import LoRARequest

        engine, previous = self._llm.llm_engine, self._adapter_request
        # vLLM caches adapters by id and path, so every version gets new ones.
        number = previous.lora_int_id + 1 if previous else 1
        folder = Path(self._adapters.name, str(number))
        write_adapter(self._adapter_settings, weights, folder)
        self._adapter_request = LoRARequest(f"policy-{number}", number, str(folder))
        if previous:
            engine.remove_lora(previous.lora_int_id)
            shutil.rmtree(previous.lora_path)
        engine.add_lora(self._adapter_request)
        # vLLM accepts an adapter whose names match none of its layers. Count what reached them.
        for matrix in ("a", "b"):
            sent = sum(int(t.count_nonzero()) for name, t in weights if f".lora_{matrix.upper()}." in name)
            (held,) = self._llm.apply_model(lambda model, matrix=matrix: _adapter_entries(model, matrix))
            if held < sent:
                raise TrainingError(
                    f"vLLM applied {held} of the adapter's {sent} values. Choose other model.lora.targets. {_WAY_OUT}"
                )


def _adapter_entries(model: torch.nn.Module, matrix: str) -> int:
    stacks = [getattr(module, f"lora_{matrix}_stacked", ()) for module in model.modules()]
    return sum(int(tensor.count_nonzero()) for stack in stacks for tensor in stack)


@contextmanager
def _loader_warnings() -> Iterator[list[logging.LogRecord]]:
    loggers = [logging.getLogger(name) for name in ("vllm.model_executor.model_loader", "vllm.v1.worker")]
    handler, levels = BufferingHandler(capacity=1 << 20), [logger.level for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    try:
        yield handler.buffer
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)


def _engine_arguments(vllm: Any, policy: Policy, recipe: Recipe, ranks: Ranks, longest_rollout: int) -> dict[str, Any]:
    sampling, model = recipe.sampling, policy.model
    arguments: dict[str, Any] = {
        "model": policy.description.base,
        "dtype": model.dtype,
        "max_model_len": longest_rollout,
        "max_num_seqs": _MAX_SEQUENCES[ranks.device.type],
        "gpu_memory_utilization": sampling.memory_share,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
    }
    if policy.adapter:
        rank = next(rank for rank in _LORA_RANKS if rank >= policy.adapter.settings.r)
        arguments |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank}
    else:
        # Starting from noise saves a load, and makes a weight that the sync never reaches show in the first gap.
        arguments["load_format"] = "dummy"
    if ranks.launched:
        arguments["distributed_executor_backend"] = "external_launcher"
        if hasattr(vllm.EngineArgs, "enable_extensible_kv_cache"):
            arguments["enable_extensible_kv_cache"] = False
    if ranks.device.type == "cuda":
        return arguments | {"enable_sleep_mode": True}
    sequences = math.ceil(sampling.prompts_per_step / ranks.size) * sampling.group_size + 2
    wanted = sequences * (longest_rollout + _CPU_BLOCK_TOKENS) * cache_bytes_per_token(model.config, model.dtype)
    cache_bytes = min(wanted, int(sampling.memory_share * ranks.memory_bytes))
    return arguments | {"enforce_eager": True, "kv_cache_memory_bytes": cache_bytes}
