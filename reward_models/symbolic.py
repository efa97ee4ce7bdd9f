"""Symbolic comparison in worker processes, so that no expression can hang or exhaust the caller."""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

WORKERS = min(4, os.cpu_count() or 1)


class _Pool:
    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        self._slots = threading.Semaphore(WORKERS)
        atexit.register(self._close, os.getpid())

    def _close(self, owner: int) -> None:
        while self._idle and os.getpid() == owner:
            _stop(self._idle.pop())

    def ask(self, request: str) -> str:
        with self._slots:
            try:
                worker = self._idle.pop()
            except IndexError:
                worker = _start()
            assert worker.stdin
            assert worker.stdout
            try:
                print(request, file=worker.stdin, flush=True)
                if not (response := worker.stdout.readline()):
                    raise RuntimeError("The math-verify worker ended unexpectedly.")
            except BaseException:
                _stop(worker)  # its next line would answer the wrong request
                raise
            self._idle.append(worker)
            return response


def _start() -> subprocess.Popen[str]:
    program = Path(__file__).with_name("symbolic_worker.py")
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-P", program], stdin=pipe, stdout=pipe, text=True, start_new_session=True)


def _stop(worker: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(worker.pid, 9)
    with suppress(OSError, ValueError):
        worker.communicate()


@cache
def _pool_of(process_id: int) -> _Pool:
    """By process, because a forked copy of the caller must not share its pipes."""
    return _Pool()


@lru_cache(maxsize=65_536)
def symbolically_equal(gold: str, answer: str) -> bool | None:
    """None if the comparison ran out of time or memory. Safe to call from any thread."""
    return json.loads(_pool_of(os.getpid()).ask(json.dumps([gold, answer])))
