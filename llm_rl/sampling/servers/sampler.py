"""Sampling from separate vLLM servers. Only the main rank talks to them."""

import asyncio
import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.errors import SamplerLost
from llm_rl.policy.model import Policy
from llm_rl.records import Group
from llm_rl.runs.folder import SYNC_FOLDER
from llm_rl.sampling.protocol import Request, Sampler
from llm_rl.sampling.servers.launching import offer_for
from llm_rl.sampling.servers.link import Link, ServerDown
from llm_rl.sampling.servers.nccl import NcclTransfer
from llm_rl.sampling.servers.pool import ServerPool
from llm_rl.sampling.servers.transfers import AdapterTransfer, FileTransfer, Transfer
from llm_rl.sampling.vllm.settings import group_of, sampling_parameters

# Each takes a connection, and a process may commonly open 1,024 files.
_MAX_GROUPS_IN_FLIGHT = 768


class ServerSampler(Sampler):
    def __init__(self, policy: Policy, recipe: Recipe, ranks: Ranks, longest_rollout: int) -> None:
        self._stop_ids, self._is_main = policy.description.stop_ids, ranks.is_main
        needed = offer_for(recipe, policy.description, policy.model.dtype, longest_rollout)
        self._pool, self._slots = ServerPool(recipe, needed), asyncio.Semaphore(_MAX_GROUPS_IN_FLIGHT)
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
            self._pool.gather_servers()
            self._transfer.send(weights, version)
            self.check_alive()

    def submit(self, request: Request, priority: int = 0) -> Future[Group]:
        """If its server goes down, a request moves to another, or waits until one has weights again."""
        return self._pool.start(self._in_turn(request, priority))

    def submit_to_each(self, request: Request, priority: int) -> list[Future[Group]]:
        return [self._pool.start(self._generate(request, priority, link)) for link in self._pool.serving]

    def sample(self, requests: Sequence[Request]) -> list[Group]:
        futures = [self.submit(request) for request in requests]
        while wait(futures, timeout=0.5).not_done:
            self.check_alive()
        return [future.result() for future in futures]

    def check_alive(self) -> None:
        if not self._pool.serving:
            raise SamplerLost(f"No server holds the run's weights. {self._pool.problems}")

    def take_idle_time(self) -> float:
        """How long a server has had nothing to sample since the last call, on average."""

        async def take() -> float:
            return statistics.fmean(link.take_idle_time() for link in self._pool.links)

        return self._pool.start(take()).result()

    def release_memory(self) -> None:
        """The servers have devices of their own."""

    def close(self) -> None:
        self._pool.close()
        if self._is_main:
            self._transfer.close()

    async def _in_turn(self, request: Request, priority: int) -> Group:
        async with self._slots:
            return await self._generate(request, priority)

    async def _generate(self, request: Request, priority: int, preferred: Link | None = None) -> Group:
        body = sampling_parameters(request, self._stop_ids) | {"prompt": request.prompt.token_ids, "priority": priority}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        while True:
            link = min(self._pool.serving, key=lambda link: (link is not preferred, link.sampling), default=None)
            if link and link.weights:
                version, name = link.weights
                with suppress(ServerDown):
                    choices = await link.complete(body | {"model": name})
                    outputs = [
                        (c["token_ids"], c["logprobs"]["token_logprobs"] if request.needs_logprobs else [])
                        for c in choices
                    ]
                    return group_of(request, outputs, self._stop_ids, version)
            await asyncio.sleep(0.1)
