"""Per-token objectives, to be maximised. `log_ratio` is log(policy / old); every tensor is [tokens]."""

import math

import torch
from torch import Tensor

from llm_rl.config import ClipLoss, LossConfig, SpoLoss

# Ratios beyond e^10 carry no usable signal, and their squares would overflow the gradient's norm.
MAX_LOG_RATIO = 10.0


def surrogate(log_ratio: Tensor, advantages: Tensor, config: LossConfig) -> Tensor:
    match config:
        case ClipLoss():
            return clip(log_ratio, advantages, config)
        case SpoLoss():
            return spo(log_ratio, advantages, config)


def clip(log_ratio: Tensor, advantages: Tensor, config: ClipLoss) -> Tensor:
    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    low, high = config.band
    return advantages * torch.where(advantages >= 0, ratio.clamp(max=high), ratio.clamp(low, config.dual_clip))


def spo(log_ratio: Tensor, advantages: Tensor, config: SpoLoss) -> Tensor:
    log_cap = min(math.log(config.cap or math.inf), MAX_LOG_RATIO)
    ratio, cap = log_ratio.clamp(max=log_cap).exp(), math.exp(log_cap)
    quadratic = ratio * advantages - advantages.abs() * (ratio - 1) ** 2 / (2 * config.epsilon)
    slope_at_cap = cap * (advantages - advantages.abs() * (cap - 1) / config.epsilon)
    return quadratic + slope_at_cap * (log_ratio - log_cap).relu()
