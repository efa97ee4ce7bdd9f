"""Whether one target is better than another on the same problems."""

import math
import statistics
from collections.abc import Mapping

from llm_rl.evaluation.statistics import difference_interval
from llm_rl.records import Row

Rates = Mapping[str, float]
"""By problem."""

UNCLEAR = "cannot tell apart"


def paired(rates: Rates, baseline: Rates, confidence: float = 0.95) -> Row:
    differences = [rate - baseline[problem] for problem, rate in rates.items() if problem in baseline]
    low, high = difference_interval(differences, confidence)
    return {
        "difference": statistics.fmean(differences) if differences else None,
        "interval": [low, high],
        "confidence": confidence,
        "problems": len(differences),
        "verdict": "better" if low > 0 else "worse" if high < 0 else UNCLEAR,
    }


def compare(targets: Mapping[str, Rates]) -> tuple[list[Row], list[str]]:
    """Each target against the first and the best against each, with what a reader must know of them.

    The intervals are widened so that the chance of any false verdict among them stays near 5%.
    """
    first, *others = targets
    scores = {name: statistics.fmean(rates.values() or [0]) for name, rates in targets.items()}
    best, *tied = (name for name, score in scores.items() if score == max(scores.values()))
    pairs = [(name, first) for name in others]
    pairs += [(best, name) for name in others if best not in (first, name)]
    # The best is picked after the fact, so every pair that could have been compared counts.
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
