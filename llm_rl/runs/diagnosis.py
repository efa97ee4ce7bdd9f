"""What is wrong with a run that is still going, in plain words, and what to change."""

from collections.abc import Iterator, Sequence

from llm_rl.records import Row
from llm_rl.runs.rows import mean

_WINDOW = 5


def diagnose(metrics: Sequence[Row]) -> Iterator[Row]:
    def level(key: str, rows: Sequence[Row] = metrics[-_WINDOW:]) -> float:
        return mean(row.get(key) for row in rows) or 0.0

    def finding(problem: str, advice: str) -> Row:
        return {"problem": problem, "advice": advice}

    if len(metrics) < 3:
        return
    if (failed := level("reward_errors")) > 0.1:
        yield finding(f"Rewards fail on {failed:.0%} of replies.", "Filter the rollouts by 'Reward failed' to see why.")
    if (flat := level("flat_groups")) >= 0.95:
        yield finding(
            f"{flat:.0%} of groups are flat: their replies all score the same, so they teach nothing.",
            "The problems are too easy. Train on harder ones, or stop here."
            if level("reward") >= 0.5
            else "Read some rollouts to check that the reward accepts a right reply. If it does, use easier problems, "
            "a stronger model or a larger sampling.group_size.",
        )
    if (cut_off := level("truncated")) > 0.5:
        yield finding(
            f"{cut_off:.0%} of replies are cut off before they end.",
            "Raise sampling.max_new_tokens, or ask for shorter replies in data.system_prompt.",
        )
    start, entropy = level("entropy", metrics[:_WINDOW]), level("entropy")
    if entropy < min(0.1 * start, 0.1):
        yield finding(
            f"Entropy has collapsed from {start:.2f} to {entropy:.3f}: the model has almost stopped exploring.",
            "Lower optimizer.lr, or start again with a higher algorithm.kl.coef or an algorithm.entropy_bonus of 0.01.",
        )
    halfway = len(metrics) // 2
    earlier, kl = level("kl", metrics[max(halfway - _WINDOW, 0) : halfway]), level("kl")
    if kl > 5 or kl > max(1, 2 * earlier):
        yield finding(
            f"The KL to the starting model is running away: {kl:.2f} nats a token, from {earlier:.2f} half-way here.",
            "Lower optimizer.lr, or start again with a higher algorithm.kl.coef or an algorithm.kl.target.",
        )
