"""Recording which prompts a run has trained on, so that none of them is later counted as held out."""

from collections.abc import Iterable
from pathlib import Path

from llm_rl.data.repeats import repeat_key
from llm_rl.records import Prompt
from llm_rl.runs.folder import RunFolder, enclosing_run


def record_trained(folder: RunFolder, step: int, prompts: Iterable[Prompt]) -> None:
    """Logs the keys of the prompts that the step trained on."""
    folder.append("trained", {"step": step, "prompts": [key for prompt in prompts for key in prompt.keys]})


def record_not_held_out(folder: RunFolder, keys: set[int]) -> None:
    """Logs as step 0 the keys that the starting model trained on, or that are in both training and held-out data."""
    known = {key for row in folder.read("trained") if row["step"] == 0 for key in row["prompts"]}
    if keys - known:
        folder.append("trained", {"step": 0, "prompts": sorted(keys | known)})


def trained_keys(folder: RunFolder, last_step: int | None = None) -> set[int]:
    """Returns the `Prompt.keys` trained on up to `last_step`, or by default up to the newest checkpoint."""
    by_step = {row["step"]: row["prompts"] for row in folder.read("trained")}
    keys: set[int] = set()
    for step in range(1 + (last_step or max(folder.checkpoint_steps(), default=0))):
        if step in by_step:
            keys.update(by_step[step])
        else:  # format 1 has them only in the rollout log
            keys.update(repeat_key(reply["prompt"]) for reply in folder.read(f"rollouts/step-{step}"))
    return keys


def inherited_keys(model: str) -> set[int]:
    """Returns the keys that `model` was trained on if it is a run's checkpoint, and otherwise an empty set."""
    run = enclosing_run(Path(model))
    step = Path(model).resolve().name.removeprefix("step-")
    return trained_keys(run, int(step)) if run and step.isdecimal() else set()
