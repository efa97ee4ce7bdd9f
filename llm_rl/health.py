"""Noticing that a run has stopped learning for a reason that will not pass by itself."""

import logging
from collections.abc import Sequence

from llm_rl.records import Row, ScoredGroup

log = logging.getLogger(__name__)

_STEPS_WITHOUT_FINITE_GRADIENT = 5
_STEPS_WITH_FAILING_REWARDS = 3
_FAILING_SHARE = 0.5
_NAMED_ROWS = 3


class Health:
    def __init__(self) -> None:
        self._steps = self._non_finite = self._failing = 0
        self._reward_error = ""

    def report_reward_errors(self, groups: Sequence[ScoredGroup]) -> None:
        errors = {
            scored.group.prompt.origin: notes["error"]
            for scored in groups
            for notes in scored.notes
            if "error" in notes
        }
        for origin, error in list(errors.items())[:_NAMED_ROWS]:
            self._reward_error = f"{origin}: {error}"
            log.warning("%s", self._reward_error)
        if len(errors) > _NAMED_ROWS:
            log.warning("Rewards failed on %d more rows; the rollout log names them.", len(errors) - _NAMED_ROWS)

    def reason_to_stop(self, row: Row, is_last: bool) -> str | None:
        """Takes each step's metrics in turn."""
        self._steps += 1
        self._non_finite = self._non_finite + 1 if row["skipped_steps"] and not row["optimizer_steps"] else 0
        self._failing = self._failing + 1 if row["reward_errors"] >= _FAILING_SHARE else 0
        if self._non_finite == _STEPS_WITHOUT_FINITE_GRADIENT:
            return f"No gradient was finite for {self._non_finite} steps. Lower optimizer.lr."
        if self._failing == _STEPS_WITH_FAILING_REWARDS or (is_last and self._failing == self._steps):
            return f"Most rewards failed for {self._failing} steps in a row. Fix this:\n{self._reward_error}"
        return None
