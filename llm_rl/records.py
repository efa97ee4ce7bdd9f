"""What passes from one stage of a step to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, zip_longest
from typing import Any, Literal

Row = dict[str, Any]
Messages = list[dict[str, Any]]
StopReason = Literal["end_token", "stop_string", "length"]
"""The model ended its turn, wrote one of `sampling.stop`, or reached `sampling.max_new_tokens`."""

WEIGHTED_SUM = "weighted sum"
"""Stands for the main reward's name where no single reward is the main one."""
ROLLOUT_KEYS = (
    "group", "source", "prompt", "completion", "answer", "reward", "rewards", "advantage", "tokens", "token_ids",
    "truncated", "stop_reason", "error", "error_cause", "main_reward",
)  # fmt: skip
"""The rollout log's own fields, which no reward's note may take."""


@dataclass(frozen=True, slots=True)
class Prompt:
    content: str | Messages
    """The question with its passage and options, or the conversation up to the reply."""
    token_ids: list[int]
    answer: str | None = None
    columns: Row = field(default_factory=dict)
    origin: str = ""
    """The source and row, for messages."""
    tools: list[Row] | None = None
    """JSON schemas, for the chat template."""
    prefill: str = ""
    """The opening of the reply, which the model continues."""
    prefill_tokens: int = 0
    """How many of the last `token_ids` are the prefill's."""
    was_text: bool = False
    """Whether the dataset gave it as text, even if a system prompt's column has made messages of it."""
    rewards: tuple[str, ...] | None = None
    """The names of those that its source lists, or None for all."""
    keys: tuple[int, ...] = ()
    """What a run stores of a prompt that it trains on, to know it again."""
    id: int | None = None
    """Its index among the run's training prompts, which a resumed run keeps. None outside training."""


@dataclass(frozen=True, slots=True)
class Episode:
    """Everything that follows a prompt. A single reply is an episode of one turn.

    With a tool's result at positions 2 and 3, five tokens have the `mask` [1, 1, 0, 0, 1] and three `logprobs`.
    """

    token_ids: list[int]
    """As sampled, with the end token if there was one. They are never decoded and encoded again."""
    logprobs: list[float]
    """One for each token that the policy drew: the sampler's own, at the sampling temperature."""
    stop_reason: StopReason
    mask: list[bool] | None = None
    """Whether the policy drew each token. None means that it drew them all."""
    messages: Messages | None = None
    """The turns after the prompt. None for a single reply, whose text is read from its tokens."""

    @property
    def truncated(self) -> bool:
        return self.stop_reason == "length"

    @property
    def drawn_ids(self) -> list[int]:
        """The tokens that the policy drew. Only these reach the output layer and the loss."""
        return self.token_ids if self.mask is None else list(compress(self.token_ids, self.mask))


@dataclass(frozen=True, slots=True)
class Group:
    prompt: Prompt
    episodes: list[Episode]
    weight_version: int


@dataclass(frozen=True, slots=True)
class Failure:
    """A reward gave a reply no score, even when it was tried again."""

    message: str
    cause: Literal["reply", "row", "outage"]
    """The reward fails on just this reply of its group; on all that it is given of this row; or is down."""

    @property
    def by_reply(self) -> bool:
        return self.cause == "reply"


@dataclass(frozen=True, slots=True)
class ScoredGroup:
    """Each list has one entry a completion."""

    group: Group
    texts: list[str]
    scores: dict[str, list[float | None]]
    """By reward. None where it does not apply, or failed."""
    rewards: list[float | None]
    """The weighted sum of `scores`. For a reply that broke a reward, it becomes the step's lowest."""
    failures: list[Failure | None]
    notes: list[Row]
    """For the rollout log: what rewards said of a completion."""
    metrics: list[dict[str, float]]
    """Figures that rewards asked to have logged."""
    main_reward: str | None = None
    """Among the rewards that apply to this prompt."""

    @property
    def left_out(self) -> list[bool]:
        """Whether a failure has left the completion with no total to train on."""
        return [
            failure is not None and total is None for failure, total in zip(self.failures, self.rewards, strict=True)
        ]

    def is_flat(self, name: str | None = None) -> bool:
        """On the named reward if it applies, else on the sum. A completion without a sum does not count."""
        if any(failure and failure.by_reply and out for failure, out in zip(self.failures, self.left_out, strict=True)):
            return False  # it has yet to be ranked below the others
        applies = name is not None and any(score is not None for score in self.scores[name])
        pairs = zip(self.rewards, self.scores[name] if name and applies else self.rewards, strict=True)
        return len({score for total, score in pairs if total is not None and score is not None}) < 2


@dataclass(frozen=True, slots=True)
class Rollout:
    """One completion on its way to the loss. It no longer needs the rest of its group."""

    prompt_ids: tuple[int, ...]
    episode: Episode
    advantages: list[float]
    """One a token."""
    reward: float | None = None
    """For a critic."""

    def __len__(self) -> int:
        return len(self.episode.token_ids)


def rollouts_of(
    groups: Sequence[Group], advantages: Sequence[Sequence[float]] = (), rewards: Sequence[Sequence[float | None]] = ()
) -> list[Rollout]:
    """Gives each completion's advantage to all its tokens. Where a group has none, they are zero."""
    rollouts = []
    for group, values, scores in zip_longest(groups, advantages, rewards):
        prompt_ids, count = tuple(group.prompt.token_ids), len(group.episodes)
        rows = zip(group.episodes, values or [0.0] * count, scores or [None] * count, strict=True)
        rollouts += [Rollout(prompt_ids, c, [advantage] * len(c.token_ids), reward) for c, advantage, reward in rows]
    return rollouts


def rollouts_to_train_on(groups: Sequence[ScoredGroup], advantages: Sequence[Sequence[float]]) -> list[Rollout]:
    """Without the replies that a failure left out. If no reply has a reward, there are none."""
    rollouts = rollouts_of([scored.group for scored in groups], advantages, [scored.rewards for scored in groups])
    if all(rollout.reward is None for rollout in rollouts):
        return []
    left_out = (is_out for scored in groups for is_out in scored.left_out)
    return [rollout for rollout, is_out in zip(rollouts, left_out, strict=True) if not is_out]
