"""Reward functions that score text, in TRL's calling convention.

Only `LearnedReward` imports torch, and only when it is used.
"""

from reward_models.extraction import Format
from reward_models.functions import RewardError, RewardFunction
from reward_models.gold import gold_answer
from reward_models.gym.reward import ReasoningGymReward
from reward_models.learned import LearnedReward
from reward_models.math_answers import MathReward, Verdict, grade, math_reward
from reward_models.shaping import FormatReward, LengthPenalty
from reward_models.string_check import StringCheck

__all__ = [
    "Format",
    "FormatReward",
    "LearnedReward",
    "LengthPenalty",
    "MathReward",
    "ReasoningGymReward",
    "RewardError",
    "RewardFunction",
    "StringCheck",
    "Verdict",
    "gold_answer",
    "grade",
    "math_reward",
]
