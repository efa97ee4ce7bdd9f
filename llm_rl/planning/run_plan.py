"""The plan of a run: everything that can be read and checked before weights load."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from transformers import TrainerState

import reward_models
from llm_rl.config.recipe_files import recipe_tree
from llm_rl.config.schema import Recipe, Source
from llm_rl.data.held_out import EvaluationSet, evaluation_set, hold_out
from llm_rl.data.problems import Problems, load_problems, scan
from llm_rl.data.prompt_source import FixedOrderSource, PromptSource
from llm_rl.data.rendering import Renderer
from llm_rl.data.sources import Table
from llm_rl.errors import InputError
from llm_rl.policy.description import ModelDescription, room_for_prompt
from llm_rl.policy.lora import adapter_settings
from llm_rl.records import Prompt
from llm_rl.rewards.building import GivenReward, Reward, build_rewards
from llm_rl.rewards.grader import Grader
from llm_rl.rewards.scope import gold_demand, report_source
from llm_rl.runs.checkpoints import Progress
from llm_rl.runs.history import Period, code_key
from llm_rl.runs.origin import describe
from llm_rl.runs.trackers import check_trackers
from llm_rl.runs.trained_prompts import inherited_keys

log = logging.getLogger(__name__)

Rows = Iterable[Mapping[str, Any]]

BACKSLASHES_KEY = "restoring backslashes"
"""A key of a run's identity. Releases that read only a row's prompt and answer did not write it."""


@dataclass(frozen=True)
class RunPlan:
    """A checked recipe, with its data, rewards and tokenizer. `plan_run` makes one, the same on every rank."""

    recipe: Recipe
    model: ModelDescription
    grader: Grader
    renderer: Renderer
    train: list[Problems]
    """The training problems of each source."""
    held_out: list[Problems]
    """The evaluation problems of each source. `evaluation_set` has those that are actually used."""
    evaluation_set: EvaluationSet
    longest_rollout: int
    """An upper bound on the tokens of a prompt and its reply."""
    inherited_keys: set[int]
    """The `Prompt.keys` of what the starting model was trained on, if it is a checkpoint of another run."""

    @property
    def train_size(self) -> int:
        return sum(map(len, self.train))

    @property
    def eval_prompts(self) -> list[Prompt]:
        return self.evaluation_set.prompts

    @property
    def evaluates(self) -> bool:
        """Whether the run evaluates during training."""
        return bool(self.recipe.run.eval_every and self.eval_prompts)

    def prompt_source(self, progress: Progress | None = None) -> PromptSource:
        """Returns a new source of training prompts, in `data.order`. It continues from `progress`, if given."""
        seed = None if self.recipe.data.order == "file" else self.recipe.run.seed
        source = FixedOrderSource(self.train, self.renderer, seed)
        if progress:
            source.load_state_dict({"prompts_seen": progress.prompts_seen, "unfinished": progress.unfinished})
        return source

    def last_step(self, step: int, prompts_used: int) -> int:
        """Returns the final step for a run that has come this far: the sooner of `run.steps` and `data.passes`."""
        steps, passes = self.recipe.run.steps, self.recipe.data.passes
        if steps and not passes:
            return steps
        prompts_left = (passes or 1) * self.train_size - prompts_used
        by_passes = step + math.ceil(prompts_left / self.recipe.sampling.prompts_per_step)
        return min(by_passes, steps or by_passes)

    def evaluates_after(self, step: int, last_step: int) -> bool:
        """Whether an evaluation is due after `step`."""
        return self.evaluates and (step % self.recipe.run.eval_every == 0 or step >= last_step)

    def identity(self) -> dict[str, Any]:
        """Returns what may not change when the run resumes. The starting weights are checked separately."""
        recipe = self.recipe
        return {
            "model.lora": recipe.model.lora and recipe.model.lora.model_dump(),
            "run.seed": recipe.run.seed,
            "the training data": _fingerprint(self.train),
            BACKSLASHES_KEY: all(problems.restores_backslashes for problems in self.train),
            **{f"data.{key}": getattr(recipe.data, key) for key in ("order", "system_prompt", "chat_template")},
            "data.chat_template_args": repr(sorted(recipe.data.chat_template_args.items())),
            "algorithm.loss.type": recipe.algorithm.loss.type,
            "algorithm.advantage.type": recipe.algorithm.advantage.type,
        }

    def period(self, first_step: int, last_step: int) -> Period:
        """Returns the current settings, as an entry for the run's history."""
        rewards = self.grader.rewards
        code = {code_key(reward.name): reward.code for reward in rewards if reward.code}
        digests = {"the held-out data": _fingerprint(self.held_out)} | code
        settings = {reward.name: reward.settings | self._scope(reward) for reward in rewards}
        return Period(first_step, last_step, recipe_tree(self.recipe), settings, digests)

    def main_rewards(self) -> list[str]:
        """Returns the names of the training problems' main rewards. Only a mixture has several."""
        return sorted({self.grader.main_reward_of(p) for problems in self.train for p in _each_kind(problems)})

    def _scope(self, reward: Reward) -> dict[str, list[str]]:
        """Returns the sources that the reward applies to, unless it applies to all of them.

        Sources are identified by index, because files may move.
        """
        sides = {"train": self.recipe.data.train, "eval": self.recipe.data.eval}
        sources = {f"data.{side}.{n}": source for side in sides for n, source in enumerate(sides[side])}
        own = [key for key, source in sources.items() if reward.name in (source.rewards or [reward.name])]
        return {"sources": own} if len(own) < len(sources) else {}


def plan_run(
    recipe: Recipe,
    rewards: Sequence[GivenReward] | None = None,
    dataset: Rows | None = None,
    eval_dataset: Rows | None = None,
    *,
    trains: bool = True,
    model: ModelDescription | None = None,
    revisions: Mapping[str, str] | None = None,
    trained: Collection[int] = (),
    restores_backslashes: bool = True,
) -> RunPlan:
    """Reads and checks the data, the rewards and the model's config, and returns the plan. Bad input raises InputError.

    - `rewards`, `dataset` and `eval_dataset` come from Python, and replace the recipe's.
    - `trains` is false for an evaluation, which reads the training data only to hold a share of it out.
    - `model` replaces the recipe's model, and `revisions` pins hub models to commits.
    - `trained` has the `Prompt.keys` of prompts that were already trained on, and so are not held out.
    - `restores_backslashes` is false for a run that began before lost LaTeX backslashes were restored.
    """
    data = recipe.data
    if trains and dataset is None and not data.train:
        raise InputError("The recipe needs data.train: a data file, a hub dataset, or arithmetic.")
    check_trackers(recipe)
    built = build_rewards(rewards or recipe.rewards, recipe.sampling.max_new_tokens)
    if recipe.sampling.drop_flat not in (None, *(names := [reward.name for reward in built])):
        raise InputError(f"sampling.drop_flat must name one of the run's rewards: {', '.join(names)}.")

    def load(rows: Rows | None, argument: str, sources: list[Source], key: str, split: str) -> list[Problems]:
        read_gold = reward_models.gold_answer
        if rows is not None:
            return [scan(Table(argument, rows), data, read_gold, *gold_demand(built, None))]
        return [load_problems(source, data, key, split, read_gold, *gold_demand(built, source)) for source in sources]

    train = load(dataset, "dataset", data.train, "data.train", "train") if trains or data.holdout else []
    held_out = load(eval_dataset, "eval_dataset", data.eval, "data.eval" if trains else "--data", "test")

    model = model or describe(recipe.model.name, revisions)
    if recipe.model.lora:
        adapter_settings(model, recipe.model.lora)
    renderer = Renderer(data, model.tokenizer)
    room = room_for_prompt(recipe, model)
    longest = 0
    for side in (train, held_out):
        for index, problems in enumerate(side):
            problems = replace(problems, restores_backslashes=restores_backslashes)
            side[index], length = renderer.within(problems, room)
            report_source(side[index], built)
            longest = max(longest, length)
    if trains:
        _check_some_gold(train, built)
    if data.holdout:
        train, held_out = hold_out(train, data.holdout)
    inherited = inherited_keys(recipe.model.name)
    chosen = evaluation_set(held_out, train, {*trained, *inherited}, recipe.evaluation.limit)
    chosen = replace(chosen, prompts=renderer.tokenised(chosen.prompts))
    if chosen.note and trains:
        log.warning("%s", chosen.note)

    columns = dict.fromkeys(name for problems in train + held_out for name in problems.table.column_names)
    grader = Grader(built, model.tokenizer, list(columns), recipe.run.reward_timeout_seconds)
    longest_rollout = longest + recipe.sampling.max_new_tokens
    plan = RunPlan(recipe, model, grader, renderer, train, held_out, chosen, longest_rollout, inherited)
    sample = [p[index] for p in train + held_out for index in range(0, len(p), len(p) // 100 + 1)]
    sample += [prompt for problems in train + held_out for prompt in _each_kind(problems)]
    grader.prepare(sample, TrainerState(max_steps=plan.last_step(0, 0)))
    return plan


def _each_kind(problems: Problems) -> list[Prompt]:
    """Returns one prompt with a gold answer and one without, of those kinds that exist."""
    return [problems[int(index)] for index in np.unique(problems.entries["has_gold"], return_index=True)[1]]


def _check_some_gold(train: list[Problems], rewards: Sequence[Reward]) -> None:
    """Raises InputError if the math reward applies to a source by default, and no row has a gold answer."""
    unlisted = [problems for problems in train if problems.rewards is None]
    if unlisted and any(r.needs_gold for r in rewards) and not any(p.entries["has_gold"].any() for p in train):
        table = unlisted[0].table
        raise InputError(
            f"The math reward has nothing to check: {table.name} has no answer column, or no usable gold answer in it. "
            f"Remove that reward, or set data.answer_column to one of: {', '.join(table.column_names)}."
        )


def _fingerprint(sources: list[Problems]) -> str:
    def one(problems: Problems) -> str:
        parts = [f"digest {problems.digest[:12]}", *([f"weight {problems.weight}"] if problems.weight else [])]
        return ", ".join([*parts, *(f"with {extra}" for extra in sorted(problems.extras))])

    return "; ".join(map(one, sources))
