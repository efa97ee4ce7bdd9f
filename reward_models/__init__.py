"""Text in, score out. Rewards follow TRL's calling convention, and import neither torch nor llm_rl."""

from reward_models.functions import RewardError, RewardFunction, accepted_arguments, call_reward, load_function
from reward_models.math_answers import gold_answer, is_correct, math_reward

__all__ = [
    "RewardError",
    "RewardFunction",
    "accepted_arguments",
    "call_reward",
    "gold_answer",
    "is_correct",
    "load_function",
    "math_reward",
]
