"""Choosing a run's main reward, which is the one that evaluations are scored by."""

from collections.abc import Sequence
from dataclasses import dataclass

from llm_rl.records import WEIGHTED_SUM


@dataclass(frozen=True)
class Role:
    """The facts about a reward that decide whether it is the main one."""

    name: str
    weight: float
    is_marked_main: bool
    checks_gold: bool
    checks_form_only: bool


def main_reward(roles: Sequence[Role]) -> str:
    """Returns the main reward's name, or `WEIGHTED_SUM` if no single one stands out. Their order does not matter."""
    for candidates in (
        [role for role in roles if role.is_marked_main],
        [role for role in roles if role.checks_gold],
        [role for role in roles if not role.checks_form_only],
        roles,
    ):
        # With a negative weight, a higher score would be a worse one.
        if len(candidates) == 1 and candidates[0].weight >= 0:
            return candidates[0].name
    return WEIGHTED_SUM
