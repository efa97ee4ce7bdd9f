"""TRPO: one natural-gradient step a batch, held to a limit on the KL over the whole vocabulary."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.func import functional_call

from llm_rl.algorithms.natural_gradient import natural_step
from llm_rl.config.schema import Recipe, TrpoLoss
from llm_rl.distributed.ranks import Ranks
from llm_rl.learner.metrics import Metrics
from llm_rl.learner.update import Learner, MicroBatch
from llm_rl.policy.model import Policy
from llm_rl.policy.scorers import PlainScorer

_STEP_SHARES = [0.8**tries for tries in range(4)] + [0.5**tries for tries in range(2, 8)]


class TrpoLearner(Learner):
    def __init__(self, policy: Policy, recipe: Recipe, ranks: Ranks) -> None:
        super().__init__(policy, recipe, ranks)
        assert isinstance(policy.scorer, PlainScorer)
        assert isinstance(recipe.algorithm.loss, TrpoLoss)
        self._scorer, self._max_kl = policy.scorer, recipe.algorithm.loss.target
        self._parameters = policy.trained_parameters()
        self._step(lr=0.0)  # Adam is never used, but with its moments a checkpoint is like any other

    def _optimise(self, minibatches: list[list[MicroBatch]], lr: float, tally: Metrics) -> list[float]:
        if not minibatches:
            return []
        (batches,) = minibatches
        slopes, gradient = [], torch.zeros_like(_flat(self._parameters.values()))
        for batch in batches:
            policy = self._forward(batch)
            self._set_old(batch, policy.detach(), tally)
            # Each token's advantage with its weights and penalties. The surrogate is the sum of ratio * slope.
            slopes.append(torch.autograd.grad(self._objective(batch, policy), policy)[0])
            gradient += self._gradient(policy @ slopes[-1])
        norm = gradient.square().sum().sqrt().item()
        if math.isfinite(norm):
            self._search(natural_step(gradient, self._fisher(batches), self._max_kl), batches, slopes, tally)
            self.optimizer_steps += 1
        return [norm]

    def _fisher(self, batches: Sequence[MicroBatch]) -> Callable[[Tensor], Tensor]:
        """The Fisher matrix is the Hessian of the mean KL from the current policy."""
        tokens = sum(len(batch.sampler) for batch in batches)

        @lru_cache(maxsize=1)  # a batch that fits in one pass is run only once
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
    def _search(self, step: Tensor, batches: Sequence[MicroBatch], slopes: Sequence[Tensor], tally: Metrics) -> None:
        """Takes the longest share of `step` that gains and keeps to the limit. Only then do the weights change."""
        parts = step.split([parameter.numel() for parameter in self._parameters.values()])
        before = lru_cache(maxsize=1)(lambda index: self._distributions(batches[index], {}))
        for share in _STEP_SHARES:
            pairs = zip(self._parameters.items(), parts, strict=True)
            trial = {name: value + share * part.view_as(value) for (name, value), part in pairs}
            divergences, chosen, gain = [], [], 0.0
            for index, (batch, slope) in enumerate(zip(batches, slopes, strict=True)):
                old, new = before(index), self._distributions(batch, trial)
                divergences.append((old.exp() * (old - new)).sum(1))
                chosen.append(new.gather(1, batch.inputs.targets[:, None])[:, 0])
                gain += ((chosen[-1] - old.gather(1, batch.inputs.targets[:, None])[:, 0]).expm1() @ slope).item()
            if gain > 0 and torch.cat(divergences).mean() <= self._max_kl:
                for name, value in trial.items():
                    self._parameters[name].copy_(value)
                for batch, policy in zip(batches, chosen, strict=True):
                    self._measure_ratios(batch, policy, tally)
                tally.add(kl_moved=torch.cat(divergences), step_share=torch.tensor(share))
                return
        tally.add(kl_moved=torch.zeros(1), step_share=torch.zeros(1))

    def _distributions(self, batch: MicroBatch, weights: dict[str, Tensor]) -> Tensor:
        """[tokens, vocabulary] log-probabilities, with `weights` in place of the model's own."""
        logits = self._scorer.logits(
            batch.inputs, lambda **given: functional_call(self.policy.model, weights, kwargs=given)
        )
        return (logits / self.recipe.sampling.temperature).log_softmax(-1)

    def _gradient(self, value: Tensor, create_graph: bool = False, retain_graph: bool | None = None) -> Tensor:
        parameters = list(self._parameters.values())
        return _flat(torch.autograd.grad(value, parameters, None, retain_graph, create_graph, materialize_grads=True))


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
