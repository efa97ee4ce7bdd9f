"""Everything about a run that can be checked before weights load."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import reward_models
from llm_rl.config import Recipe
from llm_rl.data.order import fingerprint, hold_out
from llm_rl.data.prompts import PromptBuilder
from llm_rl.data.sources import read_rows
from llm_rl.errors import InputError
from llm_rl.policy.description import ModelDescription, describe_model
from llm_rl.policy.lora import adapter_settings
from llm_rl.records import Prompt
from llm_rl.scoring import Grader, build_rewards

log = logging.getLogger(__name__)

Rows = Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    model: ModelDescription
    grader: Grader
    train_prompts: list[Prompt]
    eval_prompts: list[Prompt]

    @property
    def longest_rollout(self) -> int:
        prompts = self.train_prompts + self.eval_prompts
        return max(len(prompt.token_ids) for prompt in prompts) + self.recipe.sampling.max_new_tokens

    def last_step(self, step: int, prompts_seen: int) -> int:
        """Where a run that has come this far ends: at `run.steps` or after `data.passes`, whichever is first."""
        steps, passes = self.recipe.run.steps, self.recipe.data.passes
        if steps and not passes:
            return steps
        prompts_left = (passes or 1) * len(self.train_prompts) - prompts_seen
        by_passes = step + math.ceil(prompts_left / self.recipe.sampling.prompts_per_step)
        return min(by_passes, steps or by_passes)

    def identity(self) -> dict[str, Any]:
        """What makes this run this run. A folder with another identity is never resumed."""
        recipe = self.recipe
        return {
            "model.name": self.model.adapter or self.model.base,
            "model.lora": recipe.model.lora and recipe.model.lora.model_dump(),
            "run.seed": recipe.run.seed,
            "the training data": fingerprint(self.train_prompts),
            "the evaluation data": fingerprint(self.eval_prompts),
            **{f"data.{key}": getattr(recipe.data, key) for key in ("system_prompt", "chat_template")},
            "data.chat_template_args": repr(sorted(recipe.data.chat_template_args.items())),
            "rewards": {reward.name: reward.weight for reward in self.grader.rewards},
            **dict(_flatten("algorithm", recipe.algorithm.model_dump())),
            **dict(_flatten("evaluation", recipe.evaluation.model_dump())),
        }


def prepare_job(
    recipe: Recipe,
    rewards: Sequence[reward_models.RewardFunction] | None = None,
    dataset: Rows | None = None,
    eval_dataset: Rows | None = None,
) -> Job:
    data = recipe.data
    if not all(map(callable, rewards or ())):
        raise InputError("rewards= takes functions, such as reward_models.math_reward. Others go in the recipe.")
    built = build_rewards(rewards or recipe.rewards)
    if dataset is None:
        if data.train is None:
            raise InputError("The recipe needs data.train: a .jsonl file, a hub dataset, or arithmetic.")
        dataset = read_rows(data.train, "data.train", "train")
    if eval_dataset is None and data.eval:
        eval_dataset = read_rows(data.eval, "data.eval", "test")

    model = describe_model(recipe.model.name)
    if recipe.model.lora:
        adapter_settings(model, recipe.model.lora)
    read_gold = reward_models.gold_answer if any(reward.needs_gold for reward in built) else None
    builder = PromptBuilder(data, model.tokenizer, _room_for_prompt(recipe, model), read_gold)
    train_prompts, eval_prompts = builder.build(_as_rows(dataset, "dataset"), "data.train"), []
    if eval_dataset is not None:
        eval_prompts = builder.build(_as_rows(eval_dataset, "eval_dataset"), "data.eval")
    elif data.holdout:
        train_prompts, eval_prompts = hold_out(train_prompts, data.holdout)
    eval_prompts = _spread(eval_prompts, recipe.evaluation.limit)

    trained_on = {tuple(prompt.token_ids) for prompt in train_prompts}
    if overlap := sum(tuple(prompt.token_ids) in trained_on for prompt in eval_prompts):
        log.warning("%d of %d evaluation prompts are also training prompts.", overlap, len(eval_prompts))
    grader = Grader(built, model.tokenizer)
    for prompt in train_prompts[:1] + eval_prompts[:1]:
        grader.check_signatures(prompt)
    return Job(recipe, model, grader, train_prompts, eval_prompts)


def _room_for_prompt(recipe: Recipe, model: ModelDescription) -> int:
    limit, new_tokens = recipe.data.max_prompt_tokens, recipe.sampling.max_new_tokens
    if model.context_length is None:
        return limit
    if new_tokens >= model.context_length:
        raise InputError(
            f"sampling.max_new_tokens={new_tokens} leaves no room for a prompt in this model's "
            f"{model.context_length} positions. Lower it."
        )
    return min(limit, model.context_length - new_tokens)


def _as_rows(rows: Rows, argument: str) -> list[dict[str, Any]]:
    listed = list(rows)
    if not all(isinstance(row, Mapping) for row in listed):
        raise InputError(f"{argument} must be one split of a datasets.Dataset, or a list of dictionaries.")
    return [dict(row) for row in listed]


def _spread(prompts: list[Prompt], limit: int | None) -> list[Prompt]:
    """Evenly spaced, because a file may be sorted by topic or difficulty."""
    if limit is None or len(prompts) <= limit:
        return prompts
    return [prompts[index * len(prompts) // limit] for index in range(limit)]


def _flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield key, value
        return
    for name, inner in value.items():
        yield from _flatten(f"{key}.{name}", inner)
