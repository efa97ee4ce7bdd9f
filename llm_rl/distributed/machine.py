"""Facts about this machine that torch does not give: GPUs that it cannot use, and memory that is taken or capped."""

import gc
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from llm_rl.errors import InputError, briefly

_NO_VISIBLE_GPUS = ("", "-1", "NoDevFiles")  # the last is Slurm's, for a job that asked for none
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def uses_gpu() -> bool:
    """Whether to run on a GPU. Raises InputError if torch cannot use the one present, unless the CPU was asked for."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        return False
    if torch.cuda.is_available():
        return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_VISIBLE_GPUS or not _has_nvidia_gpu():
        return False
    raise InputError(
        f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it: {_cuda_failure()}\n"
        "Update the driver (CUDA 13 needs 580 or newer), or install a build of torch for the CUDA version that "
        "nvidia-smi shows. To run on the CPU, set ACCELERATE_USE_CPU=true."
    )


def _has_nvidia_gpu() -> bool:
    if torch.cuda.device_count():  # a CUDA build counts them even with a driver that is too old for it
        return True
    if program := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.TimeoutExpired):
            listing = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=30).stdout
            # The mismatch comes after a driver update, until the machine restarts.
            return "GPU 0:" in listing or "version mismatch" in listing
    return False


def _cuda_failure() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return briefly(error)
    return "it finds no device"


def gpu_bytes_in_use(device: torch.device) -> int:
    """Returns the bytes that all processes hold on the GPU, including this one."""
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def host_memory_bytes() -> int:
    """Returns the machine's memory, or the container's limit if that is lower: Linux kills a process above it."""
    sizes = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # without a limit it holds "max"
            sizes.append(int(path.read_text()))
    return min(sizes)
