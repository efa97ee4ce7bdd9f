"""Attention over short sequences as plain matrix products. On a CPU, torch's fused kernel takes over twice as long."""

from typing import Any

import torch
from torch import Tensor

# The weights are kept for the backward pass, so memory grows with the square of the length.
MAX_KEYS = 1024
_CHUNK_SCORES = 1 << 19  # stays in the cache


def short_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    """States are [batch, heads, tokens, head size], and `bias` is [queries, keys]."""
    batch, heads, _, size = key.shape
    # Query heads that share a key head act as further queries of it.
    states = (each.reshape(batch * heads, -1, size) for each in (query, key, value))
    bias = bias.float().repeat(query.shape[1] // heads, 1)
    return _ShortAttention.apply(*states, bias, scale).view(query.shape)


def _chunks(weights: Tensor) -> list[slice]:
    step = max(2, _CHUNK_SCORES // weights[0].numel())
    return [slice(start, start + step) for start in range(0, len(weights), step)]


class _ShortAttention(torch.autograd.Function):
    """Scores and their softmax are in fp32, as in fused kernels: some models' scores are too large for bf16."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
        weights = query.new_empty(len(query), *bias.shape)
        for part in _chunks(weights):
            weights[part] = torch.baddbmm(bias, query[part].float(), key[part].float().mT, alpha=scale).softmax(-1)
        ctx.save_for_backward(query, key, value, weights)
        ctx.scale = scale
        return weights @ value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, weights = ctx.saved_tensors
        scores_grad = torch._softmax_backward_data(grad @ value.mT, weights, -1, weights.dtype)
        return (
            (scores_grad @ key).mul_(ctx.scale),
            (scores_grad.mT @ query).mul_(ctx.scale),
            weights.mT @ grad,
            None,
            None,
        )
