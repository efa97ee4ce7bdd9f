"""Critic-free reinforcement learning for language models."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from llm_rl.errors import InputError, TrainingError

if TYPE_CHECKING:
    from llm_rl.recipe import RecipeLike
    from llm_rl.runs.result import TrainingResult

__all__ = ["InputError", "TrainingError", "train"]


def train(
    recipe: "RecipeLike",
    overrides: Sequence[str] = (),
    *,
    rewards: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    dataset: Iterable[Mapping[str, Any]] | None = None,
    eval_dataset: Iterable[Mapping[str, Any]] | None = None,
) -> "TrainingResult":
    """Trains, or resumes the run in the recipe's `run.dir`.

    `recipe` is a shipped recipe's name, a path or a mapping, and `overrides` are `key=value` strings.
    `rewards`, `dataset` and `eval_dataset` take the place of the recipe's own.
    """
    # Imported by stages, so that a mistake in the recipe is reported before torch has loaded.
    from llm_rl.recipe import load_recipe
    from llm_rl.watchdog import watching_ranks

    changes = [overrides] if isinstance(overrides, str) else list(overrides)
    changes += [] if dataset is None else ["data.train=null"]
    changes += [] if eval_dataset is None else ["data.eval=null", "data.holdout=null"]
    loaded = load_recipe(recipe, changes)

    with watching_ranks(loaded.run.patience_seconds):
        from llm_rl.job import prepare_job
        from llm_rl.loop import run_job
        from llm_rl.rewards import reward_errors_as_input

        with reward_errors_as_input():
            return run_job(prepare_job(loaded, [rewards] if callable(rewards) else rewards, dataset, eval_dataset))
