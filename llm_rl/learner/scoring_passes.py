"""Forward passes without gradients, which run before the first optimizer step.

Each stores tensors in `MicroBatch.constants`, under the names of `LossInputs` fields. To give the loss a new signal,
such as a teacher's log-probabilities, add the field, write a function like `score_reference`, and list it in
`methods.choose_scoring_passes`.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from llm_rl.algorithms.advantages import generalised_advantages
from llm_rl.algorithms.kl import kl_estimate
from llm_rl.config.schema import AdvantageConfig
from llm_rl.learner.metrics import Metrics
from llm_rl.learner.micro_batches import MicroBatch, MiniBatch
from llm_rl.learner.policy_runner import PolicyRunner

ScoringPass = Callable[[PolicyRunner, Sequence[MiniBatch], Metrics], None]


def score_reference(runner: PolicyRunner, minibatches: Sequence[MiniBatch], metrics: Metrics) -> None:
    """Stores `reference_logprobs`, for the KL penalty."""
    with runner.policy.reference(runner.engine.module) as reference:
        for batch in runner.micro_batches(minibatches, reference):
            batch.constants["reference_logprobs"] = runner.logprobs(batch, reference)


def score_with_critic(
    runner: PolicyRunner, minibatches: Sequence[MiniBatch], metrics: Metrics, config: AdvantageConfig
) -> None:
    """Stores GAE's `advantages` and `returns`, and the `old_logprobs` that the same forward pass gives."""
    tensor = runner.policy.scorer.tensor
    for batch in runner.micro_batches(minibatches):
        logprobs, values = runner.logprobs_and_values(batch)
        store_old_logprobs(batch, logprobs, metrics)
        values_by_rollout = values.cpu().split([rollout.trained_tokens for rollout in batch.rollouts])
        advantages: list[float] = []
        has_reward: list[bool] = []
        for rollout, own_values in zip(batch.rollouts, values_by_rollout, strict=True):
            advantages += generalised_advantages(rollout.reward, own_values.tolist(), config)
            has_reward += [rollout.reward is not None] * rollout.trained_tokens
        batch.constants["advantages"] = tensor(advantages)
        batch.constants["returns"] = torch.where(tensor(has_reward), values + batch.constants["advantages"], torch.nan)


def score_old(runner: PolicyRunner, minibatches: Sequence[MiniBatch], metrics: Metrics) -> None:
    """Stores `old_logprobs` for all mini-batches but the first.

    The first is trained on before the weights change, so the step rule gets its old log-probabilities for free.
    """
    for batch in runner.micro_batches(minibatches[1:]):
        store_old_logprobs(batch, runner.logprobs(batch), metrics)


def store_old_logprobs(batch: MicroBatch, logprobs: Tensor, metrics: Metrics) -> None:
    """Stores `logprobs` as the old ones, unless the batch has some. Records the sampler gap and the KL from them."""
    if "old_logprobs" in batch.constants:
        return
    old = batch.constants["old_logprobs"] = logprobs.detach()
    metrics.add_for(batch, sampler_gap=(old - batch.constants["sampler_logprobs"]).abs())
    if (reference := batch.constants.get("reference_logprobs")) is not None:
        metrics.add_for(batch, kl=kl_estimate(old, old, reference))
