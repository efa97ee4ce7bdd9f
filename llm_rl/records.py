"""What passes from one stage of a step to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

Row = dict[str, Any]
Messages = list[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Prompt:
    content: str | Messages
    """As the dataset gives it."""
    token_ids: list[int]
    answer: str | None = None
    columns: Row = field(default_factory=dict)
    origin: str = ""
    """The source and row, for messages."""


@dataclass(frozen=True, slots=True)
class Completion:
    token_ids: list[int]
    """As sampled, with the stop token if there was one."""
    logprobs: list[float]
    """The sampler's own, at the sampling temperature."""
    truncated: bool


@dataclass(frozen=True, slots=True)
class Group:
    prompt: Prompt
    completions: list[Completion]
    weight_version: int


@dataclass(frozen=True, slots=True)
class ScoredGroup:
    """Each list has one entry a completion. None means that a reward does not apply."""

    group: Group
    texts: list[str]
    scores: dict[str, list[float | None]]
    rewards: list[float | None]
    """The weighted sum of `scores`. None also where a reward failed."""
    notes: list[Row]
    """For the rollout log: what rewards said of a completion, and an `error` if one failed."""
    metrics: list[dict[str, float]]
    """Figures that rewards asked to have logged."""

    def is_flat(self, name: str | None = None) -> bool:
        """On the named reward, or on their sum. A completion without a sum is not trained on, and does not count."""
        pairs = zip(self.rewards, self.scores[name] if name else self.rewards, strict=True)
        return len({score for total, score in pairs if total is not None and score is not None}) < 2


@dataclass(frozen=True, slots=True)
class Rollout:
    """One completion on its way to the loss. It no longer needs the rest of its group."""

    prompt_ids: tuple[int, ...]
    completion: Completion
    advantages: list[float]
    """One a token."""
    reward: float | None = None
    """For a critic."""

    def __len__(self) -> int:
        return len(self.completion.token_ids)


def rollouts_of(
    groups: Sequence[Group], advantages: Sequence[Sequence[float]] = (), rewards: Sequence[Sequence[float | None]] = ()
) -> list[Rollout]:
    """Gives each completion's advantage to all its tokens. Where a group has none, they are zero."""
    rollouts = []
    for group, values, scores in zip_longest(groups, advantages, rewards):
        prompt_ids, count = tuple(group.prompt.token_ids), len(group.completions)
        rows = zip(group.completions, values or [0.0] * count, scores or [None] * count, strict=True)
        rollouts += [Rollout(prompt_ids, c, [advantage] * len(c.token_ids), reward) for c, advantage, reward in rows]
    return rollouts
