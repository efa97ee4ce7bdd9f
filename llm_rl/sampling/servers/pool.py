"""All of a run's servers, driven from an event loop in a thread of its own, so that they work during the update."""

import asyncio
import hashlib
import logging
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from llm_rl.config.schema import Recipe
from llm_rl.distributed import interrupts
from llm_rl.errors import InputError, TrainingError
from llm_rl.sampling.servers import contract
from llm_rl.sampling.servers.link import Link, ServerDown

log = logging.getLogger(__name__)

T = TypeVar("T")


class ServerPool:
    def __init__(self, recipe: Recipe, needed: contract.Offer) -> None:
        self._needed, self._patience, self._has_met = needed, recipe.run.patience_seconds, False
        run = hashlib.sha256(bytes(Path(recipe.run.dir).resolve())).hexdigest()[:16]
        self.attempt = secrets.token_hex(4)
        urls = recipe.sampling.servers or [f"http://127.0.0.1:{contract.DEFAULT_PORT}"]
        self.links = [Link(url, f"{run}/{self.attempt}", self._patience) for url in urls]
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    @property
    def claimed(self) -> list[Link]:
        return [link for link in self.links if link.offer]

    @property
    def serving(self) -> list[Link]:
        return [link for link in self.links if link.weights]

    @property
    def problems(self) -> str:
        return "; ".join(f"{link.url}: {link.problem}" for link in self.links if not link.offer)

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def start_on_each(self, links: list[Link], work: Callable[[Link], Awaitable[Any]]) -> Future[Any]:
        """A server that goes down meanwhile is left behind."""

        async def on_one(link: Link) -> None:
            with suppress(ServerDown):
                await work(link)

        async def on_all() -> None:
            await asyncio.gather(*map(on_one, links))

        return self.start(on_all())

    def on_each(self, links: list[Link], work: Callable[[Link], Awaitable[Any]]) -> None:
        with interrupts.abandonable():
            self.start_on_each(links, work).result()

    def gather_servers(self) -> None:
        """At first every server must answer, since one that does not may be a typing error. Later, one is enough."""
        started, announced = time.monotonic(), False
        while True:
            self.on_each([link for link in self.links if not link.offer], self._claim)
            if len(self.claimed) >= (1 if self._has_met else len(self.links)):
                self._has_met = True
                return
            if time.monotonic() - started > self._patience:
                raise TrainingError(
                    f"No answer within {self._patience:g} s (run.patience_seconds) from {self.problems}\n"
                    "Start it with `llm-rl sampler` and this recipe, or correct sampling.servers, and run again."
                )
            if not announced:
                log.info("Waiting up to %g s for %s", self._patience, self.problems)
                announced = True
            with interrupts.abandonable():
                time.sleep(0.5)

    async def _claim(self, link: Link) -> None:
        try:
            await link.claim(self._needed)
        except InputError as error:
            if not self._has_met:
                raise
            link.give_up(str(error))  # one that came back wrongly must not end a run that has others

    def close(self) -> None:
        async def close() -> None:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.gather(*(link.close() for link in self.links))

        self.start(close()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
