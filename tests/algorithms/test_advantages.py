import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_rl.algorithms.advantages import group_advantages
from llm_rl.config.schema import AdvantageConfig

TYPES = ["grpo", "mean", "rloo", "batch"]
batches = st.lists(st.lists(st.none() | st.floats(-100, 100), min_size=1, max_size=8), min_size=1, max_size=5)


def advantages(groups, kind):
    return group_advantages(groups, AdvantageConfig(type=kind))


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        ("grpo", 1.5, -0.5),
        ("mean", 0.75, -0.25),
        ("rloo", 1.0, -1 / 3),
        ("batch", 0.75 / math.sqrt(0.3), -0.25 / math.sqrt(0.3)),
    ],
)
def test_worked_example(kind, right, wrong):
    assert advantages([[1, 0, 0, 0], [1, 1]], kind) == [pytest.approx([right, wrong, wrong, wrong]), [0, 0]]


@pytest.mark.parametrize("kind", TYPES)
def test_a_missing_reward_is_not_a_zero(kind):
    (first, second), *_ = advantages([[1, 0]], kind)
    assert advantages([[1, None, 0]], kind) == [[first, 0, second]]
    assert advantages([[None, 1], [None, None]], kind) == [[0, 0], [0, 0]]


@pytest.mark.parametrize("kind", TYPES)
@given(reward=st.just(0.35) | st.floats(-1e6, 1e6), size=st.integers(1, 16))
def test_equal_rewards_give_exact_zeros(kind, reward, size):
    assert advantages([[reward] * size], kind) == [[0.0] * size]


def test_a_tiny_length_penalty_does_not_count_like_a_right_answer():
    assert advantages([[1.0, 0.999]], "grpo")[0] == pytest.approx([0.01, -0.01])


@pytest.mark.parametrize("kind", TYPES)
@given(groups=batches, data=st.data())
def test_order_changes_no_advantage_and_each_group_sums_to_zero(kind, groups, data):
    order = data.draw(st.permutations(range(len(groups))))
    straight, shuffled = advantages(groups, kind), advantages([groups[i][::-1] for i in order], kind)
    assert shuffled == [straight[i][::-1] for i in order]
    assert all(abs(sum(group)) < 1e-9 for group in straight)
