"""Faster linear layers for decoding on a CPU.

A matrix product with few rows spends a third of its time reordering the weights, so they are reordered only once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 64


def can_prepack(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether oneDNN can prepack weights of this dtype on this device."""
    is_available = device.type == "cpu" and dtype == torch.bfloat16 and torch.backends.mkldnn.is_available()
    return is_available and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@contextmanager
def prepacked(model: nn.Module) -> Iterator[None]:
    """Inside this block, the linear layers use copies of their weights in oneDNN's layout, and have no gradient."""
    layers = [m for m in model.modules() if type(m) is nn.Linear and can_prepack(m.weight.device, m.weight.dtype)]
    try:
        for layer in layers:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)
            layer.forward = partial(_linear, weight, layer.bias)  # type: ignore[method-assign]
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _linear(weight: Tensor, bias: Tensor | None, hidden: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")
