from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_rl.data.order import PromptOrder


def take(order, position, count):
    return [order[each] for each in range(position, position + count)]


@given(st.lists(st.integers(1, 10), min_size=1, max_size=3), st.integers(0, 100), st.integers(0, 50))
def test_each_pass_has_every_prompt_once_from_wherever_it_is_resumed(sizes, seed, position):
    every = [(source, index) for source, size in enumerate(sizes) for index in range(size)]
    whole = take(PromptOrder(sizes, [None] * len(sizes), seed), 0, 3 * len(every) + 60)
    assert all(sorted(whole[number * len(every) :][: len(every)]) == every for number in range(3))
    assert take(PromptOrder(sizes, [None] * len(sizes), seed), position, 10) == whole[position : position + 10]


def test_weights_are_shares_of_the_prompts_whatever_the_sizes():
    taken = take(PromptOrder([3, 50], [3.0, None], seed=0), 0, 15_000)
    assert Counter(source for source, _ in taken)[0] / len(taken) == pytest.approx(0.75, abs=0.01)
    large = [index for source, index in taken if source == 1]
    assert all(sorted(large[start : start + 50]) == list(range(50)) for start in range(0, len(large) - 50, 50))
    assert take(PromptOrder([3, 50], [3.0, None], seed=0), 9_990, 20) == taken[9_990:10_010]


def test_the_shuffled_order_is_the_one_that_stored_checkpoints_have_positions_in():
    assert take(PromptOrder([3, 4], [None, None], seed=7), 5, 6) == [(0, 1), (1, 0), (0, 2), (1, 2), (1, 1), (0, 0)]
    assert take(PromptOrder([3, 4], [2.0, None], seed=7), 9_997, 6) == [(0, 2), (0, 1), (0, 1), (0, 2), (1, 3), (0, 0)]


@pytest.mark.parametrize(("weights", "expected"), [([None, None], "abcxyabcxyab"), ([2.0, None], "axbcyabxcayb")])
def test_in_file_order_sources_follow_one_another_or_are_interleaved_by_weight(weights, expected):
    rows = take(PromptOrder([3, 2], weights, seed=None), 0, len(expected))
    assert "".join(["abc", "xy"][source][index] for source, index in rows) == expected


def test_in_file_order_a_weighted_source_keeps_its_place_from_one_pass_to_the_next():
    rows = take(PromptOrder([7, 11], [1.0, 3.0], seed=None), 0, 12_000)
    assert [index for source, index in rows if source == 0] == [number % 7 for number in range(3_000)]
