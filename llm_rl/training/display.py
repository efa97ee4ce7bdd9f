"""Showing a run's progress on standard error, and the report at its end."""

import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from llm_rl.errors import printable
from llm_rl.evaluation import wording
from llm_rl.evaluation.run_log import EvaluationLog
from llm_rl.records import Row
from llm_rl.runs.folder import RunFolder
from llm_rl.training.result import TrainingResult
from reward_models.functions import text_of

_SAMPLE_REPLIES = 3
_REPLY_CHARACTERS = 200


class ProgressDisplay:
    """Prints one line for each step. In a terminal, it also keeps a progress bar below them."""

    def __init__(self, first_step: int, last_step: int, visible: bool) -> None:
        self._first_step = first_step
        self._started: float | None = None
        self._console = Console(stderr=True, quiet=not visible, markup=False, highlight=False, soft_wrap=True)
        columns = SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        live = visible and self._console.is_terminal
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not live, refresh_per_second=2)
        self._task = self._bar.add_task("", total=last_step, completed=first_step)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show_step(self, row: Row, last_step: int) -> None:
        """Prints a step's row of metrics. `last_step` is passed each time, because it can change during the run."""
        step = row["step"]
        now = time.monotonic()
        self._started = self._started or now - row["step_seconds"]
        left = (now - self._started) / (step - self._first_step) * (last_step - step)
        self._console.print(
            f"step {step:>{len(str(last_step))}}/{last_step}  reward {_figure(row['reward'], '.3f')}  "
            f"flat {row['flat_groups']:4.0%}  truncated {row['truncated']:4.0%}  KL {_figure(row['kl'], '.4f')}  "
            f"{timedelta(seconds=round(left))} left"
            + (f"  ({row['skipped_steps']} non-finite updates skipped)" if row["skipped_steps"] else "")
        )
        self._bar.update(self._task, completed=step, total=last_step)

    def show_evaluation(self, row: Row) -> None:
        """Prints a row of eval.jsonl."""
        self._console.print(printable(wording.describe_evaluation(row)), style="bold")


def closing_report(result: TrainingResult) -> str:
    """Returns the text that ends a run: the scores, some replies before and after, any warnings, and the paths."""
    lines = [*_scores(result), *result.changes]
    lines += [f"Warning: {finding['problem']} {finding['advice']}" for finding in result.findings]
    lines.append(f"Model: {result.checkpoint}")
    scores = {f"step-{row['step']}": row["score"] for row in result.evaluations}
    first_and_last = [scores[name] for name in ("step-0", result.checkpoint.name) if name in scores]
    if (best := result.best_checkpoint) and all(scores[best.name] > score for score in first_and_last):
        lines.append(f"Best:  {best} had the highest score")
    return "\n".join(map(printable, [*lines, f"Logs:  {result.run_dir}"]))


def _scores(result: TrainingResult) -> Iterator[str]:
    if not result.comparison:
        yield from map(wording.describe_evaluation, result.evaluations[-1:])
        return
    first, last = ends = result.evaluations[0], result.evaluations[-1]
    metric = wording.common_metric(ends)
    scores = ", ".join(f"{wording.figure(row['score'], metric)} at step {row['step']}" for row in ends)
    yield f"{wording.title(last, metric)}: {scores} ({wording.basis(last)})"
    if without_score := first["failed"] + first["unscored"]:
        yield f"At step 0, {without_score} replies had no score, and count as failing."
    yield from (wording.describe_change(result.comparison), "")
    evaluations = EvaluationLog(RunFolder(result.run_dir))
    replies = [{reply["group"]: reply for reply in evaluations.replies(row["step"])} for row in ends]
    for before, after in list(zip(replies[0].values(), replies[1].values(), strict=False))[:_SAMPLE_REPLIES]:
        yield from (_quote(text_of(after["prompt"])), _reply("before", before), _reply("after", after), "")


def _reply(label: str, row: Row) -> str:
    ending = " [cut off]" if row["truncated"] else ""
    return f"  {label:<6} (reward {_figure(row['reward'], 'g')}): {_quote(row['completion'])}{ending}"


def _quote(text: str) -> str:
    line = printable(" ".join(text.split()))
    half = _REPLY_CHARACTERS // 2
    return line if len(line) <= _REPLY_CHARACTERS else f"{line[:half]} ... {line[-half:]}"


def _figure(value: Any, form: str) -> str:
    return "-" if value is None else format(value, form)
