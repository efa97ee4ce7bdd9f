import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_rl import InputError
from llm_rl.config import DataConfig
from llm_rl.data import rendering
from llm_rl.records import Prompt
from tests import tiny
from tests.data.reading import from_rows

CHAT = [{"role": "user", "content": "hi"}]


def renderer(**config):
    return rendering.Renderer(DataConfig(**config), tiny.make_tokenizer())


@pytest.mark.parametrize(
    ("content", "config", "rendered"),
    [
        ("hi", {}, "<s>u:hi<end>a:"),
        (CHAT, {}, "<s>u:hi<end>a:"),
        ("hi", {"system_prompt": "go"}, "<s>s:go<end>u:hi<end>a:"),
        ([{"role": "system", "content": "own"}, *CHAT], {"system_prompt": "go"}, "<s>s:own<end>u:hi<end>a:"),
        ("hi", {"chat_template_args": {"terse": True}}, "<s>u:hi<end>a:="),
        ("hi", {"chat_template": False}, "<s>hi"),
        ("<s>hi", {"chat_template": False}, "<s>hi"),
    ],
)
def test_a_prompt_has_exactly_one_bos_token(content, config, rendered):
    (prompt,) = renderer(**config).tokenised([Prompt(content, [])])
    assert "".join(tiny.PIECES[token] for token in prompt.token_ids) == rendered


def test_settings_that_the_template_cannot_honour_are_refused():
    with pytest.raises(InputError, match="chat_template_args has 'ters'"):
        renderer(chat_template_args={"ters": True})
    with pytest.raises(InputError, match="row 1 is a conversation"):
        renderer(chat_template=False).within(from_rows([{"prompt": CHAT, "answer": 1}]), 50)


@given(st.lists(st.text("a \u00e9", max_size=40).map("q{}".format), min_size=1, max_size=30), st.integers(10, 70))
def test_measuring_only_the_longest_texts_drops_what_measuring_all_would(texts, limit):
    problems, full = from_rows([{"prompt": text, "answer": 1} for text in texts]), renderer(system_prompt="go")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rendering, "_MEASURED_PROMPTS", 2)
        patch.setattr(rendering, "_BATCH", 2)
        kept, longest = full.within(problems, limit)
    fitting = [prompt for prompt in full.tokenised(list(problems)) if len(prompt.token_ids) <= limit]
    assert [prompt.origin for prompt in kept] == [prompt.origin for prompt in fitting]
    assert max((len(prompt.token_ids) for prompt in fitting), default=0) <= longest <= limit
