"""Which rewards apply to which sources of a mixture, and so whether a source's rows need gold answers."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from llm_rl.config.schema import Source
from llm_rl.data.problems import Problems, name_rows
from llm_rl.errors import InputError

if TYPE_CHECKING:  # building.py imports torch, which `llm-rl data` should not wait for
    from llm_rl.rewards.building import Reward

log = logging.getLogger(__name__)


def gold_demand(rewards: Sequence[Reward], source: Source | None) -> tuple[bool | None, bool]:
    """Returns `needs_gold` and `keeps_all`, the arguments of `scan`. `source` is None for rows passed from Python.

    Rows without a gold answer stay if another reward can score them, unless the source itself lists the math reward.
    """
    listed = source.rewards if source else None
    names = [reward.name for reward in rewards]
    if source and (unknown := [name for name in listed or () if name not in names]):
        raise InputError(
            f"The source {source.name} lists the reward '{unknown[0]}', which the run does not have. "
            f"A reward is named by its type or its function: {', '.join(names)}."
        )
    if not any(reward.needs_gold for reward in rewards if reward.name in (listed or names)):
        return False, True
    if not listed and any(reward.stands_alone for reward in rewards):
        return None, True
    return True, False


def unchecked_rows(problems: Problems, rewards: Sequence[Reward]) -> list[int]:
    """Returns the numbers of the rows that were kept although the math reward has no gold answer for them."""
    is_meant = problems.rewards is None and any(reward.needs_gold for reward in rewards)
    return problems.rows_without_gold() if is_meant else []


def report_source(problems: Problems, rewards: Sequence[Reward]) -> None:
    """Logs which rows and columns go unused under these rewards. Raises InputError if no row is usable."""
    own = [reward for reward in rewards if reward.name in (problems.rewards or [reward.name])]
    problems.report({column for reward in own for column in reward.named_columns})
    others = [reward.name for reward in own if reward.stands_alone]
    if others and (rows := unchecked_rows(problems, rewards)):
        log.warning(
            "%s: %d of %d rows have no usable gold answer, and are left to %s: %s. "
            "To drop those rows, give the source its own list of rewards that includes math.",
            problems.table.name, len(rows), len(problems), ", ".join(others), name_rows(rows),
        )  # fmt: skip
