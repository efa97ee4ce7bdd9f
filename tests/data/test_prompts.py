import pytest

from llm_rl import InputError
from llm_rl.config import DataConfig
from llm_rl.data.prompts import PromptBuilder
from reward_models import gold_answer
from tests import tiny

CHAT = [{"role": "user", "content": "hi"}]


def build(rows, max_tokens=50, **config):
    return PromptBuilder(DataConfig(**config), tiny.make_tokenizer(), max_tokens, gold_answer).build(rows, "data.train")


@pytest.mark.parametrize(
    ("content", "config", "rendered"),
    [
        ("hi", {}, "<s>u:hi<end>a:"),
        (CHAT, {}, "<s>u:hi<end>a:"),
        ([*CHAT, {"role": "assistant", "content": "7"}], {}, "<s>u:hi<end>a:"),
        ("hi", {"system_prompt": "go"}, "<s>s:go<end>u:hi<end>a:"),
        ("hi", {"chat_template_args": {"terse": True}}, "<s>u:hi<end>a:="),
        ("hi", {"chat_template": False}, "<s>hi"),
        ("<s>hi", {"chat_template": False}, "<s>hi"),
    ],
)
def test_a_prompt_has_exactly_one_bos_token(content, config, rendered):
    (prompt,) = build([{"prompt": content, "answer": 7}], **config)
    assert "".join(tiny.PIECES[token] for token in prompt.token_ids) == rendered


def test_columns_are_found_in_any_case_and_all_are_kept():
    (prompt,) = build([{" Question": "a", "ANSWER": "so\n#### 1,000", "id": 3}])
    assert (prompt.content, prompt.answer, prompt.columns["id"]) == ("a", "1000", 3)


def test_unusable_rows_are_dropped_and_counted(caplog):
    rows = [{"prompt": "a" * 99, "answer": 1}, {"prompt": "b", "answer": 0}, {"prompt": "c"}, {"answer": 1}]
    assert [(prompt.content, prompt.answer) for prompt in build(rows)] == [("b", "0")]
    assert "dropped 3 of 4 rows" in caplog.text
    assert "1 with a prompt over 50 tokens" in caplog.text


@pytest.mark.parametrize(
    ("row", "config", "message"),
    [
        ({"text": "a", "answer": 1}, {}, "data.prompt_column to one of: text, answer"),
        ({"prompt": "a"}, {}, "no answer column"),
        ({"prompt": "a", "answer": 1}, {"answer_column": "gold"}, "no column 'gold'"),
        ({"prompt": CHAT, "answer": 1}, {"chat_template": False}, "needs a chat template"),
        ({"prompt": "a", "answer": 1}, {"chat_template_args": {"ters": True}}, "chat_template_args has 'ters'"),
        ({"prompt": "\ud800", "answer": 1}, {}, "no usable row"),
    ],
)
def test_a_layout_that_cannot_be_read_names_the_setting(row, config, message):
    with pytest.raises(InputError, match=message):
        build([row], **config)
