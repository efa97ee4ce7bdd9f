"""vLLM inside the training processes: an engine on each rank, or on each `tensor_parallel` ranks together."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from llm_rl.config.schema import Recipe
from llm_rl.distributed import gpu_peak, interrupts
from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import Interrupted, TrainingError, writing_to
from llm_rl.policy.lora import can_merge, write_adapter
from llm_rl.policy.model import Policy
from llm_rl.policy.saving import as_in_checkpoint
from llm_rl.records import Group
from llm_rl.sampling.protocol import Request, Sampler
from llm_rl.sampling.vllm.settings import group_of, sampling_parameters
from llm_rl.sampling.vllm.startup import needs_sleep, running_engine, sleeping_bytes
from llm_rl.sampling.vllm.worker_extension import check_adapter, check_loaded

T = TypeVar("T")

_STEPS_BETWEEN_SIGNAL_CHECKS = 8


def merges_adapter(policy: Policy, ranks: Ranks) -> bool:
    """On a CPU, vLLM samples five times slower through an adapter."""
    return ranks.device.type == "cpu" and can_merge(policy.model)


class VllmSampler(Sampler):
    """On a GPU it starts asleep, which leaves room to build and restore the learner. `load_weights` wakes it."""

    def __init__(self, policy: Policy, recipe: Recipe, ranks: Ranks, longest_rollout: int) -> None:
        self._model, self._stop_ids = policy.model, policy.description.stop_ids
        self.takes_merged = merges_adapter(policy, ranks)
        self._adapter_settings = policy.adapter.settings if policy.adapter and not self.takes_merged else None
        if self.takes_merged:
            recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"lora": None})})
        self._adapter_request: Any = None
        self._version: int | None = None
        self._asleep = False
        self.sleeps = needs_sleep(policy)
        self._device = ranks.device
        self._partners = recipe.sampling.tensor_parallel
        self._place = ranks.rank % self._partners
        with ExitStack() as resources:
            resources.callback(self._count_memory, asleep=False)
            self._llm = resources.enter_context(running_engine(policy, recipe, ranks, longest_rollout))
            self._adapters = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="llm-rl-adapters-")))
            self.release_memory()
            self._resources = resources.pop_all()

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self._version = None
        if self._asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up(tags=["weights"])
        if self._adapter_settings:
            self._load_adapter(list(weights))
        else:
            check_loaded(self._llm.collective_rpc("llm_rl_load", args=(as_in_checkpoint(self._model, weights),)))
        if self._asleep:
            torch.cuda.empty_cache()  # the cache needs the memory that the weights passed through
            self._llm.wake_up()
            self._asleep = False
            self._count_memory(asleep=False)
        if not self._llm.reset_prefix_cache():
            raise TrainingError("vLLM did not clear its prefix cache, so it would sample from the old weights.")
        self._version = version

    def sample(self, requests: Sequence[Request]) -> list[Group]:
        if self._version is None:
            raise TrainingError("vLLM was asked to sample without current weights.")
        # The ranks of one engine must all run the same requests.
        shares = self._from_partners(list(requests))
        results = self._generate([request for share in shares for request in share])
        first = sum(map(len, shares[: self._place]))
        return [
            group_of(request, [_tokens_and_logprobs(o) for o in results[number].outputs], self._stop_ids, self._version)
            for number, request in enumerate(requests, start=first)
        ]

    def release_memory(self) -> None:
        if self.sleeps and not self._asleep:
            # Level 2 discards the weights, which is right only where all of them will be sent again.
            self._llm.sleep(level=1 if self._adapter_settings else 2)
            self._asleep, self._version = True, None
            self._count_memory(asleep=True)

    def close(self) -> None:
        self._resources.close()

    def _count_memory(self, asleep: bool) -> None:
        if self.sleeps and self._device.type == "cuda":
            gpu_peak.set_unmapped(self._device, sleeping_bytes() if asleep else 0)

    def _generate(self, requests: list[Request]) -> dict[int, Any]:
        """`LLM.generate`, but a signal can end it, on all ranks of the engine at the same step."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self._llm.llm_engine
        results: dict[int, Any] = {}
        for number, request in enumerate(requests):
            parameters = sampling_parameters(request, self._stop_ids)
            settings = SamplingParams(**parameters, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
            prompt = {"prompt_token_ids": request.prompt.token_ids}
            engine.add_request(str(number), prompt, settings, lora_request=self._adapter_request)
        steps = count()
        while engine.has_unfinished_requests():
            if next(steps) % _STEPS_BETWEEN_SIGNAL_CHECKS == 0 and (
                signal := max(self._from_partners(interrupts.pending()))
            ):
                engine.abort_request([str(number) for number in range(len(requests))])
                raise Interrupted(signal)
            results |= {int(result.request_id): result for result in engine.step() if result.finished}
        return results

    def _from_partners(self, value: T) -> list[T]:
        values = [value] * self._partners
        if self._partners > 1:
            from vllm.distributed import get_tp_group

            torch.distributed.all_gather_object(values, value, group=get_tp_group().cpu_group)
        return values

    def _load_adapter(self, weights: list[tuple[str, Tensor]]) -> None:
        from vllm.lora.request import LoRARequest

        engine, previous = self._llm.llm_engine, self._adapter_request
        # vLLM caches adapters by id and path, so every version gets new ones.
        number = previous.lora_int_id + 1 if previous else 1
        folder = self._adapters / str(number)
        failure = None
        try:
            with writing_to(folder):
                write_adapter(self._adapter_settings, weights, folder)
        except TrainingError as error:
            failure = error
        if failure := next(filter(None, self._from_partners(failure)), None):  # none may go on alone
            raise failure
        self._adapter_request = LoRARequest(f"policy-{number}", number, str(folder))
        if previous:
            engine.remove_lora(previous.lora_int_id)
            shutil.rmtree(previous.lora_path)
        engine.add_lora(self._adapter_request)
        check_adapter(weights, self._from_partners(self._llm.collective_rpc("llm_rl_adapter_entries")[0]))


def _tokens_and_logprobs(output: Any) -> tuple[list[int], list[float]]:
    token_ids = list(output.token_ids)
    if output.logprobs is None:
        return token_ids, []
    return token_ids, [choices[token].logprob for token, choices in zip(token_ids, output.logprobs, strict=True)]
