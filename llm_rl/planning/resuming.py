"""Checking that a plan can resume the run in its folder, and finding which settings have changed."""

import logging
import re
from dataclasses import dataclass, field

from llm_rl.data.row_reader import MISSING_AS_TEXT
from llm_rl.data.sheets import TOTALS
from llm_rl.errors import InputError
from llm_rl.learner.schedule import learning_rate
from llm_rl.planning.run_plan import BACKSLASHES_KEY, RunPlan
from llm_rl.rewards.scope import unchecked_rows
from llm_rl.runs.checkpoints import Progress
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.history import Change, differences, until
from llm_rl.runs.origin import pinned_revisions, start_difference
from llm_rl.runs.trained_prompts import trained_keys

log = logging.getLogger(__name__)

_LENGTH = ("run.steps", "data.passes")


@dataclass(frozen=True)
class Past:
    """The choices that an existing run has fixed, and that are needed to read the model and the data.

    The fields are arguments of `plan_run`.
    """

    revisions: dict[str, str] = field(default_factory=dict)
    trained: set[int] = field(default_factory=set)
    restores_backslashes: bool = True

    @classmethod
    def of(cls, folder: RunFolder) -> "Past":
        """Reads it from the folder. A run without checkpoints gets the defaults."""
        if not (folder.holds_a_run() and folder.checkpoint_steps()):
            return cls()
        return cls(
            pinned_revisions(folder.start()), trained_keys(folder), folder.identity().get(BACKSLASHES_KEY, False)
        )


def check_same_run(folder: RunFolder, plan: RunPlan) -> None:
    """Raises InputError if the folder holds a run with another identity or other starting weights."""
    if not folder.has_work_to_lose():
        return
    before, now = folder.identity(), plan.identity()
    if BACKSLASHES_KEY not in before:
        _check_read_as_before(folder, plan, before["the training data"] == now["the training data"])
    found = [f"{c.setting} was {c.before!r} and is now {c.after!r}" for c in differences(before, now)]
    if details := "; ".join(filter(None, [start_difference(folder, plan.model), *found])):
        old_data, new_data = before["the training data"], now["the training data"]
        is_older = BACKSLASHES_KEY not in before and old_data != new_data
        is_older |= MISSING_AS_TEXT in new_data and MISSING_AS_TEXT not in old_data
        hint = " If nothing changed, this release reads the data differently: finish the run with the earlier release."
        raise InputError(
            f"{folder.path} holds another run: {details}. Set run.dir to a new folder, or undo the change to resume."
            + (hint if is_older else "")
        )


def _check_read_as_before(folder: RunFolder, plan: RunPlan, has_same_digest: bool) -> None:
    """Raises InputError if this release would read other problems from the data than the run began with."""
    causes = dict.fromkeys(f"reads it with {extra}" for problems in plan.train for extra in problems.extras)
    if has_same_digest and any(TOTALS in problems.dropped for problems in plan.train):
        causes[f"drops rows with {TOTALS}"] = None
    split = plan.train + plan.held_out if has_same_digest and plan.recipe.data.holdout else []
    if any((problems.entries["key"] != problems.entries["question"]).any() for problems in split):
        causes["tells problems apart by their system prompts, and so holds out others"] = None
    fix = f"Finish it with that release, or start a new run.dir with model.name set to a checkpoint of {folder.path}."
    had_math = any(re.fullmatch(r"math(_\d+)?", name) for name in folder.history()[-1].rewards)
    if has_same_digest and had_math and not causes and any(unchecked_rows(p, plan.grader.rewards) for p in plan.train):
        causes["keeps rows without a gold answer for the other rewards"] = None
        names = ", ".join(reward.name for reward in plan.grader.rewards)
        fix = f"To drop them and resume, give each source of data.train and data.eval 'rewards: [{names}]'."
    if causes:
        raise InputError(
            f"{folder.path} was started by an earlier llm-rl, and its training data would change: "
            f"this release {' and '.join(causes)}. {fix}"
        )


def changed_settings(folder: RunFolder, plan: RunPlan, step: int, last_step: int) -> list[Change]:
    """Returns the settings that have changed since `step` was trained.

    Raises InputError if they affect training but no steps are left, since the old result would then look like theirs.
    """
    if not (step and (history := until(folder.history(), step))):
        return []
    changes = plan.period(step + 1, last_step).changes_since(history[-1])
    unmet = [c for c in changes if c.affects_training or (c.setting in _LENGTH and last_step < step)]
    if step >= last_step and unmet:
        raise InputError(
            f"{folder.path} has already trained {step} steps, with other settings: {'; '.join(map(str, unmet))}. "
            "Set run.dir to a new folder for a new run, or raise run.steps to go on with these."
        )
    return changes


def announce(changes: list[Change], folder: RunFolder, plan: RunPlan, step: int, last_step: int) -> None:
    """Logs each change, and any jump that it causes in the learning rate."""
    for change in changes:
        log.warning("From step %d, %s.", step + 1, change)
    schedule = plan.recipe.optimizer.schedule
    if changes and step < last_step and schedule != "constant" and folder.last_step() != last_step:
        before = next((row["lr"] for row in folder.read("metrics") if row["step"] == step), 0)
        log.warning(
            "The %s schedule now ends at step %d, so the learning rate jumps from %.3g to %.3g at step %d.",
            schedule, last_step, before, learning_rate(plan.recipe, step + 1, last_step), step + 1,
        )  # fmt: skip


def resumed_coefficients(progress: Progress, starting: dict[str, float], changes: list[Change]) -> dict[str, float]:
    """Returns the adaptive coefficients to resume with: the saved values, unless the user has just set new ones."""
    reset = {change.setting.removeprefix("algorithm.").replace(".", "_") for change in changes}
    return {name: coef if name in reset else progress.coefficients.get(name, coef) for name, coef in starting.items()}
