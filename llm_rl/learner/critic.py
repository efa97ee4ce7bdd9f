"""The update with `gae`: a value head gives each token its advantage, and learns beside the policy."""

import torch
from torch import Tensor

from llm_rl.algorithms.advantages import generalised_advantages
from llm_rl.learner.metrics import Metrics
from llm_rl.learner.update import Learner, MicroBatch

_VALUE_COEF = 0.5


class CriticLearner(Learner):
    def _score_old(self, minibatches: list[list[MicroBatch]], tally: Metrics) -> None:
        for batch in self._in_turn(minibatches):
            old, values = self._forward_with_values(batch)
            self._set_old(batch, old, tally)
            own_values = values.cpu().split([len(rollout) for rollout in batch.rollouts])
            advantages, is_scored = [], []
            for rollout, part in zip(batch.rollouts, own_values, strict=True):
                advantages += generalised_advantages(rollout.reward, part.tolist(), self._algorithm.advantage)
                is_scored += [rollout.reward is not None] * len(rollout)
            batch.advantages = self.policy.scorer.tensor(advantages)
            batch.returns = torch.where(self.policy.scorer.tensor(is_scored), values + batch.advantages, torch.nan)

    def _loss(self, batch: MicroBatch, tally: Metrics) -> Tensor:
        assert batch.returns is not None
        policy, values = self._forward_with_values(batch)
        self._measure_ratios(batch, policy, tally)
        errors = torch.where(batch.returns.isnan(), 0, values - batch.returns.nan_to_num()).square()
        if not batch.is_filler:
            tally.add(value_loss=errors)
        return _VALUE_COEF * (errors * batch.weights).sum() - self._objective(batch, policy)

    def _forward_with_values(self, batch: MicroBatch) -> Tensor:
        return self.engine.module(batch.inputs, self.recipe.sampling.temperature, with_values=True)
