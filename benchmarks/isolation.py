"""Running one measurement at a time, with nothing left over from the one before."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from multiprocessing.connection import Connection
from typing import Protocol

Turn = Callable[[], None]

_LEFTOVER_BYTES = 1 << 28  # cuBLAS keeps its workspaces


class Isolate(Protocol):
    def __call__[T](self, work: Callable[[], T]) -> T: ...


def _quietly[T](work: Callable[[], T]) -> T:
    with redirect_stdout(sys.stderr):
        return work()


def in_fresh_process[T](work: Callable[[], T]) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_quietly, work).result()


def in_turns[T](*sides: Callable[[Turn], T]) -> list[T]:
    """Each side has a process of its own, and runs until it calls the function that it is given. Then the next runs."""
    context, results = multiprocessing.get_context("spawn"), {}
    with ExitStack() as stack:
        pipes = {}
        for number, side in enumerate(sides):
            pipes[number], far_end = context.Pipe()
            process = context.Process(target=_take_turns, args=(side, far_end))
            process.start()
            far_end.close()  # so that a side that dies ends the wait for it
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


def _take_turns[T](side: Callable[[Turn], T], pipe: Connection) -> None:
    def turn() -> None:
        pipe.send(())
        pipe.recv()

    os.dup2(2, 1)
    turn()
    pipe.send((side(turn),))


def on_emptied_gpu[T](work: Callable[[], T]) -> T:
    """Saves a fresh process's imports, which take longer than a GPU's steps. Kernels stay compiled for both sides."""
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
