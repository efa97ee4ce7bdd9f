"""Triton kernels for the steps between matrix products. Each reads and writes its tensors once, and computes in fp32.

Import this module only if `has_triton` is true. No kernel has to be compiled again for a new number of tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GATE_BLOCK = 2048
_LOGITS_BLOCK = 2048


@triton.jit
def capped(values: tl.tensor, softcap: tl.constexpr) -> tl.tensor:
    if softcap is not None:
        values = (2 * tl.sigmoid(values * (2 / softcap)) - 1) * softcap  # tanh
    return values


@triton.jit
def _gate(gates: tl.tensor, ups: tl.tensor, products: tl.tensor, count: tl.tensor, block: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = at < count
    gate, up = tl.load(gates + at, inside).to(tl.float32), tl.load(ups + at, inside).to(tl.float32)
    tl.store(products + at, gate * tl.sigmoid(gate) * up, inside)


def gate_product(gate: Tensor, up: Tensor) -> Tensor:
    """Returns silu(gate) * up."""
    product = torch.empty_like(gate)
    _gate[(triton.cdiv(gate.numel(), _GATE_BLOCK),)](gate, up, product, gate.numel(), _GATE_BLOCK)
    return product


@triton.jit
def _gate_backward(
    gates: tl.tensor, ups: tl.tensor, grads: tl.tensor, gate_grads: tl.tensor, up_grads: tl.tensor, products: tl.tensor,
    count: tl.tensor, block: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = at < count
    gate, up = tl.load(gates + at, inside).to(tl.float32), tl.load(ups + at, inside).to(tl.float32)
    grad, sigmoid = tl.load(grads + at, inside).to(tl.float32), tl.sigmoid(gate)
    tl.store(gate_grads + at, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    tl.store(up_grads + at, grad * gate * sigmoid, inside)
    if products is not None:
        tl.store(products + at, gate * sigmoid * up, inside)


def gate_gradients(gate: Tensor, up: Tensor, grad: Tensor, product: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `gate` and `up`. If `product` is given, it also recomputes the product into it."""
    gate_grad, up_grad = torch.empty_like(gate), torch.empty_like(up)
    grid = (triton.cdiv(gate.numel(), _GATE_BLOCK),)
    _gate_backward[grid](gate, up, grad, gate_grad, up_grad, product, gate.numel(), _GATE_BLOCK)
    return gate_grad, up_grad


@triton.jit
def _rotate_heads(
    source: tl.tensor, target: tl.tensor, cos: tl.tensor, sin: tl.tensor, heads: tl.constexpr, half: tl.constexpr,
) -> None:  # fmt: skip
    head, column = tl.arange(0, triton.next_power_of_2(heads))[:, None], tl.arange(0, cos.shape[1])[None, :]
    at = (tl.program_id(0).to(tl.int64) * heads + head) * (2 * half) + column
    inside = (head < heads) & (column < half)
    first, second = tl.load(source + at, inside).to(tl.float32), tl.load(source + at + half, inside).to(tl.float32)
    tl.store(target + at, first * cos - second * sin, inside)
    tl.store(target + at + half, second * cos + first * sin, inside)


@triton.jit
def _rotate(
    query: tl.tensor, key: tl.tensor, new_query: tl.tensor, new_key: tl.tensor, cosines: tl.tensor, sines: tl.tensor,
    sign: tl.constexpr, heads: tl.constexpr, key_heads: tl.constexpr, half: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, triton.next_power_of_2(half))[None, :]
    at = tl.program_id(0).to(tl.int64) * (2 * half) + column
    cos = tl.load(cosines + at, column < half).to(tl.float32)
    sin = tl.load(sines + at, column < half).to(tl.float32) * sign
    _rotate_heads(query, new_query, cos, sin, heads, half)
    _rotate_heads(key, new_key, cos, sin, key_heads, half)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """Returns the query and key with the rotary embedding applied. A `sign` of -1 rotates back, for gradients.

    States are [batch, heads, tokens, head size]. Angles are [batch, tokens, head size], with two equal halves.
    """
    query, key = query.transpose(1, 2).contiguous(), key.transpose(1, 2).contiguous()
    batch, tokens, heads, size = query.shape
    if cos.shape != (batch, tokens, size):
        raise RuntimeError(f"Rotary angles of shape {tuple(cos.shape)} do not cover heads of size {size}.")
    new_query, new_key = torch.empty_like(query), torch.empty_like(key)
    angles = cos.contiguous(), sin.contiguous()
    _rotate[(batch * tokens,)](query, key, new_query, new_key, *angles, sign, heads, key.shape[2], size // 2)
    return new_query.transpose(1, 2), new_key.transpose(1, 2)


@triton.jit
def _fold_tile(
    products: tl.tensor, columns: tl.tensor, chosen: tl.tensor, normalisers: tl.tensor, width: tl.tensor,
    temperature: tl.tensor, softcap: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    products += row * width
    peak, total = tl.load(normalisers + row), 1.0
    for start in range(0, width, block):
        at = start + tl.arange(0, block)
        logits = capped(tl.load(products + at, at < width).to(tl.float32), softcap) * (1 / temperature)
        logits = tl.where(at < width, logits, -float("inf"))
        higher = tl.maximum(peak, tl.max(logits))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher))
        peak = higher
    tl.store(normalisers + row, peak + tl.log(total))
    column = tl.load(columns + row)
    if (column >= 0) & (column < width):
        tl.store(chosen + row, capped(tl.load(products + column).to(tl.float32), softcap) * (1 / temperature))


def fold_tile(
    products: Tensor, columns: Tensor, chosen: Tensor, normaliser: Tensor, temperature: float, softcap: float | None
) -> None:
    """Updates `chosen` and `normaliser` in place with one tile of logits. `output_layer.py` has the torch version."""
    rows, width = products.shape
    _fold_tile[(rows,)](products, columns, chosen, normaliser, width, float(temperature), softcap, _LOGITS_BLOCK)


@triton.jit
def _tile_gradient(
    products: tl.tensor, columns: tl.tensor, scales: tl.tensor, normalisers: tl.tensor, width: tl.tensor,
    temperature: tl.tensor, softcap: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    products += row * width + at
    logits = capped(tl.load(products, at < width).to(tl.float32), softcap)
    probabilities = tl.exp(logits * (1 / temperature) - tl.load(normalisers + row))
    grad = (probabilities - (at == tl.load(columns + row)).to(tl.float32)) * tl.load(scales + row)
    if softcap is not None:
        grad *= 1 - (logits / softcap) * (logits / softcap)
    tl.store(products, grad, at < width)


def tile_gradient(
    products: Tensor, columns: Tensor, scale: Tensor, normaliser: Tensor, temperature: float, softcap: float | None
) -> Tensor:
    """Overwrites `products` with their gradient, and returns them. `output_layer.py` has the torch version."""
    rows, width = products.shape
    grid = rows, triton.cdiv(width, _LOGITS_BLOCK)
    _tile_gradient[grid](products, columns, scale, normaliser, width, float(temperature), softcap, _LOGITS_BLOCK)
    return products
