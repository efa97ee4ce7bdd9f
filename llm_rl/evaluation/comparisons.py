"""Decides whether one target is better than another, from their scores on the same problems."""

import math
import statistics
from collections.abc import Mapping

from llm_rl.evaluation.scores import MEAN_REWARD, PASS_RATE, Scores
from llm_rl.evaluation.statistics import difference_interval
from llm_rl.records import Row

UNCLEAR = "cannot tell apart"


def paired(target: Scores, baseline: Scores, confidence: float = 0.95) -> Row:
    """Returns the paired difference, its interval and a verdict. docs/evaluation.md lists the keys."""
    # Unscored replies count the same on both sides, or a target could gain by breaking the reward on its worst ones.
    floor = min(target.floor, baseline.floor)
    after = target.means_with(floor)
    before = baseline.means_with(floor)
    pairs = [(mean, before[problem]) for problem, mean in after.items() if problem in before]
    differences = [0.0 if math.isclose(new, old) else new - old for new, old in pairs]  # ignores rounding errors
    is_rate = target.is_pass_or_fail and baseline.is_pass_or_fail
    low, high = difference_interval(differences, confidence, is_rate=is_rate)
    obstacle = _obstacle(target, baseline) if differences else "they share no problem"
    return {
        "difference": statistics.fmean(differences) if differences else None,
        "interval": [low, high],
        "metric": PASS_RATE if is_rate else MEAN_REWARD,
        "confidence": confidence,
        "problems": len(differences),
        "verdict": UNCLEAR if obstacle or low <= 0 <= high else "better" if low > 0 else "worse",
        "obstacle": obstacle,
    }


def _obstacle(target: Scores, baseline: Scores) -> str | None:
    """Returns the reason why the two cannot be compared fairly, or None if they can."""
    if target.main_reward != baseline.main_reward:
        return "they had different rewards"
    for name, value in target.conditions.items():
        if baseline.conditions.get(name) != value:
            return f"they had different {name}"
    cut_at, longest = zip(target.lengths, baseline.lengths, strict=True)
    if max(longest) > min(cut_at):
        return "they had different limits on new tokens"
    return "the reward was not working for one of them" if target.had_outage or baseline.had_outage else None


def compare(targets: Mapping[str, Scores]) -> tuple[list[Row], list[str]]:
    """Compares each target with the first, and the best with each. Returns the comparisons, and notes for the reader.

    The intervals are widened so that the chance of any false verdict among them stays near 5%.
    """
    first, *others = targets
    floor = min(scores.floor for scores in targets.values())
    means = {name: statistics.fmean(scores.means_with(floor).values()) for name, scores in targets.items()}
    best, *tied = (name for name, mean in means.items() if mean == max(means.values()))
    pairs = [(name, first) for name in others]
    pairs += [(best, name) for name in others if best not in (first, name)]
    # Bonferroni's correction counts all possible pairs, because the best is picked after seeing the scores.
    confidence = 1 - 0.05 / max(math.comb(len(targets), 2), 1)
    rows = [
        {"target": name, "baseline": baseline} | paired(targets[name], targets[baseline], confidence)
        for name, baseline in pairs
    ]
    if len(targets) < 3 or tied == others:
        return rows, []
    note = (
        f"{best} {'ties for' if tied else 'has'} the highest score. It was picked from {len(targets)} on these same "
        "problems, so its score is likely too high: confirm it on other problems."
    )
    return rows, [note]
