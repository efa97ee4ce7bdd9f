"""The update: reference and old log-probabilities, then epochs of mini-batches."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from llm_rl.algorithms.kl import kl_estimate
from llm_rl.algorithms.objective import bounded_log_ratio, has_gradient, token_objective, token_weights
from llm_rl.algorithms.steering import starting_coefficients, steered, with_coefficients
from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.learner.engine import STATE_KINDS, Engine, StateKind, TorchEngine
from llm_rl.learner.metrics import Metrics
from llm_rl.learner.own_surrogate import own_surrogate
from llm_rl.learner.token_budget import token_budget
from llm_rl.learner.zero import ZeroEngine
from llm_rl.policy.description import rotation_follows_length
from llm_rl.policy.model import Policy
from llm_rl.policy.packing import plan_micro_batches
from llm_rl.policy.scorers import FastScorer, Inputs
from llm_rl.policy.shards import whole_shape
from llm_rl.policy.shared_prefix import SharedPrefix, prefix_worth_sharing
from llm_rl.records import Episode, Rollout, Row

# Stands in where a rank has less work than the others: sharded ranks must make equal numbers of passes.
_FILLER = Rollout((0,), Episode([0, 0], [0.0, 0.0], "end_token"), [0.0, 0.0])
_GAP_PROBE_ROLLOUTS = 8
_METHODS_OWN_METRICS = ("kl_moved", "step_share", "value_loss")


@dataclass(frozen=True)
class UpdateReport:
    """Means are per token. One is None where the update had no way to measure it."""

    kl: float | None
    kl_old: float | None
    total_variation: float | None
    outside_band: float | None
    past_band: float | None
    grad_norm: float
    sampler_gap: float
    scored_tokens: int
    optimizer_steps: int
    skipped_steps: int
    others: dict[str, float]
    """What only some methods have."""

    def as_row(self) -> Row:
        return {key: value for key, value in vars(self).items() if key != "others"} | self.others


@dataclass
class MicroBatch:
    """Tensors after `lengths` have one entry a completion token."""

    rollouts: Sequence[Rollout]
    inputs: Inputs
    lengths: Tensor
    advantages: Tensor
    weights: Tensor
    sampler: Tensor
    is_filler: bool
    prefix: SharedPrefix | None
    """The same for a whole mini-batch."""
    reference: Tensor | None = None
    old: Tensor | None = None
    returns: Tensor | None = None


class Learner:
    def __init__(self, policy: Policy, recipe: Recipe, ranks: Ranks) -> None:
        self.policy, self.recipe, self._algorithm, self._ranks = policy, recipe, recipe.algorithm, ranks
        self.engine: Engine = (
            ZeroEngine(policy, recipe.optimizer, ranks)
            if ranks.sharding.stage
            else TorchEngine(policy, recipe.optimizer)
        )
        parameters = policy.trained_parameters()
        for name, value in policy.starting_masters():
            self.engine.write(parameters[name], "master", value)
        self.optimizer_steps, self.coefficients = 0, starting_coefficients(recipe.algorithm)
        self._own_surrogate = own_surrogate(recipe.algorithm.loss)

    def update(self, rollouts: Sequence[Rollout], lr: float, probe: Sequence[Rollout] = ()) -> UpdateReport:
        """Every rank passes the same, global batch.

        Where `rollouts` may come from older weights, `probe` has a few from the current ones. They are not trained
        on, and they alone give the sampler gap.
        """
        self._algorithm = with_coefficients(self.recipe.algorithm, self.coefficients)
        tally, minibatches = Metrics(), self._minibatches(rollouts)
        with torch.no_grad():
            if self._algorithm.kl.coef > 0:
                self._score_reference(minibatches)
            self._score_old(minibatches, tally)
            if not minibatches and not probe:
                # Nothing to learn from, but a broken sampler looks just like this, so the gap is still measured.
                probe = rollouts[:_GAP_PROBE_ROLLOUTS]
            for batch in self._in_turn([self._micro_batches(probe, [0.0] * len(probe))] if probe else []):
                differences = (self._forward(batch) - batch.sampler).abs()
                if not batch.is_filler:
                    tally.add(probe_gap=differences)
        norms = self._optimise(minibatches, lr, tally)
        if self._algorithm.loss.type == "adaptive_kl":
            self._measure_movement(minibatches, tally)
        self.engine.settle()

        finite = [norm for norm in norms if math.isfinite(norm)]
        means, counts = tally.over_ranks(self._ranks)
        others = {name: means[name] for name in _METHODS_OWN_METRICS if name in means} | self.coefficients
        self.coefficients = steered(self.recipe.algorithm, self.coefficients, means)
        gap = "probe_gap" if probe else "sampler_gap"
        return UpdateReport(
            kl=means.get("kl"),
            kl_old=means.get("kl_old"),
            total_variation=means.get("total_variation"),
            outside_band=means.get("outside_band"),
            past_band=means.get("past_band"),
            grad_norm=statistics.fmean(finite or [0.0]),
            sampler_gap=means[gap],
            scored_tokens=counts[gap],
            optimizer_steps=len(finite),
            skipped_steps=len(norms) - len(finite),
            others=others,
        )

    def state(self, kind: StateKind) -> Iterator[tuple[str, Tensor]]:
        """Whole fp32 tensors by parameter name, whatever the engine. Every rank must take them all."""
        for name, parameter in self.policy.trained_parameters().items():
            if kind == "master" or self.optimizer_steps:
                yield name, self.engine.read(parameter, kind)
            else:
                yield name, torch.zeros(whole_shape(parameter))

    def weights_to_save(self) -> Iterator[tuple[str, Tensor]]:
        """What `Policy.save` writes. An adapter is small, so it is saved in fp32. Every rank must take them all."""
        if not self.policy.adapter:
            return self.policy.weights()
        return ((name, self.engine.read(tensor, "master")) for name, tensor in self.policy.trained_in_model().items())

    def restore(self, read: Callable[[StateKind, str], Tensor], optimizer_steps: int) -> None:
        """Only the main rank calls `read`."""
        for kind in STATE_KINDS:
            for name, parameter in self.policy.trained_parameters().items():
                value = read(kind, name) if self._ranks.is_main else torch.empty(whole_shape(parameter))
                self.engine.write(parameter, kind, self._ranks.broadcast(value))
            if kind == "master":
                # A step that changes nothing makes the moments exist, and copies the master weights into the model.
                self.engine.backward(self._forward(self._micro_batch([], [], None)).sum() * 0)
                self._step(lr=0.0)
        for state in self.engine.optimizer.state.values():
            state["step"].fill_(optimizer_steps)
        self.optimizer_steps = optimizer_steps

    def _score_old(self, minibatches: list[list[MicroBatch]], tally: Metrics) -> None:
        # The first mini-batch's own forward pass will give its old log-probabilities.
        for batch in self._in_turn(minibatches[1:]):
            self._set_old(batch, self._forward(batch), tally)

    def _optimise(self, minibatches: list[list[MicroBatch]], lr: float, tally: Metrics) -> list[float]:
        """Gives the gradient's norm at each step."""
        norms = []
        for _ in range(self._algorithm.epochs):
            for minibatch in minibatches:
                for batch in self._in_turn([minibatch]):
                    self.engine.backward(self._loss(batch, tally))
                norms.append(self._step(lr))
                self.optimizer_steps += math.isfinite(norms[-1])
        return norms

    @torch.no_grad()
    def _measure_movement(self, minibatches: list[list[MicroBatch]], tally: Metrics) -> None:
        """After the last optimizer step, which the passes of the update itself do not see."""
        for batch in self._in_turn(minibatches):
            assert batch.old is not None
            divergences = kl_estimate(batch.old, batch.old, self._forward(batch))
            if not batch.is_filler:
                tally.add(kl_moved=divergences)

    def _minibatches(self, rollouts: Sequence[Rollout]) -> list[list[MicroBatch]]:
        """This rank's part of each global mini-batch that has anything to learn from."""
        config = self._algorithm
        kept = [rollout for rollout in rollouts if not (config.mask_truncated and rollout.episode.truncated)]
        count = min(config.minibatches, len(kept))
        minibatches = []
        for start, stop in pairwise(len(kept) * part // max(count, 1) for part in range(count + 1)):
            members = kept[start:stop]
            weights = token_weights([len(r) for r in members], config.aggregation, self.recipe.sampling.max_new_tokens)
            active = [index for index, rollout in enumerate(members) if has_gradient(rollout.advantages, config)]
            if active:
                minibatches.append(self._micro_batches([members[i] for i in active], [weights[i] for i in active]))
        return minibatches

    def _micro_batches(self, rollouts: Sequence[Rollout], weights: Sequence[float]) -> list[MicroBatch]:
        scorer, budget = self.policy.scorer, token_budget(self.recipe.memory, self.policy, self._ranks)
        plan = plan_micro_batches(rollouts, budget, self._ranks.size, isinstance(scorer, FastScorer))
        prefix, shared = None, prefix_worth_sharing(rollouts, plan, budget)
        if shared and isinstance(scorer, FastScorer) and not rotation_follows_length(scorer.model):
            prefix = SharedPrefix(scorer, shared)
        return [
            self._micro_batch([rollouts[i] for i in indices], [weights[i] for i in indices], prefix)
            for indices in plan[self._ranks.rank]
        ]

    def _micro_batch(
        self, rollouts: Sequence[Rollout], weights: Sequence[float], prefix: SharedPrefix | None
    ) -> MicroBatch:
        scorer, is_filler = self.policy.scorer, not rollouts
        if is_filler:
            rollouts, weights = [_FILLER], [0.0]
        return MicroBatch(
            rollouts=rollouts,
            inputs=(prefix if prefix and not is_filler else scorer).prepare(rollouts),
            lengths=scorer.tensor([len(rollout) for rollout in rollouts]),
            advantages=scorer.tensor([value for rollout in rollouts for value in rollout.advantages]),
            weights=scorer.tensor(
                [w for rollout, w in zip(rollouts, weights, strict=True) for _ in range(len(rollout))]
            ),
            sampler=scorer.tensor([value for rollout in rollouts for value in rollout.episode.logprobs]),
            is_filler=is_filler,
            prefix=prefix,
        )

    def _in_turn(self, minibatches: list[list[MicroBatch]], module: nn.Module | None = None) -> Iterator[MicroBatch]:
        """Each micro-batch, ready for a pass through `module`, which by default is the policy."""
        for minibatch in minibatches:
            prefix = minibatch[0].prefix
            with prefix.computed(module or self.engine.module, self._backward_from_stem) if prefix else nullcontext():
                yield from minibatch

    def _backward_from_stem(self, loss: Tensor) -> None:
        # An engine multiplies each loss by the number of ranks, and this one is made of gradients that it has scaled.
        self.engine.backward(loss / self._ranks.size)

    def _forward(self, batch: MicroBatch) -> Tensor:
        return self.engine.module(batch.inputs, self.recipe.sampling.temperature)

    def _score_reference(self, minibatches: list[list[MicroBatch]]) -> None:
        with self.policy.reference(self.engine.module) as reference:
            for batch in self._in_turn(minibatches, reference):
                batch.reference = reference(batch.inputs, self.recipe.sampling.temperature)

    def _set_old(self, batch: MicroBatch, old: Tensor, tally: Metrics) -> None:
        batch.old = old
        if not batch.is_filler:
            tally.add(sampler_gap=(old - batch.sampler).abs())
            if batch.reference is not None:
                tally.add(kl=kl_estimate(old, old, batch.reference))

    def _loss(self, batch: MicroBatch, tally: Metrics) -> Tensor:
        policy = self._forward(batch)
        if batch.old is None:
            self._set_old(batch, policy.detach(), tally)
        self._measure_ratios(batch, policy, tally)
        return -self._objective(batch, policy)

    def _objective(self, batch: MicroBatch, policy: Tensor) -> Tensor:
        assert batch.old is not None
        others = batch.old, batch.sampler, batch.reference, batch.advantages, batch.lengths
        return (token_objective(policy, *others, self._algorithm, self._own_surrogate) * batch.weights).sum()

    def _measure_ratios(self, batch: MicroBatch, policy: Tensor, tally: Metrics) -> None:
        old, policy, loss = batch.old, policy.detach(), self._algorithm.loss
        assert old is not None
        if not batch.is_filler:
            bounded = bounded_log_ratio(policy, old, batch.lengths, loss).double().exp()
            excess = (bounded - bounded.clamp(*loss.band)).abs()
            tally.add(kl_old=kl_estimate(old, old, policy), total_variation=(policy - old).double().expm1().abs() / 2)
            tally.add(outside_band=excess > 0, past_band=excess)

    def _step(self, lr: float) -> float:
        for group in self.engine.optimizer.param_groups:
            group["lr"] = lr
        return self.engine.step()
