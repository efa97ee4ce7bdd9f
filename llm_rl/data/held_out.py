"""Keeping evaluation problems apart from training problems."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from llm_rl.data.problems import Problems
from llm_rl.errors import InputError
from llm_rl.records import Prompt


def hold_out(sources: Sequence[Problems], share: float) -> tuple[list[Problems], list[Problems]]:
    """Splits each source, and returns the training parts and the held-out parts.

    The split goes by each problem's hash, so repeats of a prompt stay on one side, and the seed does not affect it.
    """
    distinct = np.unique(_keys(sources, "key"))
    count = max(1, round(share * len(distinct)))
    train = [problems.select(problems.entries["key"] > distinct[count - 1]) for problems in sources]
    for problems in train:
        if not len(problems):
            raise InputError(f"data.holdout={share} leaves nothing of {problems.table.name} to train on. Lower it.")
    return train, [problems.select(problems.entries["key"] <= distinct[count - 1]) for problems in sources]


@dataclass(frozen=True)
class EvaluationSet:
    """The prompts to evaluate on, and how they overlap with the training problems."""

    prompts: list[Prompt]
    is_held_out: bool = True
    note: str | None = None
    """A warning for the user about the overlap, if there is any."""
    overlap: frozenset[int] = frozenset()
    """The keys of the problems that are on both sides."""


def evaluation_set(
    sources: Sequence[Problems], train: Sequence[Problems], trained: Collection[int], limit: int | None
) -> EvaluationSet:
    """Returns each distinct prompt of `sources` once, leaving out those in `train` or with a key in `trained`.

    If most would be left out, the user is evaluating on the training data. Then all are kept, and `is_held_out` is
    false. If there are more than `limit`, evenly spaced ones are chosen, because a file may be sorted by topic.
    """
    if not sources:
        return EvaluationSet([])
    keys, wholes = _keys(sources, "key"), _keys(sources, "whole")
    chosen = np.sort(np.unique(wholes, return_index=True)[1])
    seen = [problems.entries[kind] for problems in train for kind in ("key", "whole")]
    known = np.concatenate([np.fromiter(trained, keys.dtype), *seen])
    overlaps = np.isin(wholes[chosen], known) | np.isin(_keys(sources, "question")[chosen], known)
    is_held_out = bool(overlaps.mean() <= 0.5)
    note = None
    if overlaps.any():
        ending = "and are left out" if is_held_out else "so this is not a held-out score"
        note = f"{overlaps.sum()} of the {len(chosen)} problems to evaluate on are also training problems, {ending}."
    overlap = frozenset(keys[chosen[overlaps]].tolist())
    chosen = chosen[~overlaps] if is_held_out else chosen
    if limit and limit < len(chosen):
        chosen = chosen[np.arange(limit) * len(chosen) // limit]
    starts = np.cumsum([0, *map(len, sources)])
    owners = np.searchsorted(starts, chosen, side="right") - 1
    prompts = [sources[owner][index - starts[owner]] for owner, index in zip(owners.tolist(), chosen, strict=True)]
    return EvaluationSet(prompts, is_held_out, note, overlap)


def _keys(sources: Sequence[Problems], kind: str) -> np.ndarray:
    return np.concatenate([problems.entries[kind] for problems in sources])
