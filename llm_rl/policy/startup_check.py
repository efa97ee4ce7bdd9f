"""The start-up check: the fast and plain paths must give the same log-probabilities and gradients on a small batch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from llm_rl.records import Episode, Rollout

_LOGPROB_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.2}
_GRADIENT_TOLERANCE = {torch.float32: 0.02, torch.bfloat16: 0.5}  # a missing gradient is off by 1
# Two layers are enough, since all run the same code. More would cost memory: under ZeRO-3, a layer's weights stay
# gathered until its backward pass is done.
_DIFFERENTIATED_LAYERS = 2


@dataclass(frozen=True)
class Reading:
    """What one path computed on the check's batch."""

    logprobs: Tensor
    gradients: dict[str, Tensor]
    """For each linear layer, the gradient with respect to a factor of 1 that multiplies each of its output features.

    A weight's gradient would not exist for frozen or sharded weights. An activation's gradient would have different
    shapes for packed and padded batches.
    """


def take_reading(scorer: Any) -> Reading:
    """Runs the check's batch through `scorer`. Raises `RuntimeError` if a module has no backward pass.

    Under `torch.no_grad()`, as for a model that will only sample, the reading has no gradients. Under ZeRO-3 it is
    collective: call it on all ranks.
    """
    model = scorer.model
    inputs = scorer.prepare(_rollouts(model.config.vocab_size))
    if not torch.is_grad_enabled():
        return Reading(scorer(inputs, 1.0), {})
    # ZeRO-3 empties a parameter after its forward pass. A detached view keeps the values for the backward pass.
    keeping_weights = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with keeping_weights, _frozen(model), _with_factors(model) as factors:
        logprobs = scorer(inputs, 1.0)
        gradients = torch.autograd.grad(logprobs.sum(), list(factors.values()), materialize_grads=True)
    return Reading(logprobs.detach(), dict(zip(factors, gradients, strict=True)))


def disagreement(actual: Reading, expected: Reading, dtype: torch.dtype) -> str | None:
    """Returns a phrase that says how the readings differ, or None if rounding in `dtype` explains the difference."""
    difference = (actual.logprobs - expected.logprobs).abs().mean().item()
    if not difference <= _LOGPROB_TOLERANCE[dtype]:  # written so that NaN fails too
        return f"differs from its ordinary forward pass by {difference:.2g} nats a token"
    for name, gradient in actual.gradients.items():  # a fused layer does not call all of its modules
        error = (gradient - expected.gradients[name]).norm()
        size = expected.gradients[name].norm()
        if not error <= _GRADIENT_TOLERANCE[dtype] * size:
            return f"differs from its ordinary backward pass by {error / size:.0%} in the gradient at {name}"
    return None


def _rollouts(vocabulary: int) -> list[Rollout]:
    tokens = torch.randint(vocabulary, (64,), generator=torch.Generator().manual_seed(0)).tolist()
    return [
        Rollout(tuple(prompt), Episode(completion, [], "end_token"), [])
        for prompt in (tokens[:12], tokens[12:17])
        for completion in (tokens[20:40], tokens[40:47])
    ]


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        yield


@contextmanager
def _with_factors(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Multiplies each linear output in the last layers by a factor of 1. The dict fills in during a forward pass."""
    factors: dict[str, Tensor] = {}

    def scale(name: str, _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        ones = output.new_ones(output.shape[-1], dtype=torch.float32, requires_grad=True)
        return (output * factors.setdefault(name, ones)).to(output.dtype)

    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, GradientCheckpointingLayer)]
    with ExitStack() as hooks:
        for prefix, layer in layers[-_DIFFERENTIATED_LAYERS:]:
            for name, module in layer.named_modules(prefix=prefix):
                hooks.enter_context(module.register_forward_hook(partial(_require_backward_pass, name)))
                if isinstance(module, nn.Linear | Conv1D) and ".lora_" not in name:
                    hooks.enter_context(module.register_forward_hook(partial(scale, name)))
        yield factors


def _require_backward_pass(name: str, _module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
    """Raises if a module cuts the autograd graph.

    An inference kernel does that silently. Both paths would use the kernel, so comparing them would not show it.
    """
    is_in_graph = any(isinstance(value, Tensor) and value.requires_grad for value in inputs)
    if is_in_graph and isinstance(output, Tensor) and not output.requires_grad:
        raise RuntimeError(f"{name} passes no gradient back")
