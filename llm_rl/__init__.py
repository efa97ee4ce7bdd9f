"""Critic-free reinforcement learning for language models."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_rl.errors import InputError, TrainingError

if TYPE_CHECKING:
    from llm_rl.config.recipe_files import RecipeLike
    from llm_rl.evaluation.report import Evaluation
    from llm_rl.rewards.building import GivenReward
    from llm_rl.training.result import TrainingResult

__all__ = ["InputError", "TrainingError", "evaluate", "train"]


def train(
    recipe: "RecipeLike",
    overrides: Sequence[str] = (),
    *,
    rewards: "GivenReward | Sequence[GivenReward] | None" = None,
    dataset: Iterable[Mapping[str, Any]] | None = None,
    eval_dataset: Iterable[Mapping[str, Any]] | None = None,
) -> "TrainingResult":
    """Trains, or resumes the run in the recipe's `run.dir`.

    `recipe` is a shipped recipe's name, a path or a mapping, and `overrides` are `key=value` strings.
    `rewards`, `dataset` and `eval_dataset` take the place of the recipe's own.
    """
    # Imported by stages, so that a mistake in the recipe is reported before torch has loaded.
    from llm_rl.config.recipe_files import load_recipe
    from llm_rl.distributed.watchdog import watching_ranks

    changes = [overrides] if isinstance(overrides, str) else list(overrides)
    changes += [] if dataset is None else ["data.train=null"]
    changes += [] if eval_dataset is None else ["data.eval=null", "data.holdout=null"]
    loaded = load_recipe(recipe, changes)

    with watching_ranks(loaded.run.patience_seconds):
        from llm_rl.rewards.building import reward_errors_as_input
        from llm_rl.training.starting import run_recipe

        with reward_errors_as_input():
            return run_recipe(loaded, _listed(rewards), dataset, eval_dataset)


def evaluate(
    targets: str | Path | Sequence[str | Path],
    data: Any = (),
    *,
    dataset: Iterable[Mapping[str, Any]] | None = None,
    rewards: "GivenReward | Sequence[GivenReward] | None" = None,
    samples: int = 1,
    temperature: float | None = None,
    top_p: float = 1.0,
    max_new_tokens: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    overrides: Sequence[str] = (),
    json: str | Path | None = None,
    plot: str | Path | None = None,
) -> "Evaluation":
    """Scores models, adapters, checkpoints or whole runs, and compares them. docs/evaluation.md has the arguments.

    `data` is a source as in a recipe, or a list of them. `dataset` holds the rows themselves.
    """
    from llm_rl.config.schema import RunConfig
    from llm_rl.distributed.watchdog import watching_ranks

    is_rows = isinstance(data, list) and any(isinstance(row, Mapping) and "name" not in row for row in data)
    if is_rows or hasattr(data, "features"):
        data, dataset = (), data
    names = [str(name) for name in ([targets] if isinstance(targets, str | Path) else targets)]
    sources = data if isinstance(data, list | tuple) else [] if data is None else [data]
    rows = dataset if dataset is None or hasattr(dataset, "features") else list(dataset)  # each target reads them
    changes = [overrides] if isinstance(overrides, str) else overrides
    report, picture = (Path(name).expanduser() if name else None for name in (json, plot))

    with watching_ranks(RunConfig().patience_seconds):
        from llm_rl.evaluation.evaluating import run_evaluation
        from llm_rl.evaluation.plan import Settings
        from llm_rl.rewards.building import reward_errors_as_input

        settings = Settings(samples, temperature, top_p, max_new_tokens, limit, seed, changes, _listed(rewards))
        with reward_errors_as_input():
            return run_evaluation(names, sources, rows, settings, report, picture)


def _listed(rewards: "GivenReward | Sequence[GivenReward] | None") -> "Sequence[GivenReward] | None":
    return [rewards] if callable(rewards) or isinstance(rewards, Mapping) else rewards
