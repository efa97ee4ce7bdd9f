"""Sampling from separate vLLM servers. Only the main rank talks to them."""

import asyncio
import statistics
from collections.abc import Collection, Iterable
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor

from llm_rl.config.schema import Recipe
from llm_rl.distributed import interrupts
from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import SamplerLost
from llm_rl.policy.model import Policy
from llm_rl.records import Group
from llm_rl.runs.folder import SYNC_FOLDER
from llm_rl.sampling.open_group import OpenGroup
from llm_rl.sampling.protocol import Request, Sampler, Ticket
from llm_rl.sampling.servers.launching import offer_for
from llm_rl.sampling.servers.link import Link, ServerDown
from llm_rl.sampling.servers.nccl import NcclTransfer
from llm_rl.sampling.servers.pool import ServerPool
from llm_rl.sampling.servers.transfers import AdapterTransfer, FileTransfer, Transfer
from llm_rl.sampling.stopping import StopRule
from llm_rl.sampling.vllm.settings import sampling_parameters

# Each call takes a connection, and a process is commonly limited to 1,024 open files.
_MAX_CALLS_IN_FLIGHT = 768
_POLL_SECONDS = 0.5


class ServerSampler(Sampler):
    """A request goes to the least busy server. If that goes down, it moves to another, or waits until there is one."""

    is_remote = True

    def __init__(self, policy: Policy, recipe: Recipe, ranks: Ranks, longest_rollout: int) -> None:
        self._is_main = ranks.is_main
        self._stop_rule = StopRule(policy.description.stop_ids, policy.description.tokenizer)
        self._tickets = count()
        self._futures: dict[Ticket, Future[OpenGroup]] = {}
        self._slots = asyncio.Semaphore(_MAX_CALLS_IN_FLIGHT)
        self._is_suspending = False
        needed = offer_for(recipe, policy.description, policy.model.dtype, longest_rollout)
        self._pool = ServerPool(recipe, needed)
        folder = Path(recipe.run.dir, SYNC_FOLDER).resolve()
        self._transfer: Transfer
        if policy.adapter:
            self._transfer = AdapterTransfer(self._pool, policy.adapter.settings, folder, recipe.sampling.max_staleness)
        elif needed.transfer == "nccl":
            self._transfer = NcclTransfer(self._pool, policy.model)
        else:
            self._transfer = FileTransfer(self._pool, policy.model, folder)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        if self._is_main:
            self._pool.claim_servers()
            self._transfer.send(weights, version)
            self._check_alive()

    def submit(self, request: Request) -> Ticket:
        return self._submit(request, None)

    def submit_to_each(self, request: Request) -> list[Ticket]:
        return [self._submit(request, link) for link in self._pool.serving]

    def take_finished(self, tickets: Collection[Ticket], at_least: int = 1) -> dict[Ticket, Group]:
        futures = [self._futures[ticket] for ticket in tickets]
        allowed = max(len(futures) - at_least, 0)
        while len(running := [future for future in futures if not future.done()]) > allowed:
            with interrupts.abandonable():
                if not wait(running, _POLL_SECONDS, FIRST_COMPLETED if allowed else ALL_COMPLETED).done:
                    self._check_alive()
        finished = [ticket for ticket in tickets if self._futures[ticket].done()]
        groups = {ticket: self._futures.pop(ticket).result() for ticket in finished}
        return {ticket: group.result() for ticket, group in groups.items()}

    def suspend(self) -> dict[Ticket, Request]:
        self._is_suspending = True
        try:
            # A call that is still on its way to a server misses the abort, so this may take several rounds.
            while running := [future for future in self._futures.values() if not future.done()]:
                self._pool.on_each(self._pool.serving, Link.abort_completions)
                wait(running, _POLL_SECONDS)
        finally:
            self._is_suspending = False
        unfinished = [ticket for ticket, future in self._futures.items() if future.result().unfinished]
        return {ticket: self._futures.pop(ticket).result().remainder() for ticket in unfinished}

    def take_idle_seconds(self) -> float:
        async def mean_over_servers() -> float:
            return statistics.fmean(link.take_idle_seconds() for link in self._pool.links)

        return self._pool.start(mean_over_servers()).result()

    def release_memory(self) -> None:
        """Does nothing, since the servers have devices of their own."""

    def close(self) -> None:
        self._pool.close()
        if self._is_main:
            self._transfer.close()

    def _submit(self, request: Request, preferred: Link | None) -> Ticket:
        ticket = next(self._tickets)
        group = OpenGroup(request, self._stop_rule, greedy_once=True)
        self._futures[ticket] = self._pool.start(self._generate(group, preferred))
        return ticket

    def _check_alive(self) -> None:
        if not self._pool.serving:
            raise SamplerLost(f"No server holds the run's weights. {self._pool.problems}")

    async def _generate(self, group: OpenGroup, preferred: Link | None) -> OpenGroup:
        """Returns the group once it is finished or suspended."""
        while group.unfinished and not self._is_suspending:
            # New episodes share their prompt, so one call samples them all. Continued ones need a call each.
            is_new = not any(episode.token_ids for episode in group.episodes)
            calls = [list(group.unfinished)] if is_new else [[index] for index in group.unfinished]
            await asyncio.gather(*(self._call_any_server(group, indices, preferred) for indices in calls))
        return group

    async def _call_any_server(self, group: OpenGroup, indices: list[int], preferred: Link | None) -> None:
        async with nullcontext() if preferred else self._slots:  # the few calls that name a server skip the queue
            while not self._is_suspending:
                link = min(self._pool.serving, key=lambda link: (link is not preferred, link.in_flight), default=None)
                if link:
                    with suppress(ServerDown):
                        return await self._call(link, group, indices)
                await asyncio.sleep(0.1)

    async def _call(self, link: Link, group: OpenGroup, indices: list[int]) -> None:
        assert link.weights
        version, name = link.weights
        choices = await link.complete(self._body(group, indices) | {"model": name})
        expected_endings = ("stop", "length", "abort") if self._is_suspending else ("stop", "length")
        if any(choice["finish_reason"] not in expected_endings for choice in choices):
            raise ServerDown(link.give_up("it abandoned a request"))
        for index, choice in zip(indices, choices, strict=True):
            logprobs = choice["logprobs"]["token_logprobs"] if group.request.needs_logprobs else []
            group.extend(index, choice["token_ids"], logprobs, version, is_cut_off=choice["finish_reason"] == "length")

    def _body(self, group: OpenGroup, indices: list[int]) -> dict[str, Any]:
        body = sampling_parameters(group, indices[0], self._stop_rule.end_ids) | {
            "prompt": group.context(indices[0]),
            "n": len(indices),
            "priority": group.request.priority,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        if stop := group.request.stop:
            # The server's own search only saves tokens, and `OpenGroup` has the last word. It cuts an episode that the
            # server let run on, and leaves one unfinished that the server stopped too early.
            body |= {"stop": list(stop), "skip_special_tokens": False, "spaces_between_special_tokens": False}
        return body
