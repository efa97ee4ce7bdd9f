"""Turns a job's logs into API events: steps, scores, warnings, changed settings and the final verdict."""

import hashlib
import json
from collections.abc import Iterator

from llm_rl.evaluation import wording
from llm_rl.records import Row
from llm_rl.runs.diagnosis import diagnose
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.history import describe_changes
from llm_rl.service.followed_run import SCORE_KEYS, FollowedRun
from llm_rl.service.store import Store

_STEP_KEYS = ("step", "reward", "kl", "entropy", "mean_length", "flat_groups", "reward_errors", "step_seconds")
_EVALUATION_KEYS = ("step", "reward", "mean_length", *SCORE_KEYS)
_STEPS_BEFORE_WARNING = 3  # an event cannot be taken back, and the first steps may be flat by chance


class Reporter:
    """Stores one job's events. An event's id is derived from its content, so rereading a log adds no duplicates."""

    def __init__(self, job_id: str, folder: RunFolder, store: Store) -> None:
        self._job_id = job_id
        self._store = store
        self._run = FollowedRun(folder.path, _STEP_KEYS)

    def report_progress(self) -> None:
        """Stores the events for whatever the run has logged since the last call."""
        if not (news := self._run.read_new()):
            return
        evaluations = list(filter(None, map(self._run.evaluation, news.evaluated_steps)))
        entries = [(row["step"], False, row) for row in news.metrics] + [(r["step"], True, r) for r in evaluations]
        findings = list(self._findings_of_last(len(news.metrics)))
        with self._store.transaction():
            for change in describe_changes(self._run.history) if news.has_new_manifest else ():
                self._add(f"change-{_digest(change)}", f"{change}.")
            baseline = self._report_new_baseline() if evaluations else 0
            for _, is_evaluation, row in sorted(entries, key=lambda entry: entry[:2]):
                if is_evaluation:
                    self._report_evaluation(row, baseline)
                else:
                    self._report_step(row)
            for finding in findings:
                self._warn(finding)

    def report_end(self) -> None:
        """Stores the warnings and the verdict of a job that has succeeded, as in the terminal's closing report."""
        for finding in diagnose(self._run.metrics):
            self._warn(finding)
        if comparison := self._run.comparison():
            message = f"Step {comparison['step']} against the starting model. {wording.describe_change(comparison)}."
            self._add("verdict", message, "warn" if comparison["verdict"] == "worse" else "info", comparison)

    def _findings_of_last(self, steps: int) -> Iterator[Row]:
        """Yields the first health finding of each kind in the last `steps` steps.

        Every step is checked, so that the findings do not depend on when the log was read.
        """
        metrics = self._run.metrics
        kinds = set()
        so_far = metrics[: len(metrics) - steps]
        for row in metrics[len(so_far) :]:
            so_far.append(row)
            for finding in diagnose(so_far) if len(so_far) >= _STEPS_BEFORE_WARNING else ():
                if finding["kind"] not in kinds:
                    kinds.add(finding["kind"])
                    yield finding

    def _report_new_baseline(self) -> int:
        """Warns if the run has set its earlier scores aside, and returns how often it has done so."""
        if count := len(list(self._run.folder.path.glob("superseded/*"))):
            message = "The earlier scores were measured in another way, and are set aside. Compare only those to come."
            self._add(f"baseline-{count}", message, "warn")
        return count

    def _report_step(self, row: Row) -> None:
        reward = "unknown" if row.get("reward") is None else format(row["reward"], ".3f")
        data = {key: row[key] for key in _STEP_KEYS if key in row}
        self._add(f"step-{row['step']}", f"Step {row['step']}: reward {reward}", data=data)

    def _report_evaluation(self, row: Row, baseline: int) -> None:
        data = {key: row.get(key) for key in _EVALUATION_KEYS}
        self._add(f"eval-{row['step']}-{_digest([baseline, data])}", wording.describe_evaluation(row), data=data)

    def _warn(self, finding: Row) -> None:
        self._add(finding["kind"], f"{finding['problem']} {finding['advice']}", "warn")

    def _add(self, name: str, message: str, level: str = "info", data: Row | None = None) -> None:
        self._store.add_event(self._job_id, message, level, data, f"ftevent-{self._job_id.partition('-')[2]}-{name}")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]
