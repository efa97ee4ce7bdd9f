"""The supervisor: a process that runs one job's commands and records how they ended. It outlives the service.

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

# A service and a supervisor know each other only by these five names, and after an upgrade they may be of different
# releases. So never change them.
_LOCK = "keeper.lock"
_EXIT = "exit"
_STOP = "stop"
_LOG = "log.txt"
# Every process of a job inherits this variable, even one that leaves its parent and its process group.
_MARK = "LLM_RL_JOB"


class Supervisor:
    """The service's handle on the supervisor of the job in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def clear_last_attempt(self) -> None:
        """Removes the last attempt's exit status and any request to stop."""
        for name in (_EXIT, _STOP):
            (self._folder / name).unlink(missing_ok=True)

    def start(self, commands: Sequence[Sequence[str]], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Starts a supervisor that runs the commands in order, and returns its process."""
        with (self._folder / _LOCK).open("a") as lock, (self._folder / _LOG).open("a") as log:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the supervisor inherits it, so it is never free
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
        """The job's exit status. It is negative if a signal killed a command, and None if one killed the supervisor."""
        with suppress(FileNotFoundError, ValueError):
            return int((self._folder / _EXIT).read_text())
        return None

    @property
    def was_asked_to_stop(self) -> bool:
        return (self._folder / _STOP).exists()

    def ask_to_stop(self) -> None:
        """Makes the supervisor send SIGTERM to the running command, which then saves and stops."""
        (self._folder / _STOP).touch()

    def last_output(self) -> str:
        """Returns the end of the last attempt's output."""
        with suppress(FileNotFoundError), (self._folder / _LOG).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - (1 << 18)))
            return f"\n{log.read().decode(errors='replace')}".rpartition("\nstarting\n")[2]
        return ""

    def kill_all(self) -> bool:
        """Kills every process of the job, and returns whether there was any."""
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
    """Runs one command and returns its exit status. A request to stop becomes one SIGTERM."""
    if Path(_STOP).exists():
        return -signal.SIGTERM
    process = subprocess.Popen(command)
    has_asked = False
    while True:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(0.1)
        if Path(_STOP).exists() and not has_asked:
            process.terminate()
            has_asked = True


if __name__ == "__main__":
    # At a shutdown every process gets SIGTERM. Without its supervisor, a job would be killed while it saves.
    signal.signal(signal.SIGTERM, lambda *_: Path(_STOP).touch())
    status = next(filter(None, map(_run, json.loads(sys.argv[1]))), 0)  # stops at the first command that fails
    for result in filter(Path.is_file, Path().iterdir()):
        with result.open("rb") as file:
            os.fsync(file)
    Path(_EXIT).write_text(str(status))
