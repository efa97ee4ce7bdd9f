"""Error responses in the format that OpenAI's client reads."""

import json
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse


class Refusal(HTTPException):
    """A refused request. `param` names the field at fault, and `code` is a label for programs to match."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()  # ASCII escapes can echo any text, even half a surrogate pair


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Problem


def error_response(error: HTTPException) -> Json:
    """Returns the response for a Refusal or any other HTTP error."""
    kind = "invalid_request_error" if error.status_code < 500 else "server_error"
    extras = {key: getattr(error, key, None) for key in ("param", "code")}
    # The client would otherwise retry a conflict or a full queue twice.
    headers = {"x-should-retry": "false", **(error.headers or {})}
    return Json({"error": {"message": error.detail, "type": kind, **extras}}, error.status_code, headers)
