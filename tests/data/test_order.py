from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_rl.data.order import PromptOrder


@given(st.lists(st.integers(1, 10), min_size=1, max_size=3), st.integers(0, 100), st.integers(0, 50))
def test_each_pass_has_every_prompt_once_from_wherever_it_is_resumed(sizes, seed, position):
    every = [(source, index) for source, size in enumerate(sizes) for index in range(size)]
    whole = PromptOrder(sizes, [None] * len(sizes), seed).take(0, 3 * len(every) + 60)
    assert all(sorted(whole[number * len(every) :][: len(every)]) == every for number in range(3))
    assert PromptOrder(sizes, [None] * len(sizes), seed).take(position, 10) == whole[position : position + 10]


def test_weights_are_shares_of_the_prompts_whatever_the_sizes():
    taken = PromptOrder([3, 50], [3.0, None], seed=0).take(0, 15_000)
    assert Counter(source for source, _ in taken)[0] / len(taken) == pytest.approx(0.75, abs=0.01)
    large = [index for source, index in taken if source == 1]
    assert all(sorted(large[start : start + 50]) == list(range(50)) for start in range(0, len(large) - 50, 50))
    assert PromptOrder([3, 50], [3.0, None], seed=0).take(9_990, 20) == taken[9_990:10_010]
