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

# Ranks may have to wait a long time for one that samples or saves. The watchdog notices a dead rank much sooner.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)
_SHARED_FAILURES = (InputError, TrainingError, KeyboardInterrupt)


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks, and the collectives between them. A lone process is rank 0 of 1.

    rows = ranks.on_main(lambda: folder.read("metrics"))  # one rank reads, and all get the rows
    groups = ranks.divided(sampler.sample, requests)  # each samples a share, and all get every group
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    on_this_machine: int = 1
    """How many of the ranks run on this machine."""
    launched: bool = False
    """Whether a launcher started this process, so that there is a process group."""
    sharding: Sharding = field(default_factory=Sharding)
    assumed_memory: int = 0
    """If not 0, the bytes that an estimate assumes for the device, which may be another machine's."""

    @classmethod
    def join(cls, shards: bool = True) -> "Ranks":
        """Joins the launch's process group, if there is one. Collective: call it on all ranks.

        With `shards=False`, the launch's ZeRO settings are ignored.
        """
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
        """This rank's device memory. Ranks on a CPU divide the machine's memory equally."""
        if self.assumed_memory:
            return self.assumed_memory
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return host_memory_bytes() // self.on_this_machine

    @property
    def peak_memory_bytes(self) -> int:
        """This rank's peak so far: tensor memory on a GPU, and resident memory on a CPU."""
        if self.device.type == "cuda":
            return gpu_peak.peak_bytes(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def gather[T](self, value: T) -> list[T]:
        """Returns every rank's value, in rank order. Collective: call it on all ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the main rank's tensor, on this rank's device. Collective: call it on all ranks.

        The other ranks pass an empty tensor of the same shape.
        """
        tensor = tensor.to(self.device)
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def on_each[T](self, action: Callable[[], T], *streams: Iterator[Any]) -> list[T]:
        """Runs `action` and returns every rank's result. Collective: call it on all ranks.

        If it raises InputError, TrainingError or KeyboardInterrupt on one rank, all ranks raise that, so none hangs.

        `streams` are iterators that `action` may read, in this order, and whose items are made by collectives, such as
        ZeRO-3's gathered weights. Every rank then exhausts them, so that the ranks stay in step.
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
        """Like `on_each`, but only the main rank runs `action`, and all ranks get its result.

        Collective: call it on all ranks.
        """
        idle: Any = lambda: None  # noqa: E731
        return self.on_each(action if self.is_main else idle, *streams)[0]

    def divided[T](self, work: Callable[[list[Any]], list[T]], items: list[Any]) -> list[T]:
        """Runs `work` on this rank's share of the items. Collective: call it on all ranks.

        Returns the results of all ranks, in the items' order.
        """
        shares = self.on_each(lambda: work(items[self.rank :: self.size]))
        return [shares[index % self.size][index // self.size] for index in range(len(items))]


def check_enough_gpus(ranks: int) -> None:
    """Raises InputError if this machine has fewer GPUs than `ranks`."""
    if ranks > (count := torch.cuda.device_count()):
        raise InputError(f"There are more ranks than this machine's {count} GPUs. Lower --num_processes.")


def default_device(index: int = 0) -> torch.device:
    """Returns GPU `index` if the run uses GPUs, and otherwise the CPU."""
    return torch.device("cuda", index) if uses_gpu() else torch.device("cpu")
