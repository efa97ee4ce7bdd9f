"""Everything about an evaluation that can be checked before weights load."""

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
from llm_rl.evaluation.targets import Target
from llm_rl.planning.run_plan import Rows, RunPlan, plan_run
from llm_rl.policy.description import ModelDescription
from llm_rl.policy.lora import lora_of
from llm_rl.rewards.building import GivenReward, Reward, build_rewards, digest_of
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.history import Period, code_key, differences

log = logging.getLogger(__name__)

_SETTINGS_THAT_APPLY = (
    "model.dtype", "rewards", "data.prompt_column", "data.answer_column", "data.template", "data.system_prompt",
    "data.chat_template", "data.chat_template_args", "data.max_prompt_tokens", "data.answer_kind", "data.last_reply",
    "sampling.backend", "sampling.memory_share", "sampling.tensor_parallel", "run.reward_timeout_seconds",
)  # fmt: skip


@dataclass(frozen=True)
class Settings:
    samples: int
    temperature: float | None
    top_p: float
    max_new_tokens: int | None
    limit: int | None
    seed: int
    overrides: Sequence[str]
    rewards: Sequence[GivenReward] | None

    def __post_init__(self) -> None:
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1 (got {self.top_p}).")
        for key in self._keys:
            if not any(_is_within(key, known) for known in _SETTINGS_THAT_APPLY):
                raise InputError(
                    f"--set does not take {key}. Data and sampling have options of their own, such as --data and "
                    f"--temperature. It takes: {', '.join(_SETTINGS_THAT_APPLY)}."
                )

    def sets(self, setting: str) -> bool:
        """Whether an override changes it, or a part of it."""
        return any(_is_within(key, setting) for key in self._keys)

    @property
    def _keys(self) -> list[str]:
        return [override.partition("=")[0].strip() for override in self.overrides]


def _is_within(key: str, setting: str) -> bool:
    return f"{key}.".startswith(f"{setting}.")


def prepare(
    target: Target, sources: Sequence[Any], dataset: Rows | None, settings: Settings, trained: Collection[int]
) -> dict[str, RunPlan]:
    """By the data's name. The jobs serve all targets of this one's run. `trained` is as for `prepare_job`."""
    recipe = _recipe(target, settings)
    prepared = partial(plan_run, rewards=settings.rewards, trains=False, model=target.describe(), trained=trained)
    jobs = {_name(source): _job_for(recipe, source, settings, prepared) for source in sources}
    if dataset is not None:
        jobs["dataset"] = _job_for(recipe, None, settings, partial(prepared, eval_dataset=dataset))
    if jobs:
        return jobs
    if not (recipe.data.eval or (recipe.data.holdout and recipe.data.train)):
        raise InputError(
            f"{target.conditions or target.name} has no held-out data on file. Name some, such as with --data gsm8k."
        )
    return _held_out_job(target, prepared(recipe))


def _held_out_job(target: Target, plan: RunPlan) -> dict[str, RunPlan]:
    data, key = plan.recipe.data, "the held-out data"
    if target.conditions and plan.period(0, 0).digests[key] != RunFolder(target.conditions).history()[-1].digests[key]:
        change = f"The held-out data of {target.conditions} has changed since training, or is read in another way."
        if data.holdout:
            raise InputError(
                f"{change} It could now hold training problems. Undo that, or name other data with --data."
            )
        log.warning("%s", change)
    names = ", ".join(problems.table.name for problems in plan.held_out)
    return {f"{names} (held-out {data.holdout:.0%})" if data.holdout else names: plan}


def _recipe(target: Target, settings: Settings) -> Recipe:
    own = target.recipe()
    temperature = settings.temperature
    if temperature is None:
        temperature = own.sampling.temperature if settings.samples > 1 else 0.0
    max_new_tokens = own.sampling.max_new_tokens if settings.max_new_tokens is None else settings.max_new_tokens
    tree: dict[str, Any] = own.model_dump(include={"model", "data", "rewards"}) | {
        "sampling": {"max_new_tokens": max_new_tokens},
        "algorithm": {"kl": {"coef": 0.0}},
        "evaluation": {"limit": settings.limit, "samples": settings.samples, "temperature": temperature},
        "run": {"seed": settings.seed, "reward_timeout_seconds": own.run.reward_timeout_seconds},
    }
    if own.sampling.backend == "embedded":
        tree["sampling"]["backend"] = "embedded"
    if target.run is None:
        tree["model"] |= _adapter_settings(target.describe(), own.model.dtype)
    if target.conditions and not (settings.rewards or settings.sets("rewards")):
        trained = RunFolder(target.conditions).history()[-1]
        if not _are_the_recipes(trained, build_rewards(own.rewards, own.sampling.max_new_tokens)):
            raise InputError(
                f"{target.conditions} was trained on functions passed from Python ({', '.join(trained.rewards)}). "
                "Pass them as rewards=, or name rewards with --set 'rewards=[{type: math}]'."
            )
    for reward in tree["rewards"]:  # a penalty made for the run's own limit must not refuse a shorter one
        if reward["type"] == "length" and (reward["free_tokens"] or 0) >= max_new_tokens:
            reward["free_tokens"] = None
    recipe = load_recipe(tree, settings.overrides)
    if recipe.sampling.backend == "server":
        raise InputError("An evaluation starts its own sampler. Set sampling.backend to auto, vllm or embedded.")
    return recipe


def _are_the_recipes(trained: Period, built: list[Reward]) -> bool:
    """Whether a run trained on its recipe's rewards. One from Python may have the same name and other settings."""
    built_in = {code_key(reward.name): digest_of(reward.function) for reward in built if reward.is_built_in}
    return list(trained.rewards) == [reward.name for reward in built] and not differences(trained.digests, built_in)


def _adapter_settings(model: ModelDescription, dtype: str) -> dict[str, Any]:
    """An adapter stays one if it can. Where it is merged, as for vLLM on a CPU, bf16 would round its changes away."""
    lora = lora_of(model)
    is_merged = model.adapter and (lora is None or default_device().type == "cpu")
    return {"lora": lora, "dtype": "float32" if is_merged and dtype == "auto" else dtype}


def _job_for(recipe: Recipe, source: Any, settings: Settings, prepared: Callable[[Recipe], RunPlan]) -> RunPlan:
    """Other data gets the run's template, and its columns where it has them."""
    data = recipe.data
    own = next(iter(data.eval or data.train), data)
    of_source = {key: value for key, value in own if value and not settings.sets(f"data.{key}")}
    layout = {key: of_source.get(key, getattr(data, key)) for key in Layout.model_fields}
    # These say how to read the run's own files. Applied to others, they could change the answers without a sign.
    layout |= {key: None for key in ("answer_kind", "last_reply") if not settings.sets(f"data.{key}")}

    def plan(layout: dict[str, str | None]) -> RunPlan:
        tree = recipe.model_dump()
        tree["data"] |= layout | {"train": None, "holdout": None, "eval": parse_source(source)}
        return prepared(load_recipe(tree))

    inherited = [key for key in ("prompt_column", "answer_column") if layout[key] and not settings.sets(f"data.{key}")]
    if inherited and not (isinstance(source, str) and benchmark_named(source)):
        with suppress(InputError):
            return plan(layout)
    return plan(layout | dict.fromkeys(inherited))


def _name(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else str(source)
