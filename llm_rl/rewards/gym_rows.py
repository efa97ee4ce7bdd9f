"""Sending reasoning-gym rows from the math reward to their task's own check, so that a recipe need not list it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llm_rl.records import Prompt
from llm_rl.rewards.building import Reward
from reward_models import MathReward, ReasoningGymReward
from reward_models.gym.reward import COLUMN


def with_gym_checks(
    reward: Reward, arguments: dict[str, Any], prompts: Sequence[Prompt]
) -> tuple[Reward, dict[str, Any]]:
    """Returns the reward and the arguments for one call. They change only for the math reward on generated rows.

    The math reward alone would accept 24 as the answer to "Make 24 from 9, 9, 3, 8".
    """
    puzzles = [prompt.columns.get(COLUMN) for prompt in prompts]
    if not (isinstance(reward.function, MathReward) and any(puzzles)):
        return reward, arguments
    function = ReasoningGymReward(reward.function.format, otherwise=reward.function)
    return replace(reward, function=function), arguments | {COLUMN: puzzles}
