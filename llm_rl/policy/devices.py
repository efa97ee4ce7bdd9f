"""What a device can run, and how Python's numbers get onto it."""

import importlib.util
import os
import shutil
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor


@cache
def has_flash_attention(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def has_triton(device: torch.device) -> bool:
    """Triton comes with torch's CUDA build, but needs a C compiler to launch anything."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return has_flash_attention(device) and bool(compiler and importlib.util.find_spec("triton"))


def to_device(values: Sequence[Any], device: torch.device) -> Tensor:
    """As `torch.tensor`, which reads a long list more slowly and waits for all work that a GPU has queued."""
    tensor = torch.from_numpy(np.array(values))
    if tensor.is_floating_point():
        tensor = tensor.float()
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
