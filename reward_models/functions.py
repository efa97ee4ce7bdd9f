"""Users' reward functions: finding them, calling them and checking what they return."""

import asyncio
import difflib
import importlib
import inspect
import math
import runpy
import sys
import threading
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

RewardFunction = Callable[..., Any]


class RewardError(ValueError):
    """A reward function cannot be found, or does not keep to the calling convention."""


def load_function(reference: str, kind: str = "reward") -> RewardFunction:
    """Loads `path/to/file.py:name` or `package.module:name`."""
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise RewardError(f"The {kind} function '{reference}' must be given as file.py:name or module:name.")
    path = Path(location).expanduser().absolute()
    if location.endswith(".py") and not path.is_file():
        raise RewardError(f"There is no {kind} file {path}. Correct the path before the colon.")
    try:
        if location.endswith(".py"):
            if str(path.parent) not in sys.path:
                sys.path.append(str(path.parent))  # so that it can import the files beside it
            namespace = runpy.run_path(str(path))
        else:
            module = importlib.import_module(location)
            # getattr, because packages such as trl load their members lazily.
            namespace = {**vars(module), name: getattr(module, name, None)}
    except Exception as error:
        raise RewardError(f"Importing {location} failed with {type(error).__name__}: {error}") from error
    functions = [key for key, value in namespace.items() if callable(value)]
    if name not in functions:
        nearest = difflib.get_close_matches(name, functions, n=1, cutoff=0)
        raise RewardError(f"{location} has no function '{name}'." + (f" Did you mean {nearest[0]}?" if nearest else ""))
    return namespace[name]


def accepted_arguments(function: RewardFunction, name: str, offered: Mapping[str, Any]) -> dict[str, Any]:
    """The offered keywords that the function takes. Raises if it needs any other."""
    signature = inspect.signature(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    accepted = {key: value for key, value in offered.items() if takes_all or key in signature.parameters}
    try:
        signature.bind(**accepted)
    except TypeError as error:
        raise RewardError(f"The reward '{name}' is {error}. It can take: {', '.join(offered)}.") from None
    return accepted


def call_reward(function: RewardFunction, name: str, arguments: Mapping[str, Any]) -> list[float | None]:
    """One score for each of `arguments["completions"]`. None or NaN means that the reward does not apply."""
    returned = function(**accepted_arguments(function, name, arguments))
    if inspect.iscoroutine(returned):
        returned = asyncio.run_coroutine_threadsafe(returned, _event_loop()).result()
    count = len(arguments["completions"])
    try:
        scores = [math.nan if score is None else float(score) for score in returned]
    except (TypeError, ValueError):
        scores = None
    if scores is None or len(scores) != count or any(map(math.isinf, scores)):
        raise RewardError(
            f"The reward '{name}' must return a list of {count} finite numbers or None, one a completion. "
            f"It returned {repr(returned)[:100]}."
        )
    return [None if math.isnan(score) else score for score in scores]


def text_of(turn: Any) -> str:
    """The text of a prompt or completion, which TRL gives either as it is or as a conversation."""
    if isinstance(turn, str):
        return turn
    content = (turn if isinstance(turn, dict) else turn[-1])["content"] or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, because a user's client stays bound to the loop on which it was first used."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def as_messages(prompt: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
