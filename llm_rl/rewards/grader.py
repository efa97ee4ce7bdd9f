"""Applying all of a run's rewards to groups, and keeping their failures apart from their scores."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from transformers import TrainerState

from llm_rl.records import ROLLOUT_KEYS, Episode, Failure, Group, Prompt, Row, ScoredGroup
from llm_rl.rewards.building import Reward
from llm_rl.rewards.calls import Call, Fault, Outcome, Score, run_calls
from llm_rl.rewards.gym_rows import with_gym_checks
from llm_rl.rewards.process_state import child_processes, end_processes
from llm_rl.rewards.reply_form import WatchedText
from llm_rl.rewards.reply_text import ReplyReader
from llm_rl.rewards.retries import Retries
from llm_rl.rewards.roles import main_reward
from llm_rl.rewards.time_limits import TimedOut
from reward_models import StringCheck
from reward_models.functions import as_messages, text_of

_TRIAL_PROMPTS = 8
_TRIAL_REPLY = "The answer is 42."


@dataclass
class _Reply:
    prompt: Prompt
    episode: Episode
    text: str
    starts_in_reasoning: bool = False
    scores: dict[str, float | None] = field(default_factory=dict)
    notes: Row = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    failure: Failure | None = None


@dataclass
class Grader:
    """Scores groups with a run's rewards. Call `prepare` once, and then `score`.

    `column_names` are the dataset's columns, which rewards get as keywords. `timeout_seconds` limits one call.
    """

    rewards: list[Reward]
    tokenizer: Any
    column_names: list[str]
    timeout_seconds: float
    _wants_messages: set[str] = field(default_factory=set)
    """The names of the rewards that expect messages even where the dataset has text."""
    _seconds_per_reply: dict[str, float] = field(default_factory=dict)
    """Extra time for each reply, for rewards that were too slow to score a whole batch within the limit."""

    @property
    def main_reward(self) -> str:
        """The name of the run's main reward, or `WEIGHTED_SUM`."""
        return main_reward([reward.role for reward in self.rewards])

    def main_reward_of(self, prompt: Prompt) -> str:
        """Returns the name of the main reward among those that apply to the prompt."""
        return main_reward([reward.role for reward in self.rewards if reward.applies_to(prompt)])

    def prepare(self, sample: Sequence[Prompt], state: TrainerState) -> None:
        """Checks that each reward can be called on `sample`, and finds out whether it expects text or messages."""
        for reward in self.rewards:
            if not (prompts := [prompt for prompt in sample if reward.applies_to(prompt)]):
                continue
            as_text = [prompt for prompt in prompts if prompt.was_text or isinstance(prompt.content, str)]
            if isinstance(reward.function, StringCheck):
                reward.function.check_rows([prompt.columns for prompt in prompts])
            self._call(reward, [self._trial_reply(prompts[0])], state).check_signature()
            if as_text and not reward.is_built_in and self._reads_messages(reward, as_text, state):
                self._wants_messages.add(reward.name)

    def score(self, groups: Sequence[Group], state: TrainerState | None = None) -> list[ScoredGroup]:
        """Returns the groups with their scores. `state` is passed to rewards as `trainer_state`.

        A reply on which a reward failed has no total. `rank_failures` may give it one, once the whole step is scored.
        """
        by_group = [self._replies(group) for group in groups]
        # The main reward goes first, so that it keeps the plain key when several log a note such as `extracted`.
        rewards = sorted(self.rewards, key=lambda reward: reward.name != self.main_reward)
        batches = [(reward, *_batch_for(reward, by_group)) for reward in rewards]
        batches = [(reward, replies, spans) for reward, replies, spans in batches if replies]
        children = child_processes() if not all(reward.is_built_in for reward, _, _ in batches) else set()
        first_calls = run_calls([self._call(reward, replies, state) for reward, replies, _ in batches])
        for (reward, replies, spans), outcomes in zip(batches, first_calls, strict=True):
            for index, failure in self._retry(reward, replies, spans, outcomes, state).items():
                if failure.by_reply or not replies[index].failure:
                    replies[index].failure = failure
            for reply, outcome in zip(replies, outcomes, strict=True):
                if isinstance(outcome, Score):
                    _record(reply, reward.name, outcome)
            if any(isinstance(outcome, Fault) and outcome.kind is TimedOut for outcome in outcomes):
                end_processes(child_processes() - children)  # such as a pool's worker that is stuck on a reply
        return [self._scored(group, replies) for group, replies in zip(groups, by_group, strict=True)]

    @cached_property
    def _reader(self) -> ReplyReader:
        return ReplyReader(self.tokenizer)

    def _replies(self, group: Group) -> list[_Reply]:
        """Decodes the group's replies. Each starts with the prompt's prefill, if there is one."""
        start = len(group.prompt.token_ids) - group.prompt.prefill_tokens
        asked = replace(group.prompt, token_ids=group.prompt.token_ids[:start])
        prefill = group.prompt.token_ids[start:]
        opened = self._reader.opens_reasoning(asked)
        texts = (self._reader.text(asked, Episode(prefill + e.token_ids, [], e.stop_reason)) for e in group.episodes)
        return [_Reply(group.prompt, e, text, opened) for e, text in zip(group.episodes, texts, strict=True)]

    def _trial_reply(self, prompt: Prompt) -> _Reply:
        token_ids = self.tokenizer.encode(_TRIAL_REPLY, add_special_tokens=False)
        return _Reply(prompt, Episode(token_ids, [], "end_token"), _TRIAL_REPLY)

    def _reads_messages(self, reward: Reward, prompts: Sequence[Prompt], state: TrainerState) -> bool:
        """Whether the function indexes text as if it were messages, as those for TRL's conversational data do."""
        uses: list[str] = []
        replies = [
            replace(
                self._trial_reply(replace(prompt, content=WatchedText(str(prompt.content), uses))),
                text=WatchedText(_TRIAL_REPLY, uses),
            )
            for prompt in prompts[:: -(-len(prompts) // _TRIAL_PROMPTS)]
        ]
        ((first, *_),) = run_calls([self._call(reward, replies, state)])
        if not uses and isinstance(first, Fault) and first.kind is not TimedOut:  # one bad row may have ended the call
            run_calls([self._call(reward, [reply], state) for reply in replies[1:]])
        return bool(uses)

    def _retry(
        self, reward: Reward, replies: list[_Reply], spans: list[range], outcomes: list[Outcome], state: Any
    ) -> dict[int, Failure]:
        """Retries the faults in `outcomes`, and updates it in place. Returns the remaining failures, by index."""
        if not (faults := [outcome for outcome in outcomes if isinstance(outcome, Fault)]):
            return {}

        def call(indices: Sequence[int]) -> list[Outcome]:
            return run_calls([self._call(reward, [replies[index] for index in indices], state)])[0]

        started = time.monotonic()
        failures = Retries(call, spans, outcomes, self.timeout_seconds).run()
        if faults[0].kind is TimedOut and not failures:
            self._seconds_per_reply[reward.name] = 2 * (time.monotonic() - started) / len(replies)
        return failures

    def _call(self, reward: Reward, replies: list[_Reply], state: TrainerState | None) -> Call:
        """Returns a call for these replies. Its arguments are copies, so a function cannot change the training data."""
        prompts = [reply.prompt for reply in replies]
        columns: dict[str, list[Any]] = {"answer": [prompt.answer for prompt in prompts]}
        if reward.reads_columns:
            columns |= {name: [copy.deepcopy(p.columns.get(name)) for p in prompts] for name in self.column_names}
        turns = [self._turns(reward, reply) for reply in replies]
        arguments = columns | {
            "prompts": [prompt for prompt, _ in turns],
            "completions": [completion for _, completion in turns],
            "completion_ids": [list(reply.episode.token_ids) for reply in replies],
            "truncated": [reply.episode.truncated for reply in replies],
            "trainer_state": copy.deepcopy(state),
        }
        allowance = (len(replies) - 1) * self._seconds_per_reply.get(reward.name, 0)
        return Call(*with_gym_checks(reward, arguments, prompts), self.timeout_seconds + allowance)

    def _turns(self, reward: Reward, reply: _Reply) -> tuple[Any, Any]:
        """Returns the prompt and the completion in the form that the reward expects: text or messages."""
        content = reply.prompt.content
        content = content if isinstance(content, str) else copy.deepcopy(content)
        text = f"<think>{reply.text}" if reply.starts_in_reasoning and reward.parses_replies else reply.text
        if reward.name in self._wants_messages:
            content = as_messages(content)
        elif reply.prompt.was_text and not reward.is_built_in:  # the function is written for the dataset's form
            content = text_of(content)
        return content, text if isinstance(content, str) else [{"role": "assistant", "content": text}]

    def _scored(self, group: Group, replies: list[_Reply]) -> ScoredGroup:
        return ScoredGroup(
            group,
            texts=[reply.text for reply in replies],
            scores={reward.name: [reply.scores.get(reward.name) for reply in replies] for reward in self.rewards},
            rewards=[self._total(reply) for reply in replies],
            failures=[reply.failure for reply in replies],
            notes=[reply.notes for reply in replies],
            metrics=[reply.metrics for reply in replies],
            main_reward=self.main_reward_of(group.prompt),
        )

    def _total(self, reply: _Reply) -> float | None:
        terms = [r.weight * score for r in self.rewards if (score := reply.scores.get(r.name)) is not None]
        return sum(terms) if terms and not reply.failure else None


def _batch_for(reward: Reward, by_group: list[list[_Reply]]) -> tuple[list[_Reply], list[range]]:
    """Returns the replies that the reward applies to, and the range of each group's indices among them."""
    groups = [replies for replies in by_group if replies and reward.applies_to(replies[0].prompt)]
    spans = [range(*ends) for ends in pairwise(accumulate(map(len, groups), initial=0))]
    return [reply for replies in groups for reply in replies], spans


def _record(reply: _Reply, name: str, outcome: Score) -> None:
    reply.scores[name] = outcome.value
    reply.metrics |= outcome.metrics
    for key, value in outcome.extras.items():
        reply.notes[f"{name}/{key}" if key in ROLLOUT_KEYS or key in reply.notes else key] = value


def rank_failures(groups: Sequence[ScoredGroup]) -> list[ScoredGroup]:
    """Returns the groups, with the lowest total given to each reply that broke a reward, so breaking never pays."""
    scored_totals = {total for scored in groups for total in scored.rewards if total is not None}
    # If all other totals are equal, as with a reward that either passes or raises, a tie would teach nothing.
    # The reply then gets 0, if that is lower.
    lowest = min(scored_totals | {0.0} if len(scored_totals) == 1 else scored_totals, default=None)

    def totals(scored: ScoredGroup) -> list[float | None]:
        pairs = zip(scored.rewards, scored.failures, strict=True)
        return [lowest if failure and failure.by_reply else total for total, failure in pairs]

    return [replace(scored, rewards=totals(scored)) for scored in groups]
