"""ASGI middleware that protects every route of a server. vLLM's own API key misses those that change weights."""

import hmac
import json
import os
import time
from typing import Any

from llm_rl.sampling.servers import contract

_LEASE_SECONDS = 30  # a claim lapses after this long a silence
_UNCLAIMED_ROUTES = ("/health", "/metrics")  # these need the token, but no claim


class Guard:
    """Checks the token, and lets only the trainer that has claimed the server use it.

    A restarted server has no claim, so it refuses to sample until the trainer has noticed and sent its weights.
    """

    def __init__(self, app: Any) -> None:
        self._app = app
        self._token = os.environ.get(contract.TOKEN_VARIABLE, "")
        self._offer = json.loads(os.environ[contract.OFFER_VARIABLE])
        self._session = b""
        """The session of the trainer that holds the claim, or empty."""
        self._in_flight = 0
        self._last_heard = 0.0

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        headers = dict(scope["headers"])
        if answer := self._own_answer(scope["path"], headers):
            status, body = answer
            start = {
                "type": "http.response.start",
                "status": status,
                "headers": [(b"content-type", b"application/json")],
            }
            await send(start)
            return await send({"type": "http.response.body", "body": json.dumps(body).encode()})
        if scope["path"] in _UNCLAIMED_ROUTES:
            return await self._app(scope, receive, send)
        self._in_flight += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._in_flight -= 1
            self._last_heard = time.monotonic()

    def _own_answer(self, path: str, headers: dict[bytes, bytes]) -> tuple[int, Any] | None:
        """Returns the status and body to answer with, or None to pass the request on to vLLM."""
        authorization = headers.get(b"authorization", b"")
        if self._token and not hmac.compare_digest(authorization, f"Bearer {self._token}".encode()):
            return 401, {"error": f"the token is missing or wrong; set {contract.TOKEN_VARIABLE} as the server has it"}
        if b"origin" in headers:  # a page in the user's browser can reach loopback too
            return 403, {"error": "browsers may not use this server"}
        if path in _UNCLAIMED_ROUTES:
            return None
        session = headers.get(contract.SESSION_HEADER.encode(), b"")
        if path == contract.CLAIM_ROUTE and session:
            in_use = self._session and (self._in_flight or time.monotonic() - self._last_heard < _LEASE_SECONDS)
            # A session is RUN/ATTEMPT. A new attempt may take over: the run folder's lock shows that the last is over.
            if in_use and session.partition(b"/")[0] != self._session.partition(b"/")[0]:
                return contract.HELD_BY_ANOTHER, {"error": "another run is using it; start a server for each run"}
            self._session = session
            self._last_heard = time.monotonic()
            return 200, self._offer
        if not session or session != self._session:
            return contract.NOT_CLAIMED, {"error": "it does not hold this run's weights"}
        if path == contract.RELEASE_ROUTE:
            self._session = b""
            return 200, {}
        return None
