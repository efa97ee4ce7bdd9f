"""Majority voting over the samples of one problem."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction

from llm_rl.runs.rows import mean
from reward_models.spellings import same_value, value_keys


def majority_vote(replies: Sequence[tuple[str | None, bool]]) -> float:
    """Returns the chance that the commonest answer passes, if ties are broken at random.

    Each reply is its answer and whether it passed. A reply without an answer does not vote. Answers are grouped by
    value and never by grade, since grouping by grade would pool the right answers and leave the wrong ones split.
    """
    groups = _group_numbers(answer for answer, _ in replies if answer is not None)
    ballots: dict[int, list[bool]] = defaultdict(list)
    for answer, passed in replies:
        if answer is not None:
            ballots[groups[answer]].append(passed)
    most = max(map(len, ballots.values()), default=0)
    return mean(mean(votes) for votes in ballots.values() if len(votes) == most) or 0.0


def _group_numbers(answers: Iterable[str]) -> dict[str, int]:
    """Returns each answer's group number. It joins the earliest group whose first answer has the same value."""
    groups: dict[str, int] = {}
    firsts: list[str] = []
    groups_by_key: dict[str | Fraction, list[int]] = defaultdict(list)
    for answer in dict.fromkeys(answers):
        keys = value_keys(answer)
        candidates = sorted({group for key in keys for group in groups_by_key[key]})
        groups[answer] = next((group for group in candidates if same_value(firsts[group], answer)), len(firsts))
        if groups[answer] == len(firsts):
            firsts.append(answer)
            for key in keys:
                groups_by_key[key].append(groups[answer])
    return groups
