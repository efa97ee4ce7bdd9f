"""Keeping evaluation problems apart from training problems."""

import logging
from collections.abc import Sequence

import numpy as np

from llm_rl.data.problems import Problems
from llm_rl.errors import InputError
from llm_rl.records import Prompt

log = logging.getLogger(__name__)


def hold_out(sources: Sequence[Problems], share: float) -> tuple[list[Problems], list[Problems]]:
    """Training and held-out problems. Repeats of a prompt stay on one side, and the seed has no say."""
    distinct = np.unique(_keys(sources))
    count = max(1, round(share * len(distinct)))
    train = [problems.select(problems.entries["key"] > distinct[count - 1]) for problems in sources]
    for problems in train:
        if not len(problems):
            raise InputError(f"data.holdout={share} leaves nothing of {problems.table.name} to train on. Lower it.")
    return train, [problems.select(problems.entries["key"] <= distinct[count - 1]) for problems in sources]


def evaluation_prompts(sources: Sequence[Problems], train: Sequence[Problems], limit: int | None) -> list[Prompt]:
    """Each distinct prompt once. Past the limit they are evenly spaced, because a file may be sorted by topic."""
    if not sources:
        return []
    keys = _keys(sources)
    chosen = np.sort(np.unique(keys, return_index=True)[1])
    if train and (overlap := int(np.isin(keys[chosen], _keys(train)).sum())):
        log.warning("%d of %d evaluation prompts are also training prompts.", overlap, len(chosen))
    if limit and limit < len(chosen):
        chosen = chosen[np.arange(limit) * len(chosen) // limit]
    starts = np.cumsum([0, *map(len, sources)])
    owners = np.searchsorted(starts, chosen, side="right") - 1
    return [sources[owner][index - starts[owner]] for owner, index in zip(owners, chosen, strict=True)]


def _keys(sources: Sequence[Problems]) -> np.ndarray:
    return np.concatenate([problems.entries["key"] for problems in sources])
