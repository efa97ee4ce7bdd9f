"""A recipe's rewards, as named and weighted functions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import reward_models
from llm_rl.config import RewardConfig
from llm_rl.errors import InputError
from reward_models.functions import load_function


@dataclass(frozen=True)
class Reward:
    name: str
    function: reward_models.RewardFunction
    weight: float
    settings: dict[str, Any]
    """What the run's identity records of it."""

    @property
    def needs_gold(self) -> bool:
        return isinstance(self.function, reward_models.MathReward)

    @property
    def parses_replies(self) -> bool:
        return isinstance(self.function, reward_models.MathReward | reward_models.FormatReward)


@contextmanager
def reward_errors_as_input() -> Iterator[None]:
    try:
        yield
    except reward_models.RewardError as error:
        raise InputError(str(error)) from error


def build_rewards(sources: Sequence[RewardConfig | reward_models.RewardFunction], max_new_tokens: int) -> list[Reward]:
    rewards: list[Reward] = []
    for source in sources:
        function = source if callable(source) else _function(source, max_new_tokens)
        weight = 1.0 if callable(source) else source.weight
        given = {} if callable(source) else source.model_dump(exclude={"type", "function"}, exclude_defaults=True)
        named = getattr(function, "func", function)
        name = getattr(named, "__name__", type(named).__name__)
        if any(reward.name == name for reward in rewards):
            name = f"{name}_{len(rewards) + 1}"
        rewards.append(Reward(name, function, weight, given))
    return rewards


def _function(config: RewardConfig, max_new_tokens: int) -> reward_models.RewardFunction:
    match config.type:
        case "math":
            return reward_models.MathReward(config.format)
        case "format":
            return reward_models.FormatReward(config.format, config.reasoning)
        case "length":
            free_tokens = max_new_tokens * 4 // 5 if config.free_tokens is None else config.free_tokens
            if free_tokens >= max_new_tokens:
                raise InputError(
                    f"The length reward's free_tokens must be below sampling.max_new_tokens ({max_new_tokens})."
                )
            return reward_models.LengthPenalty(free_tokens, max_new_tokens)
        case "model":
            return reward_models.LearnedReward(config.name, config.label)
        case "string_check":
            return reward_models.StringCheck(config.input, config.reference, config.operation)
        case "python":
            return load_function(config.function)
