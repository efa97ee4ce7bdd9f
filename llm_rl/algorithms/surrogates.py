"""Per-token objectives, to be maximised. `log_ratio` is log(policy / old); every tensor is [tokens]."""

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

# Ratios beyond e^10 carry no usable signal, and their squares would overflow the gradient's norm.
MAX_LOG_RATIO = 10.0


def surrogate(log_ratio: Tensor, advantages: Tensor, config: LossConfig) -> Tensor:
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
            return _ratio(log_ratio) * advantages - config.coef * (_unending_ratio(log_ratio) - 1 - log_ratio)
        case TvLoss():
            return _ratio(log_ratio) * advantages - config.coef * (_unending_ratio(log_ratio) - 1).abs() / 2
        case TrpoLoss():
            return _ratio(log_ratio) * advantages
    raise TypeError("a user's surrogate is called in place of this function")


def clip(log_ratio: Tensor, advantages: Tensor, config: ClipLoss | GspoLoss) -> Tensor:
    ratio, (low, high) = _ratio(log_ratio), config.band
    return advantages * torch.where(advantages >= 0, ratio.clamp(max=high), ratio.clamp(low, config.dual_clip))


def spo(log_ratio: Tensor, advantages: Tensor, config: SpoLoss) -> Tensor:
    log_cap = min(math.log(config.cap or math.inf), MAX_LOG_RATIO)
    ratio, cap = log_ratio.clamp(max=log_cap).exp(), math.exp(log_cap)
    quadratic = ratio * advantages - advantages.abs() * (ratio - 1) ** 2 / (2 * config.epsilon)
    slope_at_cap = cap * (advantages - advantages.abs() * (cap - 1) / config.epsilon)
    return quadratic + slope_at_cap * (log_ratio - log_cap).relu()


def completion_means(log_ratio: Tensor, lengths: Tensor) -> Tensor:
    """Each token gets its completion's mean as its value. It keeps its own gradient, so its advantage may differ."""
    means = torch.segment_reduce(log_ratio.detach(), "mean", lengths=lengths, unsafe=True)
    return means.repeat_interleave(lengths, output_size=len(log_ratio)) + (log_ratio - log_ratio.detach())


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def _unending_ratio(log_ratio: Tensor) -> Tensor:
    """Goes on linearly past the limit, so that a penalty never stops pulling back."""
    return _ratio(log_ratio) * (1 + (log_ratio - MAX_LOG_RATIO).relu())
