import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward_models import gold_answer, is_correct, math_reward
from tests.launching import ROOT

CASES = [
    ("16 + 47 = 63", "63", True),
    ("The answer is 63.", "63", True),
    ("The answer is 64.", "63", False),
    ("16 + 47", "63", False),
    ("What is 9 * 7?", "63", False),
    (r"\boxed{16 + 47}", "63", False),
    (r"$16 + 47 = 63$", "63", True),
    (r"\boxed{1} no, \boxed{1,000}", "1000", True),
    (r"\boxed{0.5}", r"\frac{1}{2}", True),
    (r"\boxed{9}", r"9\pi", False),
    (r"\boxed{\left\{1, 2\right\}}", r"\{2, 1\}", True),
    (r"\boxed{3 \times 10^5}", "300000", True),
    (r"<think>\boxed{63}</think> I give up.", "63", False),
    (r"<think>\boxed{63}", "63", False),
    ("", "63", False),
]


@pytest.mark.parametrize(("reply", "gold", "correct"), CASES)
def test_verdicts_on_and_off_the_main_thread(reply, gold, correct):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(is_correct, reply, gold).result() is correct
    assert is_correct(reply, gold) is correct


def test_a_reply_that_was_cut_off_counts_only_for_a_boxed_answer():
    replies = ["so 12", [{"role": "assistant", "content": r"\boxed{12} and"}], "12"]
    assert math_reward(replies, ["12", 12, ""], truncated=[True, True, False]) == [0, 1, None]


@pytest.mark.parametrize(
    ("value", "gold"),
    [("so\n#### 1,234", "1234"), (r"so $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"), ("$x$", "x"), (1e-7, "0.0000001")],
)
def test_gold_answers(value, gold):
    assert gold_answer(value) == gold


@given(st.integers(-(10**12), 10**12), st.integers(-3, 3))
def test_integers_match_only_themselves(gold, error):
    for reply in (rf"\boxed{{{gold + error:,}}}", f"The answer is {gold + error}."):
        assert is_correct(reply, gold_answer(gold)) is (error == 0)


@pytest.mark.parametrize(("file", "solution"), [("gsm8k/test.jsonl", "answer"), ("math500.jsonl", "solution")])
def test_published_solutions_earn_full_reward(file, solution):
    path = ROOT.parent / "shared" / "data" / file
    if not path.exists():
        pytest.skip("the data is not beside the checkout")
    rows = [json.loads(line) for line in path.read_text().splitlines()[:100]]
    assert math_reward([row[solution] for row in rows], [row["answer"] for row in rows]) == [1] * 100
