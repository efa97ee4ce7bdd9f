"""The collector's decisions: how many prompts to request, which groups a step takes, and when it has enough.

This is pure logic, with no sampler, clock or ranks. A group is known only by its prompt's position in the data.
"""

import math
from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True)
class Round:
    """One wait for groups. It takes every group that is due, and enough of the others to make `count`.

    A step has one round, and one more for each refill of flat groups.
    """

    positions: tuple[int, ...]
    """The groups in flight, oldest first."""
    due: frozenset[int]
    """The groups that would be too stale by the next step. Dropping them would hide long replies from training."""
    count: int

    @classmethod
    def of_all(cls, count: int) -> "Round":
        """Returns the round that waits for all of `count` groups, numbered from zero."""
        return cls(tuple(range(count)), frozenset(range(count)), count)

    def choose(self, finished: Container[int], graded: Container[int]) -> list[int]:
        """Returns the groups that the round takes, oldest first, as far as is known yet.

        A group that has been graded stays chosen, even if an older one finishes after it.
        """
        certain = {position for position in self.positions if position in self.due or position in graded}
        optional = [position for position in self.positions if position in finished and position not in certain]
        chosen = certain.union(optional[: max(self.count - len(certain), 0)])
        return [position for position in self.positions if position in chosen]

    def is_complete(self, graded: Container[int]) -> bool:
        """Returns whether the round has all the groups that it needs."""
        has_enough = sum(position in graded for position in self.positions) >= self.count
        return has_enough and all(position in graded for position in self.due)

    def share(self, index: int, shares: int) -> "Round":
        """Returns part `index` of the round, divided between `shares` samplers. An index beyond them gets nothing.

        A round can be divided between several samplers only if all its groups are due.
        """
        assert shares == 1 or self.due == set(self.positions)
        positions = self.positions[index::shares] if index < shares else ()
        return Round(positions, self.due.intersection(positions), min(self.count, len(positions)))


class Scheduler:
    """Plans each step's rounds. A group's staleness is the number of steps trained since it was requested.

    One step goes like this:

        scheduler.begin_step(version, is_last)
        while scheduler.needs_groups:
            this_round = scheduler.begin_round(submit_new_prompts(scheduler.prompts_to_request))
            for position, is_usable in wait_for(this_round):
                scheduler.accept(position, is_usable)
        scheduler.end_step()
    """

    def __init__(self, groups_per_step: int, max_refills: int, max_staleness: int) -> None:
        """With `max_staleness=0`, a step requests only its own groups, and waits for them all."""
        self._wanted = groups_per_step
        self._limit = groups_per_step * (1 + max_refills)
        self._max_staleness = max_staleness
        self._version = 0
        self._is_last = False
        self._expected = groups_per_step
        """How many groups the next step is expected to go through, including those that it will drop."""
        self.in_flight: dict[int, int] = {}
        """The groups that were requested but that no step has taken, each with the version of the weights then."""
        self.sampled = 0
        """How many groups this step has taken."""
        self.trained: list[int] = []
        """Which of them it trains on, by the order in which they were taken."""

    @property
    def missing(self) -> int:
        """How many groups this step still lacks."""
        return self._wanted - len(self.trained)

    @property
    def needs_groups(self) -> bool:
        """Whether this step has another round."""
        return self.missing > 0 and self.sampled < self._limit

    @property
    def prompts_to_request(self) -> int:
        """How many new prompts the next round needs, including those sampled ahead for the next step."""
        ahead = self._expected if self._max_staleness and not self._is_last else 0
        return max(self._round_size() + ahead - len(self.in_flight), 0)

    def begin_step(self, version: int, is_last: bool) -> None:
        """Starts a step, during which the sampler has the weights of `version`."""
        self._version = version
        self._is_last = is_last
        self.sampled = 0
        self.trained = []

    def begin_round(self, new_positions: list[int]) -> Round:
        """Takes the positions of the newly requested prompts, and returns the round to wait for."""
        self.in_flight |= dict.fromkeys(new_positions, self._version)
        oldest_allowed = self._version - self._max_staleness
        due = frozenset(position for position, version in self.in_flight.items() if version <= oldest_allowed)
        return Round(tuple(self.in_flight), due, self._round_size())

    def accept(self, position: int, is_usable: bool) -> None:
        """Records a group that a round took. It is trained on if it is usable and the step still has room."""
        del self.in_flight[position]
        if is_usable and self.missing:
            self.trained.append(self.sampled)
        self.sampled += 1

    def end_step(self) -> None:
        """Ends a step. The next one is expected to need as many groups as this one did."""
        # Groups that came after the batch was full do not count, or one hard step would inflate all later ones.
        self._expected = self.sampled if self.missing else self.trained[-1] + 1

    def _round_size(self) -> int:
        """Returns how many groups should fill the batch, going by the share that has been usable in this step."""
        groups_per_usable = (self.sampled + 1) / (len(self.trained) + 1)
        return min(math.ceil(self.missing * groups_per_usable), self._limit - self.sampled)
