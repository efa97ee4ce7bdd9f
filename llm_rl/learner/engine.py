"""What the learner needs from an optimizer, and the one-process implementation of it."""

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
STATE_KINDS: tuple[StateKind, ...] = ("master", "exp_avg", "exp_avg_sq")


class Engine(Protocol):
    """Every rank makes the same calls in the same order."""

    module: nn.Module
    """The scorer, as forward passes must call it."""
    optimizer: torch.optim.Optimizer

    def backward(self, loss: Tensor) -> None:
        """Adds to the gradient, which is the plain sum over all calls on all ranks."""

    def step(self) -> float:
        """Clips, applies and clears the gradient, and returns its norm. If that is not finite, nothing changes."""

    def finish_passes(self) -> None:
        """Comes between the last pass and any other use of the weights."""

    def read(self, parameter: nn.Parameter, kind: StateKind) -> Tensor:
        """The whole fp32 tensor. The moments exist after the first step."""

    def write(self, parameter: nn.Parameter, kind: StateKind, value: Tensor) -> None: ...


def adamw(parameters: Iterable[Tensor], config: OptimizerConfig) -> torch.optim.AdamW:
    betas = (config.beta1, config.beta2)
    return torch.optim.AdamW(parameters, lr=0.0, betas=betas, weight_decay=config.weight_decay, fused=True)


class TorchEngine:
    """Computes in the model's dtype; accumulates gradients and takes steps on fp32 master weights."""

    def __init__(self, policy: Policy, config: OptimizerConfig) -> None:
        self.module: nn.Module = policy.module
        self._max_norm = config.max_grad_norm or math.inf
        # For an fp32 parameter, the master is the same memory.
        self._masters = {parameter: parameter.detach().float() for parameter in policy.trained_parameters().values()}
        for parameter, master in self._masters.items():
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
        if isinstance(scorer := policy.scorer, FastScorer) and scorer.output_layer.weight.is_cpu:
            # These two gradients are too large for malloc to keep, so each micro-batch would fault their pages in.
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
    gradient, parameter.grad = parameter.grad, None
    if gradient is None:  # an untied output layer has added its own
        return
    if master.grad is None and not gradient.is_sparse:
        master.grad = gradient.float()
    else:
        _gradient_of(master).add_(gradient.float() if gradient.is_sparse else gradient)
