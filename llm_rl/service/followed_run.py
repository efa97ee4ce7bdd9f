"""Reads a run's folder incrementally while the run writes it. The page and a job's events both use this."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llm_rl.evaluation.run_log import EvaluationLog
from llm_rl.records import Row
from llm_rl.runs.diagnosis import CHECKED_METRICS
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.following import FollowedLog
from llm_rl.runs.history import Period

SCORE_KEYS = ("score", "interval", "metric", "pass@1", "main_reward", "problems", "failed", "unscored", "held_out")
UNREADABLE = (OSError, ValueError, LookupError, TypeError)
"""The errors from reading a damaged or half-deleted folder. One such run must not stop the page or the queue."""


@dataclass(frozen=True)
class News:
    """What one call of `read_new` found. After a log was rewritten, it holds the whole log."""

    metrics: list[Row]
    evaluated_steps: list[int]
    is_rewritten: bool
    has_new_manifest: bool

    def __bool__(self) -> bool:
        return any(vars(self).values())


class FollowedRun:
    """A run's metrics, evaluations and history, as far as `read_new` has read them."""

    def __init__(self, path: Path, metric_keys: Iterable[str]) -> None:
        """From each step's metrics, it keeps only `metric_keys` and what the health checks need."""
        self.folder = RunFolder(path)
        self.metrics: list[Row] = []
        self.history: list[Period] = []
        self._keys = {"step", *metric_keys, *CHECKED_METRICS}
        self._metrics_log = FollowedLog(path / "metrics.jsonl")
        self._evaluation_log = FollowedLog(path / "eval.jsonl")
        self._evaluations: dict[int, Row] = {}
        self._comparisons: dict[int, Row | None] = {}
        self._manifest = b""

    def read_new(self) -> News:
        """Reads what the run has logged since the last call, and returns it."""
        has_new_manifest = self._read_history()
        metrics_rewritten, rows = self._metrics_log.read_on()
        evaluations_rewritten, evaluations = self._evaluation_log.read_on()
        if metrics_rewritten:
            self.metrics = []
        if evaluations_rewritten:
            self._evaluations, self._comparisons = {}, {}
        metrics = [{key: row[key] for key in self._keys if key in row} for row in rows]
        self.metrics += metrics
        self._evaluations |= {row["step"]: row for row in evaluations}
        steps = [row["step"] for row in evaluations]
        return News(metrics, steps, metrics_rewritten or evaluations_rewritten, has_new_manifest)

    @property
    def evaluated_steps(self) -> list[int]:
        return sorted(self._evaluations)

    def evaluation(self, step: int) -> Row | None:
        """Returns the step's row of eval.jsonl, or None. A row of an earlier release is scored again on first use."""
        with suppress(*UNREADABLE):
            self._evaluations[step] = EvaluationLog(self.folder).in_todays_form(self._evaluations[step])
            return self._evaluations[step]
        return None

    def comparison(self) -> Row | None:
        """Returns the comparison of the last evaluation with the starting model, or None."""
        step = max(self._evaluations, default=0)
        if step and step not in self._comparisons:
            self._comparisons = {step: None}
            with suppress(*UNREADABLE):
                self._comparisons[step] = EvaluationLog(self.folder).comparison(step)
        return self._comparisons.get(step)

    def _read_history(self) -> bool:
        """Reads run.json again, and returns whether it has changed."""
        with suppress(*UNREADABLE):
            if (manifest := (self.folder.path / "run.json").read_bytes()) != self._manifest:
                self.history, self._manifest = self.folder.history(), manifest
                return True
        return False
