"""What a finished run hands back."""

from dataclasses import dataclass
from pathlib import Path

from llm_rl.evaluation.run_log import EvaluationLog
from llm_rl.records import Row
from llm_rl.runs.diagnosis import diagnose
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.history import describe_changes


@dataclass(frozen=True)
class TrainingResult:
    run_dir: Path
    checkpoint: Path
    """The last one. It loads in transformers (or peft) and in vLLM."""
    best_checkpoint: Path | None
    """The one with the highest held-out score."""
    metrics: list[Row]
    """The rows of metrics.jsonl."""
    evaluations: list[Row]
    """The rows of eval.jsonl."""
    comparison: Row | None
    """The last evaluation against the starting model, with its `verdict`."""
    findings: list[Row]
    """What the health checks say of the last steps: each has a `problem` and `advice`."""
    changes: list[str]
    """Settings that were changed on the way, each with its step."""


def read_result(folder: RunFolder) -> TrainingResult:
    evaluations, metrics = EvaluationLog(folder), folder.read("metrics")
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
