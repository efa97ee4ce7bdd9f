import asyncio
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward_models import FormatReward, MathReward, gold_answer, grade, math_reward
from reward_models.spellings import same_value
from tests.reward_models.cases import HACKS, RIGHT, WRONG
from tests.reward_models.shared_data import shared_rows


@pytest.mark.parametrize(("reply", "gold"), RIGHT)
def test_a_right_reply_is_rewarded(reply, gold):
    verdict = grade(reply, gold)
    assert verdict.reward == 1, verdict


@pytest.mark.parametrize(("reply", "gold"), WRONG + HACKS)
def test_a_wrong_or_gamed_reply_is_not(reply, gold):
    verdict = grade(reply, gold)
    assert verdict.reward == 0, verdict


@pytest.mark.parametrize("file", ["data/grader_cases.jsonl", "cases/grader.jsonl"])
def test_labelled_replies(file):
    rewards = [
        (row, grade(row["completion"], row["answer"], question=row.get("prompt", ""))) for row in shared_rows(file)
    ]
    assert [row for row, verdict in rewards if verdict.reward != row["correct"]] == []


@pytest.mark.parametrize(
    ("file", "question", "solution"),
    [
        ("gsm8k/test.jsonl", "question", "answer"),
        ("gsm8k/train.jsonl", "question", "answer"),
        ("math500.jsonl", "problem", "solution"),
    ],
)
def test_published_solutions_match_their_own_answer_and_not_their_neighbours(file, question, solution):
    rows = shared_rows(f"data/{file}")
    assert [r["answer"] for r in rows if grade(r[solution], r["answer"], question=r[question]).reward != 1] == []
    pairs = [(a, b) for a, b in pairwise(rows) if not same_value(gold_answer(a["answer"]), gold_answer(b["answer"]))]
    assert [(a["answer"], b["answer"]) for a, b in pairs if grade(a[solution], b["answer"]).reward != 0] == []


def test_a_verdict_says_what_was_extracted_and_why():
    assert vars_of(grade("So: #### 1,200", "12")) == (0, "1,200", "another number (hash)")
    assert vars_of(grade("<think>12", "12")) == (0, None, "unfinished reasoning")
    assert vars_of(grade(r"\boxed{12}", "proof")) == (None, "12", "unusable gold answer")


@pytest.mark.parametrize(
    ("opening", "closing", "end"),
    [
        ("<|channel>thought\n", "<channel|>", "<turn|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", "<|return|>"),
        ("analysis", "assistantfinal", ""),
    ],
)
def test_the_reasoning_of_gemma_and_gpt_oss_does_not_count(opening, closing, end):
    thought = r"Try \boxed{20}."
    assert vars_of(grade(opening + thought, "20")) == (0, None, "unfinished reasoning")
    assert grade(f"{opening}{thought}{closing}23{end}", "23").reward == 1
    assert grade(f"{thought}{closing}23{end}", "20").reward == 0
    assert FormatReward(reasoning=True)([rf"{opening}{thought}{closing}\boxed{{23}}{end}", r"\boxed{23}"]) == [1, 0]


def vars_of(verdict):
    return verdict.reward, verdict.extracted, verdict.reason


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("so 12", 0),
        ("It is 12.", 0),
        ("The answer is 12", 0),
        ("#### 12", 0),
        ("The answer is 12. So", 1),
        (r"\boxed{12} and", 1),
    ],
)
def test_a_reply_that_was_cut_off_counts_only_for_an_answer_that_it_had_finished(reply, reward):
    assert grade(reply, "12", truncated=True).reward == reward


@pytest.mark.parametrize(
    ("question", "reply", "gold"),
    [
        (r"Simplify $\sqrt{50}$.", r"\boxed{\sqrt{50}}", r"5\sqrt{2}"),
        ("Expand $(x+2)(x+5)$.", r"\boxed{(x + 2)(x + 5)}", "x^2+7x+10"),
        ("What is 84/12?", "84/12", "7"),
        ("What is 84 divided by 12?", r"\boxed{\frac{84}{12}}", "7"),
        ("Compute $17^2$.", r"\boxed{17^2}", "289"),
        ("A baker puts 36 rolls into 6 bags. He keeps 6 rolls. How many are in a bag?", "He keeps 6 rolls.", "6"),
    ],
)
def test_with_the_question_more_echoes_are_caught(question, reply, gold):
    assert math_reward([reply], prompts=[question], answer=[gold]) == [0]
    assert math_reward([rf"\boxed{{{gold}}}"], prompts=[question], answer=[gold]) == [1]


def test_an_answer_that_is_only_part_of_the_question_is_no_echo():
    assert grade(r"\boxed{x+1}", "1+x", question="Simplify (x^2+2x+1)/(x+1).").reward == 1


def test_it_finds_the_gold_in_other_trainers_columns():
    assert math_reward(["7"], Answer=["007"]) == math_reward(["7"], reward_model=[{"ground_truth": 7}]) == [1]


def test_a_recipe_can_require_one_format():
    replies = {
        "boxed": r"\boxed{7}",
        "tags": "<answer>7</answer>",
        "hash": "#### 7",
        "line": "Answer: 7",
        None: "It is 7.",
    }
    for format in ("boxed", "tags", "hash", "line"):
        assert MathReward(format)(list(replies.values()), answer=[7] * 5) == [kind == format for kind in replies]


@pytest.mark.parametrize(
    ("value", "gold"),
    [
        ("so\n#### 1,234", "1234"),
        (r"so $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
        (r"$\boxed{1}$ and $\boxed{2}$", "1, 2"),
        (r"$9\pi$", r"9\pi"),
        (1e-7, "0.0000001"),
        (27.0, "27"),
        (["3"], "3"),
        (["4\n", "4"], "4"),
        ([r"6.1 \times 10^{4}", "6.1e4"], "6.1e4"),
        ("A third of 54 is 18.\nHence, the answer is: 18.", "18"),
        ("The solution is $m=-4$.", "-4"),
        ("8 \text{ days}", r"8 \text{ days}"),
        ("\frac{2}{7} \times \beta", r"\frac{2}{7} \times \beta"),
        (r"\\sqrt{3}", r"\sqrt{3}"),
        (r"\begin{pmatrix}x\\yz\end{pmatrix}", r"\begin{pmatrix}x\\yz\end{pmatrix}"),
        ("3 red pens, 4 blue pens, 5 green pens, 6 black pens", "3 red pens, 4 blue pens, 5 green pens, 6 black pens"),
        *[(text, text) for text in ("025", "1/2", "1e3", "Yes")],
        *[
            (bad, None)
            for bad in (
                "",
                " ",
                None,
                float("nan"),
                "proof",
                "notfound",
                "2-Jan",
                "1/2/2024",
                "Thus $x=3$ is it.",
                "#DIV/0!",
                r"\frac{1}{",
                {},
                [],
                ["3", "4"],
                "The answer is not 5.",
                "The answer is left to the reader as an exercise.",
            )
        ],
        ("We induct on n and the claim follows from the lemma above.", None),
    ],
)
def test_gold_answers(value, gold):
    assert gold_answer(value) == gold
    assert gold is None or grade(rf"\boxed{{{gold}}}", value).reward == 1


@given(st.fractions(-(10**9), 10**9, max_denominator=1000), st.sampled_from([0, 1, Fraction(1, 10**12)]))
def test_numbers_match_exactly_in_every_spelling(gold, error):
    top, bottom = (gold + error).as_integer_ratio()
    spellings = [
        rf"\frac{{{top}}}{{{bottom}}}",
        f"{2 * top}/{2 * bottom}",
        *([f"{top:,}", f"{top}.00"] * (bottom == 1)),
    ]
    for spelling in spellings:
        for form in (r"\boxed{%s}", "The answer is $%s$.", "#### %s", "<answer>%s</answer>", "So we get $%s$."):
            assert grade(form % spelling, str(gold)).reward == (error == 0)


pieces = [r"\boxed{", "}", "{", "<answer>", "</answer>", "<think>", "</think>", "####", "answer is", "$", "\\", "\n"]
pieces += [*"7 .,=-/(^%*", " or ", r"\frac", r"\text{", "e9", "\u00bd", "\u0663", "\u00b2"]


@given(st.lists(st.sampled_from(pieces), max_size=25).map("".join), st.booleans())
def test_any_text_gets_a_verdict_and_any_usable_gold_can_be_earned(text, truncated):
    assert grade(text, "7", truncated).reward in (0, 1)
    gold = gold_answer(text)
    assert gold is None or grade(rf"\boxed{{{gold}}}", text).reward == 1


@pytest.mark.parametrize(
    "unit", ["{", "9", r"\boxed{", "$", r"\(", "<answer>", "answer is ", "####", "1, ", " ", "\\boxed{1} ", "<think>"]
)
def test_a_megabyte_takes_work_in_proportion(unit):
    """Counted in calls, as a stand-in for time that a busy machine cannot disturb."""

    def calls(size):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            for reply in (unit * (size // len(unit)), r"\boxed{" + unit * (size // len(unit)) + "}"):
                assert grade(reply, "18").reward == 0
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(1_000_000) <= 11 * calls(100_000) + 1000


@pytest.mark.parametrize(
    "costly", [r"\sin(9^{9^{9^{9}}})", "(10^{9})!", r"\cdot".join(["9999!"] * 80), r"\sin(e^{900})"]
)
def test_a_costly_answer_is_counted_and_harms_no_other_score(costly):
    replies, logged = (
        [rf"\boxed{{{answer}}}" for answer in (r"\sqrt{8}", costly, r"\frac{4}{\sqrt{2}}", r"\sqrt{9}")],
        {},
    )
    scores = math_reward(
        replies, answer=[r"2\sqrt{2}"] * 4, log_metric=logged.__setitem__, log_extra=logged.__setitem__
    )
    assert scores == [1, 0, 1, 0]
    assert logged["grader_timeouts"] == 0.25
    assert logged["reason"][1].startswith("too costly")


def test_a_thousand_right_answers_at_once_from_threads_and_asyncio():
    def one(number):
        return grade(
            rf"\boxed{{\sqrt{{2}}(x + e^{{{number % 90}}})}}", rf"\sqrt{{2}}x + \sqrt{{2}}e^{{{number % 90}}}"
        ).reward

    async def in_a_loop():
        return await asyncio.gather(*(asyncio.to_thread(one, number) for number in range(1000, 1020)))

    numbers = random.Random(0).sample(range(1000), 1000)
    with ThreadPoolExecutor(200) as pool:
        assert list(pool.map(one, numbers)) == [1] * 1000
    assert asyncio.run(in_a_loop()) == [1] * 20
