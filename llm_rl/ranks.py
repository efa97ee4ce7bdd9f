"""The processes of a run, as `accelerate launch` or `torchrun` describes them in the environment."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from llm_rl.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    on_this_machine: int = 1
    launched: bool = False

    @classmethod
    def join(cls) -> "Ranks":
        device = torch.device("cpu")
        if torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() != "true":
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            if device.index >= (count := torch.cuda.device_count()):
                raise InputError(f"There are more ranks than this machine's {count} GPUs. Lower --num_processes.")
            torch.cuda.set_device(device)
        if "WORLD_SIZE" not in os.environ or "RANK" not in os.environ:
            return cls(device)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return cls(device, dist.get_rank(), dist.get_world_size(), on_this_machine, launched=True)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def memory_bytes(self) -> int:
        """The device memory that is this rank's to use."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total // self.on_this_machine

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs `action` on the main rank. Every rank gets its result, or its `InputError`."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = action()
            except InputError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def share_of(self, items: list[T]) -> list[T]:
        return items[self.rank :: self.size]

    def rejoin(self, share: list[T]) -> list[T]:
        """Undoes `share_of`: every rank's items, in their first order."""
        shares = self.gather(share)
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]
