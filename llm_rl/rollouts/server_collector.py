"""The feed from vLLM servers, which sample the next step's prompts during this step's update."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Any

from llm_rl.distributed import interrupts
from llm_rl.records import Group, ScoredGroup
from llm_rl.rollouts.collector import Batch, Collector
from llm_rl.runs.rows import mean
from llm_rl.sampling.protocol import Request, derive_seed
from llm_rl.sampling.servers.sampler import ServerSampler

_PROBE_COMPLETIONS, _PROBE_TOKENS = 4, 32
_URGENT = -1  # before any version


@dataclass
class _Ticket:
    """Every rank has the tickets. Only the main rank has their futures and results."""

    request: Request
    version: int
    """Of the weights when it was drawn. Servers take the lowest first."""
    is_due: bool = False
    future: Future[Group] | None = None
    scored: ScoredGroup | None = None


class ServerCollector(Collector):
    """A step takes the groups that finish first, and leaves slow ones to later steps.

    It waits for one only when that would otherwise exceed `sampling.max_staleness`. Dropping it would be quicker,
    but would hide long completions from training.
    """

    _sampler: ServerSampler

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tickets: dict[int, _Ticket] = {}
        self._ahead, self._waited = self._config.prompts_per_step, 0.0

    @property
    def position(self) -> tuple[int, list[int]]:
        return self._next_position, [*self._tickets, *self._to_repeat]

    def next_batch(self) -> Batch:
        self._waited = 0.0
        probes = self._start_probes() if self._config.max_staleness and self._ranks.is_main else []
        batch = super().next_batch()
        batch.probe = self._recovering(lambda: self._ranks.on_main(lambda: [self._result(p) for p in probes]))
        is_full = len(batch.trained) == self._config.prompts_per_step
        self._ahead = batch.trained[-1] + 1 if is_full else len(batch.groups)  # as many as this step needed
        ages = [self._version - batch.groups[index].group.weight_version for index in batch.trained]
        batch.metrics |= {"staleness": mean(ages), "max_staleness": max(ages, default=None)}
        batch.metrics |= {"trainer_wait_seconds": self._waited, "sampler_wait_seconds": self._sampler.take_idle_time()}
        return batch

    def _take(self, count: int) -> list[ScoredGroup]:
        runs_ahead = self._config.max_staleness and self._version + 1 < self._state.max_steps
        shortfall = count + (self._ahead if runs_ahead else 0) - len(self._tickets)
        for position, request in self._draw(max(shortfall, 0)).items():
            self._tickets[position] = _Ticket(request, self._version)
        for ticket in self._tickets.values():
            ticket.is_due = self._version - ticket.version >= self._config.max_staleness
        taken = self._collect(self._tickets, count)
        for position in taken:
            del self._tickets[position]
        return list(taken.values())

    def _sample_and_score(self, requests: list[Request]) -> list[ScoredGroup]:
        tickets = {number: _Ticket(request, _URGENT) for number, request in enumerate(requests)}
        return list(self._collect(tickets, len(tickets)).values())

    def _collect(self, tickets: dict[int, _Ticket], count: int) -> dict[int, ScoredGroup]:
        return self._recovering(lambda: self._ranks.on_main(lambda: self._grade_as_they_finish(tickets, count)))

    def _grade_as_they_finish(self, tickets: dict[int, _Ticket], count: int) -> dict[int, ScoredGroup]:
        """All that are due, and enough others to make `count`."""
        futures = {}
        for key, ticket in tickets.items():
            futures[key] = ticket.future = ticket.future or self._sampler.submit(ticket.request, ticket.version)
        while True:
            chosen = [key for key, ticket in tickets.items() if ticket.is_due or ticket.scored]
            others = [key for key, ticket in tickets.items() if not (ticket.is_due or ticket.scored)]
            chosen += [key for key in others if futures[key].done()][: max(count - len(chosen), 0)]
            scored = {key: result for key in sorted(chosen) if (result := tickets[key].scored)}
            if len(scored) == len(chosen) >= count:
                return scored
            if finished := [key for key in chosen if key not in scored and futures[key].done()]:
                for key, result in zip(finished, self._grade([futures[key].result() for key in finished]), strict=True):
                    tickets[key].scored = result
            else:
                awaited = chosen if len(chosen) >= count else chosen + others
                self._wait([futures[key] for key in awaited if key not in scored])

    def _start_probes(self) -> list[Future[Group]]:
        (prompt,), config = self._plan.train_prompts([self._next_position]), self._config
        probe = Request(prompt, _PROBE_COMPLETIONS, min(config.max_new_tokens, _PROBE_TOKENS), config.temperature, 0)
        return self._sampler.submit_to_each(replace(probe, seed=derive_seed("probe", self._version)), _URGENT)

    def _result(self, future: Future[Group]) -> Group:
        while not future.done():
            self._wait([future])
        return future.result()

    def _wait(self, futures: list[Future[Group]]) -> None:
        started = time.perf_counter()
        with interrupts.abandonable():
            if not wait(futures, timeout=0.5, return_when=FIRST_COMPLETED).done:
                self._sampler.check_alive()
        self._waited += time.perf_counter() - started
