"""Interrupting a user's function that takes too long.

A function runs on the main thread if possible, because graders such as math-verify set signal handlers.
"""

import asyncio
import ctypes
import faulthandler
import logging
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from os import _exit
from types import FrameType
from typing import Any

log = logging.getLogger(__name__)

_SIGNAL = signal.SIGVTALRM  # SIGALRM is left for users' own time limits
_REPEAT_SECONDS = 0.1
_STUCK_SECONDS = 60.0

_before_exit: list[Callable[[], None]] = []


class TimedOut(BaseException):
    """Raised inside a function that ran out of time. It is not an `Exception`, so that retry loops do not catch it."""


def call_within(seconds: float, function: Callable[[], Any]) -> Any:
    """Returns the function's result or exception, or a `TimedOut` if it takes longer than `seconds`."""
    if threading.current_thread() is threading.main_thread():
        return _Alarm(seconds).call(function)
    future: Future[Any] = Future()
    thread = threading.Thread(target=lambda: future.set_result(outcome_of(function)), daemon=True)
    thread.start()
    if wait([future], seconds).done:
        return future.result()
    _interrupt_thread(thread)
    return TimedOut()


def await_within(limits: Sequence[float], awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    """Runs the awaitables concurrently, each with its own limit in seconds.

    Returns each one's result or exception, or a `TimedOut` if it took too long.
    """

    async def outcome(awaitable: Awaitable[Any]) -> Any:
        try:
            return await awaitable
        except BaseException as error:
            return error

    started = time.monotonic()
    loop, thread = _event_loop()
    futures = [asyncio.run_coroutine_threadsafe(outcome(awaitable), loop) for awaitable in awaitables]
    try:
        return [
            future.result() if wait([future], started + limit - time.monotonic()).done else TimedOut()
            for future, limit in zip(futures, limits, strict=True)
        ]
    finally:
        cancelled = [future for future in futures if future.cancel()]
        if cancelled and not _responds(loop):  # a coroutine blocks without awaiting
            _interrupt_thread(thread)
            if not _responds(loop):
                _event_loop.cache_clear()


def outcome_of(function: Callable[[], Any]) -> Any:
    """Returns the function's result, or the exception that it raised."""
    try:
        return function()
    except BaseException as error:
        return error


@contextmanager
def saving_if_stuck(save: Callable[[], None]) -> Iterator[None]:
    """If a reward hangs in native code that ignores interrupts, another thread calls `save` and ends the process."""
    _before_exit.append(save)
    try:
        yield
    finally:
        _before_exit.remove(save)


class _Alarm:
    """Raises `TimedOut` inside a call on the main thread, again and again until the call ends."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._finished = threading.Event()
        self._times_raised = 0

    def call(self, function: Callable[[], Any]) -> Any:
        handler = signal.signal(_SIGNAL, self._interrupt)
        tracer = sys.gettrace()
        ringer = threading.Thread(target=self._ring, daemon=True)
        ringer.start()
        # These two need no Python thread, and so also work on code that holds the interpreter's lock.
        signal.setitimer(signal.ITIMER_VIRTUAL, self._seconds, _REPEAT_SECONDS)
        faulthandler.dump_traceback_later(self._seconds + 2 * _STUCK_SECONDS, exit=True, file=2)
        try:
            outcome = self._run(function)
        except BaseException as error:
            outcome = error
        finally:
            self._finished.set()
            sys.settrace(tracer)
            faulthandler.cancel_dump_traceback_later()
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            ringer.join()
            signal.signal(_SIGNAL, handler or signal.SIG_IGN)  # by default, a late signal would end the process
        # If the function caught the interruption and went on, one of its scores is wrong, so the call still fails.
        return TimedOut() if self._times_raised and not isinstance(outcome, KeyboardInterrupt) else outcome

    def _run(self, function: Callable[[], Any]) -> Any:
        """Calls the function. This frame marks where on the stack the user's code begins."""
        return function()

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        frames = []
        while frame and frame.f_code is not self._run.__code__:
            frames.append(frame)
            frame = frame.f_back
        if frame is None or time.monotonic() < self._deadline:
            return
        if self._times_raised:
            # A bare `except:` swallowed the last one. A tracer raises again from inside that clause.
            sys.settrace(lambda *_: None)
            for users_frame in frames:
                users_frame.f_trace = _raise_on_next_line
        self._times_raised += 1
        raise TimedOut

    def _ring(self) -> None:
        pause = self._seconds
        while not self._finished.wait(pause):
            if time.monotonic() > self._deadline + _STUCK_SECONDS:
                self._give_up()
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
            pause = _REPEAT_SECONDS

    def _give_up(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        try:
            log.error(
                "error: A reward has run for over %g s (run.reward_timeout_seconds), in code that cannot be "
                "interrupted. Raise that limit, or run the code in a subprocess.",
                self._seconds,
            )
            for save in _before_exit:
                save()
        finally:
            _exit(1)


def _raise_on_next_line(_: FrameType, event: str, __: Any) -> Any:
    if event == "line":
        raise TimedOut
    return _raise_on_next_line


def _interrupt_thread(thread: threading.Thread) -> None:
    """Raises `TimedOut` in the thread, which ends a busy loop. A blocked thread stays blocked, but uses no CPU."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimedOut))


def _responds(loop: asyncio.AbstractEventLoop) -> bool:
    answered = threading.Event()
    loop.call_soon_threadsafe(answered.set)
    return answered.wait(0.5)


@cache
def _event_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """Returns the one loop for all calls, because a user's client stays bound to the loop that first used it."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while not loop.is_closed():
            with suppress(BaseException):  # asyncio ends the loop when a task calls sys.exit()
                loop.run_forever()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return loop, thread
