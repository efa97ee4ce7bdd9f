import json
from string import ascii_uppercase as LETTERS

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_rl import InputError
from tests.data.reading import from_rows, from_source, pairs

TEXTS = ["oak", "pear", "iron"]
ASKED = "Q?\nA. oak\nB. pear\nC. iron"
LABELLED = [{"label": letter, "text": text} for letter, text in zip("ABC", TEXTS, strict=True)]


@pytest.mark.parametrize(
    "row",
    [
        pytest.param({"options": TEXTS, "answer": "B", "answer_index": 1}, id="MMLU-Pro"),
        pytest.param({"choices": {"text": TEXTS, "label": list("ABC")}, "answerKey": "B"}, id="ARC"),
        pytest.param({"choices": {"text": TEXTS, "label": list("123")}, "answerKey": "2"}, id="ARC, numbered"),
        pytest.param({"question": {"stem": "Q?", "choices": LABELLED}, "answerKey": "B"}, id="CommonsenseQA"),
        pytest.param({"question": None, "question_stem": "Q?", "choices": LABELLED, "answerKey": "B"}, id="OpenBookQA"),
        pytest.param({"options": ["A)oak", "B)pear", "C)iron"], "rationale": "So.", "correct": "B"}, id="AQuA-RAT"),
        pytest.param({"options": ["A)A)oak", "B)B)pear", "C)C)iron"], "correct": "B"}, id="marked twice"),
        pytest.param({"options": "a ) oak , b ) pear , c ) iron", "correct": "b"}, id="MathQA"),
        pytest.param({"options": "['a ) oak', 'b ) pear', 'c ) iron']", "correct": "b"}, id="MathQA, as a list"),
        pytest.param(
            {"options": dict(zip("ABC", TEXTS, strict=True)), "answer": "pear", "answer_idx": "B"}, id="MedQA"
        ),
        pytest.param({"options": ["(A)oak", "(B)pear", "(C)iron"], "label": "B", "answer": None}, id="AGIEval"),
        pytest.param({"options": "A) oak B) pear C) iron", "Answer": "(B)"}, id="one line"),
        pytest.param({"options": "oak | pear | iron", "answer": "Pear."}, id="separated"),
        pytest.param({"options": "['oak' 'pear' 'iron']", "answer": "B. pear"}, id="printed by numpy"),
        pytest.param({"options": np.array(TEXTS), "answer": "b", "other": np.ones(2)}, id="from pandas"),
        pytest.param({"options": {"C": "iron", "A": "oak", "B": "pear", "D": None}, "answer": "B"}, id="padded"),
        pytest.param({"A": "oak", "B": "pear", "C": "iron", "D": None, "answer": "B"}, id="C-Eval"),
        pytest.param({"Option 1": "oak", "Option 2": "pear", "Option 3": "iron", "Correct": "pear"}, id="a sheet"),
        pytest.param({"options": TEXTS, "answer": "pear", "label": "B"}, id="the text beside the letter"),
        pytest.param({"options": [["A", "oak"], ["B", "pear"], ["C", "iron"]], "answer": "So\n#### B"}, id="pairs"),
        pytest.param({"options": [{"A": "oak"}, {"B": "pear"}, {"C": "iron"}], "answer": "The answer is (B)."}),
        pytest.param({"options": "1) oak 2) pear 3) iron", "answer": 2}, id="numbered"),
    ],
)
def test_options_are_lettered_lines_and_the_answer_is_a_letter(row):
    assert pairs(from_rows([{"question": "Q?"} | row])) == [(ASKED, "B")]


def indexed(*answers, choices=TEXTS):
    return [{"question": "Q?", "choices": choices, "answer": answer} for answer in answers]


def letters(rows, **config):
    return "".join(prompt.answer for prompt in from_rows(rows, **config))


def test_the_whole_column_shows_where_an_index_starts():
    assert letters(indexed(*[1] * 500, 0, 2)).endswith("BBAC")
    assert letters(indexed(*["1"] * 500, "3", "2")).endswith("AACB")
    assert letters(indexed([0], [2])) == "AC"
    assert letters(indexed(0, 1, 2, choices=["2", "1", "5"])) == "ABC"
    assert letters(indexed(2, 1, 5, choices=["2", "1", "5"])) == "ABC"
    medmcqa = [{"question": "Q?", "opa": "oak", "opb": "pear", "opc": "iron", "cop": n} for n in (0, 1)]
    assert pairs(from_rows(medmcqa)) == [(ASKED, "A"), (ASKED, "B")]


def test_an_index_that_could_start_anywhere_is_asked_about():
    with pytest.raises(InputError, match=r"set data\.answer_kind to index_from_0 or index_from_1"):
        from_rows(indexed(1, 2))
    with pytest.raises(InputError, match="to text or index_from_1"):
        from_rows(indexed(3, choices=["3", "4", "5"]))
    assert letters(indexed(1, 2), answer_kind="index_from_0") == "BC"
    assert letters(indexed(1, 2), answer_kind="index_from_1") == "AB"
    assert pairs(from_rows(indexed(1), needs_gold=False)) == [(ASKED, None)]


def test_an_answer_finds_its_option_in_another_spelling():
    assert letters(indexed(r"\frac{1}{2}", 1000, r"So \boxed{7}.", choices=["7", "1,000", "0.5"])) == "CBA"


def test_letters_without_options_are_warned_of(caplog):
    from_rows([{"question": "Q?", "alternatives": TEXTS, "answer": "B"}]).report()
    assert all(words in caplog.text for words in ("unused columns: alternatives", "the prompts list no options"))


def test_rows_with_broken_options_or_answers_are_named(caplog):
    rows = [*indexed("A", "D", "AC", "plum"), *indexed("A", choices=["oak", "", "iron"]), *indexed("7", choices=None)]
    problems = from_rows(rows)
    problems.report()
    assert pairs(problems) == [(ASKED, "A"), (ASKED, "A, C"), ("Q?", "7")]
    assert "none of its options, in 'answer' (see data.answer_column): rows 2, 4" in caplog.text
    assert "options that are not 2 to 26 texts: row 5" in caplog.text


@pytest.mark.parametrize("wrong", ["Incorrect Answer {}", "distractor{}"], ids=["GPQA", "SciQ"])
def test_a_right_answer_listed_apart_gets_no_fixed_place(wrong):
    rows = [
        {"Question": "Q?", "Correct Answer": f"right {n}"} | {wrong.format(k): f"wrong {n} {k}" for k in (1, 2, 3)}
        for n in range(40)
    ]
    found = pairs(from_rows(rows))
    assert all(f"\n{letter}. right" in text and text.count("\n") == 4 for text, letter in found)
    assert {letter for _, letter in found} == set("ABCD")


def test_options_that_the_question_lists_are_not_repeated():
    rows = [
        {"query": "Q? Choices: (A) oak (B) pear (C) iron\nAnswer:", "choices": TEXTS, "gold": [0]},
        {"query": "Q?\nA. iron\nB. pear\nC. oak\nBox it.", "choices": TEXTS, "gold": [0]},
    ]
    assert pairs(from_rows(rows)) == [(rows[0]["query"], "A"), (rows[1]["query"], "C")]


@pytest.mark.parametrize(
    "row",
    [
        {"a": 3, "b": 4, "answer": 1},
        {"answer_1": "7", "answer_2": "seven", "answer": "7"},
        {"options": {"temperature": 1}, "answer": 7},
        {"options": "round it, no units", "answer": 7},
    ],
)
def test_columns_that_are_only_named_like_options_stay_out(row):
    problems = from_rows([{"question": "Q?"} | row])
    assert pairs(problems) == [("Q?", str(row["answer"]))]
    assert set(problems.unused_columns) == row.keys() - {"answer"}


def test_a_template_places_the_options_or_leaves_them_out():
    rows = indexed("pear")
    assert pairs(from_rows(rows, template="{prompt}\nPick.")) == [(f"{ASKED}\nPick.", "B")]
    assert pairs(from_rows(rows, template="{choices}\n{prompt}")) == [("A. oak\nB. pear\nC. iron\nQ?", "B")]
    assert pairs(from_rows(rows, template="{question}")) == [("Q?", "pear")]


def test_nested_options_survive_parquet_and_pandas(tmp_path):
    rows = [{"question": "Q?", "choices": {"text": TEXTS, "label": list("ABC")}, "answerKey": "B"}]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    datasets.Dataset.from_list(rows).to_pandas().to_csv(tmp_path / "a.csv")
    assert pairs(from_source(tmp_path / "a.parquet")) == pairs(from_source(tmp_path / "a.csv")) == [(ASKED, "B")]


option_texts = st.lists(st.text("xyz01 $\\'\"-/", max_size=6).map("w{}w".format), min_size=2, max_size=26, unique=True)
FORMS = [
    list,
    json.dumps,
    repr,
    lambda texts: str(np.array(texts)),
    lambda texts: dict(zip(LETTERS, texts, strict=False)),
    lambda texts: " ".join(f"({letter}) {text}" for letter, text in zip(LETTERS, texts, strict=False)),
    lambda texts: "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, texts, strict=False)),
]


@given(option_texts, st.sampled_from(FORMS), st.data())
def test_any_options_survive_any_form(texts, form, data):
    right = data.draw(st.integers(0, len(texts) - 1))
    answer = data.draw(st.sampled_from([LETTERS[right], texts[right]]))
    ((prompt, letter),) = pairs(from_rows([{"question": "Q?", "options": form(texts), "answer": answer}]))
    assert ([line[3:] for line in prompt.split("\n")[1:]], letter) == (texts, LETTERS[right])


@pytest.mark.parametrize(
    ("separator", "texts"),
    [
        (", ", ["(1, 2)", "(3, 4)"]),
        (", ", ["P(A|B)", "P(B|A)"]),
        (", ", ['"Paris, France"', '"Rome, Italy"']),
        ("; ", ["$|x|$", "$|y|$"]),
        (", ", ["[0; 1)", "[1; 2]"]),
        ("|", ["$5", "$10", "$15"]),
        ("|", ["5$", "10$", "15$"]),
        (", ", ['5"', '6"', '7"']),
        ("\r\n\r\n", ["oak", "pear"]),
    ],
)
def test_options_in_one_text_are_not_split_inside_brackets_quotes_or_maths(separator, texts):
    shown = "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, texts, strict=False))
    assert pairs(from_rows([{"question": "Q?", "options": separator.join(texts), "answer": "B"}])) == [
        (f"Q?\n{shown}", "B")
    ]


def test_wrong_answers_in_one_cell_are_an_option_each():
    row = {"question": "Q?", "Correct Answer": "pear", "Incorrect Answers": "oak; iron"}
    [(asked, letter)] = pairs(from_rows([row]))
    assert sorted(line[3:] for line in asked.splitlines()[1:]) == sorted(TEXTS)
    assert f"{letter}. pear" in asked


@pytest.mark.parametrize("texts", [["a:b", "b:a"], ["(a) only", "(b) only"], ["(a) and (b)", "(b) and (c)"]])
def test_a_letter_that_is_part_of_an_option_stays(texts):
    asked = f"Q?\nA. {texts[0]}\nB. {texts[1]}"
    assert pairs(from_rows([{"question": "Q?", "options": texts, "answer": "B"}])) == [(asked, "B")]


@pytest.mark.parametrize(
    ("question", "texts", "added"),
    [
        ("How many are prime? (a) 11 (b) 21", ["1", "2"], "\nA. 1\nB. 2"),
        ("Given that (a) p is true and (b) q is false, what is pq?", ["true", "false"], "\nA. true\nB. false"),
        (r"How long? $\textbf{(A)}\ 1 \qquad \textbf{(B)}\ 2$ cm", ["1", "2"], ""),
        ("Which? A. oak B. pear", ["A", "B"], ""),
    ],
)
def test_lettered_statements_are_not_taken_for_the_options(question, texts, added):
    assert pairs(from_rows([{"question": question, "options": texts, "answer": "B"}])) == [(question + added, "B")]


def test_letters_that_name_no_option_do_not_replace_the_answer():
    rows = [{"question": "Q?", "choices": TEXTS, "answer": "pear", "correct": flag} for flag in "YN"]
    assert pairs(from_rows(rows)) == [(ASKED, "B")] * 2


def test_a_mark_before_a_variable_is_removed():
    row = {"question": "Q?", "options": ["A.x=1", "B.x=2"], "answer": "B"}
    assert pairs(from_rows([row])) == [("Q?\nA. x=1\nB. x=2", "B")]


def test_an_answer_of_one_letter_is_not_overruled_by_a_label():
    with pytest.raises(InputError, match="several answer columns"):
        from_rows([{"question": "Q?", "choices": ["x", "y"], "answer": "y", "label": "A"}])
