"""Puts scores and verdicts into words, for the terminal, the model card and the service."""

from collections.abc import Sequence

from llm_rl.evaluation.comparisons import UNCLEAR
from llm_rl.evaluation.scores import MEAN_REWARD, PASS_RATE
from llm_rl.records import Row


def common_metric(rows: Sequence[Row]) -> str:
    """Returns the metric to show these rows with: a pass rate only if all of them are.

    A reward on a scale may happen to give only 0 and 1 in one of the evaluations.
    """
    return PASS_RATE if all(row["metric"] == PASS_RATE for row in rows) else MEAN_REWARD


def title(row: Row, metric: str | None = None) -> str:
    """Returns a score's title, such as "Held-out pass@1"."""
    return f"{'Held-out' if row['held_out'] else 'Training-set'} {metric or row['metric']}"


def figure(score: float, metric: str) -> str:
    """Returns a pass rate as "39.6%", and any other score as "0.396"."""
    if metric == PASS_RATE:
        return f"{score:.1%}"
    return f"{score:.2g}" if 0 < abs(score) < 0.01 else f"{score:.3f}"


def interval(row: Row, metric: str) -> str:
    """Returns a score's interval, such as "33.9% to 45.5%"."""
    return " to ".join(figure(end, metric) for end in row["interval"])


def basis(row: Row) -> str:
    """Returns what a score is based on, such as "100 problems; main reward: math, which failed on 44 replies"."""
    gaps = {"failed on": row["failed"], "gave no score to": row["unscored"]}
    listed = " and ".join(
        f"{verb} {count} {'reply' if count == 1 else 'replies'}" for verb, count in gaps.items() if count
    )
    return f"{row['problems']} problems; main reward: {row['main_reward']}" + (f", which {listed}" if listed else "")


def describe_evaluation(row: Row) -> str:
    """Returns one line for a row of eval.jsonl, with its step, score, interval and basis."""
    metric = row["metric"]
    score = f"{figure(row['score'], metric)}, 95% interval {interval(row, metric)}"
    return f"{title(row)} at step {row['step']}: {score} ({basis(row)})"


def describe_difference(row: Row) -> str:
    """Returns a comparison as "+4.1 (+1.2 to +7.0), better". Pass rates are in percentage points."""
    if row["difference"] is None:
        return row["obstacle"]

    def signed(value: float) -> str:
        if row["metric"] == PASS_RATE:
            return f"{100 * value:+.1f}"
        return "+" * (value >= 0) + figure(value, MEAN_REWARD)

    verdict = "these problems cannot tell them apart" if row["verdict"] == UNCLEAR else row["verdict"]
    low, high = map(signed, row["interval"])
    ending = f"no verdict, since {row['obstacle']}" if row["obstacle"] else verdict
    return f"{signed(row['difference'])} ({low} to {high}), {ending}"


def describe_change(comparison: Row) -> str:
    """Returns one line for the comparison of a run's step with its starting model."""
    unit = " in points" if comparison["metric"] == PASS_RATE else ""
    return f"Change{unit}, with its 95% interval: {describe_difference(comparison)}"
