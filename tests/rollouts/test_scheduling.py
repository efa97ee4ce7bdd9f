"""The collector's scheduling, against a simulated sampler that finishes groups in a random order."""

import random
from dataclasses import dataclass, field
from itertools import count, islice

from hypothesis import given
from hypothesis import strategies as st

from llm_rl.rollouts.scheduling import Round, Scheduler

STEPS = 8


@dataclass
class Simulation:
    groups_per_step: int
    max_refills: int
    max_staleness: int
    usable_share: float
    seed: int
    requested_at: dict = field(default_factory=dict)
    usable: set = field(default_factory=set)
    finished: set = field(default_factory=set)

    def steps(self):
        """Yields each step's version, the positions that it took, and the scheduler after it."""
        scheduler = Scheduler(self.groups_per_step, self.max_refills, self.max_staleness)
        rng = random.Random(self.seed)
        positions = count()
        for version in range(STEPS):
            self.finished |= {position for position in scheduler.in_flight if rng.random() < 0.3}  # during the update
            taken = []
            scheduler.begin_step(version, is_last=version == STEPS - 1)
            while scheduler.needs_groups:
                new = list(islice(positions, scheduler.prompts_to_request))
                self.requested_at |= dict.fromkeys(new, version)
                self.usable |= {position for position in new if rng.random() < self.usable_share}
                for position in self.complete(scheduler.begin_round(new), rng):
                    scheduler.accept(position, position in self.usable)
                    taken.append(position)
            scheduler.end_step()
            yield version, taken, scheduler

    def complete(self, this_round, rng):
        graded = set()
        while True:
            graded |= self.finished.intersection(this_round.choose(self.finished, graded))
            if this_round.is_complete(graded):
                assert len(graded) == max(this_round.count, len(this_round.due))
                return sorted(graded)
            self.finished.add(
                rng.choice([position for position in this_round.positions if position not in self.finished])
            )


def simulations(max_staleness=None, usable_share=None):
    return st.builds(
        Simulation,
        groups_per_step=st.integers(1, 6),
        max_refills=st.integers(0, 4),
        max_staleness=st.integers(0, 3) if max_staleness is None else max_staleness,
        usable_share=st.sampled_from([0, 0.2, 0.6, 1] if usable_share is None else [usable_share]),
        seed=st.integers(0, 1000),
    )


@given(simulations())
def test_every_requested_prompt_is_taken_once_or_is_left_unfinished_for_a_resume(simulation):
    used = []
    for _, taken, scheduler in simulation.steps():
        used += taken
        assert sorted([*used, *scheduler.in_flight]) == list(simulation.requested_at)


@given(simulations())
def test_no_group_is_staler_than_the_bound_and_none_is_left_to_become_so(simulation):
    for version, taken, scheduler in simulation.steps():
        assert all(version - simulation.requested_at[at] <= simulation.max_staleness for at in taken)
        assert all(version - simulation.requested_at[at] < simulation.max_staleness for at in scheduler.in_flight)


@given(simulations())
def test_a_step_trains_on_its_first_usable_groups_and_is_short_only_when_out_of_refills(simulation):
    for _, taken, scheduler in simulation.steps():
        usable = [position for position in taken if position in simulation.usable]
        assert [taken[index] for index in scheduler.trained] == usable[: simulation.groups_per_step]
        if len(usable) < simulation.groups_per_step:
            assert len(taken) >= simulation.groups_per_step * (1 + simulation.max_refills)


@given(simulations(max_staleness=st.just(0)))
def test_without_staleness_a_step_takes_its_own_prompts_in_order_and_within_the_limit(simulation):
    for version, taken, _ in simulation.steps():
        assert taken == [position for position, at in simulation.requested_at.items() if at == version]
        assert len(taken) <= simulation.groups_per_step * (1 + simulation.max_refills)


@given(simulations(max_staleness=st.integers(1, 3), usable_share=1))
def test_without_flat_groups_one_step_is_sampled_ahead_and_nothing_is_wasted(simulation):
    for version, taken, scheduler in simulation.steps():
        assert len(taken) == len(scheduler.trained) == simulation.groups_per_step
        assert len(scheduler.in_flight) == (0 if version == STEPS - 1 else simulation.groups_per_step)


def test_a_refill_is_sized_by_the_share_that_was_usable():
    scheduler = Scheduler(groups_per_step=4, max_refills=3, max_staleness=0)
    scheduler.begin_step(0, is_last=False)
    for position in scheduler.begin_round([0, 1, 2, 3]).positions:
        scheduler.accept(position, is_usable=position == 0)
    assert scheduler.prompts_to_request == 8  # 3 are missing, and 2 in 5 are expected to be usable


def test_groups_that_come_after_the_batch_is_full_do_not_raise_the_number_sampled_ahead():
    scheduler = Scheduler(groups_per_step=2, max_refills=3, max_staleness=1)
    requested = []
    positions = count()
    for version in range(6):
        scheduler.begin_step(version, is_last=False)
        requested.append(0)
        while scheduler.needs_groups:
            new = list(islice(positions, scheduler.prompts_to_request))
            requested[-1] += len(new)
            this_round = scheduler.begin_round(new)
            for position in this_round.choose(finished=this_round.positions, graded=()):
                scheduler.accept(position, is_usable=version > 0)
        scheduler.end_step()
    assert requested == [10, 8, 0, 4, 2, 2]


def test_a_round_takes_what_is_due_and_then_what_finishes_first():
    this_round = Round(positions=(5, 6, 7, 8), due=frozenset([5]), count=2)
    assert this_round.choose(finished={7, 8}, graded=()) == [5, 7]
    assert this_round.choose(finished={6, 7, 8}, graded={7}) == [5, 7]
    assert not this_round.is_complete({7, 8})
    assert this_round.is_complete({5, 7})


@given(groups=st.integers(0, 9), ranks=st.integers(1, 4), is_remote=st.booleans())
def test_the_ranks_shares_make_up_the_round(groups, ranks, is_remote):
    shares = [Round.of_all(groups).share(rank, 1 if is_remote else ranks) for rank in range(ranks)]
    assert sorted(position for share in shares for position in share.positions) == list(range(groups))
    assert all(share.count == len(share.due) == len(share.positions) for share in shares)
    assert not is_remote or shares[0] == Round.of_all(groups)
