"""The most GPU memory that this process has held in tensors.

When vLLM sleeps, it unmaps its tensors' memory without torch's knowledge, and torch goes on counting them.
"""

import torch

_earlier_peak = 0
_unmapped = 0


def peak_bytes(device: torch.device) -> int:
    return max(_earlier_peak, torch.cuda.max_memory_allocated(device) - _unmapped)


def set_unmapped(device: torch.device, size: int) -> None:
    """From now on, `size` of the bytes that torch counts take no memory."""
    global _earlier_peak, _unmapped
    _earlier_peak = peak_bytes(device)
    _unmapped = size
    torch.cuda.reset_peak_memory_stats(device)
