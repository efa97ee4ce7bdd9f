"""Explains why a job's commands ended.

This module also runs as a command between training and export. It fails the job unless the run has finished.
"""

import re
import signal
import sys

from llm_rl.errors import TrainingError
from llm_rl.runs.folder import RunFolder

EARLY_EXIT = "Something ended the process with status 0, such as native code in a reward that calls exit()."

_MESSAGE_CHARACTERS = 20_000
# Lines that a launcher, vLLM or Python itself adds after a process's own message.
_FOREIGN_LINE = re.compile(
    r"\n(?:[WE]\d{4} |\[(?:rank\d|[WE]\d|\d{4}-)|(?:INFO|WARNING|ERROR) |Traceback |\S+\.py:\d+: \w*Warning)"
)


def check_reached_end(run: RunFolder) -> None:
    """Raises TrainingError if the run stopped before it had finished."""
    if not run.has_finished():
        trained = len(run.read("metrics"))
        saved = run.checkpoint_steps()
        kept = f"Step {saved[-1]} is saved, and resuming goes on from there." if saved else "No step is saved."
        raise TrainingError(f"Training stopped after step {trained}, before it had finished. {EARLY_EXIT}\n{kept}")


def was_lost(status: int | None) -> bool:
    """Returns whether an exit status means that the job was ended from outside, for example at a shutdown."""
    return status in (None, -signal.SIGTERM, 128 + signal.SIGTERM)


def cause_of(status: int | None, output: str) -> str:
    """Returns a failed job's error message, given its exit status and the end of its output.

    It uses the last line that starts with "error: ", because a reward's own tools may print such lines earlier.
    """
    if status in (1, 2) and (starts := list(re.finditer(r"^error: ", output, re.MULTILINE))):
        return _shortened(_FOREIGN_LINE.split(output[starts[-1].end() :])[0].strip())
    if status == -signal.SIGKILL or "(SIGKILL)" in output:
        return "The job was killed, most likely for lack of memory. Try a smaller model or batch, or model.lora."
    exception = re.search(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)", output, re.MULTILINE)
    return f"The job ended with status {status}: {_shortened(exception[1]) if exception else output[-500:].strip()}"


def _shortened(message: str) -> str:
    """Cuts a long message in the middle, because the cause comes first and the fix comes last."""
    half = _MESSAGE_CHARACTERS // 2
    return message if len(message) <= _MESSAGE_CHARACTERS else f"{message[:half]} ... {message[-half:]}"


if __name__ == "__main__":
    try:
        check_reached_end(RunFolder(sys.argv[1]))
    except TrainingError as error:
        raise SystemExit(f"error: {error}") from None
