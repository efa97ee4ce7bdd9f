"""Ending a rank whose peers or launcher are gone, which would otherwise wait for ever."""

import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from llm_rl.errors import TrainingError, briefly
from llm_rl.ranks import Ranks

_RESUME = "The same command resumes from the newest checkpoint."
_BROKEN_CONNECTION = re.compile(r"gloo.*(closed by peer|reset by peer|Broken pipe|Read error)|NCCL error", re.DOTALL)


@contextmanager
def watching_ranks(ranks: Ranks, patience: float) -> Iterator[None]:
    if not ranks.launched:
        yield
        return
    ranks.gather(None)  # a rank that is still reading its data is not silent
    watchdog = _Watchdog(ranks, patience)
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, TrainingError) or not _BROKEN_CONNECTION.search(str(error)):
            raise
        raise TrainingError(f"Rank {ranks.rank} lost another rank: {briefly(error)}\n{_RESUME}") from error
    finally:
        watchdog.stop()


class _Watchdog:
    """Every rank counts up in the launcher's store. One thread reads the counts, and can block; another judges."""

    def __init__(self, ranks: Ranks, patience: float) -> None:
        self._ranks, self._patience, self._stopped = ranks, patience, threading.Event()
        self._heard = [time.monotonic()] * ranks.size
        self._threads = [threading.Thread(target=target, daemon=True) for target in (self._exchange, self._judge)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(timeout=1)

    def _exchange(self) -> None:
        counts = [0] * self._ranks.size
        with suppress(RuntimeError):  # without the store, all ranks fall silent
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = dist.TCPStore(address, port, timeout=timedelta(seconds=self._patience))
            while not self._stopped.wait(self._patience / 10):
                for rank, before in enumerate(counts):
                    counts[rank] = store.add(f"llm-rl/alive/{rank}", int(rank == self._ranks.rank))
                    if counts[rank] != before:
                        self._heard[rank] = time.monotonic()

    def _judge(self) -> None:
        launcher = os.getppid()
        while not self._stopped.wait(0.5):
            if os.getppid() != launcher:
                launcher = os.getppid()
                os.kill(os.getpid(), signal.SIGTERM)
            others = (rank for rank in range(self._ranks.size) if rank != self._ranks.rank)
            if silent := [rank for rank in others if time.monotonic() - self._heard[rank] > self._patience]:
                message = f"Rank {silent[0]} has been silent for {self._patience:g} s (run.patience_seconds)."
                with suppress(OSError):
                    print(f"error: {message} {_RESUME}", file=sys.stderr, flush=True)
                os._exit(1)  # the main thread is stuck in a collective, where no exception reaches it
