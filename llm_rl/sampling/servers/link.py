"""The trainer's connection to one server. Everything here runs on the sampler's event loop."""

import asyncio
import json
import logging
import os
import time
from contextlib import suppress
from dataclasses import fields
from typing import Any

import aiohttp

from llm_rl.errors import InputError, TrainingError, briefly
from llm_rl.sampling.servers import contract

log = logging.getLogger(__name__)

_CLAIM_SECONDS = 10
_CHECK_SECONDS = 1
_LONGEST_COMPLETION_SECONDS = 24 * 3600


class ServerDown(Exception):
    """The server is not there, does not answer, or has restarted."""


class Link:
    """A server must be claimed, and then be sent weights, before it samples. A failure undoes both."""

    def __init__(self, url: str, session: str, patience: float) -> None:
        """`session` names this attempt of the run. `patience` is how many seconds the server may take to answer."""
        self.url = url
        self._patience = patience
        self._headers = {contract.SESSION_HEADER: session}
        if token := os.environ.get(contract.TOKEN_VARIABLE):
            self._headers["authorization"] = f"Bearer {token}"
        self._http: aiohttp.ClientSession | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._requests: set[asyncio.Task[Any]] = set()
        self.offer: contract.Offer | None = None
        """What the server was started for. None unless this run has claimed it."""
        self.weights: tuple[int, str] | None = None
        """The version of the weights that the server samples from, and the model name that selects them."""
        self.problem = "it was not asked"
        """Why the server is not claimed, for messages."""
        self.in_flight = 0
        """How many completion calls the server is working on."""
        self._idle_seconds = 0.0
        self._counted_until = time.perf_counter()

    async def claim(self, needed: contract.Offer) -> None:
        """Reserves the server for this run. Raises `InputError` if it does not offer what is `needed`."""
        if not self._http:
            # vLLM closes a connection after 5 idle seconds, so ours must close sooner.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
            self._http = aiohttp.ClientSession(headers=self._headers, connector=connector)
        answer = await self.call(contract.CLAIM_ROUTE, seconds=min(_CLAIM_SECONDS, self._patience))
        if not isinstance(answer, dict) or answer.keys() != {field.name for field in fields(contract.Offer)}:
            raise self._not_our_server(200)
        offer = contract.Offer(**answer)
        if shortfall := offer.shortfall(needed):
            raise InputError(f"The server {self.url} does not suit this run: {shortfall}. Start it with this recipe.")
        self.offer = offer
        # Any request that the server is working on comes from an earlier attempt.
        await self.call("/pause?mode=abort")
        self._watcher = asyncio.create_task(self._watch())

    async def call(self, route: str, body: Any = None, method: str = "POST", seconds: float | None = None) -> Any:
        """Returns the server's answer, which may take `seconds`, or by default `run.patience_seconds`.

        Raises `TrainingError` if the server refuses the call. Any other failure ends the claim and raises `ServerDown`.
        """
        request = asyncio.create_task(self._request(method, route, body, seconds or self._patience))
        self._requests.add(request)
        try:
            await asyncio.wait([request])
            if request.cancelled():
                raise ServerDown(self.problem)
            return request.result()
        except (aiohttp.ClientError, TimeoutError) as error:
            problem = "it does not answer" if isinstance(error, TimeoutError) else briefly(error)
            raise ServerDown(self.give_up(problem)) from None
        finally:
            self._requests.discard(request)
            request.cancel()

    async def ask_workers(self, method: str, *arguments: str) -> list[Any]:
        """Calls a method of `WorkerExtension` on each of the server's workers, and returns their answers."""
        return (await self.call("/collective_rpc", {"method": method, "args": arguments}))["results"]

    async def complete(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns the choices of a completion. It may take hours, so `_watch` tells a slow server from a dead one."""
        self._count_idle_time()
        self.in_flight += 1
        try:
            return (await self.call("/v1/completions", body, seconds=_LONGEST_COMPLETION_SECONDS))["choices"]
        finally:
            self._count_idle_time()
            self.in_flight -= 1

    async def abort_completions(self) -> None:
        """Makes every `complete` in flight return at once, with the tokens drawn so far."""
        await self.call("/pause?mode=abort&clear_cache=false")
        await self.call("/resume")

    def give_up(self, problem: str) -> str:
        """Ends the claim, cancels every call in flight, and returns `problem`."""
        if self.offer:
            log.warning("The server %s is down (%s). It will be asked again at the next sync.", self.url, problem)
        self.offer = self.weights = None
        self.problem = problem
        for task in (*self._requests, self._watcher):
            if task and task is not asyncio.current_task():
                task.cancel()
        return problem

    def take_idle_seconds(self) -> float:
        """Returns how long the server has had nothing to sample since the last call."""
        self._count_idle_time()
        seconds = self._idle_seconds
        self._idle_seconds = 0.0
        return seconds

    async def close(self) -> None:
        """Releases the server for other runs."""
        self.offer = None  # so `give_up` does not warn
        self.give_up("the run has ended")
        if self._http:
            with suppress(ServerDown, TrainingError):
                await self.call(contract.RELEASE_ROUTE, seconds=2)
            await self._http.close()

    async def _request(self, method: str, route: str, body: Any, seconds: float) -> Any:
        assert self._http
        options: dict[str, Any] = {"json": body, "timeout": aiohttp.ClientTimeout(seconds), "allow_redirects": False}
        async with self._http.request(method, self.url + route, **options) as response:
            status, text = response.status, await response.text(errors="replace")
        if status == 200:
            return json.loads(text) if response.content_type == "application/json" else text
        reason = f"{status} {' '.join(text.split())[:300]}"
        if status == contract.NOT_CLAIMED:
            raise ServerDown(self.give_up("it has restarted"))
        if status == contract.HELD_BY_ANOTHER:  # if that run has died, its claim soon lapses
            raise ServerDown(self.give_up("another run is using it"))
        if status >= 500:
            raise ServerDown(self.give_up(reason))
        if route != contract.CLAIM_ROUTE:
            raise TrainingError(f"The server {self.url} refused {route}: {reason}")
        if status == 401:
            raise InputError(f"The server {self.url} wants another token. Set {contract.TOKEN_VARIABLE} to match.")
        raise self._not_our_server(status)

    def _not_our_server(self, status: int) -> InputError:
        return InputError(
            f"{self.url} was not started by `llm-rl sampler` of this release (status {status}). "
            "Correct sampling.servers, or start the server again."
        )

    async def _watch(self) -> None:
        """Notices a hung engine, by polling a route that the engine itself answers. This also renews the claim."""
        try:
            while True:
                await asyncio.sleep(_CHECK_SECONDS)
                await self.call("/is_paused", method="GET")
        except (ServerDown, TrainingError) as error:
            self.give_up(str(error))

    def _count_idle_time(self) -> None:
        now = time.perf_counter()
        if not self.in_flight:
            self._idle_seconds += now - self._counted_until
        self._counted_until = now
