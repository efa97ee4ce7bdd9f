from itertools import product
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_rl.evaluation import majority
from llm_rl.evaluation.majority import majority_vote
from reward_models.spellings import same_value, value_keys

# Equality among these is not transitive, so the order in which they come decides the groups.
ANSWERS = [
    *("50", "50%", "0.5", "0.5%", "1/2", r"\frac{1}{2}", "5000%", "50 cm", "50 m", "50_8", "x = 50", "0", "0%", "zero"),
    *(
        "1 1/2",
        "11/2",
        "5.5",
        "1.5",
        "2 x",
        "2x",
        "2 cm",
        "2cm",
        "2 c m",
        "2",
        "x^{2}",
        "x^2",
        r"\text{yes}",
        "yes",
        "",
    ),
]


def plain_vote(replies):
    ballots = {}
    for answer, passed in replies:
        if answer is not None:
            ballots.setdefault(next((known for known in ballots if same_value(known, answer)), answer), []).append(
                passed
            )
    most = max(map(len, ballots.values()), default=0)
    return fmean([fmean(votes) for votes in ballots.values() if len(votes) == most] or [0])


@given(st.lists(st.tuples(st.sampled_from([*ANSWERS, None]), st.booleans()), max_size=30))
def test_the_vote_equals_one_that_compares_every_pair(replies):
    assert majority_vote(replies) == pytest.approx(plain_vote(replies))


def test_answers_of_the_same_value_share_a_key():
    equal = [(first, second) for first, second in product(ANSWERS, repeat=2) if same_value(first, second)]
    assert len(equal) > 2 * len(ANSWERS)
    assert [pair for pair in equal if set(value_keys(pair[0])).isdisjoint(value_keys(pair[1]))] == []


@pytest.mark.parametrize("form", ["{}", "{}%", "{}/7 cm", "x^{} + 1"])
def test_comparisons_grow_only_with_the_number_of_answers(form, monkeypatch):
    compared = []

    def counted(first, second):
        compared.append((first, second))
        assert len(compared) <= 4096
        return same_value(first, second)

    monkeypatch.setattr(majority, "same_value", counted)
    assert majority_vote([(form.format(number), number == 0) for number in range(4096)]) == pytest.approx(1 / 4096)
