"""Builds the FastAPI application from the routes, the job queue and the page."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from llm_rl.errors import TrainingError, briefly
from llm_rl.service.evaluation_results import rescore_earlier_evaluations
from llm_rl.service.file_routes import file_routes
from llm_rl.service.guard import Guard
from llm_rl.service.host import Host
from llm_rl.service.job_routes import evaluation_routes, fine_tuning_routes, offer_routes
from llm_rl.service.queue import Queue
from llm_rl.service.reference import reference_page
from llm_rl.service.refusals import ErrorBody, Json, Refusal, error_response
from llm_rl.service.run_routes import run_routes
from llm_rl.service.store import Store

_PAGE = Path(__file__).parent / "page"
_HINTS = {
    "method.type": "Only reinforcement fine-tuning is offered.",
    "method.reinforcement.grader.type": "For other rewards than string_check, use the request's rewards field.",
    "method.reinforcement.hyperparameters.reasoning_effort": "To limit length, override sampling.max_new_tokens.",
    "integrations": "A job cannot report to another service.",
}


def make_app(host: Host, token: str) -> FastAPI:
    """Returns the application. Its job queue runs for as long as it is being served."""
    (host.folder / "files").mkdir(exist_ok=True)
    store = Store(host.folder / "service.sqlite")
    rescore_earlier_evaluations(host, store)
    queue = Queue(host, store)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with queue.running():
            yield

    app = FastAPI(
        title="llm-rl",
        version=version("llm-rl"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        default_response_class=Json,
        responses={"4XX": {"model": ErrorBody}},
    )
    app.add_middleware(Guard, token=token)
    for kind in (HTTPException, RequestValidationError, OSError, sqlite3.OperationalError, TrainingError):
        app.add_exception_handler(kind, _explain)
    for router in (
        file_routes(host, store),
        fine_tuning_routes(host, store, queue),
        evaluation_routes(host, store, queue),
        offer_routes(host),
        run_routes(host, store),
    ):
        app.include_router(router, dependencies=[Depends(HTTPBearer(auto_error=False))])  # for the OpenAPI schema

    @app.get("/health", tags=["Health"])
    @app.get("/v1/health", include_in_schema=False)
    async def health() -> Json:
        """Needs no token. Answers 503 while the queue is stuck, for example on a full disk."""
        return Json({"status": "failing"}, 503) if queue.fault else Json({"status": "ok"})

    @app.get("/", include_in_schema=False)
    def page() -> FileResponse:
        return FileResponse(_PAGE / "index.html")

    @app.get("/docs", include_in_schema=False)
    def reference() -> HTMLResponse:
        return HTMLResponse(reference_page(app.openapi()))

    app.mount("/page", StaticFiles(directory=_PAGE))
    return app


def _explain(_: Request, error: Exception) -> Json:
    """Turns an exception into an error response in OpenAI's format."""
    if isinstance(error, RequestValidationError):
        error = _refusal_of(list(error.errors()))
    if not isinstance(error, HTTPException):
        error = Refusal(507, f"The service cannot use its disk: {getattr(error, 'strerror', None) or briefly(error)}")
    return error_response(error)


def _refusal_of(problems: list[Any]) -> Refusal:
    """Returns one refusal for pydantic's errors. It prefers a wrong `type`, which explains the errors beside it."""

    def place(problem: Any) -> str:
        # For a union, pydantic adds each alternative to the path.
        parts = (str(part) for part in problem["loc"][1:])
        return ".".join(part for part in parts if "[" not in part and not part.startswith("constrained-"))[:200]

    first = min(problems, key=lambda problem: place(problem) not in _HINTS)
    if first["type"] == "json_invalid":
        return Refusal(400, "The body is not valid JSON.")
    param = place(first)
    if first["type"] == "extra_forbidden":
        return Refusal(400, f"{param} is not supported here. Remove it.", param, "unknown_parameter")
    reasons = "; or ".join(dict.fromkeys(problem["msg"] for problem in problems if place(problem) == param))
    return Refusal(400, f"{param or 'The body'}: {reasons}. {_HINTS.get(param, '')}".strip(), param or None)
