"""Retrying a reward that failed on a batch, to find which replies it fails on, and whether they are the cause."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from llm_rl.records import Failure
from llm_rl.rewards.calls import Fault, Outcome, Score, WrongShape
from llm_rl.rewards.time_limits import TimedOut

_PAUSES = (0.0, 1.0, 4.0)
"""The seconds to wait before each retry, when the reward seems to be down."""
_REFUSED_CONNECTIONS = 4
_TIME_LIMITS_WITHOUT_A_SCORE = 5
_SLOW_SECONDS = 1.0
_MISTAKES = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, SystemExit, TypeError, ValueError)


class Retries:
    """The retries of one reward on one batch. A reply is identified by its index in the batch.

    `call` scores the replies at some indices, and `groups` holds each group's indices. `outcomes` holds the results of
    the first call, and is updated in place. `limit` is the time limit of one call, in seconds.
    """

    def __init__(
        self, call: Callable[[Sequence[int]], list[Outcome]], groups: list[range], outcomes: list[Outcome], limit: float
    ) -> None:
        self._call = call
        self._groups = groups
        self._outcomes = outcomes
        self._patience = _TIME_LIMITS_WITHOUT_A_SCORE * limit
        self._since_success: list[Fault] = []
        self._scored_alone: set[int] = set()

    def run(self) -> dict[int, Failure]:
        """Returns the failures that remain. A reply counts as the cause if the reward scores others of its group."""
        control = self._find_control()
        is_up = control is not None and self._isolate(control) and self._repeat(control)
        failures = {}
        for group in self._groups:
            if is_up and self._scored_alone.intersection(group):
                self._score_together([index for index in group if not self._faults([index])])
            for index, fault in (faults := self._faults(group)).items():
                if is_up and len(faults) < len(group):
                    failures[index] = Failure(fault.message, "reply")
                else:
                    failures[index] = Failure(fault.message, "row" if is_up or _is_lasting(fault) else "outage")
        return failures

    def _find_control(self) -> Sequence[int] | None:
        """Returns replies that the reward can score, or None. Scoring them again shows whether it is still up."""
        everyone = range(len(self._outcomes))
        for pause in _PAUSES:
            if len(faults := self._faults(everyone)) == len(everyone) and pause:
                if _is_lasting(faults[0]) or self._is_out_of_patience:
                    return None
                time.sleep(pause)
                self._try(everyone)
            for replies in (*self._groups, *([index] for index in everyone)):
                if not self._faults(replies):
                    return replies
            for replies in self._probes():
                if self._try(replies):
                    return replies
                if self._seems_down:
                    break
        return None

    def _probes(self) -> Iterator[Sequence[int]]:
        """Yields single replies from all groups in turn, and whole groups in case the reward needs those."""
        # Neighbouring rows tend to be broken in the same way, so alternate between the two ends of the batch.
        groups = [group for pair in zip(self._groups[::-1], self._groups, strict=True) for group in pair]
        groups = groups[: len(self._groups)]
        for turn, replies in enumerate(zip_longest(*groups)):
            for group, index in zip(groups, replies, strict=True):
                if index is not None and self._can_go_alone(index):
                    yield [index]
                if turn == 0:
                    yield group

    def _isolate(self, control: Sequence[int]) -> bool:
        """Tries each group, and each reply of those that fail. Returns false if the reward goes down meanwhile."""
        for group in self._groups:
            if len(self._faults(group)) == len(group):
                self._try(group)
            for index in filter(self._can_go_alone, self._faults(group)):
                if self._seems_down and not self._try(control):
                    return False
                self._try([index])
        return True

    def _repeat(self, control: Sequence[int]) -> bool:
        """Retries the failures that may be transient. Returns whether the reward was up at the end."""
        is_up = True
        for attempt, pause in enumerate(_PAUSES):
            if not (faults := self._faults(range(len(self._outcomes)))) or (not is_up and self._is_out_of_patience):
                break
            time.sleep(0 if is_up else pause)
            for index, fault in faults.items():
                is_cheap = fault.kind is not TimedOut and (attempt == 0 or fault.seconds < _SLOW_SECONDS)
                if is_cheap and self._can_go_alone(index):
                    self._try([index])
            is_up = self._try(control)
        return is_up

    def _score_together(self, replies: list[int]) -> None:
        """Scores the replies again in one call, because a reward may compare a reply with the rest of its group."""
        outcomes = self._call(replies) if len(replies) > 1 else []
        if outcomes and not any(isinstance(outcome, Fault) for outcome in outcomes):
            for index, outcome in zip(replies, outcomes, strict=True):
                self._outcomes[index] = outcome

    def _try(self, replies: Sequence[int]) -> bool:
        """Calls the reward, and returns whether it scored all the replies. A reply keeps its first score."""
        outcomes = self._call(replies)
        for index, outcome in zip(replies, outcomes, strict=True):
            if isinstance(self._outcomes[index], Fault):
                self._outcomes[index] = outcome
                self._scored_alone |= {index} if len(replies) == 1 and isinstance(outcome, Score) else set()
        fault = next((outcome for outcome in outcomes if isinstance(outcome, Fault)), None)
        self._since_success = [*self._since_success, fault] if fault else []
        return fault is None

    def _faults(self, replies: Sequence[int]) -> dict[int, Fault]:
        return {index: outcome for index in replies if isinstance(outcome := self._outcomes[index], Fault)}

    def _can_go_alone(self, index: int) -> bool:
        """False if the function returned the wrong number of scores, which could look right on a single reply."""
        outcome = self._outcomes[index]
        return not (isinstance(outcome, Fault) and outcome.kind is WrongShape)

    @property
    def _is_out_of_patience(self) -> bool:
        return sum(fault.seconds for fault in self._since_success) >= self._patience

    @property
    def _seems_down(self) -> bool:
        """Whether the reward seems to be down, going only by refused connections and lost time.

        After other errors, the next reply may still be scored.
        """
        latest = self._since_success[-_REFUSED_CONNECTIONS:]
        refused = sum(issubclass(fault.kind, ConnectionError) for fault in latest)
        return refused == _REFUSED_CONNECTIONS or self._is_out_of_patience


def _is_lasting(fault: Fault) -> bool:
    """Whether it looks like a bug in the function, which waiting will not fix."""
    return issubclass(fault.kind, _MISTAKES)
