"""vLLM inside the training processes. Each rank has an engine, or `sampling.tensor_parallel` ranks share one."""

import shutil
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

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
from llm_rl.sampling.open_group import OpenGroup
from llm_rl.sampling.protocol import Request, Sampler, Ticket
from llm_rl.sampling.stopping import StopRule
from llm_rl.sampling.vllm.generation import Generation
from llm_rl.sampling.vllm.startup import needs_sleep, running_engine, sleeping_bytes
from llm_rl.sampling.vllm.worker_extension import check_adapter, check_loaded

_PASSES_BETWEEN_SIGNAL_CHECKS = 8


def merges_adapter(policy: Policy, ranks: Ranks) -> bool:
    """Returns whether to send the adapter merged. On a CPU, vLLM samples five times slower through an adapter."""
    return ranks.device.type == "cpu" and can_merge(policy.model)


class VllmSampler(Sampler):
    """On a GPU it starts asleep, which leaves room to build and restore the learner. `load_weights` wakes it.

    The ranks that share an engine are called partners. They must all run the same requests, so each one also runs its
    partners' requests, and returns only its own.
    """

    def __init__(self, policy: Policy, recipe: Recipe, ranks: Ranks, longest_rollout: int) -> None:
        self.takes_merged = merges_adapter(policy, ranks)
        self._adapter_settings = policy.adapter.settings if policy.adapter and not self.takes_merged else None
        if self.takes_merged:
            recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"lora": None})})
        self._model = policy.model
        self._device = ranks.device
        self._stop_rule = StopRule(policy.description.stop_ids, policy.description.tokenizer)
        self._adapter_request: Any = None
        self._version: int | None = None
        """None while the engine lacks current weights."""
        self._sleeps = needs_sleep(policy)
        self._asleep = False
        self._partners = recipe.sampling.tensor_parallel
        self._place = ranks.rank % self._partners
        self._tickets = count(self._place, self._partners)  # no two partners give out the same ticket
        self._queued: dict[Ticket, Request] = {}
        """This rank's requests that the engine has not been given yet."""
        self._groups: dict[Ticket, OpenGroup] = {}
        """All partners' requests that the engine has been given."""
        with ExitStack() as resources:
            resources.callback(self._count_memory, asleep=False)
            self._llm = resources.enter_context(running_engine(policy, recipe, ranks, longest_rollout))
            self._generation = Generation(self._llm.llm_engine, self._stop_rule.end_ids)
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
            torch.cuda.empty_cache()  # the KV cache needs the memory that torch used to pass the weights
            self._llm.wake_up()
            self._asleep = False
            self._count_memory(asleep=False)
        if not self._llm.reset_prefix_cache():
            raise TrainingError("vLLM did not clear its prefix cache, so it would sample from the old weights.")
        self._version = version

    def submit(self, request: Request) -> Ticket:
        ticket = next(self._tickets)
        self._queued[ticket] = request
        return ticket

    def take_finished(self, tickets: Collection[Ticket], at_least: int = 1) -> dict[Ticket, Group]:
        if self._version is None:
            raise TrainingError("vLLM was asked to sample without current weights.")
        self._start_queued(self._version)
        demands = self._from_partners((list(tickets), min(at_least, len(tickets))))
        passes = count()
        while any(len(self._finished_among(asked)) < needed for asked, needed in demands):
            has_finished_group = False
            while not has_finished_group:
                if next(passes) % _PASSES_BETWEEN_SIGNAL_CHECKS == 0:
                    self._check_signals()
                has_finished_group = self._generation.step()
        taken = {ticket: self._groups.pop(ticket) for asked, _ in demands for ticket in self._finished_among(asked)}
        return {ticket: taken[ticket].result() for ticket in tickets if ticket in taken}

    def suspend(self) -> dict[Ticket, Request]:
        self._generation.abort()
        unfinished = [ticket for ticket, group in self._groups.items() if group.unfinished]
        requests = {ticket: self._groups.pop(ticket).remainder() for ticket in unfinished} | self._queued
        self._queued = {}
        return {ticket: request for ticket, request in requests.items() if ticket % self._partners == self._place}

    def release_memory(self) -> None:
        if self._sleeps and not self._asleep:
            # Level 2 discards the weights, which is safe only if all of them will be sent again.
            self._llm.sleep(level=1 if self._adapter_settings else 2)
            self._asleep, self._version = True, None
            self._count_memory(asleep=True)

    def close(self) -> None:
        self._resources.close()

    def _count_memory(self, asleep: bool) -> None:
        if self._sleeps and self._device.type == "cuda":
            gpu_peak.set_unmapped(self._device, sleeping_bytes() if asleep else 0)

    def _start_queued(self, version: int) -> None:
        for queued in self._from_partners(self._queued):
            for ticket, request in queued.items():
                self._groups[ticket] = OpenGroup(request, self._stop_rule, greedy_once=True)
                self._generation.add(self._groups[ticket], version, self._adapter_request)
        self._queued = {}

    def _finished_among(self, tickets: Sequence[Ticket]) -> list[Ticket]:
        return [ticket for ticket in tickets if not self._groups[ticket].unfinished]

    def _check_signals(self) -> None:
        """If any partner has had a signal to stop, all of them raise `Interrupted` at the same pass."""
        if signal := max(self._from_partners(interrupts.pending())):
            self._generation.abort()
            raise Interrupted(signal)

    def _from_partners[T](self, value: T) -> list[T]:
        """Returns every partner's value, including this rank's. Collective among the partners."""
        values = [value] * self._partners
        if self._partners > 1:
            from vllm.distributed import get_tp_group

            torch.distributed.all_gather_object(values, value, group=get_tp_group().cpu_group)
        return values

    def _load_adapter(self, weights: list[tuple[str, Tensor]]) -> None:
        from vllm.lora.request import LoRARequest

        engine = self._llm.llm_engine
        previous = self._adapter_request
        # vLLM caches adapters by id and path, so every version gets new ones.
        number = previous.lora_int_id + 1 if previous else 1
        folder = self._adapters / str(number)
        failure = None
        try:
            with writing_to(folder):
                write_adapter(self._adapter_settings, weights, folder)
        except TrainingError as error:
            failure = error
        if failure := next(filter(None, self._from_partners(failure)), None):  # no partner may go on alone
            raise failure
        self._adapter_request = LoRARequest(f"policy-{number}", number, str(folder))
        if previous:
            engine.remove_lora(previous.lora_int_id)
            shutil.rmtree(previous.lora_path)
        engine.add_lora(self._adapter_request)
        check_adapter(weights, self._from_partners(self._llm.collective_rpc("llm_rl_adapter_entries")[0]))
