"""The processes of a run, as `accelerate launch` or `torchrun` describes them in the environment."""

import atexit
import os
import resource
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from llm_rl.distributed import gpu_peak
from llm_rl.distributed.machine import host_memory_bytes, uses_gpu
from llm_rl.distributed.sharding import Sharding
from llm_rl.errors import InputError, TrainingError

# Ranks may wait long for one that samples or saves. It is the watchdog that notices a dead one.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)
_SHARED_FAILURES = (InputError, TrainingError, KeyboardInterrupt)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    on_this_machine: int = 1
    launched: bool = False
    sharding: Sharding = field(default_factory=Sharding)
    assumed_memory: int = 0
    """Stands for the devices of another machine, in an estimate."""

    @classmethod
    def join(cls, shards: bool = True) -> "Ranks":
        device = default_device(int(os.environ.get("LOCAL_RANK", 0)))
        if device.type == "cuda":
            check_enough_gpus(device.index + 1)
            torch.cuda.set_device(device)
        if "WORLD_SIZE" not in os.environ or "RANK" not in os.environ:
            return cls(device)
        sharding = Sharding.from_environment(os.environ, int(os.environ["WORLD_SIZE"])) if shards else Sharding()
        sharding.check_installed()
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT)
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return cls(device, dist.get_rank(), dist.get_world_size(), on_this_machine, True, sharding)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def memory_bytes(self) -> int:
        """The device memory that is this rank's to use."""
        if self.assumed_memory:
            return self.assumed_memory
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return host_memory_bytes() // self.on_this_machine

    @property
    def peak_memory_bytes(self) -> int:
        """The most that this rank has held so far: in tensors on a GPU, and in all on a CPU."""
        if self.device.type == "cuda":
            return gpu_peak.peak_bytes(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """The main rank's tensor, on every rank's device. The others pass an empty one of its shape."""
        tensor = tensor.to(self.device)
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def on_each[T](self, action: Callable[[], T], *streams: Iterator[Any]) -> list[T]:
        """Every rank's result. If one fails in a way that users are told of, all raise that failure, and none hangs.

        `streams` are iterators that `action` may take from, in this order, and whose items take all ranks to make.
        Every rank finishes them.
        """
        outcome: Any
        try:
            outcome = action()
        except _SHARED_FAILURES as failure:
            outcome = failure
        for stream in streams:
            deque(stream, maxlen=0)
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, _SHARED_FAILURES):
                raise outcome
        return outcomes

    def on_main[T](self, action: Callable[[], T], *streams: Iterator[Any]) -> T:
        """As `on_each`, but only the main rank acts."""
        idle: Any = lambda: None  # noqa: E731
        return self.on_each(action if self.is_main else idle, *streams)[0]

    def divided[T](self, work: Callable[[list[Any]], list[T]], items: list[Any]) -> list[T]:
        """Each rank does `work` on a share of the items. All get every result, in the items' order."""
        shares = self.on_each(lambda: work(items[self.rank :: self.size]))
        return [shares[index % self.size][index // self.size] for index in range(len(items))]


def check_enough_gpus(ranks: int) -> None:
    if ranks > (count := torch.cuda.device_count()):
        raise InputError(f"There are more ranks than this machine's {count} GPUs. Lower --num_processes.")


def default_device(index: int = 0) -> torch.device:
    return torch.device("cuda", index) if uses_gpu() else torch.device("cpu")
