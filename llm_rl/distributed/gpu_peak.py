"""The peak GPU memory that this process has held in tensors.

When vLLM sleeps, it unmaps its tensors' memory without telling torch, so torch's own count is then too high.
"""

import torch

_earlier_peak = 0
_unmapped = 0


def peak_bytes(device: torch.device) -> int:
    """Returns the peak so far, without memory that was unmapped at the time."""
    return max(_earlier_peak, torch.cuda.max_memory_allocated(device) - _unmapped)


def set_unmapped(device: torch.device, size: int) -> None:
    """Records that, from now on, `size` of the bytes that torch counts are unmapped."""
    global _earlier_peak, _unmapped
    _earlier_peak = peak_bytes(device)
    _unmapped = size
    torch.cuda.reset_peak_memory_stats(device)
