"""Turns the names that a user gives into the models to score, each with the recipe that prompts and grades it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llm_rl.config.recipe_files import load_recipe
from llm_rl.config.schema import Recipe
from llm_rl.errors import InputError
from llm_rl.policy.description import ModelDescription
from llm_rl.runs.folder import RunFolder, enclosing_run
from llm_rl.runs.origin import describe, describe_start, start_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """One model to score, such as step 20 of the run in runs/quickstart."""

    name: str
    """The name that reports show."""
    model: str
    """The folder or hub name of its weights."""
    run: Path | None = None
    """The run that it belongs to, if any."""
    step: int | None = None
    """Its step in that run. The starting model is step 0."""
    compared_run: Path | None = None
    """For a model outside any run: the run that it is compared with."""

    @property
    def recipe_run(self) -> Path | None:
        """The run whose prompts and rewards this target is evaluated with."""
        return self.run or self.compared_run

    def describe(self) -> ModelDescription:
        """Returns the model's description. It refuses a starting model whose weights have changed since the run."""
        return describe_start(RunFolder(self.run)) if self.run and self.step == 0 else describe(self.model)

    def recipe(self) -> Recipe:
        """Returns the recipe of `recipe_run`, or else the default recipe, with this target as its model."""
        tree = _relocated_recipe(self.recipe_run) if self.recipe_run else {"model": {}}
        tree["model"] |= {"name": self.model} | ({} if self.run else {"lora": None})
        return load_recipe(tree)


def _relocated_recipe(run: Path) -> dict[str, Any]:
    """Returns a run's recipe with paths that work from the current directory.

    Its relative paths start where the run was started, and the whole project may have moved since.
    """
    recipe = load_recipe(run / "recipe.yaml")
    folder = RunFolder(run)
    tree = recipe.model_dump()

    def moved(name: str) -> str:
        places = folder.locate(name)
        return str(places[0]) if places and places[0] != Path(name).resolve() else name

    for side in ("train", "eval"):
        tree["data"][side] = [dict(source) | {"name": moved(source.name)} for source in getattr(recipe.data, side)]
    for reward in tree["rewards"]:
        if reward["type"] == "model":
            reward["name"] = moved(reward["name"])
        elif reward["type"] == "python":
            location, _, function = reward["function"].rpartition(":")
            reward["function"] = f"{moved(location) if location.endswith('.py') else location}:{function}"
    return tree


def find_targets(names: Sequence[str]) -> list[Target]:
    """Returns the targets that the names stand for, each with a unique name.

    A model that is named beside a run gets that run's prompts and rewards, so that the comparison is fair.
    """
    found = [target for name in names for target in expand(name)]
    runs = [target.run for target in found if target.run]
    starts = {_start(run): run for run in reversed(runs)}
    targets: dict[str, Target] = {}
    for target in found:
        if runs and target.run is None:
            started_run = starts.get(target.model)
            target = replace(target, run=started_run, step=0) if started_run else replace(target, compared_run=runs[0])
            log.info("%s gets the prompts and rewards of %s.", target.name, target.recipe_run)
        name = target.name
        copies = 1
        while name in targets:
            copies += 1
            name = f"{target.name} ({copies})"
        targets[name] = replace(target, name=name)
    return list(targets.values())


def expand(name: str) -> list[Target]:
    """Returns the targets that one name stands for. For a run, they are its starting model and all its checkpoints."""
    path = Path(name).expanduser()
    if RunFolder(path).holds_a_run():
        folder = RunFolder(path)
        run = path.resolve()
        if not (steps := folder.checkpoint_steps()):
            raise InputError(f"The run {name} has no checkpoint yet. Wait for one, or lower run.save_every.")
        start = Target(_start(run), _start(run), run, 0)
        return [start, *(_checkpoint(str(folder.checkpoint_path(step)), RunFolder(run), step) for step in steps)]
    if run_around := enclosing_run(path):
        steps = run_around.checkpoint_steps()
        for step in steps:
            if run_around.checkpoint_path(step).resolve() == path.resolve():
                return [_checkpoint(name, run_around, step)]
        raise InputError(f"{name} is not a checkpoint. Name the run, {run_around.path}, or one of its steps: {steps}.")
    return [Target(name, str(path.resolve()) if path.exists() else name)]


def _checkpoint(name: str, run: RunFolder, step: int) -> Target:
    return Target(name, str(run.checkpoint_path(step)), run.path, step)


def _start(run: Path) -> str:
    return start_name(RunFolder(run))
