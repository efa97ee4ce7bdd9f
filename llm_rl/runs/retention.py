"""What is kept of a run's earlier checkpoints."""

import shutil
from pathlib import Path

from llm_rl.config.schema import RunConfig
from llm_rl.errors import writing_to
from llm_rl.runs.folder import MASTERS, TRAINING, RunFolder

_SAVED_AS_BEST, _FORMER_BEST = "saved-as-best", "former-best"


def mark_saved_as_best(checkpoint: Path) -> None:
    """No schedule asked for this checkpoint, so it goes when a better one has come."""
    (checkpoint / _SAVED_AS_BEST).touch()


def mark_former_best(checkpoint: Path) -> None:
    """Its score is about to be replaced. Nothing has beaten it, so it stays as the best one does."""
    (checkpoint / _FORMER_BEST).touch()


def keep_for_good(folder: RunFolder) -> None:
    """Once a run has ended, others may build on its best checkpoint, so training it further must not delete that."""
    for mark in folder.path.glob(f"checkpoints/*/{_SAVED_AS_BEST}"):
        mark.unlink()


def may_be_deleted(checkpoint: Path, keep_weights: str) -> bool:
    """Whether its run will delete it, once it is neither among the newest nor the best."""
    return keep_weights == "best" or (checkpoint / _SAVED_AS_BEST).exists()


def prune(folder: RunFolder, config: RunConfig, best_step: int | None, rounds_weights: bool) -> None:
    """Earlier checkpoints keep at most their weights. The best one keeps its fp32 masters too, if those are rounded."""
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
    """It loses its name first, so that a kill leaves nothing that passes for whole."""
    if part.is_dir():
        shutil.rmtree(part.rename(checkpoint.with_name(f".{checkpoint.name}.partial")))
