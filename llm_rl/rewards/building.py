"""Turning a recipe's rewards, or those passed from Python, into named and weighted functions."""

import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

import reward_models
from llm_rl.config.schema import PythonRewardConfig, RewardConfig, Weighted
from llm_rl.errors import InputError
from llm_rl.records import Prompt
from llm_rl.rewards.code_digest import code_digest
from llm_rl.rewards.process_state import restoring_process_state
from llm_rl.rewards.roles import Role
from reward_models import FormatReward, LearnedReward, LengthPenalty, MathReward, RewardFunction, StringCheck
from reward_models.functions import load_function

GivenReward = RewardFunction | Mapping[str, Any]
"""A reward passed from Python: a function, or a mapping with `function` and optionally `weight` and `main`."""

_BUILT_IN = (FormatReward, LearnedReward, LengthPenalty, MathReward, reward_models.ReasoningGymReward, StringCheck)


@dataclass(frozen=True)
class Reward:
    """One of a run's rewards. `name` is its function's or its type's, with a number added if that is taken."""

    name: str
    function: RewardFunction
    weight: float
    is_marked_main: bool
    settings: dict[str, Any]
    """Its settings that differ from the defaults."""
    code: str | None
    """A digest of the function, for noticing edits. None for a built-in reward that the recipe fully describes."""

    @property
    def is_built_in(self) -> bool:
        return type(self.function) in _BUILT_IN

    @property
    def needs_gold(self) -> bool:
        """Whether it can score only rows that have a gold answer."""
        return isinstance(self.function, MathReward)

    @property
    def stands_alone(self) -> bool:
        """Whether this reward makes a row worth training on even if the row has no gold answer."""
        return self.weight > 0 and not (self.needs_gold or self.role.checks_form_only)

    def applies_to(self, prompt: Prompt) -> bool:
        """Whether the prompt's source uses this reward, and the prompt has a gold answer if one is needed."""
        is_listed = prompt.rewards is None or self.name in prompt.rewards
        return is_listed and not (self.needs_gold and prompt.answer is None)

    @property
    def named_columns(self) -> set[str]:
        """The columns that it asks for by name. A function may also read others from its `**kwargs`."""
        if isinstance(self.function, StringCheck):
            templates = self.settings.get("input", "") + self.settings.get("reference", "{{item.answer}}")
            return {name.strip() for name in re.findall(r"item\.([^.\[}]+)", templates)}
        names = set() if self.is_built_in else set(inspect.signature(self.function).parameters)
        return names | ({"reward_model"} if "ground_truth" in names else set())

    @property
    def role(self) -> Role:
        """The facts that decide whether it is the main reward."""
        checks_gold = self.needs_gold or (isinstance(self.function, StringCheck) and self.function.reads_columns)
        checks_form_only = isinstance(self.function, FormatReward | LengthPenalty)
        return Role(self.name, self.weight, self.is_marked_main, checks_gold, checks_form_only)

    @property
    def reads_columns(self) -> bool:
        """Whether it must be passed the dataset's columns, which are copied for each call."""
        return not isinstance(self.function, MathReward | FormatReward)

    @property
    def parses_replies(self) -> bool:
        """Whether it separates reasoning from the answer, and so must see a <think> that the prompt opened."""
        return isinstance(self.function, MathReward | FormatReward | StringCheck | reward_models.ReasoningGymReward)


def built_in_digest() -> str:
    """Returns a digest of the built-in rewards' source code, which shows when an upgrade has changed them."""
    sources = sorted(Path(reward_models.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]


@contextmanager
def reward_errors_as_input() -> Iterator[None]:
    """Turns a RewardError from `reward_models` into an InputError."""
    try:
        yield
    except reward_models.RewardError as error:
        raise InputError(str(error)) from error


def build_rewards(sources: Sequence[RewardConfig | GivenReward], max_new_tokens: int) -> list[Reward]:
    """Returns a `Reward` for each recipe entry or Python function. `max_new_tokens` is for the length reward."""
    rewards: list[Reward] = []
    for source in sources:
        if not isinstance(source, Weighted):
            function, config = _given(source)
        else:
            with restoring_process_state():  # importing a user's file runs it
                function, config = _function(source, max_new_tokens), source
        named = getattr(function, "func", function)
        name = getattr(named, "__name__", type(named).__name__)
        if any(reward.name == name for reward in rewards):
            name = f"{name}_{len(rewards) + 1}"
        if config.main and config.weight < 0:
            raise InputError(f"The main reward, '{name}', has a negative weight, but a higher score must be better.")
        settings = config.model_dump(exclude={"type", "function"}, exclude_defaults=True)
        code = None if config is source and type(function) in _BUILT_IN else digest_of(function)
        rewards.append(Reward(name, function, config.weight, config.main, settings, code))
    if sum(reward.is_marked_main for reward in rewards) > 1:
        raise InputError("Only one of the rewards can be marked as main.")
    return rewards


def digest_of(function: RewardFunction) -> str:
    """Returns a digest of a user's function's code, or of a built-in function's settings."""
    return code_digest(tuple(vars(function).values()) if type(function) in _BUILT_IN else function)


def _given(source: GivenReward) -> tuple[RewardFunction, RewardConfig]:
    entry = dict(source) if isinstance(source, Mapping) else {"function": source}
    try:
        if callable(entry.get("function")):
            return entry["function"], PythonRewardConfig(**entry | {"function": ""})
    except ValidationError:
        pass
    raise InputError(
        "rewards= takes functions, such as reward_models.math_reward, or entries such as "
        "{'function': solved, 'weight': 2, 'main': True}. Put other kinds of reward in the recipe."
    )


def _function(config: RewardConfig, max_new_tokens: int) -> RewardFunction:
    match config.type:
        case "math":
            return MathReward(config.format)
        case "format":
            return FormatReward(config.format, config.reasoning)
        case "length":
            free_tokens = max_new_tokens * 4 // 5 if config.free_tokens is None else config.free_tokens
            if free_tokens >= max_new_tokens:
                raise InputError(
                    f"The length reward's free_tokens must be below sampling.max_new_tokens ({max_new_tokens})."
                )
            return LengthPenalty(free_tokens, max_new_tokens)
        case "model":
            return LearnedReward(config.name, config.label)
        case "string_check":
            return StringCheck(config.input, config.reference, config.operation)
        case "python":
            return load_function(config.function)
