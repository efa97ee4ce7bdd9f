"""vLLM inside the training process, one engine a rank."""

import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from llm_rl.config import Recipe
from llm_rl.errors import TrainingError, briefly
from llm_rl.policy.lora import write_adapter
from llm_rl.policy.model import Policy
from llm_rl.ranks import Ranks
from llm_rl.records import Completion, Group
from llm_rl.sampling.protocol import Request, Sampler
from llm_rl.sampling.vllm_engine import WAY_OUT, running_engine


class VllmSampler(Sampler):
    def __init__(self, policy: Policy, recipe: Recipe, ranks: Ranks, longest_rollout: int) -> None:
        self._model, self._stop_ids = policy.model, policy.description.stop_ids
        self._adapter_settings = policy.adapter.settings if policy.adapter else None
        self._adapter_request: Any = None
        self._version: int | None = None
        self._asleep = False
        self.sleeps = ranks.device.type == "cuda"
        self._resources = ExitStack()
        self._llm = self._resources.enter_context(running_engine(policy, recipe, ranks, longest_rollout))
        self._adapters = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="llm-rl-adapters-")))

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
        from vllm import SamplingParams

        if self._version is None:
            raise TrainingError("vLLM was asked to sample without current weights.")
        # vLLM refuses several greedy completions of one prompt; they would be equal anyway.
        counts = [request.count if request.temperature else 1 for request in requests]
        settings = [
            SamplingParams(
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
        self._resources.close()

    def _completion(self, output: Any) -> Completion:
        token_ids = list(output.token_ids)
        logprobs = [choices[token].logprob for token, choices in zip(token_ids, output.logprobs, strict=True)]
        return Completion(token_ids, logprobs, truncated=token_ids[-1] not in self._stop_ids)

    def _load_full(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        # A tied output layer must be sent where vLLM keeps one of its own, and must not be where it has none.
        (has_output_layer,) = self._llm.apply_model(lambda model: hasattr(model, "lm_head"))
        # vLLM reads checkpoint names, and may hold on to a tensor until the rest of its layer has come.
        pending = (
            (checkpoint_name, converted.clone())
            for name, tensor in weights
            if has_output_layer or name != "lm_head.weight"
            for checkpoint_name, converted in revert_weight_conversion(self._model, {name: tensor}).items()
        )
        with _loader_warnings() as warnings:
            try:
                self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": pending})
            except (ValueError, KeyError) as error:
                raise TrainingError(f"vLLM refused a weight ({briefly(error)}). {WAY_OUT}") from error
        # vLLM raises for a name that it does not know, but only warns of a weight that it did not get.
        missed = [record.getMessage() for record in warnings if "were not loaded" in record.getMessage()]
        missed += [f"{name} was not read" for name, _ in pending]
        if missed:
            raise TrainingError(f"vLLM did not take all weights ({missed[-1][:200]}). {WAY_OUT}")

    def _load_adapter(self, weights: list[tuple[str, Tensor]]) -> None:
        from vllm.lora.request import LoRARequest

        engine, previous = self._llm.llm_engine, self._adapter_request
        # vLLM caches adapters by id and path, so every version gets new ones.
        number = previous.lora_int_id + 1 if previous else 1
        folder = self._adapters / str(number)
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
                    f"vLLM applied {held} of the adapter's {sent} values. Choose other model.lora.targets. {WAY_OUT}"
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
