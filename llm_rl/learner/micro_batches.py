"""Divides a batch of rollouts into mini-batches, one for each optimizer step, and those into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from llm_rl.algorithms.advantages import rollouts_in_loss
from llm_rl.algorithms.loss import LossInputs, has_gradient, token_weights
from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.learner.token_budget import token_budget
from llm_rl.policy.description import rotation_follows_length
from llm_rl.policy.model import Policy
from llm_rl.policy.packing import plan_micro_batches
from llm_rl.policy.scorers import FastScorer, Inputs
from llm_rl.policy.shared_prefix import SharedPrefix, prefix_worth_sharing
from llm_rl.records import Episode, Rollout

_FILLER = Rollout((0,), Episode([0, 0], [0.0, 0.0], "end_token"), [0.0, 0.0])


@dataclass
class MicroBatch:
    """The rollouts that go through the model together, with their tensors on the device."""

    rollouts: Sequence[Rollout]
    inputs: Inputs
    constants: dict[str, Tensor]
    """The fields of `LossInputs` that stay the same during the update, by name. Scoring passes add to them."""
    is_filler: bool
    """A filler has zero weight. A rank with less work runs fillers, as sharded ranks must make equally many passes."""
    prefix: SharedPrefix | None
    """The prompts' shared prefix, if one is used. All micro-batches of one mini-batch have the same one."""

    def loss_inputs(self, logprobs: Tensor, values: Tensor | None = None) -> LossInputs:
        """Returns the constants together with the outputs of a forward pass."""
        return LossInputs(logprobs=logprobs, values=values, **self.constants)


MiniBatch = list[MicroBatch]
"""This rank's share of the rollouts that make one optimizer step."""


class Batcher:
    """Divides rollouts into mini-batches and micro-batches.

    Every rank passes in the same rollouts, and gets back its own share of them.
    """

    def __init__(self, policy: Policy, recipe: Recipe, ranks: Ranks) -> None:
        self._scorer = policy.scorer
        self._recipe = recipe
        self._ranks = ranks
        self._budget = token_budget(recipe.memory, policy, ranks)

    def minibatches(self, rollouts: Sequence[Rollout]) -> list[MiniBatch]:
        """Returns the mini-batches to train on. Rollouts with no gradient count only in the denominator."""
        config = self._recipe.algorithm
        kept = rollouts_in_loss(rollouts, config)
        count = min(config.minibatches, len(kept))
        minibatches = []
        for start, stop in pairwise(len(kept) * part // max(count, 1) for part in range(count + 1)):
            members = kept[start:stop]
            lengths = [rollout.trained_tokens for rollout in members]
            weights = token_weights(lengths, config.aggregation, self._recipe.sampling.max_new_tokens)
            active = [index for index, rollout in enumerate(members) if has_gradient(rollout.advantages, config)]
            if active:
                minibatches.append(self._divide([members[i] for i in active], [weights[i] for i in active]))
        return minibatches

    def unweighted(self, rollouts: Sequence[Rollout]) -> MiniBatch:
        """Returns a mini-batch of all `rollouts` with zero weights, for measuring and not for training."""
        return self._divide(rollouts, [0.0] * len(rollouts))

    def filler(self) -> MicroBatch:
        """Returns a tiny micro-batch with zero weight."""
        return self._micro_batch([], [], None)

    def _divide(self, rollouts: Sequence[Rollout], weights: Sequence[float]) -> MiniBatch:
        scorer = self._scorer
        plan = plan_micro_batches(rollouts, self._budget, self._ranks.size, isinstance(scorer, FastScorer))
        prefix_ids = prefix_worth_sharing(rollouts, plan, self._budget)
        prefix = None
        if prefix_ids and isinstance(scorer, FastScorer) and not rotation_follows_length(scorer.model):
            prefix = SharedPrefix(scorer, prefix_ids)
        return [
            self._micro_batch([rollouts[i] for i in indices], [weights[i] for i in indices], prefix)
            for indices in plan[self._ranks.rank]
        ]

    def _micro_batch(
        self, rollouts: Sequence[Rollout], weights: Sequence[float], prefix: SharedPrefix | None
    ) -> MicroBatch:
        is_filler = not rollouts
        if is_filler:
            rollouts, weights = [_FILLER], [0.0]
        tensor = self._scorer.tensor
        lengths = [rollout.trained_tokens for rollout in rollouts]
        constants = {
            "lengths": tensor(lengths),
            "advantages": tensor([value for rollout in rollouts for value in rollout.advantages]),
            "weights": tensor([weight for weight, length in zip(weights, lengths, strict=True) for _ in range(length)]),
            "sampler_logprobs": tensor([value for rollout in rollouts for value in rollout.episode.logprobs]),
        }
        inputs = (prefix if prefix and not is_filler else self._scorer).prepare(rollouts)
        return MicroBatch(rollouts, inputs, constants, is_filler, prefix)
