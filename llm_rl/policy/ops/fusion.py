"""Faster, leaner versions of three parts of transformers' layers: the gated MLP, RMS norm and rotary embedding.

They replace the `forward` of one model's modules, and leave its classes, parameters and names as they are.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm_rl.policy.devices import has_triton

# Gemma is not listed: its norm scales by 1 + weight in fp32, which torch's fused norm cannot do.
_PLAIN_NORMS = {f"{family}RMSNorm" for family in ("Llama", "Mistral", "Mixtral", "Olmo2", "Qwen2", "Qwen3", "Qwen3Moe")}


def fuse(model: nn.Module) -> None:
    """Switches the model's modules to the faster versions, where there is one."""
    for module in model.modules():
        if stand_in := _stand_in(module):
            module.forward = partial(stand_in, module)  # a deep copy rebinds a partial, but not a closure


def unfuse(model: nn.Module) -> None:
    """Switches the model back to transformers' own code."""
    for module in filter(_stand_in, model.modules()):
        vars(module).pop("forward", None)


def _stand_in(module: Any) -> Callable[..., Any] | None:
    name = type(module).__name__
    if name.endswith("MLP") and getattr(getattr(module, "config", None), "hidden_act", None) == "silu":
        return _gated_mlp
    if name.endswith("RotaryEmbedding"):
        return _angles
    return _rms_norm if name in _PLAIN_NORMS else None


def _rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    if hidden.is_cuda:
        return F.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)
    return _Norm.apply(hidden, norm.weight, norm.variance_epsilon)


class _Norm(torch.autograd.Function):
    """RMS norm for CPUs, where torch has no fused one. It saves only its input; autograd saves three times as much."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        precise = hidden.to(torch.float32, copy=True)
        scale = (
            torch.linalg.vector_norm(precise, dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
        )
        ctx.save_for_backward(hidden, weight, scale)
        return precise.mul_(scale).to(hidden.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scale = ctx.saved_tensors
        normed = hidden * scale
        precise = grad.to(torch.float32, copy=True)
        products = precise * normed
        along_input = (products @ weight.float())[..., None] / -len(weight)
        hidden_grad = precise.mul_(weight).addcmul_(normed, along_input).mul_(scale).to(hidden.dtype)
        return hidden_grad, products.flatten(0, -2).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None, None


def _gated_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(hidden).contiguous(), mlp.up_proj(hidden).contiguous()
    down = mlp.down_proj
    # The projection can be fused only if it is a bare weight. With an adapter or ZeRO-3, its module has to be called.
    if torch.is_grad_enabled() and type(down) is nn.Linear and down.bias is None and not hasattr(down.weight, "ds_id"):
        return _Gate.apply(gate, up, down.weight)
    return down(_Gate.apply(gate, up, None))


class _Gate(torch.autograd.Function):
    """Computes silu(gate) * up, projected by `weight` if given. It saves two wide tensors where autograd saves four."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        product = _gate_steps(gate.device)[0](gate, up)
        return product if weight is None else F.linear(product, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        product_grad = grad.contiguous() if weight is None else grad @ weight
        product = product_grad if ctx.needs_input_grad[2] else None
        gate_grad, up_grad = _gate_steps(gate.device)[1](gate, up, product_grad, product)
        return gate_grad, up_grad, None if product is None else grad.flatten(0, -2).T @ product.flatten(0, -2)


def _gate_product(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def _gate_gradients(gate: Tensor, up: Tensor, grad: Tensor, product: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `gate` and `up`. It also recomputes `product`, which may share memory with `grad`."""
    activated = F.silu(gate)
    gradients = torch.ops.aten.silu_backward(grad * up, gate), grad * activated
    if product is not None:
        torch.mul(activated, up, out=product)
    return gradients


def _gate_steps(device: torch.device) -> tuple[Callable[..., Tensor], Callable[..., tuple[Tensor, Tensor]]]:
    """Returns the gate's forward and backward functions for this device."""
    if not has_triton(device):
        return _gate_product, _gate_gradients
    from llm_rl.policy.ops import kernels

    return kernels.gate_product, kernels.gate_gradients


def _angles(embedding: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Returns (None, (cos, sin)) in place of (cos, sin). The None tells `_intercept_rotation` to use the fused code."""
    angles = type(embedding).forward(embedding, hidden, *args, **kwargs)
    _intercept_rotation(type(embedding).__module__)
    return None, angles


@cache
def _intercept_rotation(source_file: str) -> None:
    """Wraps `apply_rotary_pos_emb` in a transformers module.

    All models of one class share that function, so the wrapper calls the original unless `_angles` made the angles.
    """
    source: Any = sys.modules[source_file]
    original = source.apply_rotary_pos_emb

    def rotate(q: Tensor, k: Tensor, cos: Tensor | None, sin: Any, *args: Any, **kwargs: Any) -> Any:
        return _Rotation.apply(q, k, *sin) if cos is None else original(q, k, cos, sin, *args, **kwargs)

    source.apply_rotary_pos_emb = rotate


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.angles = cos, sin
        return _rotate(query, key, cos, sin, sign=1)

    @staticmethod
    def backward(ctx: Any, query_grad: Tensor, key_grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        cos, sin = ctx.angles
        return *_rotate(query_grad, key_grad, cos, sin, sign=-1), None, None


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    if has_triton(query.device):
        from llm_rl.policy.ops import kernels

        return kernels.rotate(query, key, cos, sin, sign=sign)
    half = query.shape[-1] // 2
    cos, sin = cos[:, None], torch.cat([sin[..., :half] * -sign, sin[..., half:] * sign], -1)[:, None]

    def rotated(states: Tensor) -> Tensor:
        # The roll is done with tokens before heads, which is their order in memory.
        swapped = states.transpose(1, 2).roll(half, -1).transpose(1, 2)
        return (states * cos).addcmul_(swapped, sin).to(states.dtype)

    return rotated(query), rotated(key)
