"""A background watch over launched ranks. It passes stop signals on, and exits if another rank has died."""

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
    """Runs the watchdog inside it, if a launcher started this process. Collective: call it on all ranks.

    The process exits if another rank is silent for `patience` seconds. A lost connection becomes a TrainingError.
    """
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
    """Each rank increments a heartbeat counter in the launcher's store.

    One thread writes and reads the counters. That can block, so a second thread checks the deadlines.
    """

    def __init__(self, rank: int, size: int, patience: float) -> None:
        self._rank = rank
        self._patience = patience
        self._launcher = os.getppid()
        self._prefix = f"llm-rl/{next(_calls)}"
        self._stopped = threading.Event()
        first_deadline = time.monotonic() + max(patience, _START_UP_SECONDS)
        self._deadlines = {other: first_deadline for other in range(size) if other != rank}
        self._threads = [threading.Thread(target=target, daemon=True) for target in (self._judge, self._exchange)]
        self._threads[0].start()
        import torch.distributed  # the import takes seconds, so `_judge` must already watch the launcher

        self._open_store = torch.distributed.TCPStore
        self._threads[1].start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(timeout=1)

    def _exchange(self) -> None:
        counts = dict.fromkeys(self._deadlines, 0)
        next_beat = 0.0
        stop_key = f"{self._prefix}/stop"
        with suppress(RuntimeError):  # if the store is gone, the deadlines pass and `_judge` exits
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
