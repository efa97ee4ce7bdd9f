"""The whole objective of a token, and its share of a mini-batch's loss."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from llm_rl.algorithms.kl import kl_penalty
from llm_rl.algorithms.surrogates import Surrogate, by_completion, surrogate
from llm_rl.config.schema import Aggregation, AlgorithmConfig, LossConfig

_MAX_LOG_SAMPLER_WEIGHT = math.log(2.0)
_PROPORTIONAL_TO_ADVANTAGE = ("clip", "plain_clip", "spo", "gspo", "cispo")


def token_objective(
    policy: Tensor,
    old: Tensor,
    sampler: Tensor,
    reference: Tensor | None,
    advantages: Tensor,
    lengths: Tensor,
    config: AlgorithmConfig,
    own: Surrogate | None = None,
) -> Tensor:
    """[tokens], to be maximised, from four sets of log-probabilities. `lengths` are the completions'."""
    log_ratio = bounded_log_ratio(policy, old, lengths, config.loss)
    objective = own(log_ratio, advantages) if own else surrogate(log_ratio, advantages, config.loss)
    if reference is not None:
        objective = objective - config.kl.coef * kl_penalty(policy, old, reference)
    if config.entropy_bonus:  # up to a constant, entropy is minus the KL to a uniform distribution
        objective = objective - config.entropy_bonus * kl_penalty(policy, old, torch.zeros_like(old))
    # The sampler's rounding noise is not policy movement, so it is a constant weight and stays out of the ratio.
    return objective * (old - sampler).clamp(max=_MAX_LOG_SAMPLER_WEIGHT).exp()


def bounded_log_ratio(policy: Tensor, old: Tensor, lengths: Tensor, loss: LossConfig) -> Tensor:
    """The log of the ratio that the surrogate keeps near 1."""
    return by_completion(policy - old, lengths) if loss.type == "gspo" else policy - old


def has_gradient(advantages: Sequence[float], config: AlgorithmConfig) -> bool:
    """Whether a completion can move the weights at all."""
    has_other_terms = config.kl.coef > 0 or config.entropy_bonus > 0 or config.advantage.type == "gae"
    return has_other_terms or config.loss.type not in _PROPORTIONAL_TO_ADVANTAGE or any(advantages)


def token_weights(lengths: Sequence[int], aggregation: Aggregation, max_new_tokens: int) -> list[float]:
    """The weight of each completion's tokens. `lengths` covers the global mini-batch, skipped completions too."""
    match aggregation:
        case "token":
            return [1 / sum(lengths)] * len(lengths)
        case "completion":
            return [1 / (len(lengths) * length) for length in lengths]
        case "constant":
            return [1 / (len(lengths) * max_new_tokens)] * len(lengths)
