"""What a finished run hands back."""

from dataclasses import dataclass
from pathlib import Path

from llm_rl.records import Row
from llm_rl.runs.folder import RunFolder


@dataclass(frozen=True)
class TrainingResult:
    run_dir: Path
    checkpoint: Path
    """The last one. It loads in transformers (or peft) and in vLLM."""
    metrics: list[Row]
    """The rows of metrics.jsonl."""
    evaluations: list[Row]
    """The rows of eval.jsonl."""


def read_result(folder: RunFolder) -> TrainingResult:
    checkpoint = folder.checkpoint_path(folder.checkpoint_steps()[-1])
    return TrainingResult(folder.path, checkpoint, folder.read("metrics"), folder.read("eval"))
