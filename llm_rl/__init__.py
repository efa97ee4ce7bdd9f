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
__version__ = "0.1.0"


def train(
    recipe: "RecipeLike",
    overrides: Sequence[str] = (),
    *,
    rewards: "GivenReward | Sequence[GivenReward] | None" = None,
    dataset: Iterable[Mapping[str, Any]] | None = None,
    eval_dataset: Iterable[Mapping[str, Any]] | None = None,
) -> "TrainingResult":
    """Trains a model, or resumes the run in the recipe's `run.dir`. Returns its checkpoints, metrics and scores.

        result = llm_rl.train("quickstart", ["run.steps=10"])

    Args:
        recipe: A shipped recipe's name, the path of a YAML file, or a mapping of settings.
        overrides: `key=value` strings, as on the command line.
        rewards: Functions that replace the recipe's rewards.
        dataset: Rows that replace `data.train`, as a `datasets.Dataset` or a list of dictionaries.
        eval_dataset: Rows that replace the held-out data.

    Raises:
        InputError: The recipe, data or set-up is at fault.
        TrainingError: The run cannot continue safely.
    """
    # The imports come in stages, so that a mistake in the recipe is reported before torch has loaded.
    from llm_rl.config.recipe_files import load_recipe
    from llm_rl.distributed.watchdog import watching_ranks

    changes = _as_overrides(overrides)
    changes += [] if dataset is None else ["data.train=null"]
    changes += [] if eval_dataset is None else ["data.eval=null", "data.holdout=null"]
    loaded = load_recipe(recipe, changes)

    with watching_ranks(loaded.run.patience_seconds):
        from llm_rl.rewards.building import reward_errors_as_input
        from llm_rl.training.starting import run_recipe

        with reward_errors_as_input():
            return run_recipe(loaded, _as_rewards(rewards), dataset, eval_dataset)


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
    """Scores models, adapters, checkpoints or whole runs. Returns their scores and the comparisons between them.

        print(llm_rl.evaluate("runs/quickstart", "arithmetic", limit=100))

    Args:
        targets: What to score. A run stands for its starting model and all its checkpoints.
        data: A data source as in a recipe, or a list of them. The default is the run's held-out data.
        dataset: Rows to score on, as a `datasets.Dataset` or a list of dictionaries.
        rewards: Functions that replace the run's rewards.
        samples, temperature, top_p, max_new_tokens, limit, seed: See `EvaluationOptions`, or `llm-rl eval --help`.
        overrides: `key=value` strings, as for `llm-rl eval --set`.
        json: A file to write the results to.
        plot: A .png, .svg or .pdf file to draw the scores in.
    """
    from llm_rl.config.schema import RunConfig
    from llm_rl.distributed.watchdog import watching_ranks
    from llm_rl.evaluation.eval_options import EvaluationOptions

    options = EvaluationOptions.checked(
        samples=samples, temperature=temperature, top_p=top_p, max_new_tokens=max_new_tokens, limit=limit, seed=seed
    )
    is_rows = isinstance(data, list) and any(isinstance(row, Mapping) and "name" not in row for row in data)
    if is_rows or hasattr(data, "features"):  # the caller passed the rows themselves in place of a source
        data, dataset = (), data
    names = [str(name) for name in ([targets] if isinstance(targets, str | Path) else targets)]
    sources = data if isinstance(data, list | tuple) else [] if data is None else [data]
    # An iterator is read into a list, because each target reads the rows again.
    rows = dataset if dataset is None or hasattr(dataset, "features") else list(dataset)
    report_path, plot_path = (Path(name).expanduser() if name else None for name in (json, plot))

    with watching_ranks(RunConfig().patience_seconds):
        from llm_rl.evaluation.evaluating import run_evaluation
        from llm_rl.evaluation.plan import EvaluationSetup
        from llm_rl.rewards.building import reward_errors_as_input

        setup = EvaluationSetup(sources, rows, options, _as_overrides(overrides), _as_rewards(rewards))
        with reward_errors_as_input():
            return run_evaluation(names, setup, report_path, plot_path)


def _as_overrides(overrides: Sequence[str]) -> list[str]:
    return [overrides] if isinstance(overrides, str) else list(overrides)


def _as_rewards(rewards: "GivenReward | Sequence[GivenReward] | None") -> "Sequence[GivenReward] | None":
    return [rewards] if callable(rewards) or isinstance(rewards, Mapping) else rewards
