"""Warning the user about a run's health as it trains, and stopping a run that cannot learn."""

import logging
from collections.abc import Callable, Sequence

from llm_rl.errors import printable
from llm_rl.records import Row, ScoredGroup
from llm_rl.runs.diagnosis import CHECKED_METRICS, advice_without_signal, diagnose, has_had_signal

log = logging.getLogger(__name__)

_STEPS_WITHOUT_FINITE_GRADIENT = 5
_STEPS_WITH_FAILING_REWARDS = 3
_FAILING_SHARE = 0.5
_STEPS_BEFORE_ANY_SIGNAL = 20
_STEPS_SINCE_THE_LAST_SIGNAL = 50
_STEPS_BEFORE_WARNING = 3
_NAMED_ROWS = 3


class Health:
    """Follows one run. After each step, call `observe` and then `reason_to_stop`."""

    def __init__(self, earlier: Sequence[Row] = ()) -> None:
        """`earlier` has the metrics of the steps before a resume."""
        self._metrics = [_checked(row) for row in earlier]
        self._first = len(self._metrics)
        self._announced: set[str] = set()
        self._reward_error = "Each one returned None or NaN."

    def report_reward_errors(self, groups: Sequence[ScoredGroup]) -> None:
        """Logs the first few rows on which a reward failed."""
        errors = {s.group.prompt.origin: failure.message for s in groups for failure in s.failures if failure}
        for origin, error in list(errors.items())[:_NAMED_ROWS]:
            self._reward_error = printable(f"{origin}: {error}")
            log.warning("%s", self._reward_error)
        if len(errors) > _NAMED_ROWS:
            log.warning("Rewards failed on %d more rows.", len(errors) - _NAMED_ROWS)

    def observe(self, row: Row) -> None:
        """Takes the next step's metrics. Warns of each kind of finding only once."""
        self._metrics.append(_checked(row))
        for finding in diagnose(self._metrics) if len(self._metrics) >= _STEPS_BEFORE_WARNING else ():
            if finding["kind"] not in self._announced:
                self._announced.add(finding["kind"])
                log.warning("warning: %s %s", finding["problem"], finding["advice"])

    def reason_to_stop(self, is_last: bool) -> str | None:
        """Returns a message if the run should stop with an error. `is_last` says that this was its final step."""
        if self._lasts(_STEPS_WITHOUT_FINITE_GRADIENT, lambda row: row["skipped_steps"] and not row["optimizer_steps"]):
            return f"No gradient was finite for {_STEPS_WITHOUT_FINITE_GRADIENT} steps. Lower optimizer.lr."
        steps = min(_STEPS_WITH_FAILING_REWARDS, len(self._metrics)) if is_last else _STEPS_WITH_FAILING_REWARDS
        if self._lasts(steps, lambda row: row["reward"] is None or row["left_out"] >= _FAILING_SHARE):
            when = f"for {steps} steps in a row" if steps > 1 else "in the run's only step"
            return f"Most rewards failed {when}. Fix this:\n{self._reward_error}"
        has_learned = has_had_signal(self._metrics)
        steps = _STEPS_SINCE_THE_LAST_SIGNAL if has_learned else _STEPS_BEFORE_ANY_SIGNAL
        if not (is_last and has_learned) and self._lasts(steps, lambda row: not row["with_advantage"]):
            advice = advice_without_signal(self._metrics)
            return f"No reply has had an advantage for {steps} steps, so there is nothing to learn from. {advice}"
        return None

    def _lasts(self, steps: int, is_bad: Callable[[Row], bool]) -> bool:
        """Whether the last `steps` were all bad. Steps before a resume do not count: the cause may be fixed."""
        return len(self._metrics) - self._first >= steps and all(map(is_bad, self._metrics[-steps:]))


def _checked(row: Row) -> Row:
    return {key: row.get(key) for key in CHECKED_METRICS}
