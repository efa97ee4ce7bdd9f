"""Advantages: how much better a completion did than the rest of its group, or than a critic expected."""

import statistics
from collections.abc import Sequence

from llm_rl.config.schema import AdvantageConfig, AlgorithmConfig
from llm_rl.records import Rollout

Rewards = Sequence[float | None]


def group_advantages(groups: Sequence[Rewards], config: AdvantageConfig) -> list[list[float]]:
    """Takes each group's rewards, and returns an advantage for each reward.

    A missing reward gets zero and does not affect the others. Under `gae` the lists are empty, because the learner
    computes advantages for each token.
    """
    if config.type == "gae":
        return [[] for _ in groups]
    batch_std = _std([reward for group in groups for reward in group if reward is not None])
    return [_one_group(group, config, batch_std) for group in groups]


def rollouts_in_loss(rollouts: Sequence[Rollout], config: AlgorithmConfig) -> list[Rollout]:
    """Returns the rollouts that count in the loss: all of them, except cut-off ones under `mask_truncated`."""
    return [rollout for rollout in rollouts if not (config.mask_truncated and rollout.episode.truncated)]


def count_with_advantage(rollouts: Sequence[Rollout], config: AlgorithmConfig) -> int:
    """Returns how many rollouts reach the loss with a non-zero advantage.

    Under `gae`, every rollout with a reward counts, unless all rewards in the batch are equal.
    """
    kept = rollouts_in_loss(rollouts, config)
    if config.advantage.type != "gae":
        return sum(any(rollout.advantages) for rollout in kept)
    rewards = [rollout.reward for rollout in kept if rollout.reward is not None]
    return len(rewards) if len(set(rewards)) > 1 else 0


def _one_group(rewards: Rewards, config: AdvantageConfig, batch_std: float) -> list[float]:
    valid = [reward for reward in rewards if reward is not None]
    if len(valid) < 2:
        return [0.0] * len(rewards)
    # statistics.mean is exact, so equal rewards give exact zeros, with no rounding error for the scale to magnify.
    mean = statistics.mean(valid)
    match config.type:
        case "grpo":
            scale = 1 / max(_std(valid), config.std_floor)
        case "batch":
            scale = 1 / max(batch_std, config.std_floor)
        case "rloo":
            scale = len(valid) / (len(valid) - 1)
        case _:
            scale = 1.0
    return [0.0 if reward is None else (reward - mean) * scale for reward in rewards]


def generalised_advantages(reward: float | None, values: Sequence[float], config: AdvantageConfig) -> list[float]:
    """Returns GAE's advantage for each token, given the value of the state before each.

    The last token earns `reward`. Without a reward, all advantages are zero.
    """
    if reward is None:
        return [0.0] * len(values)
    advantages = []
    advantage = 0.0
    ahead = reward  # the token's own reward, plus the discounted value of the state after it
    for value in reversed(values):
        advantage = ahead - value + config.gamma * config.lam * advantage
        advantages.append(advantage)
        ahead = config.gamma * value
    return advantages[::-1]


def _std(values: Sequence[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0
