"""Failures that the command line reports as a message, without a traceback."""


class InputError(ValueError):
    """The user's recipe, data or set-up is at fault. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """A run that started well cannot go on safely."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
