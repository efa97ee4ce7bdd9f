import pytest

from llm_rl import InputError
from llm_rl.data.held_out import evaluation_set, hold_out
from reward_models import math_reward
from tests.data.reading import from_rows, pairs

CHAT = [{"role": "user", "content": "Q?"}]
SOLVED = r"So it is $\boxed{7}$."


@pytest.mark.parametrize(
    ("row", "content", "answer"),
    [
        pytest.param({"question": "Q?", "answer": "work\n#### 1,007"}, "Q?", "1007", id="GSM8K"),
        pytest.param({"problem": "Q?", "level": "1", "solution": SOLVED}, "Q?", "7", id="MATH"),
        pytest.param(
            {"problem": "Q?", "solution": SOLVED, "messages": [*CHAT, {"role": "assistant", "content": SOLVED}]},
            "Q?", "7", id="NuminaMath-CoT",
        ),
        pytest.param({"problem": "Q?", "solution": SOLVED, "answer": r"9\pi"}, "Q?", r"9\pi", id="MATH-500"),
        pytest.param({"ID": 1, "Problem": "Q?", "Solution": "...", "Answer": "025"}, "Q?", "025", id="AIME"),
        pytest.param({"question": "Q?", "answer": 27.0}, "Q?", "27", id="AMC"),
        pytest.param({"question": "Q?", "final_answer": "Yes", "r1_solution_1": SOLVED}, "Q?", "Yes", id="DeepMath"),
        pytest.param({"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "7"}}, CHAT, "7", id="verl"),
        pytest.param({"input": "Q?", "label": "7"}, "Q?", "7", id="OpenRLHF"),
        pytest.param({"context_messages": CHAT, "answer": "7", "label": "7"}, CHAT, "7", id="OpenRLHF chat"),
        pytest.param({"messages": [*CHAT, {"role": "assistant", "content": "7"}], "answer": 7}, CHAT, "7", id="OpenAI"),
        pytest.param({"prompt": CHAT, "solution": r"$\frac{1}{2}$"}, CHAT, r"\frac{1}{2}", id="TRL"),
        pytest.param({"Body": "B.", "Question": "Q?", "Equation": "3+4", "Answer": 7.0}, "B. Q?", "7", id="SVAMP"),
        pytest.param(
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "Q?"}]}], "answer": 7},
            CHAT, "7", id="parts",
        ),
        pytest.param({"prompt": "Solve: Q?", "question": "Q?", "answer": 0}, "Solve: Q?", "0", id="wrapped"),
        pytest.param({" Question": "Q?", "FINAL ANSWER ": "7", "answer": None}, "Q?", "7", id="padded"),
    ],
)  # fmt: skip
def test_known_layouts_load_without_settings(row, content, answer):
    assert pairs(from_rows([row])) == [(content, answer)]


@pytest.mark.parametrize(
    ("row", "config", "message"),
    [
        ({"text": "a", "answer": 1}, {}, "data.prompt_column to one of: text, answer"),
        ({"prompt": "a"}, {}, "no answer column"),
        ({"prompt": "a", "answer": 1}, {"answer_column": "gold"}, "no column 'gold'"),
        ({"question": "a", "problem": "b", "answer": 1}, {}, "question, problem. Set data.prompt_column"),
        ({"prompt": "a", "answer": 1, "label": 2}, {}, "answer, label. Set data.answer_column"),
        ({"prompt": "a", "answer": 1}, {"template": "{promt}"}, "no column 'promt'"),
        ({"prompt": "a", "answer": 1}, {"template": "Solve it."}, "no placeholder"),
        ({"prompt": "a", "answer": 1}, {"template": "{prompt} {answer}"}, "show the model its answer"),
        ({"prompt": "\ud800", "answer": 1}, {}, "no usable row"),
    ],
)
def test_a_layout_that_cannot_be_read_names_the_setting(row, config, message):
    with pytest.raises(InputError, match=message):
        from_rows([row], **config).report()


def test_a_template_fills_in_columns_once_and_leaves_latex_alone():
    rows = [{"prompt": "{level}", "Level": 3, "answer": 1}, {"prompt": CHAT, "Level": 4, "answer": 1}]
    first, second = from_rows(rows, template=r"{prompt} ({level}) \boxed{answer} {}")
    assert first.content == r"{level} (3) \boxed{answer} {}"
    assert second.content == [{"role": "user", "content": r"Q? (4) \boxed{answer} {}"}]


def test_a_template_keeps_both_halves_of_a_svamp_problem():
    (prompt,) = from_rows([{"Body": "B.", "Question": "Q?", "Answer": 7}], template="{prompt} Box it.")
    assert prompt.content == "B. Q? Box it."


def test_unusable_rows_and_repeats_are_counted_and_named(caplog):
    rows = [{"prompt": "a", "answer": gold} for gold in ("1", "proof", "", "notfound", "1")] + [{"answer": 1}]
    problems = from_rows(rows)
    problems.report()
    assert [prompt.origin for prompt in problems] == ["rows, row 1", "rows, row 5"]
    assert "dropped 4 of 6 rows" in caplog.text
    assert "3 with no usable gold answer in 'answer' (see data.answer_column): rows 2, 3, 4" in caplog.text
    assert "its 2 rows hold 1 distinct" in caplog.text


def test_no_gold_is_needed_unless_a_reward_needs_it():
    assert pairs(from_rows([{"prompt": "a"}, {"prompt": "b", "answer": "proof"}], needs_gold=False)) == [
        ("a", None),
        ("b", None),
    ]


def test_repeats_stay_on_one_side_and_are_evaluated_once():
    problems = from_rows([{"prompt": f"p {number % 20}", "answer": 1} for number in range(100)])
    (train,), (held,) = hold_out([problems], 0.25)
    assert (len(train), len(held)) == (75, 25)
    assert not set(pairs(train)) & set(pairs(held))
    apart = evaluation_set([held], [train], (), None)
    assert (len(apart.prompts), apart.note) == (5, None)
    others = from_rows([{"prompt": [{"role": "user", "content": text}], "answer": 1} for text in ("p  3\n", "new")])
    overlapping = evaluation_set([others, problems], [problems], (), 7)
    assert (len(overlapping.prompts), overlapping.is_held_out) == (7, False)
    assert "20 of the 21 problems" in overlapping.note
    assert [prompt.content[0]["content"] for prompt in evaluation_set([others], [problems], (), 7).prompts] == ["new"]


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ({"problem": "Halve 8.", "answer": ["4", "4\n"]}, "4", "8"),
        ({"problem": "Write 61,000 briefly.", "answer": [r"6.1 \times 10^{4}", "6.1e4"]}, "61000", "6.1"),
        ({"problem": "Solve 3m = 12.", "solution": "The solution is: $m=4$."}, "4", "12"),
        ({"problem": "Halve 1/3.", "answer": "\frac{1}{6}"}, "1/6", "1/3"),
        ({"problem": "Double 4 days.", "answer": "8 \text{ days}"}, "8", "8 weeks"),
        ({"question": "Which is even? A. 3  B. 8  C. 5", "answer": "8", "choice_answer": "B"}, "B", "C"),
        ({"question": "Which is even?", "options": ["3", "8", "5"], "answer": "B"}, "8", "5"),
    ],
)
def test_the_right_reply_to_a_loaded_row_earns_its_reward(row, right, wrong):
    ((prompt, answer),) = pairs(from_rows([row]))
    replies = [rf"\boxed{{{text}}}" for text in (right, wrong)]
    assert math_reward(replies, prompts=[prompt] * 2, answer=[answer] * 2) == [1, 0]
