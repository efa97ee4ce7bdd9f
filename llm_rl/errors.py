"""Failures that the command line reports as a message, without a traceback."""


class InputError(ValueError):
    """The user's recipe, data or set-up is at fault. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """A run that started well cannot go on safely."""


def briefly(error: BaseException) -> str:
    """A library's error, on one line and short enough to quote in one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 300 else f"{text[:300]}..."
