"""From what the user names to the models that are scored, each with the recipe that prompts and grades it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llm_rl.config import Recipe
from llm_rl.errors import InputError
from llm_rl.recipe import load_recipe
from llm_rl.runs.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    name: str
    model: str
    run: Path | None = None
    step: int | None = None

    def recipe(self) -> Recipe:
        """It names the model that the run started from."""
        if self.run is None:
            return load_recipe({"model": {"name": self.model}})
        recipe = load_recipe(self.run / "recipe.yaml")
        return recipe.model_copy(update={"model": recipe.model.model_copy(update={"name": _start(self.run)})})


def find_targets(names: Sequence[str]) -> list[Target]:
    found = [target for name in names for target in expand(name)]
    starts = {_start(target.run): target.run for target in reversed(found) if target.run}
    targets: dict[str, Target] = {}
    for target in found:
        if target.run is None and (run := starts.get(target.model)):
            log.info("%s is where %s started, so it gets that run's prompts and rewards.", target.name, run)
            target = replace(target, run=run, step=0)
        name, copies = target.name, 1
        while name in targets:
            name = f"{target.name} ({(copies := copies + 1)})"
        targets[name] = replace(target, name=name)
    return list(targets.values())


def expand(name: str) -> list[Target]:
    """A run stands for its starting model and all its checkpoints."""
    path = Path(name).expanduser()
    if RunFolder(path).holds_a_run():
        folder, run = RunFolder(path), path.resolve()
        if not (steps := folder.checkpoint_steps()):
            raise InputError(f"The run {name} has no checkpoint yet. Wait for one, or lower run.save_every.")
        checkpoints = [(str(folder.checkpoint_path(step)), step) for step in steps]
        start = Target(_start(run), _start(run), run, 0)
        return [start, *(Target(place, str(Path(place).resolve()), run, step) for place, step in checkpoints)]
    if not path.exists():
        return [Target(name, name)]
    path = path.resolve()
    folder = RunFolder(path.parent.parent)
    step = next((step for step in folder.checkpoint_steps() if folder.checkpoint_path(step) == path), None)
    return [Target(name, str(path), folder.path, step) if step and folder.holds_a_run() else Target(name, str(path))]


def _start(run: Path) -> str:
    return RunFolder(run).identity()["model.name"]
