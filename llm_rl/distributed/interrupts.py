"""Signals that ask a run to stop. They take effect only where the weights are those of a finished step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from llm_rl.errors import Interrupted

# SIGUSR1 is Slurm's early warning.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

_received: list[int] = []
_at_once = False


def _handle(number: int, _: object) -> None:
    global _at_once
    insists = number == signal.SIGINT and number in _received
    _received.append(number)
    if _at_once or insists:
        _at_once = False
        raise Interrupted(number)


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Only the main thread may handle signals, and one that is ignored, as under nohup, stays so."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    handled = [number for number in STOP_SIGNALS if on_main_thread and signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, _handle) for number in handled}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()


def pending() -> int:
    """The number of the signal that is waiting, or 0."""
    return _received[0] if _received else 0


def request_stop() -> None:
    """From any thread: as if a signal had come, unless one has, or there is no loop to stop."""
    if not _received and signal.getsignal(signal.SIGTERM) is _handle:
        os.kill(os.getpid(), signal.SIGTERM)


def check() -> None:
    if number := pending():
        raise Interrupted(number)


@contextmanager
def abandonable() -> Iterator[None]:
    """For work that may block, involves no other rank and leaves nothing half done: a signal ends it at once."""
    global _at_once
    _at_once = True
    try:
        check()
        yield
    finally:
        _at_once = False
