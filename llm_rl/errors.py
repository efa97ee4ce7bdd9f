"""Failures that the command line reports as a message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """The user's recipe, data or set-up is at fault. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """A run that started well cannot go on safely."""


class SamplerLost(TrainingError):
    """No sampler holds the current weights any more. Sending them again may recover one."""


class OutOfMemory(TrainingError):
    """This rank ran out of memory, perhaps in the middle of a collective. The other ranks may not know."""


class Interrupted(KeyboardInterrupt):
    """A signal asked the run to stop. Its argument is the signal's number."""


def briefly(error: BaseException) -> str:
    """Returns a library's error message on one line, short enough to quote in one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 300 else f"{text[:300]}..."


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. It reads the message, because on a CPU torch has no exception class for it."""
    return isinstance(error, MemoryError) or any(text in str(error) for text in ("out of memory", "allocate memory"))


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turns a failed write, such as on a full disk, into a TrainingError that names `path`."""
    from safetensors import SafetensorError

    try:
        yield
    except Exception as error:
        # The tokenizers library reports a failed write as a bare Exception.
        if not isinstance(error, OSError | SafetensorError) and "(os error" not in str(error):
            raise
        raise TrainingError(
            f"Cannot write to {path}: {briefly(error)}\n"
            "If the disk is full, free some of it. The same command then resumes from the newest checkpoint."
        ) from None


def printable(text: str) -> str:
    """Returns a user's or a model's text with terminal control characters escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
