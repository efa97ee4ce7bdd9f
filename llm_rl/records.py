"""The records that pass from one stage of a training step to the next."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress, zip_longest
from typing import Any, Literal

Row = dict[str, Any]
Messages = list[dict[str, Any]]
StopReason = Literal["end_token", "stop_string", "length"]
"""The model ended its turn, wrote one of `sampling.stop`, or reached `sampling.max_new_tokens`."""

WEIGHTED_SUM = "weighted sum"
"""Used in place of the main reward's name when no single reward is the main one."""
ROLLOUT_KEYS = (
    "group", "source", "prompt", "completion", "answer", "reward", "rewards", "advantage", "tokens", "token_ids",
    "truncated", "stop_reason", "error", "error_cause", "main_reward",
)  # fmt: skip
"""The fields of the rollout log. A reward may not use these names for its notes."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """One problem from the data, rendered and tokenised for the model."""

    content: str | Messages
    """The question with its passage and options, or the conversation up to the reply."""
    token_ids: list[int]
    answer: str | None = None
    columns: Row = field(default_factory=dict)
    origin: str = ""
    """The data source and row number, for error messages."""
    tools: list[Row] | None = None
    """The JSON schemas of the tools that the chat template describes to the model."""
    prefill: str = ""
    """The opening of the reply, which the model continues."""
    prefill_tokens: int = 0
    """How many of the last `token_ids` are the prefill's."""
    was_text: bool = False
    """Whether the dataset gave the prompt as text. It stays true if adding a system prompt made messages of it."""
    rewards: tuple[str, ...] | None = None
    """The names of the rewards that apply to this prompt's source, or None if all do."""
    keys: tuple[int, ...] = ()
    """Hashes that a run stores for each prompt it trains on, so that evaluation can recognise the prompt later."""
    id: int | None = None
    """Its index among the run's training prompts, which a resumed run keeps. None outside training."""


@dataclass(frozen=True, slots=True)
class Episode:
    """Everything that follows a prompt. A single reply is an episode of one turn.

    With a tool's result at positions 2 and 3, five tokens have the `mask` [1, 1, 0, 0, 1] and three `logprobs`.
    """

    token_ids: list[int]
    """The tokens as sampled, with the end token if there was one. They are never decoded and encoded again."""
    logprobs: list[float]
    """The sampler's log-probability of each token that the policy drew, at the sampling temperature."""
    stop_reason: StopReason
    mask: list[bool] | None = None
    """Whether the policy drew each token. It must have drawn at least one. None means that it drew them all."""
    messages: Messages | None = None
    """The turns after the prompt. None for a single reply, whose text is read from its tokens."""

    def __post_init__(self) -> None:
        if self.mask is not None and (len(self.mask) != len(self.token_ids) or not any(self.mask)):
            raise ValueError("An episode's mask needs one entry for each token, and at least one drawn token.")

    @property
    def truncated(self) -> bool:
        """Whether the length limit cut the episode off."""
        return self.stop_reason == "length"

    @property
    def drawn_ids(self) -> list[int]:
        """The tokens that the policy drew. Only these reach the output layer and the loss."""
        return self.token_ids if self.mask is None else list(compress(self.token_ids, self.mask))

    def only_drawn[T](self, values: Iterable[T]) -> Iterable[T]:
        """Takes one value for each token, and returns those that belong to drawn tokens."""
        return values if self.mask is None else compress(values, self.mask)


@dataclass(frozen=True, slots=True)
class Group:
    """The episodes that were sampled for one prompt. Their rewards are compared to give advantages."""

    prompt: Prompt
    episodes: list[Episode]
    weight_version: int
    """The number of training steps behind the oldest weights that drew any of its tokens."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a reward gave a reply no score, even after retries."""

    message: str
    cause: Literal["reply", "row", "outage"]
    """The reward fails on this reply alone, fails on every reply to this row of the data, or is down altogether."""

    @property
    def by_reply(self) -> bool:
        """Whether the reply itself caused the failure."""
        return self.cause == "reply"


@dataclass(frozen=True, slots=True)
class ScoredGroup:
    """A group with its rewards. Each list has one entry for each completion."""

    group: Group
    texts: list[str]
    scores: dict[str, list[float | None]]
    """Each reward's scores, by its name. A score is None where the reward does not apply or has failed."""
    rewards: list[float | None]
    """The weighted sum of `scores`. A reply that made a reward fail is later given the step's lowest sum."""
    failures: list[Failure | None]
    notes: list[Row]
    """Extra fields that rewards returned for the rollout log."""
    metrics: list[dict[str, float]]
    """Figures that rewards asked to have logged."""
    main_reward: str | None = None
    """The name of the main reward, among those that apply to this prompt."""

    @property
    def left_out(self) -> list[bool]:
        """For each completion, whether a failure has left it without a reward to train on."""
        return [
            failure is not None and total is None for failure, total in zip(self.failures, self.rewards, strict=True)
        ]

    def is_flat(self, name: str | None = None) -> bool:
        """Returns whether the group has fewer than two distinct rewards, and so nothing to teach.

        It looks at the reward called `name` if that applies to this prompt, and otherwise at the weighted sum.
        Completions without a sum are ignored.
        """
        if any(failure and failure.by_reply and out for failure, out in zip(self.failures, self.left_out, strict=True)):
            return False  # that reply will be ranked below the others, so the group has something to teach
        applies = name is not None and any(score is not None for score in self.scores[name])
        pairs = zip(self.rewards, self.scores[name] if name and applies else self.rewards, strict=True)
        return len({score for total, score in pairs if total is not None and score is not None}) < 2


@dataclass(frozen=True, slots=True)
class Rollout:
    """One episode with its prompt and advantages: the learner's input, which no longer needs the rest of its group.

    An episode with the mask [1, 1, 0, 0, 1] has 4 `computed_positions`, 3 `trained_tokens` and 3 `advantages`.
    """

    prompt_ids: tuple[int, ...]
    episode: Episode
    advantages: list[float]
    """The advantage of each token that the policy drew."""
    reward: float | None = None
    """The episode's reward. Only a critic reads it."""

    @property
    def computed_positions(self) -> int:
        """The positions that the model computes after the prompt: all tokens but the last, which predicts nothing."""
        return len(self.episode.token_ids) - 1

    @property
    def trained_tokens(self) -> int:
        """The tokens that the policy drew. Per-token tensors and the loss's denominator count only these."""
        return len(self.episode.drawn_ids)


def rollouts_of(
    groups: Sequence[Group], advantages: Sequence[Sequence[float]] = (), rewards: Sequence[Sequence[float | None]] = ()
) -> list[Rollout]:
    """Returns a rollout for each episode, with the episode's advantage on each of its drawn tokens.

    `advantages` and `rewards` hold a list for each group. Missing advantages are zero, and missing rewards None.
    """
    rollouts = []
    for group, group_advantages, group_rewards in zip_longest(groups, advantages, rewards):
        prompt_ids = tuple(group.prompt.token_ids)
        size = len(group.episodes)
        rows = zip(group.episodes, group_advantages or [0.0] * size, group_rewards or [None] * size, strict=True)
        for episode, advantage, reward in rows:
            rollouts.append(Rollout(prompt_ids, episode, [advantage] * len(episode.drawn_ids), reward))
    return rollouts


def rollouts_to_train_on(groups: Sequence[ScoredGroup], advantages: Sequence[Sequence[float]]) -> list[Rollout]:
    """Returns the groups' rollouts, except those that a failure left out. If no reply has a reward, it returns none."""
    rollouts = rollouts_of([scored.group for scored in groups], advantages, [scored.rewards for scored in groups])
    if all(rollout.reward is None for rollout in rollouts):
        return []
    left_out = (is_out for scored in groups for is_out in scored.left_out)
    return [rollout for rollout, is_out in zip(rollouts, left_out, strict=True) if not is_out]
