"""The `Engine` protocol, which hides how gradients and optimizer state are held, and the engine for one process."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from llm_rl.config.schema import OptimizerConfig
from llm_rl.policy.model import Policy
from llm_rl.policy.scorers import FastScorer

StateKind = Literal["master", "exp_avg", "exp_avg_sq"]
"""The fp32 master weights, and Adam's first and second moments."""
STATE_KINDS: tuple[StateKind, ...] = ("master", "exp_avg", "exp_avg_sq")


class Engine(Protocol):
    """Accumulates gradients and takes optimizer steps. All ranks must make the same calls in the same order."""

    module: nn.Module
    """The policy's module, wrapped as the engine needs. All forward passes must go through it."""
    optimizer: torch.optim.Optimizer

    def backward(self, loss: Tensor) -> None:
        """Adds the gradient of `loss`. The total is the plain sum over all calls on all ranks, not their mean."""

    def step(self) -> float:
        """Clips, applies and clears the gradient, and returns its norm. If that is not finite, nothing changes."""

    def finish_passes(self) -> None:
        """Call this after the last forward or backward pass, and before any other use of the weights."""

    def read(self, parameter: nn.Parameter, kind: StateKind) -> Tensor:
        """Returns a parameter's whole fp32 master weight or Adam moment. The moments exist only after a first step."""

    def write(self, parameter: nn.Parameter, kind: StateKind, value: Tensor) -> None:
        """Sets what `read` returns. All ranks pass the whole tensor."""


def adamw(parameters: Iterable[Tensor], config: OptimizerConfig) -> torch.optim.AdamW:
    """Returns the optimizer that both engines use. Its learning rate is set before each step."""
    betas = (config.beta1, config.beta2)
    return torch.optim.AdamW(parameters, lr=0.0, betas=betas, weight_decay=config.weight_decay, fused=True)


class TorchEngine:
    """Computes in the model's dtype; accumulates gradients and takes steps on fp32 master weights."""

    def __init__(self, policy: Policy, config: OptimizerConfig) -> None:
        self.module: nn.Module = policy.module
        self._max_norm = config.max_grad_norm or math.inf
        # An fp32 parameter shares its memory with its master.
        self._masters = {parameter: parameter.detach().float() for parameter in policy.trained_parameters().values()}
        for parameter, master in self._masters.items():
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
        if isinstance(scorer := policy.scorer, FastScorer) and scorer.output_layer.weight.is_cpu:
            # Dense gradients of the embedding and the output layer are too large for malloc to keep, so every
            # micro-batch would pay for page faults. These two settings avoid allocating them.
            scorer.model.get_input_embeddings().sparse = True
            if scorer.output_layer.weight.requires_grad:
                scorer.output_layer.add_to_gradient = partial(_add_rows, self._masters[scorer.output_layer.weight])
        self.optimizer: torch.optim.Optimizer = adamw(self._masters.values(), config)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @torch.no_grad()
    def step(self) -> float:
        masters = list(self._masters.values())
        norm = nn.utils.get_total_norm([_gradient_of(master) for master in masters])
        if norm.isfinite():
            if norm > self._max_norm:
                nn.utils.clip_grads_with_norm_(masters, self._max_norm, norm)
            self.optimizer.step()
            for parameter, master in self._masters.items():
                parameter.copy_(master)
        self.optimizer.zero_grad()
        return norm.item()

    def finish_passes(self) -> None:
        pass

    def read(self, parameter: nn.Parameter, kind: StateKind) -> Tensor:
        master = self._masters[parameter]
        return master if kind == "master" else self.optimizer.state[master][kind]

    @torch.no_grad()
    def write(self, parameter: nn.Parameter, kind: StateKind, value: Tensor) -> None:
        self.read(parameter, kind).copy_(value)
        if kind == "master":
            parameter.copy_(value)


def _gradient_of(master: Tensor) -> Tensor:
    if master.grad is None:
        master.grad = torch.zeros_like(master)
    return master.grad


def _add_rows(master: Tensor, rows: slice, gradient: Tensor) -> None:
    _gradient_of(master)[rows].add_(gradient)


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Moves a parameter's new gradient into its master's, so that micro-batches add up in fp32."""
    gradient, parameter.grad = parameter.grad, None
    if gradient is None:  # an untied output layer has already added its gradient to the master
        return
    if master.grad is None and not gradient.is_sparse:
        master.grad = gradient.float()
    else:
        _gradient_of(master).add_(gradient.float() if gradient.is_sparse else gradient)
