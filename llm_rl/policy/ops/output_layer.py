"""Computes chosen tokens' log-probabilities from hidden states, without ever holding the full logits.

The vocabulary is processed in slices, called tiles. The backward pass computes each tile's logits again.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from llm_rl.policy.devices import has_triton

# The number of logits in a tile. On a CPU a tile should fit in the cache, and on a GPU it should keep all cores busy.
TILE_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 27}

AddRows = Callable[[slice, Tensor], None]


class OutputLayer(nn.Module):
    """The tiled output layer. It owns the weight, so ZeRO-3 gathers it once for all tiles of a pass."""

    def __init__(self, weight: nn.Parameter, softcap: float | None) -> None:
        super().__init__()
        self.weight = weight
        self.softcap = softcap
        self.add_to_gradient: AddRows | None = None
        """If set, this is called with each tile of the weight's gradient, and autograd gets no gradient for it."""

    def forward(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Takes [tokens, hidden size] states and [tokens] ids, and returns their fp32 log-probabilities, [tokens]."""
        return _TiledLogProbs.apply(hidden, self.weight, targets, temperature, self.softcap, self.add_to_gradient)


def capped_logits(products: Tensor, softcap: float | None) -> Tensor:
    """Returns fp32 logits, soft-capped with tanh if `softcap` is set. It may overwrite `products`."""
    logits = products.float()
    return logits.div_(softcap).tanh_().mul_(softcap) if softcap else logits


def _tile_width(weight: Tensor, tokens: int) -> int:
    return min(max(128, TILE_ELEMENTS[weight.device.type] // tokens // 128 * 128), len(weight))


def _tiles(hidden: Tensor, weight: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields each tile's slice of the vocabulary, its raw logits, and the targets' columns, which may lie outside it.

    Tiling the vocabulary instead of the tokens writes each row of the weight's gradient only once. All tiles share one
    buffer: malloc would return a freed one to the system, and the page faults on the next can take as long as the
    matrix product.
    """
    width = _tile_width(weight, len(hidden))
    memory = hidden.new_empty(len(hidden) * width)
    for start in range(0, len(weight), width):
        tile = slice(start, start + width)
        products = memory[: len(hidden) * len(weight[tile])].view(len(hidden), -1)
        yield tile, torch.mm(hidden, weight[tile].T, out=products), targets[:, None] - start


class _TorchSteps:
    """The work on one tile, for devices without Triton. `kernels.py` has the same two functions."""

    def __init__(self, hidden: Tensor, weight: Tensor) -> None:
        self._memory = hidden.new_empty(len(hidden) * _tile_width(weight, len(hidden)), dtype=torch.float32)

    def fold_tile(
        self, products: Tensor, columns: Tensor, chosen: Tensor, normaliser: Tensor, temperature: float,
        softcap: float | None,
    ) -> None:  # fmt: skip
        """Updates `chosen`, the targets' logits, and `normaliser`, the log of the softmax's denominator, in place."""
        logits = self._logits(products, softcap)
        nearest = columns.clamp(0, products.shape[1] - 1)
        if temperature != 1:
            logits /= temperature
        torch.where(nearest == columns, logits.gather(1, nearest), chosen, out=chosen)
        peak = logits.amax(1, keepdim=True)
        torch.logaddexp(normaliser, logits.sub_(peak).exp_().sum(1, keepdim=True).log() + peak, out=normaliser)

    def tile_gradient(
        self, products: Tensor, columns: Tensor, scale: Tensor, normaliser: Tensor, temperature: float,
        softcap: float | None,
    ) -> Tensor:  # fmt: skip
        """Overwrites `products` with their gradient, and returns them."""
        logits = self._logits(products, softcap)
        nearest = columns.clamp(0, products.shape[1] - 1)
        slope = (1 - (logits / softcap) ** 2) * scale if softcap else scale
        if temperature != 1:
            logits /= temperature
        probabilities = logits.sub_(normaliser).exp_()
        return products.copy_(probabilities.scatter_add_(1, nearest, -(nearest == columns).float()).mul_(slope))

    def _logits(self, products: Tensor, softcap: float | None) -> Tensor:
        return capped_logits(self._memory[: products.numel()].view_as(products).copy_(products), softcap)


def _tile_steps(hidden: Tensor, weight: Tensor) -> Any:
    if not has_triton(hidden.device):
        return _TorchSteps(hidden, weight)
    from llm_rl.policy.ops import kernels

    return kernels


class _TiledLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, softcap: float | None,
        add_to_gradient: AddRows | None,
    ) -> Tensor:  # fmt: skip
        fold = _tile_steps(hidden, weight).fold_tile
        chosen = hidden.new_zeros((len(hidden), 1), dtype=torch.float32)
        normaliser = torch.full_like(chosen, -torch.inf)
        for _, products, columns in _tiles(hidden, weight, targets):
            fold(products, columns, chosen, normaliser, temperature, softcap)
        ctx.save_for_backward(hidden, weight, targets, normaliser)
        ctx.settings = temperature, softcap, add_to_gradient
        return (chosen - normaliser)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None, None]:
        hidden, weight, targets, normaliser = ctx.saved_tensors
        temperature, softcap, add_to_gradient = ctx.settings
        gradient = _tile_steps(hidden, weight).tile_gradient
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] and not add_to_gradient else None
        scale = grad[:, None] / -temperature
        for tile, products, columns in _tiles(hidden, weight, targets):
            logits_grad = gradient(products, columns, scale, normaliser, temperature, softcap)
            hidden_grad += logits_grad @ weight[tile]
            if add_to_gradient:
                add_to_gradient(tile, logits_grad.T @ hidden)
            elif weight_grad is not None:
                torch.mm(logits_grad.T, hidden, out=weight_grad[tile])
        return hidden_grad.to(hidden.dtype), weight_grad, None, None, None, None
