"""Deciding what to keep of a run's earlier checkpoints, and deleting the rest."""

import shutil
from pathlib import Path

from llm_rl.config.schema import RunConfig
from llm_rl.errors import writing_to
from llm_rl.runs.folder import MASTERS, TRAINING, RunFolder, partial_path

_SAVED_AS_BEST = "saved-as-best"
_FORMER_BEST = "former-best"


def mark_saved_as_best(checkpoint: Path) -> None:
    """Marks a checkpoint that was saved only for its score. It is deleted once a better one exists."""
    (checkpoint / _SAVED_AS_BEST).touch()


def mark_former_best(checkpoint: Path) -> None:
    """Marks the best checkpoint before its score is set aside. Nothing has beaten it, so it is kept like the best."""
    (checkpoint / _FORMER_BEST).touch()


def keep_for_good(folder: RunFolder) -> None:
    """Removes the saved-as-best marks when a run ends. Others may now use that checkpoint, so a resume must keep it."""
    for mark in folder.path.glob(f"checkpoints/*/{_SAVED_AS_BEST}"):
        mark.unlink()


def may_be_deleted(checkpoint: Path, keep_weights: str) -> bool:
    """Whether its run will delete it once it is neither among the newest nor the best."""
    return keep_weights == "best" or (checkpoint / _SAVED_AS_BEST).exists()


def prune(folder: RunFolder, config: RunConfig, best_step: int | None, rounds_weights: bool) -> None:
    """Trims the checkpoints before the newest `run.keep_checkpoints` to their weights, or deletes them.

    If `rounds_weights`, the saved weights are less precise than fp32, so the best checkpoint also keeps its masters.
    """
    for step in folder.checkpoint_steps()[: -config.keep_checkpoints]:
        with writing_to(path := folder.checkpoint_path(step)):
            if step != best_step and not (path / _FORMER_BEST).exists():
                for part in [path] if may_be_deleted(path, config.keep_weights) else [path / TRAINING, path / MASTERS]:
                    _remove(part, path)
            elif not rounds_weights:
                _remove(path / TRAINING, path)
            elif (path / TRAINING).is_dir():
                for file in (path / TRAINING).rename(path / MASTERS).iterdir():
                    if not file.name.startswith("master"):
                        file.unlink()


def _remove(part: Path, checkpoint: Path) -> None:
    """Renames it before deleting it, so that a kill leaves nothing that looks complete."""
    if part.is_dir():
        shutil.rmtree(part.rename(partial_path(checkpoint)))
