"""Refusing an output path that cannot be written, before any work is spent on it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llm_rl.errors import InputError


def check_writable(path: Path, fix: str, *, is_file: bool = False) -> None:
    """Raises InputError unless files can be created in the folder `path`, or beside it if `is_file`.

    Neither `path` nor its parents need to exist, and nothing is left behind. `fix` is the last sentence of the
    message, such as "Set another run.dir."
    """
    with refusing_unwritable(path, fix):
        tempfile.TemporaryFile(dir=nearest_existing(path.parent if is_file else path)).close()


@contextmanager
def refusing_unwritable(path: Path, fix: str) -> Iterator[None]:
    """Wraps the code that first creates `path`, and turns its OSError into the InputError of `check_writable`.

    For a write that fails later, in the middle of the work, use `errors.writing_to`.
    """
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. {fix}") from None


def nearest_existing(path: Path) -> Path:
    """Returns `path` if it exists, and otherwise its closest ancestor that does."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if os.path.exists(each))
