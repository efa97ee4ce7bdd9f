"""Plans an evaluation: it builds each target's recipe, loads the data, and refuses bad input before weights load."""

import logging
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from llm_rl.config.recipe_files import load_recipe, parse_source
from llm_rl.config.schema import Layout, Recipe
from llm_rl.data.sources import benchmark_named
from llm_rl.distributed.ranks import default_device
from llm_rl.errors import InputError
from llm_rl.evaluation.eval_options import EvaluationOptions
from llm_rl.evaluation.targets import Target
from llm_rl.planning.run_plan import Rows, RunPlan, plan_run
from llm_rl.policy.description import ModelDescription
from llm_rl.policy.lora import lora_of
from llm_rl.rewards.building import GivenReward, Reward, build_rewards, digest_of
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.history import Period, code_key, differences

log = logging.getLogger(__name__)

_OVERRIDABLE = (
    "model.dtype", "rewards", "data.prompt_column", "data.answer_column", "data.template", "data.system_prompt",
    "data.chat_template", "data.chat_template_args", "data.max_prompt_tokens", "data.answer_kind", "data.last_reply",
    "sampling.stop", "sampling.backend", "sampling.memory_share", "sampling.tensor_parallel",
    "run.reward_timeout_seconds",
)  # fmt: skip


@dataclass(frozen=True)
class EvaluationSetup:
    """What the caller of `llm_rl.evaluate` asked for, apart from the targets and the output files."""

    sources: Sequence[Any]
    """Data sources, as in a recipe. With none and no `dataset`, a run's own held-out data is used."""
    dataset: Rows | None
    options: EvaluationOptions
    overrides: Sequence[str]
    rewards: Sequence[GivenReward] | None

    def __post_init__(self) -> None:
        for key in self._overridden_keys:
            if not any(_is_within(key, setting) for setting in _OVERRIDABLE):
                raise InputError(
                    f"--set does not take {key}. Data and sampling have options of their own, such as --data and "
                    f"--temperature. It takes: {', '.join(_OVERRIDABLE)}."
                )

    def is_overridden(self, setting: str) -> bool:
        """Returns whether an override changes this setting, or a part of it."""
        return any(_is_within(key, setting) for key in self._overridden_keys)

    @property
    def _overridden_keys(self) -> list[str]:
        return [override.partition("=")[0].strip() for override in self.overrides]


def _is_within(key: str, setting: str) -> bool:
    return f"{key}.".startswith(f"{setting}.")


def plan_evaluation(target: Target, setup: EvaluationSetup, trained: Collection[int]) -> dict[str, RunPlan]:
    """Returns a plan for each data source, by the source's name. The plans serve every checkpoint of the target's run.

    `trained` holds the keys of the prompts that any target was trained on, as for `plan_run`.
    """
    recipe = _recipe_for(target, setup)
    make_plan = partial(plan_run, rewards=setup.rewards, trains=False, model=target.describe(), trained=trained)
    plans = {_source_name(source): _plan_for_source(recipe, source, setup, make_plan) for source in setup.sources}
    if setup.dataset is not None:
        plans["dataset"] = _plan_for_source(recipe, None, setup, partial(make_plan, eval_dataset=setup.dataset))
    if plans:
        return plans
    if not (recipe.data.eval or (recipe.data.holdout and recipe.data.train)):
        raise InputError(
            f"{target.recipe_run or target.name} has no held-out data of its own. "
            "Name the data to score on, such as with --data gsm8k."
        )
    plan = make_plan(recipe)
    if target.recipe_run:
        _check_held_out_data_is_unchanged(RunFolder(target.recipe_run), plan)
    names = ", ".join(problems.table.name for problems in plan.held_out)
    return {f"{names} (held-out {recipe.data.holdout:.0%})" if recipe.data.holdout else names: plan}


def _check_held_out_data_is_unchanged(run: RunFolder, plan: RunPlan) -> None:
    """Warns if the held-out data has changed since training.

    With `data.holdout` it refuses to go on, because the split would now fall elsewhere.
    """
    key = "the held-out data"
    if plan.period(0, 0).digests[key] == run.history()[-1].digests[key]:
        return
    change = f"The held-out data of {run.path} has changed since training, or is read in another way."
    if plan.recipe.data.holdout:
        raise InputError(f"{change} It could now hold training problems. Undo that, or name other data with --data.")
    log.warning("%s", change)


def _recipe_for(target: Target, setup: EvaluationSetup) -> Recipe:
    """Returns the recipe to evaluate with: the target's own model, data and rewards, plus the caller's options."""
    own = target.recipe()
    options = setup.options
    temperature = options.temperature
    if temperature is None:
        temperature = own.sampling.temperature if options.samples > 1 else 0.0
    max_new_tokens = options.max_new_tokens or own.sampling.max_new_tokens
    tree: dict[str, Any] = own.model_dump(include={"model", "data", "rewards"}) | {
        "sampling": {"max_new_tokens": max_new_tokens, "stop": own.sampling.stop},
        "algorithm": {"kl": {"coef": 0.0}},
        "evaluation": {"limit": options.limit, "samples": options.samples, "temperature": temperature},
        "run": {"seed": options.seed, "reward_timeout_seconds": own.run.reward_timeout_seconds},
    }
    if own.sampling.backend == "embedded":
        tree["sampling"]["backend"] = "embedded"
    if target.run is None:
        tree["model"] |= _adapter_settings(target.describe(), own.model.dtype)
    if target.recipe_run and not (setup.rewards or setup.is_overridden("rewards")):
        trained = RunFolder(target.recipe_run).history()[-1]
        if not _was_trained_on(trained, build_rewards(own.rewards, own.sampling.max_new_tokens)):
            raise InputError(
                f"{target.recipe_run} was trained on functions passed from Python ({', '.join(trained.rewards)}). "
                "Pass them as rewards=, or name rewards with --set 'rewards=[{type: math}]'."
            )
    for reward in tree["rewards"]:
        # A length penalty made for the run's own token limit would otherwise refuse a shorter limit.
        if reward["type"] == "length" and (reward["free_tokens"] or 0) >= max_new_tokens:
            reward["free_tokens"] = None
    recipe = load_recipe(tree, setup.overrides)
    if recipe.sampling.backend == "server":
        raise InputError("An evaluation starts its own sampler. Set sampling.backend to auto, vllm or embedded.")
    return recipe


def _was_trained_on(period: Period, rewards: list[Reward]) -> bool:
    """Returns whether the run was trained on these rewards.

    It compares code as well as names, since a reward passed from Python may have a built-in one's name.
    """
    built_in = {code_key(reward.name): digest_of(reward.function) for reward in rewards if reward.is_built_in}
    return list(period.rewards) == [reward.name for reward in rewards] and not differences(period.digests, built_in)


def _adapter_settings(model: ModelDescription, dtype: str) -> dict[str, Any]:
    """Returns the `model` settings that keep an adapter unmerged where that is possible.

    Where it must be merged, as for vLLM on a CPU, they choose float32, because bf16 would round its changes away.
    """
    lora = lora_of(model)
    is_merged = model.adapter and (lora is None or default_device().type == "cpu")
    return {"lora": lora, "dtype": "float32" if is_merged and dtype == "auto" else dtype}


def _plan_for_source(
    recipe: Recipe, source: Any, setup: EvaluationSetup, make_plan: Callable[[Recipe], RunPlan]
) -> RunPlan:
    """Plans data that is not the run's own. It gets the run's template, and the run's column names if it has them."""

    def is_inherited(key: str) -> bool:
        return not setup.is_overridden(f"data.{key}")

    def plan_with(layout: dict[str, str | None]) -> RunPlan:
        tree = recipe.model_dump()
        tree["data"] |= layout | {"train": None, "holdout": None, "eval": parse_source(source)}
        return make_plan(load_recipe(tree))

    data = recipe.data
    first_source = next(iter(data.eval or data.train), data)
    inherited = {key: value for key, value in first_source if value and is_inherited(key)}
    layout = {key: inherited.get(key, getattr(data, key)) for key in Layout.model_fields}
    # These two describe the run's own files. Applied to other files, they could silently change the gold answers.
    layout |= {key: None for key in ("answer_kind", "last_reply") if is_inherited(key)}

    columns = [key for key in ("prompt_column", "answer_column") if layout[key] and is_inherited(key)]
    if columns and not (isinstance(source, str) and benchmark_named(source)):
        with suppress(InputError):
            return plan_with(layout)
    return plan_with(layout | dict.fromkeys(columns))


def _source_name(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else str(source)
