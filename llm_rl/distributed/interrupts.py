"""Signals that ask a run to stop. They are deferred to points where the weights are those of a finished step."""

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
    """Inside it, a stop signal is recorded, and `check` raises it later. A second Ctrl-C raises at once.

    It does nothing outside the main thread. A signal that is being ignored, as under nohup, stays ignored.
    """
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
    """Returns the number of the deferred signal, or 0 if there is none."""
    return _received[0] if _received else 0


def request_stop() -> None:
    """Asks the training loop to stop, from any thread. Does nothing if it is already stopping or is not running."""
    if not _received and signal.getsignal(signal.SIGTERM) is _handle:
        os.kill(os.getpid(), signal.SIGTERM)


def check() -> None:
    """Raises `Interrupted` if a signal has been deferred."""
    if number := pending():
        raise Interrupted(number)


@contextmanager
def abandonable() -> Iterator[None]:
    """Inside it, a stop signal raises at once. Use it for blocking work that is safe to drop and has no collective."""
    global _at_once
    _at_once = True
    try:
        check()
        yield
    finally:
        _at_once = False
