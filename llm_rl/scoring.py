"""Scoring groups with a recipe's rewards."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import reward_models
from llm_rl.config import RewardConfig
from llm_rl.records import Completion, Group, Prompt, ScoredGroup


@dataclass(frozen=True)
class Reward:
    name: str
    function: reward_models.RewardFunction
    weight: float = 1.0

    @property
    def needs_gold(self) -> bool:
        return self.function is reward_models.math_reward


def build_rewards(sources: Sequence[RewardConfig | reward_models.RewardFunction]) -> list[Reward]:
    rewards: list[Reward] = []
    for source in sources:
        if callable(source):
            function, weight = source, 1.0
        elif source.type == "math":
            function, weight = reward_models.math_reward, source.weight
        else:
            function, weight = reward_models.load_function(source.function), source.weight
        named = getattr(function, "func", function)
        name = "math" if function is reward_models.math_reward else getattr(named, "__name__", type(named).__name__)
        if any(reward.name == name for reward in rewards):
            name = f"{name}_{len(rewards) + 1}"
        rewards.append(Reward(name, function, weight))
    return rewards


@dataclass(frozen=True)
class Grader:
    rewards: list[Reward]
    tokenizer: Any

    @property
    def main_reward(self) -> str:
        """The reward that decides whether a reply passes."""
        return next((reward for reward in self.rewards if reward.needs_gold), self.rewards[0]).name

    def check_signatures(self, prompt: Prompt) -> None:
        for reward in self.rewards:
            offered = _arguments([(prompt, Completion([], [], False), "")], reward)
            reward_models.accepted_arguments(reward.function, reward.name, offered)

    def score(self, groups: Sequence[Group]) -> list[ScoredGroup]:
        if not groups:
            return []
        replies = [(group.prompt, c, self._decode(c)) for group in groups for c in group.completions]
        texts = iter(text for _, _, text in replies)
        columns = {
            reward.name: iter(reward_models.call_reward(reward.function, reward.name, _arguments(replies, reward)))
            for reward in self.rewards
        }
        scored = []
        for group in groups:
            size = len(group.completions)
            scores = {name: list(islice(column, size)) for name, column in columns.items()}
            totals = [self._total(row) for row in zip(*scores.values(), strict=True)]
            scored.append(ScoredGroup(group, list(islice(texts, size)), scores, totals))
        return scored

    def _decode(self, completion: Completion) -> str:
        token_ids = completion.token_ids if completion.truncated else completion.token_ids[:-1]
        return self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _total(self, scores: Sequence[float | None]) -> float | None:
        terms = [reward.weight * score for reward, score in zip(self.rewards, scores, strict=True) if score is not None]
        return sum(terms) if terms else None


def _arguments(replies: Sequence[tuple[Prompt, Completion, str]], reward: Reward) -> dict[str, list[Any]]:
    """Keywords in TRL's convention, copied so that a function cannot change what is trained on."""
    prompts = [prompt for prompt, _, _ in replies]
    gold = {"answer": [prompt.answer for prompt in prompts]}
    columns = {name: [prompt.columns[name] for prompt in prompts] for name in prompts[0].columns}
    arguments: dict[str, list[Any]] = gold if reward.needs_gold else copy.deepcopy(gold | columns)
    return arguments | {
        "prompts": [copy.deepcopy(prompt.content) for prompt in prompts],
        "completions": [
            text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]
            for prompt, _, text in replies
        ],
        "completion_ids": [list(completion.token_ids) for _, completion, _ in replies],
        "truncated": [completion.truncated for _, completion, _ in replies],
    }
