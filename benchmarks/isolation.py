"""Ways to run measurements one at a time, so that none is affected by another."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from multiprocessing.connection import Connection
from typing import Protocol

EndTurn = Callable[[], None]
"""Pauses the caller until every other side has had its turn."""

_LEFTOVER_BYTES = 1 << 28  # cuBLAS never frees its workspaces, so this much may stay allocated


class Isolate(Protocol):
    """Runs `work` with nothing left over from earlier measurements, and returns its result."""

    def __call__[T](self, work: Callable[[], T]) -> T: ...


def _quietly[T](work: Callable[[], T]) -> T:
    with redirect_stdout(sys.stderr):
        return work()


def in_fresh_process[T](work: Callable[[], T]) -> T:
    """Runs `work` in a new process, and returns its result. What it prints goes to standard error."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_quietly, work).result()


def in_turns[T](*sides: Callable[[EndTurn], T]) -> list[T]:
    """Runs each side in its own process, only one at a time, and returns their results in order.

    A side runs until it calls the `EndTurn` that it was given. Taking turns exposes all sides to the same changes in
    the machine's speed.
    """
    context = multiprocessing.get_context("spawn")
    results = {}
    with ExitStack() as stack:
        pipes = {}
        for number, side in enumerate(sides):
            pipes[number], far_end = context.Pipe()
            process = context.Process(target=_take_turns, args=(side, far_end))
            process.start()
            far_end.close()  # if the side dies, `recv` then raises instead of waiting forever
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes[number].recv()
        while pipes:
            for number, pipe in list(pipes.items()):
                pipe.send(None)
                if finished := pipe.recv():
                    results[number] = finished[0]
                    del pipes[number]
    return [results[number] for number in range(len(sides))]


def _take_turns[T](side: Callable[[EndTurn], T], pipe: Connection) -> None:
    """Runs in a side's process. It sends () at the end of each turn, and (result,) when it has finished."""

    def end_turn() -> None:
        pipe.send(())
        pipe.recv()

    os.dup2(2, 1)  # standard output is reserved for the benchmark's results
    end_turn()
    pipe.send((side(end_turn),))


def on_emptied_gpu[T](work: Callable[[], T]) -> T:
    """Runs `work` in this process after freeing the GPU's memory, and returns its result.

    A fresh process would spend longer on imports than a GPU does on its steps. Compiled kernels are kept for both
    sides.
    """
    import torch

    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        if (held := torch.cuda.memory_allocated()) > _LEFTOVER_BYTES:
            raise RuntimeError(
                f"An earlier measurement still holds {held:,} bytes, which would count against this one."
            )
    return _quietly(work)
