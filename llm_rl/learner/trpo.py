"""TRPO's step rule: one natural-gradient step for each batch, within a limit on the KL over the whole vocabulary."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.func import functional_call

from llm_rl.algorithms.loss import Loss
from llm_rl.algorithms.natural_gradient import natural_step
from llm_rl.config.schema import TrpoLoss
from llm_rl.learner.metrics import Metrics
from llm_rl.learner.micro_batches import MicroBatch, MiniBatch
from llm_rl.learner.policy_runner import PolicyRunner
from llm_rl.learner.scoring_passes import store_old_logprobs
from llm_rl.policy.scorers import PlainScorer

# The line search tries these shares of the full step, in this order.
_STEP_SHARES = [0.8**tries for tries in range(4)] + [0.5**tries for tries in range(2, 8)]


class TrpoRule:
    """A `StepRule` for one process, in fp32 and on the plain path. It ignores the learning rate."""

    def __init__(self, runner: PolicyRunner, config: TrpoLoss) -> None:
        assert isinstance(runner.policy.scorer, PlainScorer)
        self._runner = runner
        self._config = config
        self._scorer = runner.policy.scorer
        self._parameters = runner.policy.trained_parameters()
        runner.step(lr=0.0)  # TRPO never uses Adam, but creating its moments makes a checkpoint like any other

    def steps(self, minibatches: Sequence[MiniBatch], loss: Loss, lr: float, metrics: Metrics) -> Iterator[float]:
        if not minibatches:
            return
        (batches,) = minibatches
        gradient = torch.zeros_like(_flat(self._parameters.values()))
        slopes = []
        for batch in batches:
            logprobs = self._runner.logprobs(batch)
            store_old_logprobs(batch, logprobs, metrics)
            # A token's slope is its advantage with all weights and penalties. The surrogate is sum(ratio * slope).
            slopes.append(torch.autograd.grad(-loss(batch.loss_inputs(logprobs)), logprobs)[0])
            gradient += self._gradient(logprobs @ slopes[-1])
        norm = gradient.square().sum().sqrt().item()
        if math.isfinite(norm):
            step = natural_step(gradient, self._fisher_product(batches), self._config.target)
            self._line_search(step, batches, slopes, metrics)
        yield norm

    def _fisher_product(self, batches: MiniBatch) -> Callable[[Tensor], Tensor]:
        """Returns a function that multiplies a vector by the Fisher matrix, which is the Hessian of the mean KL."""
        tokens = sum(len(batch.inputs.targets) for batch in batches)

        @lru_cache(maxsize=1)  # if there is only one micro-batch, its graph serves every product
        def kl_gradient(index: int) -> Tensor:
            logprobs = self._distributions(batches[index], {})
            return self._gradient(-(logprobs.detach().exp() * logprobs).sum() / tokens, create_graph=True)

        def times(vector: Tensor) -> Tensor:
            product = torch.zeros_like(vector)
            for index in range(len(batches)):
                product += self._gradient(kl_gradient(index) @ vector, retain_graph=True)
                if len(batches) > 1:
                    kl_gradient.cache_clear()
            return product

        return times

    @torch.no_grad()
    def _line_search(self, step: Tensor, batches: MiniBatch, slopes: Sequence[Tensor], metrics: Metrics) -> None:
        """Applies the largest share of `step` that raises the surrogate and keeps the KL within its limit.

        Trials run on copies, so the weights stay as they were if no share passes.
        """
        parts = step.split([parameter.numel() for parameter in self._parameters.values()])
        old_distributions = lru_cache(maxsize=1)(lambda index: self._distributions(batches[index], {}))
        for share in _STEP_SHARES:
            pairs = zip(self._parameters.items(), parts, strict=True)
            trial = {name: value + share * part.view_as(value) for (name, value), part in pairs}
            divergences = []
            new_logprobs = []
            gain = 0.0
            for index, (batch, slope) in enumerate(zip(batches, slopes, strict=True)):
                old, new = old_distributions(index), self._distributions(batch, trial)
                divergences.append((old.exp() * (old - new)).sum(1))
                new_logprobs.append(_at_targets(new, batch))
                gain += ((new_logprobs[-1] - _at_targets(old, batch)).expm1() @ slope).item()
            if gain > 0 and torch.cat(divergences).mean() <= self._config.target:
                for name, value in trial.items():
                    self._parameters[name].copy_(value)
                for batch, logprobs in zip(batches, new_logprobs, strict=True):
                    metrics.measure(batch, batch.loss_inputs(logprobs), self._config)
                metrics.add(kl_moved=torch.cat(divergences), step_share=torch.tensor(share))
                return
        metrics.add(kl_moved=torch.zeros(1), step_share=torch.zeros(1))

    def _distributions(self, batch: MicroBatch, weights: dict[str, Tensor]) -> Tensor:
        """Returns [tokens, vocabulary] log-probabilities, with `weights` in place of the model's own."""
        model = self._scorer.model
        logits = self._scorer.logits(batch.inputs, lambda **given: functional_call(model, weights, kwargs=given))
        return (logits / self._runner.temperature).log_softmax(-1)

    def _gradient(self, value: Tensor, create_graph: bool = False, retain_graph: bool | None = None) -> Tensor:
        parameters = list(self._parameters.values())
        return _flat(torch.autograd.grad(value, parameters, None, retain_graph, create_graph, materialize_grads=True))


def _at_targets(distributions: Tensor, batch: MicroBatch) -> Tensor:
    return distributions.gather(1, batch.inputs.targets[:, None])[:, 0]


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
