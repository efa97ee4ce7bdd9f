"""The result of a finished run."""

from dataclasses import dataclass
from pathlib import Path

from llm_rl.evaluation.run_log import EvaluationLog
from llm_rl.records import Row
from llm_rl.runs.diagnosis import diagnose
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.history import describe_changes


@dataclass(frozen=True)
class TrainingResult:
    """What `llm_rl.train` returns."""

    run_dir: Path
    checkpoint: Path
    """The last checkpoint. It loads in transformers (or peft) and in vLLM."""
    best_checkpoint: Path | None
    """The saved checkpoint with the highest held-out score, or None if none has a score."""
    metrics: list[Row]
    """The rows of metrics.jsonl."""
    evaluations: list[Row]
    """The rows of eval.jsonl."""
    comparison: Row | None
    """How the last evaluation compares with that of the starting model, including a `verdict`."""
    findings: list[Row]
    """What the health checks found in the last steps. Each finding has a `problem` and `advice`."""
    changes: list[str]
    """The settings that were changed when the run was resumed, each with the step from which it applied."""


def read_result(folder: RunFolder) -> TrainingResult:
    """Returns the result of the run in `folder`, which must have a checkpoint."""
    evaluations = EvaluationLog(folder)
    metrics = folder.read("metrics")
    best = evaluations.best()
    return TrainingResult(
        folder.path,
        folder.checkpoint_path(folder.checkpoint_steps()[-1]),
        folder.checkpoint_path(best["step"]) if best else None,
        metrics,
        evaluations.rows(),
        evaluations.comparison(),
        list(diagnose(metrics)),
        describe_changes(folder.history()),
    )
