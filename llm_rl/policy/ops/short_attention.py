"""Attention over short sequences as plain matrix products. On a CPU, torch's fused kernel takes over twice as long."""

from typing import Any

import torch
from torch import Tensor

# The attention weights are kept for the backward pass, so memory grows with the square of the length.
MAX_KEYS = 1024
# The number of scores to compute at once, so that they stay in the CPU's cache.
_FORWARD_SCORES, _BACKWARD_SCORES = 1 << 19, 1 << 21


def short_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Returns attention's output. States are [batch, heads, tokens, head size], and `bias` is [queries, keys]."""
    batch, heads, _, size = key.shape
    # Query heads that share a key head are treated as extra queries of that one head.
    states = (each.reshape(batch * heads, -1, size) for each in (query, key, value))
    bias = bias.float().repeat(query.shape[1] // heads, 1)
    return _ShortAttention.apply(*states, bias, scale).view(query.shape)


def _chunks(weights: Tensor, scores: int) -> list[slice]:
    step = max(2, scores // weights[0].numel() // 2 * 2)
    return [slice(start, start + step) for start in range(0, len(weights), step)]


class _ShortAttention(torch.autograd.Function):
    """Scores and their softmax are in fp32, as in fused kernels: some models' scores are too large for bf16."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
        weights = query.new_empty(len(query), *bias.shape)
        for part in _chunks(weights, _FORWARD_SCORES):
            weights[part] = torch.baddbmm(bias, query[part].float(), key[part].float().mT, alpha=scale).softmax(-1)
        ctx.save_for_backward(query, key, value, weights)
        ctx.scale = scale
        return weights @ value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, weights = ctx.saved_tensors
        query_grad, key_grad, value_grad = (states.new_empty(states.shape) for states in (query, key, value))
        for part in _chunks(weights, _BACKWARD_SCORES):
            scores_grad = torch._softmax_backward_data(grad[part] @ value[part].mT, weights[part], -1, weights.dtype)
            torch.bmm(scores_grad, key[part], out=query_grad[part])
            torch.bmm(scores_grad.mT, query[part], out=key_grad[part])
            torch.bmm(weights[part].mT, grad[part], out=value_grad[part])
        return query_grad.mul_(ctx.scale), key_grad.mul_(ctx.scale), value_grad, None, None
