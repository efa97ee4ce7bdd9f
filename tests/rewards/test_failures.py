"""Whatever a reward raises, returns or changes, and however long it takes: a score, or a counted failure."""

import asyncio
import math
import os
import random
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_rl.algorithms.advantages import group_advantages
from llm_rl.config.schema import AdvantageConfig, MathRewardConfig
from llm_rl.records import rollouts_to_train_on
from llm_rl.rewards import retries
from llm_rl.rewards.building import build_rewards
from llm_rl.rewards.grader import Grader, rank_failures
from tests import tiny
from tests.rewards.grading import FOUR, RIGHT, WRONG, group_of, score

pytestmark = pytest.mark.slow
BAD = [FOUR, tiny.EOS]


@pytest.fixture(autouse=True, scope="module")
def _short_pauses():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retries, "_PAUSES", (0, 0.01, 0.01))
        yield


def spins():
    while True:
        pass


def swallows_everything():
    while True:
        try:  # noqa: SIM105
            time.sleep(60)
        except BaseException:
            pass


def raises(error):
    raise error


class Unprintable(Exception):
    def __str__(self):
        raise ValueError


MISDEEDS = {
    "ZeroDivisionError": lambda: 1 / 0,
    "SystemExit: 0": lambda: sys.exit(0),
    "SystemExit: 3": lambda: os._exit(3),
    "GeneratorExit": lambda: raises(GeneratorExit),
    "Unprintable": lambda: raises(Unprintable),
    "gave inf": lambda: math.inf,
    "gave -1e": lambda: -1e300,
    "gave 'good'": lambda: "good",
    "gave {'acc'": lambda: {"acc": 1},
}
HANGS = [spins, swallows_everything, lambda: time.sleep(600), lambda: re.match("(a*)*b", "a" * 60)]


def reward_that(misdeed, is_async=False):
    def tests_pass(completions):
        return [misdeed() if text == "4" else float(text == "42") for text in completions]

    async def later(completions):
        async def in_a_task():
            return tests_pass(completions)

        return await asyncio.create_task(in_a_task())

    return later if is_async else tests_pass


def assert_it_never_pays(groups, named):
    mixed, other = rank_failures(groups)
    assert (mixed.rewards, other.rewards) == ([1, 0, 0], [1, 1])
    assert [failure and failure.by_reply for failure in mixed.failures] == [None, None, True]
    assert named in mixed.failures[2].message
    ((_, wrong, broken),) = group_advantages([mixed.rewards], AdvantageConfig())
    assert broken == wrong < 0


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("named", MISDEEDS)
def test_a_reply_that_breaks_the_reward_ranks_lowest(named, is_async):
    reward = reward_that(MISDEEDS[named], is_async)
    assert_it_never_pays(score([reward], group_of(RIGHT, WRONG, BAD), group_of(RIGHT, RIGHT)), named)


@pytest.mark.parametrize("hang", HANGS)
def test_a_reward_that_never_returns_is_stopped(hang):
    groups = score([reward_that(hang)], group_of(RIGHT, WRONG, BAD), group_of(RIGHT, RIGHT), seconds=0.2)
    assert_it_never_pays(groups, "took over 0.2 s (run.reward_timeout_seconds)")


@pytest.mark.parametrize("hang", ["awaits", "spins", "blocks", "is on another thread"])
def test_a_reward_that_never_returns_is_stopped_off_the_main_thread_too(hang):
    async def waits(completions):
        await asyncio.sleep(600 * ("4" in completions))
        return [float(text == "42") for text in completions]

    rewards = {"awaits": waits, "spins": reward_that(spins, True), "blocks": reward_that(lambda: time.sleep(30), True)}
    groups = group_of(RIGHT, WRONG, BAD), group_of(RIGHT, RIGHT)
    with ThreadPoolExecutor() as pool:
        scored = pool.submit(score, [rewards.get(hang) or reward_that(spins)], *groups, seconds=0.3).result()
    assert_it_never_pays(scored, "took over")


def test_a_reward_that_catches_its_timeout_still_fails():
    def gives_full_marks():
        try:
            spins()
        except BaseException:
            return 1

    groups = score([reward_that(gives_full_marks)], group_of(RIGHT, WRONG, BAD), group_of(RIGHT, RIGHT), seconds=0.2)
    assert_it_never_pays(groups, "took over")


def test_the_processes_that_a_hanging_reply_leaves_are_ended():
    children = []

    def waits_for_a_child():
        children.append(subprocess.Popen(["sleep", "600"]))
        children[-1].wait()

    score([reward_that(waits_for_a_child)], group_of(RIGHT, WRONG, BAD), seconds=0.2)
    assert {child.wait(5) for child in children} == {-signal.SIGKILL}


def test_a_reward_that_passes_or_raises_still_teaches():
    (scored,) = rank_failures(score([reward_that(lambda: 1 / 0)], group_of(RIGHT, BAD)))
    assert scored.rewards == [1, 0]


def test_after_a_failure_the_rest_of_a_group_is_still_scored_together():
    def against_the_others(completions):
        lengths = np.array([[len(text) // (text != "4")] for text in completions])
        return lengths / lengths.max()

    assert score([against_the_others], group_of(RIGHT, WRONG, BAD))[0].rewards == [1, 0.5, None]


def test_a_slow_reward_gets_time_for_its_whole_batch_and_keeps_its_own_alarm():
    sizes = []

    def slow(completions):
        signal.alarm(100)
        sizes.append(len(completions))
        time.sleep(0.05 * len(completions))
        return [1] * len(completions)

    grader = Grader(build_rewards([slow], 10), tiny.make_tokenizer(), [], 0.4)
    for _ in range(2):
        sizes.clear()
        assert {r for scored in grader.score([group_of(RIGHT, WRONG)] * 6) for r in scored.rewards} == {1}
    assert (sizes, signal.alarm(0)) == ([12], 0)


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=4), min_size=1, max_size=12))
def test_just_the_replies_that_fail_are_marked(breaks):
    groups = score([reward_that(lambda: 1 / 0)], *(group_of(*(BAD if b else RIGHT for b in row)) for row in breaks))
    assert [[failure is not None for failure in scored.failures] for scored in groups] == breaks
    for scored, row in zip(groups, breaks, strict=True):
        assert {failure.by_reply for failure in scored.failures if failure} <= {not all(row)}


def test_broken_rows_are_left_out_of_the_loss_even_if_the_reward_needs_whole_groups():
    def by_pairs(completions, level):
        return (
            torch.tensor([len(text) // n for text, n in zip(completions, level, strict=True)]).view(-1, 2)
        ).flatten()

    groups = rank_failures(score([by_pairs], *(group_of(RIGHT, WRONG, level=int(n >= 4)) for n in range(64))))
    assert [scored.left_out for scored in groups] == [[True, True]] * 4 + [[False, False]] * 60
    assert len(rollouts_to_train_on(groups, group_advantages([s.rewards for s in groups], AdvantageConfig()))) == 120


def test_a_judge_that_is_down_is_retried_but_not_for_every_reply():
    calls = []

    def judge(completions):
        calls.append(None)
        return [1] * len(completions) if len(calls) > outage else raises(ConnectionError)

    outage = math.inf
    groups = score([MathRewardConfig(), judge], *[group_of(RIGHT, WRONG)] * 100)
    assert {is_out for scored in rank_failures(groups) for is_out in scored.left_out} == {True}
    assert len(calls) < 30
    outage = len(calls) + 15
    assert {r for scored in score([judge], *[group_of(RIGHT, WRONG)] * 100) for r in scored.rewards} == {1}


def test_replies_are_not_blamed_for_a_judge_that_goes_down_or_is_flaky():
    calls, rng = [], random.Random(0)

    def goes_down(completions):
        calls.append(None)
        return [1] if len(completions) == 1 and len(calls) < 12 else raises(OSError)

    def flaky(completions):
        return [raises(ValueError) if rng.random() < 0.1 else 1 for _ in completions]

    failures = [f for scored in score([goes_down], *[group_of(RIGHT, WRONG, WRONG)] * 3) for f in scored.failures]
    assert {failure and failure.by_reply for failure in failures} == {None, False}
    assert {r for scored in score([flaky], *[group_of(*[RIGHT] * 8)] * 16) for r in scored.rewards} == {1}


@pytest.mark.parametrize("returned", [1.0, None, [], [1], "10", {0: 1, 1: 0}, {0, 1}, {"score": 1}, torch.tensor(1.0)])
def test_a_result_of_the_wrong_shape_is_an_error_and_not_a_score(returned):
    (scored,) = rank_failures(score([lambda **_: returned], group_of(RIGHT, WRONG)))
    assert scored.rewards == [None, None]
    assert "must return a list" in scored.failures[0].message


@pytest.mark.parametrize("is_async", [False, True])
def test_what_a_reward_changes_in_the_process_is_undone(tmp_path, is_async):
    def state():
        return os.getcwd(), torch.is_grad_enabled(), torch.get_default_dtype(), torch.empty(0).device, sys.stdout

    def meddles():
        os.chdir(tmp_path)
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        sys.stdout = None
        return 1

    before = state()
    assert score([reward_that(meddles, is_async)], group_of(BAD))[0].rewards == [1]
    assert state() == before
