"""The learner: it runs the scoring passes, and then lets the step rule lower the loss."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from llm_rl.algorithms.adaptive import adapted, starting_coefficients, with_coefficients
from llm_rl.algorithms.kl import kl_estimate
from llm_rl.algorithms.loss import total_loss
from llm_rl.config.schema import Recipe
from llm_rl.distributed.ranks import Ranks
from llm_rl.learner.engine import STATE_KINDS, Engine, StateKind, TorchEngine
from llm_rl.learner.methods import choose_scoring_passes, choose_step_rule
from llm_rl.learner.metrics import Metrics
from llm_rl.learner.micro_batches import Batcher, MiniBatch
from llm_rl.learner.own_surrogate import own_surrogate
from llm_rl.learner.policy_runner import PolicyRunner
from llm_rl.learner.zero import ZeroEngine
from llm_rl.policy.model import Policy
from llm_rl.policy.shards import whole_shape
from llm_rl.records import Rollout, Row

_GAP_PROBE_ROLLOUTS = 8
_METHOD_SPECIFIC_METRICS = ("kl_moved", "step_share", "value_loss")


@dataclass(frozen=True)
class UpdateReport:
    """The metrics of one update. Means are over drawn tokens, and are None where the update could not measure them."""

    kl: float | None
    """KL(old || reference), where "old" is the policy at the start of the update."""
    kl_old: float | None
    """KL(old || policy), as the forward passes of the update saw it."""
    total_variation: float | None
    """The total-variation distance between the same two."""
    outside_band: float | None
    """The share of probability ratios that lay outside the surrogate's band."""
    past_band: float | None
    """The mean distance of a ratio from the band, which is zero inside it."""
    grad_norm: float
    """The gradient's norm before clipping, averaged over the optimizer steps that were taken."""
    sampler_gap: float
    """The mean absolute difference between the sampler's log-probabilities and the trainer's."""
    scored_tokens: int
    """The number of tokens on which `sampler_gap` was measured."""
    optimizer_steps: int
    skipped_steps: int
    """Optimizer steps that were not taken because their gradient was not finite."""
    others: dict[str, float]
    """Metrics that only some methods have, and the adaptive coefficients that this update used."""

    def as_row(self) -> Row:
        """Returns all metrics in one flat row for the log."""
        return {key: value for key, value in vars(self).items() if key != "others"} | self.others


class Learner:
    """Trains a policy with the recipe's algorithm. Every method is collective: call it on all ranks."""

    def __init__(self, policy: Policy, recipe: Recipe, ranks: Ranks) -> None:
        self.policy = policy
        self.recipe = recipe
        self.optimizer_steps = 0
        """The number of optimizer steps taken in the whole run."""
        self.coefficients = starting_coefficients(recipe.algorithm)
        """The adaptive coefficients that the next update will use."""
        self.engine: Engine = (
            ZeroEngine(policy, recipe.optimizer, ranks)
            if ranks.sharding.stage
            else TorchEngine(policy, recipe.optimizer)
        )
        parameters = policy.trained_parameters()
        for name, value in policy.starting_masters():
            self.engine.write(parameters[name], "master", value)
        self._ranks = ranks
        self._batcher = Batcher(policy, recipe, ranks)
        self._runner = PolicyRunner(policy, self.engine, ranks, recipe.sampling.temperature)
        self._scoring_passes = choose_scoring_passes(recipe.algorithm)
        self._own_surrogate = own_surrogate(recipe.algorithm.loss)
        self._step_rule = choose_step_rule(recipe.algorithm, self._runner)

    def update(
        self, rollouts: Sequence[Rollout], lr: float, probe: Sequence[Rollout] = (), spare: Sequence[Rollout] = ()
    ) -> UpdateReport:
        """Trains on `rollouts` at the learning rate `lr`, and returns the metrics. All ranks pass the same batch.

        If `rollouts` may have been sampled from older weights, pass a few fresh ones as `probe`. The sampler gap is
        then measured on these alone, and they are not trained on. `spare` takes their place if both `probe` and
        `rollouts` are empty.
        """
        algorithm = with_coefficients(self.recipe.algorithm, self.coefficients)
        metrics = Metrics()
        minibatches = self._batcher.minibatches(rollouts)
        if not minibatches and not probe:
            # There is nothing to learn from. A broken sampler looks just like this, so the gap is still measured.
            probe = rollouts[:_GAP_PROBE_ROLLOUTS] or spare

        with torch.no_grad():
            for score in self._scoring_passes:
                score(self._runner, minibatches, metrics)
        if probe:
            self._measure_probe_gap(probe, metrics)

        loss = partial(total_loss, config=algorithm, own=self._own_surrogate)
        norms = []
        for norm in self._step_rule.steps(minibatches, loss, lr, metrics):
            norms.append(norm)
            # Counting each step at once lets the loop tell whether an update that fails has changed the weights.
            self.optimizer_steps += math.isfinite(norm)
        if algorithm.loss.type == "adaptive_kl":
            self._measure_final_kl(minibatches, metrics)
        self.engine.finish_passes()

        means, counts = metrics.over_ranks(self._ranks)
        gap = "probe_gap" if probe else "sampler_gap"
        report = self._report(means, norms, means[gap], counts[gap])
        self.coefficients = adapted(self.recipe.algorithm, self.coefficients, means)
        return report

    def state(self, kind: StateKind) -> Iterator[tuple[str, Tensor]]:
        """Yields one kind of optimizer state by parameter name, as whole fp32 tensors. Iterate to the end."""
        for name, parameter in self.policy.trained_parameters().items():
            if kind == "master" or self.optimizer_steps:
                yield name, self.engine.read(parameter, kind)
            else:
                yield name, torch.zeros(whole_shape(parameter))

    def weights_to_save(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights for `Policy.save`. An adapter is small, so it is saved in fp32. Iterate to the end."""
        if not self.policy.adapter:
            return self.policy.weights()
        return ((name, self.engine.read(tensor, "master")) for name, tensor in self.policy.trained_in_model().items())

    def restore(self, read: Callable[[StateKind, str], Tensor], optimizer_steps: int) -> None:
        """Loads what `state` gave. `read(kind, name)` returns one tensor, and only the main rank calls it."""
        for kind in STATE_KINDS:
            for name, parameter in self.policy.trained_parameters().items():
                value = read(kind, name) if self._ranks.is_main else torch.empty(whole_shape(parameter))
                self.engine.write(parameter, kind, self._ranks.broadcast(value))
            if kind == "master":
                # A step that changes nothing creates Adam's moments, and copies the master weights into the model.
                self.engine.backward(self._runner.logprobs(self._batcher.filler()).sum() * 0)
                self._runner.step(lr=0.0)
        for state in self.engine.optimizer.state.values():
            state["step"].fill_(optimizer_steps)
        self.optimizer_steps = optimizer_steps

    @torch.no_grad()
    def _measure_probe_gap(self, probe: Sequence[Rollout], metrics: Metrics) -> None:
        for batch in self._runner.micro_batches([self._batcher.unweighted(probe)]):
            metrics.add_for(batch, probe_gap=(self._runner.logprobs(batch) - batch.constants["sampler_logprobs"]).abs())

    @torch.no_grad()
    def _measure_final_kl(self, minibatches: Sequence[MiniBatch], metrics: Metrics) -> None:
        """Measures KL(old || policy) in a pass of its own, since no training pass sees the last step's result."""
        for batch in self._runner.micro_batches(minibatches):
            old = batch.constants["old_logprobs"]
            metrics.add_for(batch, kl_moved=kl_estimate(old, old, self._runner.logprobs(batch)))

    def _report(self, means: dict[str, float], norms: list[float], gap: float, gap_tokens: int) -> UpdateReport:
        finite = [norm for norm in norms if math.isfinite(norm)]
        return UpdateReport(
            kl=means.get("kl"),
            kl_old=means.get("kl_old"),
            total_variation=means.get("total_variation"),
            outside_band=means.get("outside_band"),
            past_band=means.get("past_band"),
            grad_norm=statistics.fmean(finite or [0.0]),
            sampler_gap=gap,
            scored_tokens=gap_tokens,
            optimizer_steps=len(finite),
            skipped_steps=len(norms) - len(finite),
            others={name: means[name] for name in _METHOD_SPECIFIC_METRICS if name in means} | self.coefficients,
        )
