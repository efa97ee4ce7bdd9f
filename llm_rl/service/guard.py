"""Middleware that checks each request's token and limits its size."""

import hmac
from pathlib import Path

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llm_rl.service.refusals import Refusal, error_response

MAX_BODY_BYTES = 1 << 20
MAX_UPLOAD_BYTES = 512 << 20

_OPEN_PATHS = ("/health", "/v1/health")
_HEADERS = {
    "content-security-policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


class Guard:
    """Accepts a bearer token, or the cookie that a browser gets by opening /?token=TOKEN."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token
        self._cookie = hmac.new(token.encode(), b"browser", "sha256").hexdigest()
        self._sign_in = (Path(__file__).parent / "page" / "sign-in.html").read_bytes()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        received = 0
        limit = MAX_UPLOAD_BYTES if scope["path"] == "/v1/files" else MAX_BODY_BYTES
        too_large = Refusal(413, f"The request's body is over the limit of {limit >> 20} MiB.", code="too_large")

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise too_large
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = self._authenticate(request)
        if answer is None and int(request.headers.get("content-length", 0)) > limit:
            answer = error_response(too_large)
        await (answer or self._app)(scope, counting, with_headers)

    def _authenticate(self, request: Request) -> Response | None:
        """Returns the response to a sign-in or an unauthorised request, or None to let the request through."""
        path = request.scope["path"]
        # Browsers share cookies between a host's ports, so the name tells services apart.
        cookie_name = f"llm-rl-{request.scope['server'][1]}"
        if path == "/" and _equal(request.query_params.get("token", "").strip(), self._token):
            response = RedirectResponse("./", 303)
            is_secure = request.scope["scheme"] == "https"
            response.set_cookie(cookie_name, self._cookie, 30 * 86400, secure=is_secure, httponly=True)
            return response
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # Another site can make a browser send the cookie, but not a header of its own choosing.
        may_use_cookie = request.method == "GET" or "x-llm-rl-page" in request.headers
        has_cookie = may_use_cookie and _equal(request.cookies.get(cookie_name, ""), self._cookie)
        if path in _OPEN_PATHS or has_cookie or (scheme.lower() == "bearer" and _equal(given.strip(), self._token)):
            return None
        if path in ("/", "/docs") and "text/html" in request.headers.get("accept", ""):
            return HTMLResponse(self._sign_in, 401)
        message = "Send the service's token as 'Authorization: Bearer TOKEN'. For the openai client, it is the api_key."
        return error_response(Refusal(401, message, code="invalid_api_key"))


def _equal(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())
