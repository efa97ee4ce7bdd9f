"""The process that runs a job's commands and records how they ended. It outlives the service that started it.

It holds the job's lock for as long as it lives, so a restarted service can tell a running job from a lost one.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_LOCK, _EXIT, _STOP, _LOG = "keeper.lock", "exit", "stop", "log.txt"
# Every process of a job inherits this, even one that leaves its parent and its process group.
_MARK = "LLM_RL_JOB"


class Supervisor:
    """The service's side."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def forget(self) -> None:
        """How the last attempt ended."""
        for name in (_EXIT, _STOP):
            (self._folder / name).unlink(missing_ok=True)

    def start(self, commands: Sequence[Sequence[str]], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        with (self._folder / _LOCK).open("a") as lock, (self._folder / _LOG).open("a") as log:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # it passes to the keeper without a gap
            print("starting", file=log, flush=True)
            return subprocess.Popen(
                [sys.executable, "-m", __name__, json.dumps(commands)],
                cwd=self._folder,
                env={**environment, _MARK: str(self._folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        try:
            with (self._folder / _LOCK).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    @property
    def exit_status(self) -> int | None:
        """None if the keeper was killed. Negative for a command that a signal killed."""
        with suppress(FileNotFoundError, ValueError):
            return int((self._folder / _EXIT).read_text())
        return None

    @property
    def was_asked_to_stop(self) -> bool:
        return (self._folder / _STOP).exists()

    def ask_to_stop(self) -> None:
        (self._folder / _STOP).touch()

    def last_words(self) -> str:
        """The end of the last attempt's output."""
        with suppress(FileNotFoundError), (self._folder / _LOG).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - (1 << 18)))
            return f"\n{log.read().decode(errors='replace')}".rpartition("\nstarting\n")[2]
        return ""

    def kill_all(self) -> bool:
        """Says whether there was any process left to kill."""
        members = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == str(self._folder):
                    members |= {process, *process.children(recursive=True)}
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        return bool(members)


def _run(command: list[str]) -> int:
    if Path(_STOP).exists():
        return -signal.SIGTERM
    process, has_asked = subprocess.Popen(command), False
    while True:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(0.1)
        if Path(_STOP).exists() and not has_asked:
            process.terminate()
            has_asked = True


if __name__ == "__main__":
    # At a shutdown every process gets this. Without its keeper, a job would be killed while it saves.
    signal.signal(signal.SIGTERM, lambda *_: Path(_STOP).touch())
    status = next(filter(None, map(_run, json.loads(sys.argv[1]))), 0)
    for result in filter(Path.is_file, Path().iterdir()):
        with result.open("rb") as file:
            os.fsync(file)
    Path(_EXIT).write_text(str(status))
