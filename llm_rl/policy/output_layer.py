"""Log-probabilities of chosen tokens from hidden states, without ever holding the full logits."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from llm_rl.policy.devices import has_triton

# Logits held at once. On a CPU, a tile that stays in the cache; on a GPU, one that fills the device.
TILE_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 27}


class OutputLayer(nn.Module):
    """A module that owns the weight, so that ZeRO-3 gathers it once around all tiles, forward and backward."""

    def __init__(self, weight: nn.Parameter, softcap: float | None) -> None:
        super().__init__()
        self.weight, self.softcap = weight, softcap

    def forward(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """[tokens, hidden size] and [tokens] to fp32 [tokens]."""
        return _TiledLogProbs.apply(hidden, self.weight, targets, temperature, self.softcap)


def capped_logits(products: Tensor, softcap: float | None) -> Tensor:
    logits = products.float()
    return logits.div_(softcap).tanh_().mul_(softcap) if softcap else logits


def _tiles(weight: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Slices of the vocabulary, each with the targets' columns, which may lie outside it.

    Tiling the vocabulary, not the tokens, writes each row of the weight's gradient once.
    """
    width = max(128, TILE_ELEMENTS[weight.device.type] // len(targets) // 128 * 128)
    for start in range(0, len(weight), width):
        yield slice(start, start + width), targets[:, None] - start


def _fold_tile(
    products: Tensor, columns: Tensor, chosen: Tensor, normaliser: Tensor, temperature: float, softcap: float | None
) -> None:
    """Takes one tile into the targets' logits and the log of the softmax's denominator."""
    logits, nearest = capped_logits(products, softcap), columns.clamp(0, products.shape[1] - 1)
    if temperature != 1:
        logits /= temperature
    torch.where(nearest == columns, logits.gather(1, nearest), chosen, out=chosen)
    peak = logits.amax(1, keepdim=True)
    torch.logaddexp(normaliser, logits.sub_(peak).exp_().sum(1, keepdim=True).log() + peak, out=normaliser)


def _tile_gradient(
    products: Tensor, columns: Tensor, scale: Tensor, normaliser: Tensor, temperature: float, softcap: float | None
) -> Tensor:
    """The gradient of `products`, which it may overwrite."""
    logits, nearest = capped_logits(products, softcap), columns.clamp(0, products.shape[1] - 1)
    slope = (1 - (logits / softcap) ** 2) * scale if softcap else scale
    if temperature != 1:
        logits /= temperature
    probabilities = logits.sub_(normaliser).exp_()
    return probabilities.scatter_add_(1, nearest, -(nearest == columns).float()).mul_(slope).to(products.dtype)


def _tile_steps(device: torch.device) -> tuple[Callable[..., None], Callable[..., Tensor]]:
    if not has_triton(device):
        return _fold_tile, _tile_gradient
    from llm_rl.policy import kernels

    return kernels.fold_tile, kernels.tile_gradient


class _TiledLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, softcap: float | None
    ) -> Tensor:
        fold, _ = _tile_steps(hidden.device)
        chosen = hidden.new_zeros((len(hidden), 1), dtype=torch.float32)
        normaliser = torch.full_like(chosen, -torch.inf)
        for tile, columns in _tiles(weight, targets):
            fold(hidden @ weight[tile].T, columns, chosen, normaliser, temperature, softcap)
        ctx.save_for_backward(hidden, weight, targets, normaliser)
        ctx.settings = temperature, softcap
        return (chosen - normaliser)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden, weight, targets, normaliser = ctx.saved_tensors
        temperature, softcap = ctx.settings
        _, gradient = _tile_steps(hidden.device)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        scale = grad[:, None] / -temperature
        for tile, columns in _tiles(weight, targets):
            logits_grad = gradient(hidden @ weight[tile].T, columns, scale, normaliser, temperature, softcap)
            hidden_grad += logits_grad @ weight[tile]
            if weight_grad is not None:
                torch.mm(logits_grad.T, hidden, out=weight_grad[tile])
        return hidden_grad.to(hidden.dtype), weight_grad, None, None, None
