"""Turns a fine-tuning request into a recipe, within what the operator allows."""

import secrets
from contextlib import suppress
from functools import reduce
from typing import Any

from ruamel.yaml import YAML, AliasToken, YAMLError

from llm_rl.config.recipe_files import is_free_text, load_recipe, shipped_recipes
from llm_rl.config.schema import Recipe, RewardConfig
from llm_rl.errors import InputError
from llm_rl.records import Row
from llm_rl.service.host import Host
from llm_rl.service.refusals import Refusal
from llm_rl.service.requests import FineTuningRequest
from reward_models import RewardError, StringCheck

# A CPU has time for only a few small steps, so it also gets a higher learning rate.
_FOR_A_CPU = {
    "sampling": {"prompts_per_step": 8, "max_new_tokens": 128},
    "evaluation": {"limit": 100},
    "run": {"save_every": 20, "eval_every": 10},
}
_CPU_LR_FACTOR = 10
# Limits for a job that names no length. A small file gets several passes, and a large one does not run for weeks.
_MOST_PASSES = 10
_MOST_STEPS_ON_A_GPU = 300
_MOST_STEPS_ON_A_CPU = 40
_HYPERPARAMETERS = {
    "batch_size": "sampling.prompts_per_step",
    "n_epochs": "data.passes",
    "eval_interval": "run.eval_every",
    "eval_samples": "evaluation.samples",
}
_SET_BY_THE_SERVICE = (
    "model.name", "data.train", "data.eval", "run.dir", "run.trackers", "sampling.servers", "sampling.transfer",
)  # fmt: skip


def job_recipe(request: FineTuningRequest, model: str, train: str, held_out: str | None, host: Host) -> Recipe:
    """Returns the job's recipe. `train`, `held_out` and the recipe's other paths are relative to the job's folder."""
    hyperparameters = _hyperparameters(request)
    tree = _starting_point(request, model, host)
    tree["model"]["name"] = model
    tree["run"] |= {"dir": "run", "seed": secrets.randbelow(2**31)}
    tree["data"] |= {"train": train, "eval": held_out, "holdout": None}
    asked = {key: hyperparameters[name] for name, key in _HYPERPARAMETERS.items() if name in hyperparameters}
    asked |= {} if request.seed is None else {"run.seed": request.seed}
    if "data.passes" in asked:
        tree["run"]["steps"] = None
    if asked.get("evaluation.samples", 1) > 1:
        tree["evaluation"]["temperature"] = tree["sampling"]["temperature"]
    grader = request.method and request.method.reinforcement.grader
    rewards = [grader.model_dump(exclude={"name"})] if grader else []
    tree["rewards"] = rewards + [reward.model_dump() for reward in request.rewards or ()] or tree["rewards"]
    before = _loaded(tree, [f"{key}={value}" for key, value in asked.items()], None)
    recipe = _overridden(before, request.overrides, [*asked, *["rewards"] * bool(grader or request.rewards)])
    if hyperparameters.keys() & {"eval_interval", "eval_samples"} and not (held_out or recipe.data.holdout):
        raise Refusal(400, "eval_interval and eval_samples need a validation_file.", "validation_file")
    tree = recipe.model_dump() | {"rewards": offered_rewards(recipe.rewards, host)}
    lr = recipe.peak_lr * (_CPU_LR_FACTOR if recipe.optimizer.lr is None and not host.has_gpu else 1)
    tree["optimizer"]["lr"] = lr * hyperparameters.get("learning_rate_multiplier", 1)
    if not (request.recipe or recipe.run.steps or recipe.data.passes):
        tree["data"]["passes"] = _MOST_PASSES
        tree["run"]["steps"] = _MOST_STEPS_ON_A_GPU if host.has_gpu else _MOST_STEPS_ON_A_CPU
    tree["sampling"]["group_size"] = round(recipe.sampling.group_size * hyperparameters.get("compute_multiplier", 1))
    return _loaded(tree, [], "method.reinforcement.hyperparameters")


def offered_rewards(rewards: list[RewardConfig], host: Host) -> list[Row]:
    """Returns the rewards' settings, with each offered name replaced by its function or model."""
    offered = [_offered_reward(reward, host) for reward in rewards]
    _loaded({"model": {"name": "any"}, "rewards": offered}, [], "rewards")  # checks the list as a whole
    return offered


def _offered_reward(reward: RewardConfig, host: Host) -> Row:
    if reward.type == "string_check":
        try:
            StringCheck(reward.input, reward.reference, reward.operation)
        except RewardError as error:
            raise Refusal(400, str(error), "method.reinforcement.grader") from None
    if reward.type == "python":
        return reward.model_dump() | {"function": on_offer(reward.function, host.rewards, "Python reward", "rewards")}
    if reward.type == "model":
        return reward.model_dump() | {"name": on_offer(reward.name, host.models, "model", "rewards")}
    return reward.model_dump()


def on_offer(name: str, offers: dict[str, str], kind: str, param: str) -> str:
    """Returns `offers[name]`, or raises a Refusal that lists the offers. `param` is the request's field."""
    if name not in offers:
        listed = ", ".join(offers) or "none"
        raise Refusal(
            400, f"The {kind} {name[:200]!r} is not on offer here. These are: {listed}.", param, "not_offered"
        )
    return offers[name]


def _hyperparameters(request: FineTuningRequest) -> Row:
    """Returns the hyperparameters that are not `auto`. OpenAI's client also takes three of them outside `method`."""
    inner = request.method.reinforcement.hyperparameters.model_dump(exclude_defaults=True) if request.method else {}
    outer = request.hyperparameters.model_dump(exclude_defaults=True) if request.hyperparameters else {}
    if inner | outer != outer | inner:
        raise Refusal(400, "hyperparameters contradicts the method's own. Give each value once.", "hyperparameters")
    return inner | outer


def _starting_point(request: FineTuningRequest, model: str, host: Host) -> Row:
    if request.recipe:
        shipped = {name: str(path) for name, path in shipped_recipes().items()}
        return load_recipe(
            on_offer(request.recipe, shipped, "recipe", "recipe"), ["sampling.backend=auto"]
        ).model_dump()
    if not (request.rewards or (request.method and request.method.reinforcement.grader)):
        raise Refusal(400, "A job needs a method of type reinforcement with a grader, rewards, or a recipe.", "method")
    return load_recipe({"model": {"name": model}} | ({} if host.has_gpu else _FOR_A_CPU)).model_dump()


def _overridden(before: Recipe, overrides: list[str], asked: list[str]) -> Recipe:
    """Returns the recipe with the overrides applied. Raises Refusal if they change a setting that they may not.

    It checks the resulting recipe, so the spelling of an override does not matter.
    """
    for override in overrides:
        key, _, text = override.partition("=")
        with suppress(YAMLError, ValueError, OverflowError):  # the recipe's reader will explain it
            if not is_free_text(key, text) and any(isinstance(t, AliasToken) for t in YAML(pure=True).scan(text)):
                raise Refusal(400, "An override cannot use YAML aliases. Put text in quotes.", "overrides")
    recipe = _loaded(before.model_dump(), overrides, "overrides")
    for key in (*_SET_BY_THE_SERVICE, *asked):
        if _value(recipe, key) != _value(before, key):
            owner = "another field of the request" if key in asked else "the service"
            message = f"{key} is set by {owner}. No override may change it, or replace the section that holds it."
            raise Refusal(400, message, "overrides")
    if recipe.sampling.backend == "server" or recipe.algorithm.loss.type == "python":
        raise Refusal(400, "A job cannot sample from a server or bring its own surrogate.", "overrides")
    arguments = recipe.data.chat_template_args
    if "chat_template" in arguments or not all(isinstance(value, str | int | float) for value in arguments.values()):
        raise Refusal(400, "data.chat_template_args takes only plain values for the template to read.", "overrides")
    return recipe


def _value(recipe: Recipe, key: str) -> Any:
    return reduce(getattr, key.split("."), recipe)


def _loaded(tree: Row, overrides: list[str], param: str | None) -> Recipe:
    try:
        return load_recipe(tree, overrides)
    except InputError as error:
        raise Refusal(400, str(error)[:2000], param) from None
