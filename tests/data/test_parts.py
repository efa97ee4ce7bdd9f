"""Every part of a row reaches the prompt, or is named."""

import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_rl import InputError
from llm_rl.data.held_out import evaluation_set, hold_out
from llm_rl.data.repeats import repeat_key
from llm_rl.data.row_reader import MISSING_AS_TEXT
from reward_models.backslashes import with_backslashes
from tests.data.reading import from_rows, from_source, pairs


def say(role, content, **more):
    return {"role": role, "content": content, **more}


ASK = say("user", "Q?")
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
CALLED = say("assistant", "", tool_calls=[{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}])
CALL_AS_TEXT = {"name": "add", "arguments": '{"a": 1}'}


@pytest.mark.parametrize(
    ("row", "content"),
    [
        ({"passage": "P.", "question": "Q?"}, "P.\n\nQ?"),
        ({"article": "P.", "question": "Q?", "paragraph": 3}, "P.\n\nQ?"),
        ({"context": ["P.", "R."], "prompt": [ASK]}, [say("user", "P.\n\nR.\n\nQ?")]),
        ({"table_title": "T", "table": "a | 1", "question": "Q?"}, "T\n\na | 1\n\nQ?"),
        ({"context": "The prompt has this text.", "prompt": "The prompt has this text. Q?"}, None),
        ({"context": {"result": 7}, "prompt": "Q?"}, None),
        ({"instruction": "Multiply this by 2.", "input": 2}, "Multiply this by 2.\n\n2"),
        ({"system": "S.", "question": "Q?"}, [say("system", "S."), ASK]),
        ({"system_prompt": "S.", "prompt": [say("system", "T."), ASK]}, [say("system", "S.\n\nT."), ASK]),
        ({"history": [["Hi", "Hello"]], "prompt": "Q?"}, [say("user", "Hi"), say("assistant", "Hello"), ASK]),
        ({"conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "It is 7."}]}, [ASK]),
        ({"messages": repr([ASK, say("assistant", "It's 7.")])}, [ASK]),
        ({"messages": f"[{ASK!r}\n {say('assistant', 'So 7.')!r}]"}, [ASK]),
        ({"messages": json.dumps([ASK, say("assistant", "7")], indent=1)}, [ASK]),
        ({"prompt": json.dumps({"messages": [ASK, say("assistant", "7")]})}, [ASK]),
        ({"prompt": "[('user', 'Q?'), ('assistant', '7')]"}, [ASK]),
        ({"prompt": '{"from": 1, "to": 8}'}, None),
        ({"prompt": "[{1, 2}, {3}] has how many sets?"}, None),
        ({"prompt": [ASK, CALLED | {"content": None}, say("tool", "1")]}, [ASK, CALLED, say("tool", "1")]),
        (
            {"prompt": [ASK, say("assistant", None, function_call=CALL_AS_TEXT), say("function", "1")]},
            [ASK, CALLED, say("tool", "1")],
        ),
        (
            {"prompt": [ASK, {"from": "function_call", "value": json.dumps(CALL_AS_TEXT)}, say("observation", "1")]},
            [ASK, CALLED, say("tool", "1")],
        ),
        ({"messages": [ASK, CALLED | {"content": None}]}, [ASK]),
    ],
)
def test_the_parts_of_a_row_make_one_prompt(row, content):
    assert pairs(from_rows([row | {"answer": 7}])) == [(content or row["prompt"], "7")]


@pytest.mark.parametrize("missing", ["nan", "None", "<NA>"])
def test_an_empty_cell_that_pandas_saved_as_text_stays_out_of_the_prompt(missing):
    parts = {"context": "P.", "input": "I.", "system_prompt": "S.", "history": [["Hi", "Hello"]], "tools": [ADD]}
    row = {"instruction": "Q?", "answer": 7, "system": missing, "prefill": missing}
    problems = full, bare = from_rows([row | parts, row | dict.fromkeys(parts, missing)])
    assert (full.content[0], full.content[-1]) == (say("system", "S."), say("user", "P.\n\nQ?\n\nI."))
    assert (bare.content, bare.tools, bare.prefill) == ("Q?", None, "")
    assert problems.extras[MISSING_AS_TEXT] == 2


def test_the_word_none_is_kept_in_a_sentence_an_option_and_a_template():
    row = {"context": "None came.", "question": "Who?", "options": ["All", "None"], "answer": "None"}
    assert pairs(from_rows([row])) == [("None came.\n\nWho?\nA. All\nB. None", "B")]
    row = {"instruction": "Its type?", "input": "None", "answer": 7}
    assert from_rows([row], template="{prompt} {input}")[0].content == "Its type? None"


def test_a_part_that_few_rows_have_is_found():
    rows = [{"instruction": f"Q{n}?", "input": "", "context": None, "note": "", "answer": n} for n in range(1000)]
    rows[7] |= {"input": "I.", "context": "P.", "note": "N."}
    problems = from_rows(rows)
    assert (problems[7].content, problems[8].content, problems.unused_columns) == ("P.\n\nQ7?\n\nI.", "Q8?", ("note",))


@pytest.mark.parametrize(
    "row",
    [
        {"answers_spans": {"spans": ["7", "7"], "types": ["number", "number"]}},
        {"answers": {"text": ["7"], "answer_start": [0]}},
        {"reward_model": "{'style': 'rule', 'ground_truth': '7'}"},
        {"answer": "['7']"},
    ],
    ids=["DROP", "SQuAD", "verl saved as CSV", "a list saved as CSV"],
)
def test_answers_inside_other_values(row):
    assert pairs(from_rows([{"question": "Q?"} | row])) == [("Q?", "7")]


def test_unused_columns_are_named(caplog):
    row = {"prompt": "Q?", "reward_model": {"ground_truth": "7"}, "hint": "H.", "tests": "T", "blank": None, "n": 1}
    from_rows([row], template="{prompt} {n}").report(read_by_rewards={"tests"})
    assert "rows: unused columns: hint. To show" in caplog.text


def test_a_damaged_conversation_is_never_shown_as_text(caplog):
    cut_off = repr([ASK, say("assistant", "It is 7, because")])[:-9]
    image = [say("user", [{"type": "image_url", "image_url": {}}, {"type": "text", "text": "Q?"}])]
    problems = from_rows([{"messages": value, "answer": 7} for value in ([ASK], cut_off, image)])
    problems.report()
    assert len(problems) == 1
    assert all(words in caplog.text for words in ("cut off or damaged: row 2", "besides text: row 3"))


@pytest.mark.parametrize("tools", [[ADD], [{"type": "function", "function": ADD}], json.dumps([ADD])])
def test_tools_take_one_form(tools):
    assert from_rows([{"prompt": "Q?", "tools": tools, "answer": 7}])[0].tools == [
        {"type": "function", "function": ADD}
    ]


def test_parquet_adds_nothing_to_a_tool(tmp_path):
    other = {"name": "neg", "parameters": {"type": "object", "properties": {"b": {"type": "integer"}}}}
    rows = [{"prompt": "Q?", "tools": [tool], "answer": 7} for tool in (ADD, other)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    assert [prompt.tools[0]["function"] for prompt in from_source(tmp_path / "a.parquet")] == [ADD, other]


def ending_with(*replies, column="prompt"):
    return [{column: [ASK, say("assistant", text)], "answer": 1 + n} for n, text in enumerate(replies)]


@pytest.mark.parametrize(
    ("replies", "prefills"),
    [
        (["Let me see.\n<think>"], None),
        (["The answer is \\boxed{", "```python\n", "<think>\nFirst", '{"answer": "'], None),
        (["Step 1. I read it again."] * 3, None),
        (["It is 1.", "So \\boxed{5}", "#### 3", "I give up."], [""] * 4),
        (["It is 1.<eos>", "Work:"], ["", "Work:"]),
    ],
)
def test_an_opening_is_continued_and_a_finished_reply_is_hidden(replies, prefills):
    problems = from_rows(ending_with(*replies))
    assert [(p.content, p.prefill) for p in problems] == [([ASK], text) for text in prefills or replies]


CUT_OFF = ["<think>\nOkay, the farmer has some pears and sells", "<think>We add the two numbers, and then take the"]


@pytest.mark.parametrize("column", ["prompt", "messages"])
@pytest.mark.parametrize("has_gold", [True, False])
def test_reasoning_that_stops_midway_is_a_prefill_only_if_the_problems_share_it(column, has_gold):
    def read(*replies):
        rows = ending_with(*replies, column=column)
        rows = rows if has_gold else [{column: row[column]} for row in rows]
        return [prompt.prefill for prompt in from_rows(rows, needs_gold=has_gold)]

    with pytest.raises(InputError, match=r"Set data\.last_reply"):
        read(*CUT_OFF)
    assert read(*CUT_OFF, *(f"<think>Add.</think>\\boxed{{{n}}}" for n in (3, 4, 5))) == [""] * 5
    assert read(CUT_OFF[0], CUT_OFF[0]) == [CUT_OFF[0]] * 2


@pytest.mark.parametrize("reply", ["Let me think about pears.", "<think>So it makes 1. Wait,", *CUT_OFF])
def test_a_last_reply_that_could_be_either_is_asked_about(reply):
    with pytest.raises(InputError, match=r"row 1, ends with an assistant message.*Set data\.last_reply"):
        from_rows(ending_with(reply))
    assert from_rows(ending_with(reply), last_reply="prefill")[0].prefill == reply
    assert from_rows(ending_with(reply), last_reply="reference")[0].prefill == ""


def test_whole_conversations_without_answers_lose_their_last_reply():
    assert pairs(from_rows([{"messages": [ASK, say("assistant", "Gladly.")]}], needs_gold=False)) == [([ASK], None)]


def test_a_system_prompt_that_holds_the_facts_makes_a_problem_of_its_own():
    facts = from_rows([{"prompt": [say("system", f"It holds {n}."), ASK], "answer": n} for n in range(20)])
    assert len(evaluation_set([facts], [], (), None).prompts) == 20
    (train,), (held,) = hold_out([facts], 0.25)
    assert len(evaluation_set([held], [train], (), None).prompts) == 5
    trained = {key for prompt in train for key in prompt.keys}
    assert not evaluation_set([facts], [], trained, None).is_held_out
    assert evaluation_set([held], [], trained, None).note is None


def test_a_system_prompt_that_sets_the_style_does_not_hide_a_training_problem():
    def styled(*styles):
        return from_rows([{"system": style, "prompt": f"Q{n}", "answer": n} for n in range(8) for style in styles])

    (train,), (held,) = hold_out([styled("Be brief.", "Be kind.")], 0.25)
    assert not {prompt.answer for prompt in train} & {prompt.answer for prompt in held}
    assert not evaluation_set([styled("Be exact.")], [train], (), None).is_held_out


@given(st.text("a \t\n\u00a0\u2003\x1c", max_size=8))
def test_white_space_does_not_change_a_prompts_key(text):
    assert repeat_key(text) == repeat_key("\n".join(text.split()) + "\n")


def test_a_puzzles_target_can_be_shown_where_no_reward_needs_it():
    rows, template = [{"nums": [2, 6], "target": 12}], "Make {target} of {nums}."
    for needs_gold in (None, False):
        assert from_rows(rows, needs_gold, template=template)[0].content == "Make 12 of [2, 6]."
    with pytest.raises(InputError, match="use rewards that need no gold answer"):
        from_rows(rows, template=template)


COMMANDS = [r"\frac{1}{2}", r"\times", r"\text{ m}", r"\boxed{}", r"\beta", r"\right)", r"\vec{v}", r"\alpha"]
COMMANDS += [r"$a \neq b$", r"$\tan x$", r"\(\rho\)"]
PLAIN = ["x", "\tthen", "\treturn", "\nequal", "\r\n", "\fPage", "\tan apple", "\neq = 1", "$x$", "\\$"]


@given(st.lists(st.sampled_from(COMMANDS + PLAIN), max_size=8))
def test_lost_backslashes_come_back_and_real_tabs_stay(pieces):
    def lose(piece):
        for letter, control in zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True):
            piece = piece.replace("\\" + letter, control)
        return piece

    assert with_backslashes(" ".join(map(lose, pieces))) == " ".join(pieces)


def test_a_prompt_with_lost_backslashes_is_restored_and_named(caplog):
    problems = from_rows([{"prompt": "Halve \frac{3}{2}.", "answer": 1}])
    problems.report()
    assert problems[0].content == r"Halve \frac{3}{2}."
    assert "control characters: row 1" in caplog.text


values = st.recursive(
    st.none() | st.integers(-1, 3) | st.sampled_from(["", "A", "user", "assistant", "A) x B) y", "[{'role':", "[1]"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "from", "text", "label", "tool_calls", "name"]), inner)
    ),
    max_leaves=8,
)
NAMES = ["prompt", "options", "answer", "system", "tools", "history", "context", "A", "B", "distractor1", "prefill"]


@given(st.lists(st.dictionaries(st.sampled_from(NAMES), values), min_size=1, max_size=3))
def test_any_rows_give_problems_or_a_message(rows):
    try:
        outcome = [prompt.content for prompt in from_rows([{"prompt": "Q?"} | row for row in rows], needs_gold=None)]
    except InputError as error:
        outcome = [str(error)]
    assert all(outcome)


def test_an_empty_column_does_not_hide_a_filled_one_of_its_kind():
    row = {"question": "Q?", "answer": "1", "system": "", "system_prompt": "S.", "tools": None, "functions": [ADD]}
    [prompt] = from_rows([row])
    assert prompt.content == [say("system", "S."), ASK]
    assert prompt.tools == [{"type": "function", "function": ADD}]


@pytest.mark.parametrize("other", ["Yes", None])
def test_one_reply_for_one_answer_is_no_prefill(other):
    rows = [{"messages": [ASK, say("assistant", "Yes")], "answer": answer} for answer in ("yes", "yes", other)]
    assert {prompt.prefill for prompt in from_rows(rows)} == {""}


def test_a_history_that_ends_with_the_question_does_not_show_its_reply():
    rows = [
        {"question": "Q?", "history": [*earlier, ["Q?", "It is 4."]], "answer": "4"} for earlier in ([], [["P?", "3"]])
    ]
    problems = from_rows(rows)
    assert [prompt.content for prompt in problems] == ["Q?", [say("user", "P?"), say("assistant", "3"), ASK]]
    assert problems.hidden_replies == 2
