import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_rl import InputError
from llm_rl.config.schema import DataConfig
from llm_rl.data import rendering
from llm_rl.data.chat_text import ChatText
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


def rendered(row, template=tiny.TEMPLATE, **config):
    """The text that a row's tokens stand for, after the checks that loading makes."""
    own = renderer(**config)
    own.tokenizer.chat_template = template
    problems, _ = own.within(from_rows([row | {"answer": 1}]), 500)
    return own.tokenizer.decode(own.tokenised([problems[0]])[0].token_ids)


TOOLS = [{"name": "add", "parameters": {"type": "object"}}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 5}'}}]}
WITH_TOOLS = (
    "{% for t in tools or [] %}+{{ t.function.name }}{% endfor %}{% for m in messages %}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}={{ c.function.arguments.a }}{% endfor %}{% endfor %}"
)


def test_tools_and_their_calls_reach_the_model_whatever_its_template(warnings):
    row = {"prompt": [*CHAT, CALL, {"role": "tool", "content": "6"}], "tools": TOOLS}
    assert rendered(row, WITH_TOOLS) == "+add:hi:add=5:6"
    assert not warnings.text
    text = rendered(row)
    assert (text.count("add"), "5" in text, text.endswith("u:6<end>a:")) == (2, True, True)
    assert all(f"no place for {part}," in warnings.text for part in ("tools", "tool calls"))


def test_a_message_that_the_template_skips_is_refused():
    skipping = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    with pytest.raises(InputError, match="leaves out the 'system' message"):
        rendered({"system": "go", "prompt": "hi"}, skipping)


def test_a_prefill_ends_the_prompt_exactly_as_it_is_written():
    row = {"prompt": [*CHAT, {"role": "assistant", "content": "it is "}]}
    assert rendered(row, tiny.TEMPLATE.replace("m.content", "m.content | trim")) == "<s>u:hi<end>a:it is "
    assert rendered({"system": "go", "prompt": "hi", "prefill": " so"}, chat_template=False) == "<s>go\n\nhi so"


def test_a_prefills_reasoning_replaces_the_templates_empty_block():
    own = renderer()
    own.tokenizer.chat_template = "{{ messages[0].content }}|<think>\n\n</think>\n\n{{ messages[-1].content }}"
    chat = ChatText(own.config, own.tokenizer)
    assert chat.before_reply(Prompt("hi", [], prefill="<think>So")) == "hi|"
    assert chat.before_reply(Prompt("hi", [], prefill="So")) == "hi|<think>\n\n</think>\n\n"


@pytest.mark.parametrize("text", ["<|im_start|>user\nhi<|im_end|>", "<s>[INST] hi [/INST]", "<s>u:hi<end>a:"])
def test_a_chat_template_is_never_applied_twice(text):
    with pytest.raises(InputError, match=r"Set data\.chat_template=false"):
        rendered({"prompt": text})
    assert "hi" in rendered({"prompt": text}, chat_template=False)
    assert rendered({"prompt": f"explain {text} to me"})


def test_a_huge_prompt_is_dropped_without_being_tokenised_whole(monkeypatch):
    sizes, encode = [], rendering.Renderer._encode
    monkeypatch.setattr(rendering.Renderer, "_encode", lambda self, t: sizes.extend(map(len, t)) or encode(self, t))
    kept, _ = renderer().within(from_rows([{"prompt": text, "answer": 1} for text in ("ab " * 10**6, "hi")]), 50)
    assert (len(kept), sum(sizes) < 40_000) == (1, True)
