"""The health checks: what is wrong with a run, in plain words, and what to change.

The terminal, the run's result and the page all show these.
"""

from collections.abc import Iterator, Sequence

from llm_rl.records import Row
from llm_rl.runs.rows import mean

CHECKED_METRICS = (
    "reward", "reward_errors", "left_out", "with_advantage", "flat_groups", "pass_rate", "truncated", "entropy", "kl",
    "optimizer_steps", "skipped_steps", "silent_rewards", "largest_advantage",
)  # fmt: skip

_WINDOW = 5


def diagnose(metrics: Sequence[Row]) -> Iterator[Row]:
    """Takes the rows of metrics.jsonl so far. Yields findings, each with a `kind`, a `problem` and `advice`."""
    if not metrics:
        return
    if (failed := _level(metrics, "reward_errors")) > 0.1:
        advice = "The `error` field in the rollout log says why."
        yield _finding("reward_errors", f"Rewards fail on {failed:.0%} of replies.", advice)
    if not has_had_signal(metrics):
        problem = "No reply has had an advantage, so the model has learned nothing."
        yield _finding("no_signal", problem, advice_without_signal(metrics))
    elif len(metrics) >= _WINDOW and not has_had_signal(metrics[-_WINDOW:]):
        problem = f"No reply has had an advantage in the last {_WINDOW} steps, so they taught nothing."
        yield _finding("no_signal", problem, advice_without_signal(metrics))
    elif len(metrics) >= 3 and (flat := _level(metrics, "flat_groups")) >= 0.95:
        problem = f"{flat:.0%} of groups are flat: their replies all score the same, so they teach nothing."
        yield _finding("flat_groups", problem, _advice_for_flat_groups(metrics))
    silent = [name for name in metrics[-1].get("silent_rewards") or () if _is_always_silent(name, metrics)]
    if silent and metrics[-1]["reward"] is not None:
        problem = f"The reward {' and '.join(silent)} has given no reply a score, so the model learns without it."
        yield _finding("silent_reward", problem, "It returns None or NaN for every reply. Check it on some rollouts.")
    if len(metrics) >= 3:
        yield from _trends(metrics)


def has_had_signal(metrics: Sequence[Row]) -> bool:
    """Whether any reply in these steps had a non-zero advantage."""
    return any(row.get("with_advantage") != 0 for row in metrics)


def advice_without_signal(metrics: Sequence[Row]) -> str:
    """Returns the likely reason why the latest steps had no advantages, and what to change."""
    if all(row["reward"] is None for row in metrics[-_WINDOW:]):
        return "No reward gave any reply a score: each one failed, or returned None or NaN."
    if _level(metrics, "flat_groups") < 1 and _level(metrics, "truncated") > 0:
        return "algorithm.mask_truncated masks the replies, since they are cut off. Raise sampling.max_new_tokens."
    return f"Every group is flat: its replies all score the same. {_advice_for_flat_groups(metrics)}"


def _is_always_silent(reward: str, metrics: Sequence[Row]) -> bool:
    return all(reward in (row.get("silent_rewards") or ()) for row in metrics)


def _advice_for_flat_groups(metrics: Sequence[Row]) -> str:
    if _level(metrics, "pass_rate") >= 0.5:
        return "The problems are too easy. Train on harder ones, or stop here."
    return (
        "Read some rollouts to check that the reward tells good replies from bad. If it does and they are all bad, "
        "use easier problems, a stronger model or a larger sampling.group_size."
    )


def _trends(metrics: Sequence[Row]) -> Iterator[Row]:
    # If the truncated share is falling, the model is learning to finish in time. Seeing that takes two windows.
    cut_off = _level(metrics, "truncated")
    before = _level(metrics[:-_WINDOW], "truncated")
    if cut_off > 0.9 or (len(metrics) >= 2 * _WINDOW and cut_off > max(0.5, 0.9 * before)):
        yield _finding(
            "truncated",
            f"{cut_off:.0%} of replies are cut off before they end.",
            "Raise sampling.max_new_tokens, or ask for shorter replies in data.system_prompt.",
        )
    start = _level(metrics[:_WINDOW], "entropy")
    entropy = _level(metrics, "entropy")
    if entropy < min(0.1 * start, 0.1):
        yield _finding(
            "entropy",
            f"Entropy has collapsed from {start:.2f} to {entropy:.3f}: the model has almost stopped exploring.",
            "Lower optimizer.lr, raise algorithm.kl.coef, or set an algorithm.entropy_bonus of 0.01.",
        )
    earlier = _level(metrics[: len(metrics) // 2], "kl")
    kl = _level(metrics, "kl")
    if kl > 5 or kl > max(1, 2 * earlier):
        yield _finding(
            "kl",
            f"The KL to the starting model is running away: {kl:.2f} nats a token, from {earlier:.2f} at the midpoint.",
            "Lower optimizer.lr, raise algorithm.kl.coef, or set an algorithm.kl.target.",
        )
    if metrics[-1].get("kl") is not None and 0 < (size := _level(metrics, "largest_advantage")) < 0.02:
        yield _finding(
            "tiny_advantages",
            f"Rewards differ so little that advantages are at most {size:.1g}, and the KL penalty outweighs them.",
            "Give the reward a larger weight, or lower algorithm.advantage.std_floor.",
        )
    if _level(metrics, "skipped_steps") > 0.25 * _level(metrics, "optimizer_steps"):
        yield _finding(
            "non_finite", "Many updates are skipped because their gradients are not finite.", "Lower optimizer.lr."
        )


def _level(metrics: Sequence[Row], key: str) -> float:
    """Returns the mean of a metric over the last few of these steps, or 0 if it has no values."""
    return mean(row.get(key) for row in metrics[-_WINDOW:]) or 0.0


def _finding(kind: str, problem: str, advice: str) -> Row:
    return {"kind": kind, "problem": problem, "advice": advice}
