"""The loss of a micro-batch, and the per-token tensors that it is computed from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llm_rl.algorithms.kl import kl_penalty
from llm_rl.algorithms.surrogates import Surrogate, completion_means, surrogate
from llm_rl.config.schema import Aggregation, AlgorithmConfig, LossConfig

_MAX_LOG_SAMPLER_WEIGHT = math.log(2.0)
_VALUE_COEF = 0.5
# Under these surrogates, a completion with zero advantage has no gradient, so the learner can skip it.
_PROPORTIONAL_TO_ADVANTAGE = ("clip", "plain_clip", "spo", "gspo", "cispo")


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """Everything that a loss can read about one micro-batch.

    The tokens that the policy drew lie end to end, with no prompts, padding or tool results between them. For two
    completions of 3 and 2 drawn tokens, `lengths` is [3, 2] and every other tensor has shape [5]. All log-probabilities
    are of the drawn token, in fp32, at the sampling temperature. Only `logprobs` and `values` carry gradients.
    """

    logprobs: Tensor
    """[tokens]: under the policy's current weights."""
    old_logprobs: Tensor
    """[tokens]: under the weights at the start of the update."""
    sampler_logprobs: Tensor
    """[tokens]: as the sampler reported them when it drew the tokens."""
    advantages: Tensor
    """[tokens]: the advantage of each token."""
    weights: Tensor
    """[tokens]: each token's share of the global mini-batch. The losses of all micro-batches simply add up."""
    lengths: Tensor
    """[completions]: the number of drawn tokens in each."""
    reference_logprobs: Tensor | None = None
    """[tokens]: under the frozen starting model. None without a KL penalty."""
    values: Tensor | None = None
    """[tokens]: the critic's current value of the state before each token. None without a critic."""
    returns: Tensor | None = None
    """[tokens]: the targets for `values`, or NaN where a completion has no reward. None without a critic."""


Loss = Callable[[LossInputs], Tensor]
"""Returns a scalar to minimise."""


def total_loss(inputs: LossInputs, config: AlgorithmConfig, own: Surrogate | None = None) -> Tensor:
    """Returns the micro-batch's share of the mini-batch's loss, as a scalar. `own` is the user's surrogate, if any."""
    loss = -(token_objective(inputs, config, own) * inputs.weights).sum()
    if inputs.values is not None:
        loss = loss + _VALUE_COEF * (squared_value_errors(inputs) * inputs.weights).sum()
    return loss


def token_objective(inputs: LossInputs, config: AlgorithmConfig, own: Surrogate | None = None) -> Tensor:
    """Returns [tokens], to be maximised: the surrogate, minus the KL penalty, plus the entropy bonus."""
    policy, old = inputs.logprobs, inputs.old_logprobs
    log_ratio = surrogate_log_ratio(inputs, config.loss)
    objective = own(log_ratio, inputs.advantages) if own else surrogate(log_ratio, inputs.advantages, config.loss)
    if inputs.reference_logprobs is not None:
        objective = objective - config.kl.coef * kl_penalty(policy, old, inputs.reference_logprobs)
    if config.entropy_bonus:  # up to a constant, entropy is minus the KL to a uniform distribution
        objective = objective - config.entropy_bonus * kl_penalty(policy, old, torch.zeros_like(old))
    # The sampler's rounding noise is not policy movement, so it is a constant weight and stays out of the ratio.
    return objective * (old - inputs.sampler_logprobs).clamp(max=_MAX_LOG_SAMPLER_WEIGHT).exp()


def surrogate_log_ratio(inputs: LossInputs, config: LossConfig) -> Tensor:
    """Returns [tokens]: the log of the ratio that the surrogate keeps near 1. Under `gspo` it is the completion's."""
    log_ratio = inputs.logprobs - inputs.old_logprobs
    return completion_means(log_ratio, inputs.lengths) if config.type == "gspo" else log_ratio


def squared_value_errors(inputs: LossInputs) -> Tensor:
    """Returns [tokens]: the critic's squared error, which is zero where a completion has no reward."""
    assert inputs.values is not None
    assert inputs.returns is not None
    return torch.where(inputs.returns.isnan(), 0, inputs.values - inputs.returns.nan_to_num()).square()


def has_gradient(advantages: Sequence[float], config: AlgorithmConfig) -> bool:
    """Returns whether a completion with these per-token advantages can move the weights at all."""
    has_other_terms = config.kl.coef > 0 or config.entropy_bonus > 0 or config.advantage.type == "gae"
    return has_other_terms or config.loss.type not in _PROPORTIONAL_TO_ADVANTAGE or any(advantages)


def token_weights(lengths: Sequence[int], aggregation: Aggregation, max_new_tokens: int) -> list[float]:
    """Returns, for each completion, the weight of each of its tokens in the loss.

    `lengths` counts the drawn tokens of every completion in the global mini-batch, including those that are skipped.
    """
    match aggregation:
        case "token":
            return [1 / sum(lengths)] * len(lengths)
        case "completion":
            return [1 / (len(lengths) * length) for length in lengths]
        case "constant":
            return [1 / (len(lengths) * max_new_tokens)] * len(lengths)
