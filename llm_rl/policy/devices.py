"""Which kernels a device can run, and copying Python lists to it."""

import importlib.util
import logging
import os
import shutil
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

log = logging.getLogger(__name__)


@cache
def has_flash_attention(device: torch.device) -> bool:
    """Returns whether the device is an Ampere or newer GPU."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def has_triton(device: torch.device) -> bool:
    """Returns whether the Triton kernels can run on the device. If a GPU cannot, it logs the reason once."""
    return device.type == "cuda" and _triton_runs(has_flash_attention(device))


@cache
def _triton_runs(is_ampere_or_newer: bool) -> bool:
    """Returns whether Triton can launch kernels. It comes with torch's CUDA build, but it needs a C compiler."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not is_ampere_or_newer:
        obstacle = "they need an Ampere or newer GPU"
    elif not any(map(shutil.which, compilers)):
        obstacle = f"there is no C compiler ({' or '.join(compilers)}). Install one, or set CC to its path"
    elif importlib.util.find_spec("triton") is None:
        obstacle = "the triton package is not installed"
    else:
        return True
    log.warning("Running without the Triton kernels, which is slower and takes more memory: %s.", obstacle)
    return False


def to_device(values: Sequence[Any], device: torch.device) -> Tensor:
    """Returns `values` as a tensor on `device`, with floats in fp32.

    `torch.tensor` would do the same, but it reads a long list more slowly and waits for all queued GPU work.
    """
    tensor = torch.from_numpy(np.array(values))
    if tensor.is_floating_point():
        tensor = tensor.float()
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
