"""Running one measurement at a time, each in a process of its own."""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from typing import TypeVar

T = TypeVar("T")


def _quietly(work: Callable[[], T]) -> T:
    with redirect_stdout(sys.stderr):
        return work()


def in_fresh_process(work: Callable[[], T]) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_quietly, work).result()
