"""The pool of a run's servers."""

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
from typing import Any

from llm_rl.config.schema import Recipe
from llm_rl.distributed import interrupts
from llm_rl.errors import InputError, TrainingError
from llm_rl.sampling.servers import contract
from llm_rl.sampling.servers.link import Link, ServerDown

log = logging.getLogger(__name__)


class ServerPool:
    """Talks to the servers from an event loop in a thread of its own, so that sampling goes on during the update."""

    def __init__(self, recipe: Recipe, needed: contract.Offer) -> None:
        self._needed = needed
        self._patience = recipe.run.patience_seconds
        self._has_reached_all = False
        run = hashlib.sha256(bytes(Path(recipe.run.dir).resolve())).hexdigest()[:16]
        self.attempt = secrets.token_hex(4)
        urls = recipe.sampling.servers or [f"http://127.0.0.1:{contract.DEFAULT_PORT}"]
        self.links = [Link(url, f"{run}/{self.attempt}", self._patience) for url in urls]
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    @property
    def claimed(self) -> list[Link]:
        """The servers that are reserved for this run."""
        return [link for link in self.links if link.offer]

    @property
    def serving(self) -> list[Link]:
        """The servers that have this run's weights."""
        return [link for link in self.links if link.weights]

    @property
    def problems(self) -> str:
        """Why each unclaimed server is unavailable, for a message."""
        return "; ".join(f"{link.url}: {link.problem}" for link in self.links if not link.offer)

    def start[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Runs `work` on the pool's event loop, and returns at once."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def start_on_each(self, links: list[Link], work: Callable[[Link], Awaitable[Any]]) -> Future[Any]:
        """Starts `work` on all these servers at once. If one goes down, the others carry on."""

        async def on_one(link: Link) -> None:
            with suppress(ServerDown):
                await work(link)

        async def on_all() -> None:
            await asyncio.gather(*map(on_one, links))

        return self.start(on_all())

    def on_each(self, links: list[Link], work: Callable[[Link], Awaitable[Any]]) -> None:
        """As `start_on_each`, but waits for the work. A signal ends the wait."""
        with interrupts.abandonable():
            self.start_on_each(links, work).result()

    def claim_servers(self) -> None:
        """Claims every server that answers, and waits up to `run.patience_seconds` for enough of them.

        The first time, all must answer, since a silent address may be a typing error. After that, one is enough.
        """
        started = time.monotonic()
        announced = False
        while True:
            self.on_each([link for link in self.links if not link.offer], self._claim)
            if len(self.claimed) >= (1 if self._has_reached_all else len(self.links)):
                self._has_reached_all = True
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
            if not self._has_reached_all:
                raise
            link.give_up(str(error))  # a server restarted with wrong settings must not end a run that has others

    def close(self) -> None:
        async def close() -> None:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.gather(*(link.close() for link in self.links))

        self.start(close()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
