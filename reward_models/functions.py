"""Users' reward functions: finding them, and reading their arguments."""

import difflib
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from itertools import chain, count
from pathlib import Path
from types import ModuleType
from typing import Any

RewardFunction = Callable[..., Any]

_ALIAS = f"{__name__}.file_"


class RewardError(ValueError):
    """A reward function cannot be found, or does not keep to the calling convention."""


def load_function(reference: str, kind: str = "reward") -> RewardFunction:
    """Returns the function `path/to/file.py:name` or `package.module:name`. `kind` names it in error messages."""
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
            namespace = vars(_run_as_module(path))
        else:
            module = importlib.import_module(location)
            # getattr, because packages such as trl load their members lazily.
            namespace = {**vars(module), name: getattr(module, name, None)}
    except (Exception, SystemExit) as error:
        raise RewardError(f"Importing {location} failed with {type(error).__name__}: {error}") from error
    functions = [key for key, value in namespace.items() if callable(value)]
    if name not in functions:
        nearest = difflib.get_close_matches(name, functions, n=1, cutoff=0)
        raise RewardError(f"{location} has no function '{name}'." + (f" Did you mean {nearest[0]}?" if nearest else ""))
    return namespace[name]


def _run_as_module(path: Path) -> ModuleType:
    """Runs the file anew on each call, so that edits count. A process pool's workers import it again by its name."""
    aliases = (f"{_ALIAS}{number}_{bytes(path).hex()}" for number in count())
    names = chain([path.stem] if _is_imported_by_its_stem(path) else [], aliases)
    name = next(name for name in names if name not in sys.modules)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _is_imported_by_its_stem(path: Path) -> bool:
    """Returns whether `import NAME` would find this very file. A file named like a library must not hide it."""
    if "." in path.stem or path.stem in sys.modules:
        return False
    spec = importlib.util.find_spec(path.stem)
    return spec is not None and spec.origin == str(path)


class _AliasFinder:
    """Imports a file by the path in its alias. A worker that is not forked knows nothing but that name."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        if not name.startswith(_ALIAS):
            return None
        return importlib.util.spec_from_file_location(name, os.fsdecode(bytes.fromhex(name.rpartition("_")[2])))


# Aliases are submodules of this module, so that importing one first installs their finder.
__path__: list[str] = []
sys.meta_path.append(_AliasFinder)


def text_of(turn: Any) -> str:
    """Returns the text of a prompt or completion. For a conversation, that is the text of its last message."""
    if isinstance(turn, str):
        return turn
    content = (turn if isinstance(turn, dict) else turn[-1])["content"] or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def as_messages(prompt: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the prompt as a conversation. Plain text becomes one message from the user."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
