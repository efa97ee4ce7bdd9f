"""Surrogates: the per-token objectives that trade the advantage against staying near the old policy.

They are maximised. `log_ratio` is log(policy / old), and every tensor has shape [tokens].
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from llm_rl.config.schema import (
    AdaptiveKlLoss,
    CispoLoss,
    ClipLoss,
    GspoLoss,
    LossConfig,
    PlainClipLoss,
    SpoLoss,
    TrpoLoss,
    TvLoss,
)

Surrogate = Callable[[Tensor, Tensor], Tensor]
"""The signature of a user's own surrogate: it takes `log_ratio` and `advantages`."""

# Ratios beyond e^10 carry no usable signal, and their squares would overflow the gradient's norm.
MAX_LOG_RATIO = 10.0


def surrogate(log_ratio: Tensor, advantages: Tensor, config: LossConfig) -> Tensor:
    """Returns each token's objective under the built-in surrogate that `config` names."""
    match config:
        case ClipLoss() | GspoLoss():
            return clip(log_ratio, advantages, config)
        case PlainClipLoss():
            return _ratio(log_ratio).clamp(*config.band) * advantages
        case CispoLoss():
            return _ratio(log_ratio).clamp(*config.band).detach() * advantages * log_ratio
        case SpoLoss():
            return spo(log_ratio, advantages, config)
        case AdaptiveKlLoss():
            return _ratio(log_ratio) * advantages - config.coef * (_extended_ratio(log_ratio) - 1 - log_ratio)
        case TvLoss():
            return _ratio(log_ratio) * advantages - config.coef * (_extended_ratio(log_ratio) - 1).abs() / 2
        case TrpoLoss():
            return _ratio(log_ratio) * advantages
    raise TypeError("a user's surrogate is called in place of this function")


def clip(log_ratio: Tensor, advantages: Tensor, config: ClipLoss | GspoLoss) -> Tensor:
    """Returns PPO's clipped objective. For a negative advantage, the ratio is also capped at `dual_clip`."""
    ratio = _ratio(log_ratio)
    low, high = config.band
    return advantages * torch.where(advantages >= 0, ratio.clamp(max=high), ratio.clamp(low, config.dual_clip))


def spo(log_ratio: Tensor, advantages: Tensor, config: SpoLoss) -> Tensor:
    """Returns SPO's quadratic objective. Above `cap`, it continues linearly in the log of the ratio."""
    log_cap = min(math.log(config.cap or math.inf), MAX_LOG_RATIO)
    cap = math.exp(log_cap)
    ratio = log_ratio.clamp(max=log_cap).exp()
    quadratic = ratio * advantages - advantages.abs() * (ratio - 1) ** 2 / (2 * config.epsilon)
    slope_at_cap = cap * (advantages - advantages.abs() * (cap - 1) / config.epsilon)
    return quadratic + slope_at_cap * (log_ratio - log_cap).relu()


def completion_means(log_ratio: Tensor, lengths: Tensor) -> Tensor:
    """Replaces each token's value with the mean over its completion. `lengths` has the completions' token counts.

    Each token keeps its own gradient, so the tokens of one completion may have different advantages.
    """
    means = torch.segment_reduce(log_ratio.detach(), "mean", lengths=lengths, unsafe=True)
    return means.repeat_interleave(lengths, output_size=len(log_ratio)) + (log_ratio - log_ratio.detach())


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def _extended_ratio(log_ratio: Tensor) -> Tensor:
    """Returns the ratio, continued linearly past `MAX_LOG_RATIO` so that a penalty on it never loses its gradient."""
    return _ratio(log_ratio) * (1 + (log_ratio - MAX_LOG_RATIO).relu())
