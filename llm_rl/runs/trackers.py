"""Sending metrics to TensorBoard, Weights & Biases and the like, through accelerate's trackers."""

import logging
from collections.abc import Callable
from typing import Any

from llm_rl.config.schema import Recipe
from llm_rl.errors import InputError, briefly
from llm_rl.records import Row
from llm_rl.runs.folder import RunFolder

log = logging.getLogger(__name__)


def check_trackers(recipe: Recipe) -> None:
    """Raises InputError if `run.trackers` names a tracker that is unknown or not installed."""
    if not recipe.run.trackers:
        return
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in recipe.run.trackers:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise InputError(f"run.trackers has '{name}'. Choose from: {', '.join(LOGGER_TYPE_TO_CLASS)}.")
        if name not in map(str, get_available_trackers()):
            raise InputError(
                f"run.trackers has '{name}', which is not installed. Install it, or remove it from the list."
            )


class Trackers:
    """The run's trackers. One that fails is dropped and the run goes on, since the run folder has every metric too."""

    def __init__(self, recipe: Recipe, folder: RunFolder, step: int, is_main: bool) -> None:
        """Collective: call it on all ranks. Only the main rank logs. `step` is the step that the run resumes after."""
        self._trackers: dict[str, Any] = {}
        if not recipe.run.trackers:
            return
        from accelerate import PartialState
        from accelerate.tracking import LOGGER_TYPE_TO_CLASS

        PartialState()  # trackers need it, and every rank must make it
        path = folder.path.resolve()
        options: dict[str, Row] = {
            "tensorboard": {"purge_step": step + 1 if step else 0},
            # W&B ignores steps that it has already seen, so each resume is a new W&B run in the same group.
            "wandb": {"name": path.name, "group": path.name, "dir": str(path), "config": recipe.model_dump()},
        }
        for name in recipe.run.trackers if is_main else ():
            kind = LOGGER_TYPE_TO_CLASS[name]
            place = (name, str(path)) if kind.requires_logging_directory else ("llm-rl",)
            self._trackers[name] = kind(*place, **options.get(name, {}))
        self._each(lambda tracker: tracker.start())

    def log(self, row: Row, prefix: str = "") -> None:
        """Sends the row's numbers at its `step`, with `prefix` before each name."""
        values = {prefix + key: value for key, value in row.items() if isinstance(value, int | float) and key != "step"}
        self._each(lambda tracker: tracker.log(values, step=row["step"]))

    def close(self) -> None:
        self._each(lambda tracker: tracker.finish())

    def _each(self, action: Callable[[Any], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                action(tracker)
            except Exception as error:
                log.warning("The tracker %s failed, and gets no more metrics: %s", name, briefly(error))
                del self._trackers[name]
