"""Everything about a run that can be checked before weights load."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import reward_models
from llm_rl.config import Recipe, Source
from llm_rl.data.held_out import evaluation_prompts, hold_out
from llm_rl.data.order import PromptOrder
from llm_rl.data.problems import Problems, load_problems, scan
from llm_rl.data.rendering import Renderer
from llm_rl.data.sources import Table
from llm_rl.errors import InputError
from llm_rl.policy.description import ModelDescription, describe_model, room_for_prompt
from llm_rl.policy.lora import adapter_settings
from llm_rl.records import Prompt
from llm_rl.rewards import build_rewards
from llm_rl.runs.trackers import check_trackers
from llm_rl.scoring import Grader

Rows = Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    model: ModelDescription
    grader: Grader
    renderer: Renderer
    train: list[Problems]
    held_out: list[Problems]
    eval_prompts: list[Prompt]
    longest_rollout: int

    @property
    def train_size(self) -> int:
        return sum(map(len, self.train))

    @cached_property
    def _order(self) -> PromptOrder:
        return PromptOrder([len(p) for p in self.train], [p.weight for p in self.train], self.recipe.run.seed)

    def train_prompts(self, positions: Iterable[int]) -> list[Prompt]:
        rows = (row for position in positions for row in self._order.take(position, 1))
        return self.renderer.tokenised([self.train[source][index] for source, index in rows])

    def last_step(self, step: int, prompts_used: int) -> int:
        """Where a run that has come this far ends: at `run.steps` or after `data.passes`, whichever is first."""
        steps, passes = self.recipe.run.steps, self.recipe.data.passes
        if steps and not passes:
            return steps
        prompts_left = (passes or 1) * self.train_size - prompts_used
        by_passes = step + math.ceil(prompts_left / self.recipe.sampling.prompts_per_step)
        return min(by_passes, steps or by_passes)

    def evaluates_after(self, step: int, last_step: int) -> bool:
        every = self.recipe.run.eval_every
        return bool(every and self.eval_prompts) and (step % every == 0 or step >= last_step)

    def identity(self) -> dict[str, Any]:
        """What makes this run this run. A folder with another identity is never resumed."""
        recipe = self.recipe
        return {
            "model.name": self.model.adapter or self.model.base,
            "model.lora": recipe.model.lora and recipe.model.lora.model_dump(),
            "run.seed": recipe.run.seed,
            "the training data": _fingerprint(self.train),
            "the evaluation data": _fingerprint(self.held_out),
            **{f"data.{key}": getattr(recipe.data, key) for key in ("system_prompt", "chat_template")},
            "data.chat_template_args": repr(sorted(recipe.data.chat_template_args.items())),
            "rewards": {reward.name: reward.settings for reward in self.grader.rewards},
            **dict(_flatten("algorithm", recipe.algorithm.model_dump())),
            **dict(_flatten("evaluation", recipe.evaluation.model_dump())),
        }


def prepare_job(
    recipe: Recipe,
    rewards: Sequence[reward_models.RewardFunction] | None = None,
    dataset: Rows | None = None,
    eval_dataset: Rows | None = None,
    trains: bool = True,
) -> Job:
    """A job that only evaluates reads the training data only to hold a share of it out."""
    data = recipe.data
    if not all(map(callable, rewards or ())):
        raise InputError("rewards= takes functions, such as reward_models.math_reward. Others go in the recipe.")
    if trains and dataset is None and not data.train:
        raise InputError("The recipe needs data.train: a data file, a hub dataset, or arithmetic.")
    check_trackers(recipe)
    built = build_rewards(rewards or recipe.rewards, recipe.sampling.max_new_tokens)
    if recipe.sampling.drop_flat not in (None, *(names := [reward.name for reward in built])):
        raise InputError(f"sampling.drop_flat must name one of the run's rewards: {', '.join(names)}.")
    needs_gold = any(reward.needs_gold for reward in built)

    def load(rows: Rows | None, argument: str, sources: list[Source], key: str, split: str) -> list[Problems]:
        if rows is not None:
            return [scan(Table(argument, rows), data, reward_models.gold_answer, needs_gold)]
        return [load_problems(source, data, key, split, reward_models.gold_answer, needs_gold) for source in sources]

    train = load(dataset, "dataset", data.train, "data.train", "train") if trains or data.holdout else []
    held_out = load(eval_dataset, "eval_dataset", data.eval, "data.eval" if trains else "--data", "test")

    model = describe_model(recipe.model.name)
    if recipe.model.lora:
        adapter_settings(model, recipe.model.lora)
    renderer, room, longest = Renderer(data, model.tokenizer), room_for_prompt(recipe, model), 0
    for side in (train, held_out):
        for index, problems in enumerate(side):
            side[index], length = renderer.within(problems, room)
            side[index].report()
            longest = max(longest, length)
    if data.holdout:
        train, held_out = hold_out(train, data.holdout)
    eval_prompts = renderer.tokenised(evaluation_prompts(held_out, train, recipe.evaluation.limit))

    columns = dict.fromkeys(name for problems in train + held_out for name in problems.table.column_names)
    grader = Grader(built, model.tokenizer, list(columns))
    grader.check_rewards([p[index] for p in train + held_out for index in range(0, len(p), len(p) // 100 + 1)])
    return Job(recipe, model, grader, renderer, train, held_out, eval_prompts, longest + recipe.sampling.max_new_tokens)


def _fingerprint(sources: list[Problems]) -> str:
    return "; ".join(
        f"{len(p)} rows, digest {p.digest[:12]}" + (f", weight {p.weight}" if p.weight else "") for p in sources
    )


def _flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield key, value
        return
    for name, inner in value.items():
        yield from _flatten(f"{key}.{name}", inner)
