"""Progress on standard error, and the closing report."""

import time
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from llm_rl.evaluation.comparisons import paired
from llm_rl.evaluation.held_out import rates_by_problem
from llm_rl.evaluation.report import describe_difference
from llm_rl.records import Row
from llm_rl.runs.folder import RunFolder
from llm_rl.runs.result import TrainingResult
from llm_rl.text import printable
from reward_models.functions import text_of

_SAMPLE_REPLIES = 3
_REPLY_CHARACTERS = 200


class ProgressDisplay:
    """A line a step and, in a terminal, a live bar under them."""

    def __init__(self, first_step: int, last_step: int, visible: bool) -> None:
        self._first_step, self._last_step = first_step, last_step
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
        self._last_step = last_step
        step, now = row["step"], time.monotonic()
        self._started = self._started or now - row["step_seconds"]
        left = (now - self._started) / (step - self._first_step) * (self._last_step - step)
        self._console.print(
            f"step {step:>{len(str(self._last_step))}}/{self._last_step}  reward {_figure(row['reward'], '.3f')}  "
            f"flat {row['flat_groups']:4.0%}  truncated {row['truncated']:4.0%}  KL {_figure(row['kl'], '.4f')}  "
            f"{timedelta(seconds=round(left))} left"
            + (f"  ({row['skipped_steps']} non-finite updates skipped)" if row["skipped_steps"] else "")
        )
        self._bar.update(self._task, completed=step, total=last_step)

    def show_evaluation(self, row: Row) -> None:
        self._console.print(
            f"held-out pass@1 at step {row['step']}: {_figure(row['pass@1'], '.1%')} of {row['problems']} problems"
            + (" (95% interval {:.1%} to {:.1%})".format(*row["interval"]) if row["interval"] else ""),
            style="bold",
        )


def closing_report(result: TrainingResult) -> str:
    lines = []
    if len(result.evaluations) > 1:
        first, last = result.evaluations[0], result.evaluations[-1]
        lines.append(
            f"Held-out pass@1: {_figure(first['pass@1'], '.1%')} at step {first['step']}, "
            f"{_figure(last['pass@1'], '.1%')} at step {last['step']} ({last['problems']} problems)"
        )
        logs = [RunFolder(result.run_dir).read(f"rollouts/eval-{row['step']}") for row in (first, last)]
        start, end = (rates_by_problem(rows, last["main_reward"]) for rows in logs)
        lines.append(f"Change in points, with its 95% interval: {describe_difference(paired(end, start))}\n")
        replies = [{row["group"]: row for row in rows} for rows in logs]
        for before, after in list(zip(replies[0].values(), replies[1].values(), strict=False))[:_SAMPLE_REPLIES]:
            lines += [_quote(text_of(after["prompt"])), _reply("before", before), _reply("after", after), ""]
    return "\n".join([*lines, f"Model: {result.checkpoint}", f"Logs:  {result.run_dir}"])


def _reply(label: str, row: Row) -> str:
    ending = " [cut off]" if row["truncated"] else ""
    return f"  {label:<6} (reward {_figure(row['reward'], 'g')}): {_quote(row['completion'])}{ending}"


def _quote(text: str) -> str:
    line = printable(" ".join(text.split()))
    half = _REPLY_CHARACTERS // 2
    return line if len(line) <= _REPLY_CHARACTERS else f"{line[:half]} ... {line[-half:]}"


def _figure(value: Any, form: str) -> str:
    return "-" if value is None else format(value, form)
