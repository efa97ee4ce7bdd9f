"""Undoing the changes that a user's code makes to the process that it shares with the trainer."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch

from llm_rl.distributed.interrupts import STOP_SIGNALS

_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (os.getcwd, os.chdir),
    (sys.getrecursionlimit, sys.setrecursionlimit),
    (lambda: logging.root.manager.disable, logging.disable),
    (lambda: list(warnings.filters), partial(setattr, warnings, "filters")),
    (np.geterr, lambda modes: np.seterr(**modes)),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    *((partial(getattr, sys, name), partial(setattr, sys, name)) for name in ("stdin", "stdout", "stderr")),
    *((partial(signal.getsignal, number), partial(signal.signal, number)) for number in STOP_SIGNALS),
]


@contextmanager
def restoring_process_state() -> Iterator[None]:
    """Restores the working directory, torch's modes and the rest of `_SETTINGS` on exit.

    Inside it, `os._exit` raises SystemExit, so that a reward cannot end the trainer.
    """
    trainer = os.getpid()
    exit_now = os._exit
    had_alarm = signal.getitimer(signal.ITIMER_REAL)[0]

    def exit_gently(status: int) -> None:
        if os.getpid() != trainer:
            exit_now(status)
        raise SystemExit(status)

    with ExitStack() as undo:
        for read, write in _SETTINGS:
            undo.callback(_restore, read, write, read())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
        vars(os)["_exit"] = exit_gently
        try:
            yield
        finally:
            vars(os)["_exit"] = exit_now
            if os.getpid() != trainer:  # a forked child must not go on as a second trainer
                exit_now(1)
            if not had_alarm:
                signal.alarm(0)


def child_processes() -> set[psutil.Process]:
    """Returns all descendants of this process."""
    return set(psutil.Process().children(recursive=True))


def end_processes(processes: set[psutil.Process]) -> None:
    """Kills the processes, ignoring any that have already ended."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _restore(read: Callable[[], Any], write: Callable[[Any], Any], before: Any) -> None:
    try:
        is_unchanged = read() == before
    except FileNotFoundError:  # the working directory was a temporary one
        is_unchanged = False
    if not is_unchanged:
        write(before)
