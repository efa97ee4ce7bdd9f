"""Keeping launched ranks together outside collectives: passing signals on, and ending one that is left alone."""

import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from os import _exit  # by name, since `os._exit` is replaced while a reward runs

from llm_rl.distributed import interrupts
from llm_rl.errors import TrainingError, briefly

_RESUME = "The same command resumes from the newest checkpoint."
_BROKEN_CONNECTION = re.compile(r"gloo.*(closed by peer|reset by peer|Broken pipe|Read error)|NCCL error", re.DOTALL)
_TICK_SECONDS = 0.25
_START_UP_SECONDS = 300

_calls = count()  # a script may train several times under one launch


@contextmanager
def watching_ranks(patience: float) -> Iterator[None]:
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        yield
        return
    watchdog = _Watchdog(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), patience)
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, TrainingError) or not _BROKEN_CONNECTION.search(str(error)):
            raise
        raise TrainingError(f"Rank {os.environ['RANK']} lost another rank: {briefly(error)}\n{_RESUME}") from error
    finally:
        watchdog.stop()


class _Watchdog:
    """Every rank counts up in the launcher's store. One thread reads the counts, and can block; another judges."""

    def __init__(self, rank: int, size: int, patience: float) -> None:
        self._rank, self._patience, self._launcher = rank, patience, os.getppid()
        self._prefix, self._stopped = f"llm-rl/{next(_calls)}", threading.Event()
        first_deadline = time.monotonic() + max(patience, _START_UP_SECONDS)
        self._deadlines = {other: first_deadline for other in range(size) if other != rank}
        self._threads = [threading.Thread(target=target, daemon=True) for target in (self._judge, self._exchange)]
        self._threads[0].start()
        import torch.distributed  # it takes seconds, in which the launcher may already die

        self._open_store = torch.distributed.TCPStore
        self._threads[1].start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(timeout=1)

    def _exchange(self) -> None:
        counts, next_beat, stop_key = dict.fromkeys(self._deadlines, 0), 0.0, f"{self._prefix}/stop"
        with suppress(RuntimeError):  # without the store, all ranks fall silent
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = self._open_store(address, port, timeout=timedelta(seconds=max(self._patience, _START_UP_SECONDS)))
            while not self._stopped.wait(_TICK_SECONDS):
                if store.add(stop_key, bool(interrupts.pending())):
                    interrupts.request_stop()
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + self._patience / 10
                    store.add(f"{self._prefix}/{self._rank}", 1)
                    for rank, before in counts.items():
                        counts[rank] = store.add(f"{self._prefix}/{rank}", 0)
                        if counts[rank] != before:
                            self._deadlines[rank] = time.monotonic() + self._patience

    def _judge(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            if os.getppid() != self._launcher:
                self._launcher = os.getppid()
                os.kill(os.getpid(), signal.SIGTERM)
            for rank, deadline in self._deadlines.items():
                if time.monotonic() > deadline:
                    message = f"Rank {rank} has been silent for {self._patience:g} s (run.patience_seconds)."
                    with suppress(OSError):
                        print(f"error: {message} {_RESUME}", file=sys.stderr, flush=True)
                    _exit(1)  # the main thread is stuck in a collective, where no exception reaches it
