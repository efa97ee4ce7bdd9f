"""The whole objective of a token, and its share of a mini-batch's loss."""

import math
from collections.abc import Sequence

from torch import Tensor

from llm_rl.algorithms.kl import kl_penalty
from llm_rl.algorithms.surrogates import surrogate
from llm_rl.config import Aggregation, AlgorithmConfig

_MAX_LOG_SAMPLER_WEIGHT = math.log(2.0)


def token_objective(
    policy: Tensor, old: Tensor, sampler: Tensor, reference: Tensor | None, advantages: Tensor, config: AlgorithmConfig
) -> Tensor:
    """[tokens], to be maximised, from four sets of log-probabilities."""
    objective = surrogate(policy - old, advantages, config.loss)
    if reference is not None:
        objective = objective - config.kl.coef * kl_penalty(policy, old, reference)
    # The sampler's rounding noise is not policy movement, so it is a constant weight and stays out of the ratio.
    return objective * (old - sampler).clamp(max=_MAX_LOG_SAMPLER_WEIGHT).exp()


def has_gradient(advantages: Sequence[float], config: AlgorithmConfig) -> bool:
    """Whether a completion can move the weights at all."""
    return config.kl.coef > 0 or any(advantages)


def token_weights(lengths: Sequence[int], aggregation: Aggregation, max_new_tokens: int) -> list[float]:
    """The weight of each completion's tokens. `lengths` covers the global mini-batch, skipped completions too."""
    match aggregation:
        case "token":
            return [1 / sum(lengths)] * len(lengths)
        case "completion":
            return [1 / (len(lengths) * length) for length in lengths]
        case "constant":
            return [1 / (len(lengths) * max_new_tokens)] * len(lengths)
