"""Finds runs and summarises them for the page. However many clients ask, each line of a log is read only once."""

import hashlib
import json
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from llm_rl.evaluation import wording
from llm_rl.evaluation.scores import MEAN_REWARD
from llm_rl.records import Row
from llm_rl.runs.diagnosis import diagnose
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.history import describe_changes, until
from llm_rl.service.followed_run import SCORE_KEYS, UNREADABLE, FollowedRun
from llm_rl.service.rollout_groups import Grading

CURVES = (
    "step", "reward", "kl", "entropy", "mean_length", "flat_groups", "truncated", "sampler_gap", "sync_seconds",
    "sample_seconds", "update_seconds",
)  # fmt: skip
MAX_POINTS = 400
MAX_DEPTH = 4
MAX_FOLDERS = 20_000

_SCAN_SECONDS = 2


class RunView:
    """One run as the page shows it. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._run = FollowedRun(path, CURVES)
        self._table = np.empty((0, len(CURVES)))
        self._graded_periods: set[int] = set()
        """The first step of each period in which the main reward has given a value other than 0 and 1."""
        self._evaluations: list[Row] = []
        """As many evaluations as a chart can show, always including the first and the last."""
        self._rewrites = 0
        self._summary = b""

    def summary(self) -> bytes:
        """Returns the run's summary as JSON. It is cached until the run logs more."""
        with self._lock:
            self._refresh()
            self._summary = self._summary or json.dumps(self._summarise()).encode()
            return self._summary

    def figures_at(self, steps: Iterable[int]) -> dict[int, tuple[Row, Row]]:
        """Returns each step's metrics and evaluation. Either is empty if the step has none."""
        with self._lock:
            self._refresh()
            metrics = {row["step"]: row for row in self._run.metrics}
            return {step: (metrics.get(step, {}), self._run.evaluation(step) or {}) for step in steps}

    def grading(self, step: int, is_evaluation: bool) -> Grading:
        """Returns how the run graded the replies of this training step or evaluation."""
        with self._lock:
            self._refresh()
            if not (history := self._run.history):
                return Grading({})
            # A resumed run grades all its evaluations by its newest rewards.
            period = history[-1] if is_evaluation else (until(history, step) or history)[-1]
            is_graded = not is_evaluation and period.first_step in self._graded_periods
            if period.rewards == history[-1].rewards:
                is_graded |= wording.common_metric(self._evaluations) == MEAN_REWARD
            row = self._run.evaluation(step) if is_evaluation else None
            return Grading(period.rewards, row["main_reward"] if row else None, is_graded)

    def _refresh(self) -> None:
        if not (news := self._run.read_new()):
            return
        self._summary = b""
        self._rewrites += news.is_rewritten
        if news.evaluated_steps or news.is_rewritten:
            steps = self._run.evaluated_steps
            stride = math.ceil(len(steps) / MAX_POINTS) or 1
            self._evaluations = list(filter(None, map(self._run.evaluation, steps[:-1:stride] + steps[-1:])))
        if not (kept := len(self._run.metrics) - len(news.metrics)):
            self._graded_periods = set()
        added = np.array([[row.get(key) for key in CURVES] for row in news.metrics], dtype=float)
        self._table = np.concatenate([self._table[:kept], added.reshape(-1, len(CURVES))])
        graded = (row["step"] for row in news.metrics if row.get("pass_rate", 0) is None)
        self._graded_periods |= {period.first_step for step in graded for period in until(self._run.history, step)[-1:]}

    def _summarise(self) -> Row:
        metrics = self._run.metrics
        evaluations = self._evaluations
        step = metrics[-1]["step"] if metrics else 0
        return {
            "step": step,
            "last_step": step if self._has_finished() else self._run.folder.last_step(),
            "latest": {key: metrics[-1].get(key) for key in (*CURVES, "reward_errors")} if metrics else {},
            **self._curves(),
            "evaluations": [{key: row.get(key) for key in ("step", *SCORE_KEYS)} for row in evaluations],
            "evaluated_steps": self._run.evaluated_steps,
            "scores": self._scores_in_words(evaluations) if evaluations else None,
            "comparison": self._run.comparison(),
            "changes": describe_changes(self._run.history),
            "findings": list(diagnose(metrics)),
            "rewrites": self._rewrites,
        }

    def _has_finished(self) -> bool:
        with suppress(*UNREADABLE):
            return self._run.folder.has_finished()
        return False

    def _scores_in_words(self, evaluations: list[Row]) -> Row:
        metric = wording.common_metric(evaluations)
        last = evaluations[-1]
        ends = [row for row in evaluations if row["step"] in (0, last["step"])]
        comparison = self._run.comparison()
        return {
            "title": wording.title(last, metric),
            "metric": metric,
            "main_reward": last["main_reward"],
            "lines": [wording.describe_evaluation(row | {"metric": metric}) for row in ends],
            "verdict": comparison and wording.describe_change(comparison | {"metric": metric}),
        }

    def _curves(self) -> Row:
        """Returns the curves. In a long run, each point is the mean of several steps."""
        width = math.ceil(len(self._table) / MAX_POINTS) or 1
        padded = np.pad(self._table, ((0, -len(self._table) % width), (0, 0)), constant_values=np.nan)
        means = np.ma.masked_invalid(padded).reshape(-1, width, len(CURVES)).mean(1).round(6).T.tolist()
        return {"steps_a_point": width, "curves": dict(zip(CURVES, means, strict=True))}


@lru_cache(maxsize=64)
def view_of(path: Path) -> RunView:
    """Returns the view of the run in `path`, which all requests share."""
    return RunView(path)


class RunFinder:
    """Finds command-line runs under `roots`. A run's id is a digest of its path, so no request ever holds a path."""

    def __init__(self, roots: list[Path]) -> None:
        self._roots = roots
        self._lock = threading.Lock()
        self._scanned_at = -math.inf
        self._runs: dict[str, tuple[str, Path]] = {}

    def runs(self) -> dict[str, tuple[str, Path]]:
        """Returns each run's name and folder, by id."""
        with self._lock:
            if time.monotonic() - self._scanned_at > _SCAN_SECONDS:
                found = ((str(path.relative_to(root.parent)), path) for root in self._roots for path in _walk(root))
                self._runs = {f"run-{hashlib.sha256(bytes(run[1])).hexdigest()[:16]}": run for run in found}
                self._scanned_at = time.monotonic()
            return self._runs


def _walk(root: Path) -> Iterator[Path]:
    pending = [(root, 0)]
    for path, depth in pending:
        with suppress(OSError):
            if RunFolder(path).holds_a_run():
                yield path
            elif depth < MAX_DEPTH and len(pending) < MAX_FOLDERS:
                pending += [(Path(e), depth + 1) for e in os.scandir(path) if e.is_dir() and e.name[0] != "."]
