"""Running one measurement at a time, with nothing left over from the one before."""

import gc
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from typing import Protocol, TypeVar

T = TypeVar("T")

_LEFTOVER_BYTES = 1 << 28  # cuBLAS keeps its workspaces


class Isolate(Protocol):
    def __call__(self, work: Callable[[], T]) -> T: ...


def _quietly(work: Callable[[], T]) -> T:
    with redirect_stdout(sys.stderr):
        return work()


def in_fresh_process(work: Callable[[], T]) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_quietly, work).result()


def on_emptied_gpu(work: Callable[[], T]) -> T:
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
