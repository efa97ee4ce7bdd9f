"""Starts the service, for `llm-rl serve`."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from llm_rl.errors import InputError
from llm_rl.runs.writable import refusing_unwritable
from llm_rl.service.host import Host

log = logging.getLogger(__name__)


def serve(host: Host, address: str, port: int) -> Iterator[str]:
    """Yields the lines that tell the user where it listens, and then serves until a signal arrives."""
    try:
        import python_multipart  # noqa: F401
        import uvicorn

        from llm_rl.service.app import make_app
        from llm_rl.service.queue import TOKEN_VARIABLE
    except ModuleNotFoundError as error:
        raise InputError(f"The service needs {error.name}. Install the extra: pip install '.[service]'") from None

    lock = FileLock(host.folder / "service.lock", blocking=False)
    given = os.environ.get(TOKEN_VARIABLE, "").strip()
    with refusing_unwritable(host.folder, "Give another --dir."):
        host.folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Another service is using {host.folder}. Stop it, or give another --dir.") from None
        token = given or _kept_token(host.folder / "token")
    if not token.isascii():
        raise InputError(f"{TOKEN_VARIABLE} must be ASCII, because it travels in a header.")
    app = make_app(host, token)
    try:
        listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {address}, port {port}: {error}. Give another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://{f'[{address}]' if ':' in address else address}:{listener.getsockname()[1]}"
    yield f"Page:  {url}/" + ("" if given else f"?token={token}")
    yield f"API:   {url}/v1"
    yield f"Token: {f'that of {TOKEN_VARIABLE}' if given else token}"
    log.info("Ctrl-C saves and stops running jobs. They go on at the next start.")
    # An access log would record the token of a browser that signs in.
    config = uvicorn.Config(app, access_log=False, log_level="warning", timeout_graceful_shutdown=5)
    uvicorn.Server(config).run([listener])


def _kept_token(path: Path) -> str:
    """Returns the token stored at `path`, after creating one if needed. Clients then keep working across restarts."""
    if not (path.exists() and path.read_text().strip()):
        path.touch(0o600)
        path.write_text(secrets.token_urlsafe(32))
    return path.read_text().strip()
