import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from llm_rl.records import Episode, Prompt
from llm_rl.rewards.reply_text import ReplyReader
from reward_models import FormatReward, grade


def tokenizer_with(tokens, template=None, special=True):
    core = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(string.printable)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    tokenizer.add_tokens(tokens.split(), special_tokens=special)
    tokenizer.response_template = template
    return tokenizer


def template_of(thinking, content=None, anchor="<bot>"):
    return {"start_anchor": anchor, "fields": {"thinking": thinking, "content": content or {}}}


def read(tokenizer, prompt, reply, truncated=False, stop="</s>"):
    """The text as built-in rewards get it."""
    reader, asked = ReplyReader(tokenizer), Prompt("q", tokenizer.encode(prompt))
    text = reader.text(
        asked,
        Episode(tokenizer.encode(reply if truncated else reply + stop), [], "length" if truncated else "end_token"),
    )
    return f"<think>{text}" if reader.opens_reasoning(asked) else text


GEMMA = "<|turn> <turn|> <|channel> <channel|> <|think|>"
GEMMA_PROMPT = "<s><|turn>system\n<|think|><turn|>\n<|turn>user\nq<turn|>\n<|turn>model\n"
GEMMA_TEMPLATE = template_of(
    {"open": "<|channel>thought\n", "close": "<channel|>"}, {"close": ["<turn|>", "</s>"]}, "<|turn>model\n"
)
HARMONY = "<|start|> <|channel|> <|message|> <|constrain|> <|end|> <|return|> <|call|>"
HARMONY_PROMPT = "<|start|>user<|message|>q<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
TO_FINAL = f"<|end|><|start|>assistant{FINAL}"
HARMONY_TEMPLATE = template_of(
    {"open": ANALYSIS, "close_pattern": r"<\|end\|>\s*"}, {"open": FINAL, "close": "<|return|>"}, "<|start|>assistant"
)

# The tokenizer, its prompt, and what it writes before reasoning and between reasoning and the answer.
STYLES = {
    "gemma 4": (tokenizer_with(GEMMA), GEMMA_PROMPT, "<|channel>thought\n", "<channel|>"),
    "gemma 4, template": (tokenizer_with(GEMMA, GEMMA_TEMPLATE), GEMMA_PROMPT, "<|channel>thought\n", "<channel|>"),
    "gpt-oss": (tokenizer_with(HARMONY), HARMONY_PROMPT, ANALYSIS, TO_FINAL),
    "gpt-oss, template": (tokenizer_with(HARMONY, HARMONY_TEMPLATE), HARMONY_PROMPT, ANALYSIS, TO_FINAL),
    "muse": (
        tokenizer_with("<|start|> <|message|> <|eom|> <|eot|>"),
        "<|start|>user<|message|>q<|eot|><|start|>assistant",
        " to=self<|message|>",
        "<|eom|><|start|>assistant to=user<|message|>",
    ),
    "cohere": (
        tokenizer_with("<|START_THINKING|> <|END_THINKING|> <|START_RESPONSE|>", special=False),
        "<s>q",
        "<|START_THINKING|>",
        "<|END_THINKING|><|START_RESPONSE|>",
    ),
    "kimi": (
        tokenizer_with("<|open|> <|close|> <|sep|>"),
        "<s>q",
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|><|open|>response<|sep|>",
    ),
    "inkling": (
        tokenizer_with("<|message_model|> <|content_thinking|> <|content_text|> <|end_message|>"),
        "<|content_text|>q<|end_message|><|message_model|>",
        "<|content_thinking|>",
        "<|end_message|><|message_model|><|content_text|>",
    ),
    "mistral": (tokenizer_with("[INST] [/INST] [THINK] [/THINK]"), "[INST]q[/INST]", "[THINK]", "[/THINK]"),
    "seed": (tokenizer_with("<seed:think> </seed:think>"), "<s>q", "<seed:think>", "</seed:think>"),
    "template of tokens": (
        tokenizer_with("<bot> <mull> <done>", template_of({"open": ["<mull>"], "close": "<done>"})),
        "q<bot>",
        "<mull>",
        "<done>",
    ),
    "template of words": (
        tokenizer_with("<bot>", template_of({"open_pattern": "My notes: ?", "close": "\n--\n"}, {"open": "Reply: "})),
        "q<bot>",
        "My notes: ",
        "\n--\nReply: ",
    ),
}


@pytest.mark.parametrize("opened_by", ["prompt", "reply"])
@pytest.mark.parametrize("style", STYLES)
def test_reasoning_arrives_in_think_tags_and_is_not_graded(style, opened_by):
    tokenizer, prompt, opening, closing = STYLES[style]
    prompt, opening = (prompt + opening, "") if opened_by == "prompt" else (prompt, opening)
    assert read(tokenizer, prompt, f"{opening}23{closing}23") == "<think>23</think>23"

    text = read(tokenizer, prompt, rf"{opening}\boxed{{7}}{closing}It is 23.")
    assert (grade(text, "23").reward, grade(text, "7").reward) == (1, 0)
    assert FormatReward(reasoning=True)([read(tokenizer, prompt, rf"{opening}Hm.{closing}\boxed{{23}}")]) == [1]

    cut_off = read(tokenizer, prompt, rf"{opening}\boxed{{23}}", truncated=True)
    assert cut_off == r"<think>\boxed{23}"
    assert grade(cut_off, "23").reward == 0


@pytest.mark.parametrize("style", STYLES)
def test_a_mark_in_the_users_words_opens_nothing(style):
    tokenizer, prompt, opening, _ = STYLES[style]
    assert read(tokenizer, f"What is {opening} for?</s>{prompt}", "23") == "23"


@pytest.mark.parametrize("style", ["gemma 4", "gemma 4, template", "gpt-oss", "gpt-oss, template", "muse", "kimi"])
def test_no_name_leaks_wherever_the_prompt_ends_or_the_reply_is_cut_off(style):
    tokenizer, prompt, opening, closing = STYLES[style]
    ids = tokenizer.encode(f"{opening}1{closing}2")
    for cut in range(len(tokenizer.encode(opening)) + 1):
        in_prompt, rest = tokenizer.decode(ids[:cut]), tokenizer.decode(ids[cut:])
        assert read(tokenizer, prompt + in_prompt, rest) == "<think>1</think>2"
    for cut in range(len(ids)):
        text = read(tokenizer, prompt, tokenizer.decode(ids[:cut]), truncated=True)
        assert text.strip() in ("", "<think>", "<think>1", "<think>1</think>")


@pytest.mark.parametrize(
    ("style", "prefill", "reply", "text"),
    [
        ("gemma 4", "<|channel>thought\n<channel|>", "23", "23"),
        ("gemma 4", "<|channel>thought\nLet me see what the sum of these is", " 7<channel|>23", "<think> 7</think>23"),
        ("gemma 4", "", "7<channel|>23", "<think>7</think>23"),
        ("gemma 4", "", "<|channel>thought\n7</think>8", "<think>7\n8"),
        ("gemma 4", "", "23<turn|><|turn>model\n23", "23\n23"),
        ("gpt-oss", "", f"{FINAL}23", "23"),
        ("gpt-oss", FINAL, "23", "23"),
        ("gpt-oss", "", "it is 23", "it is 23"),
        ("gpt-oss", "", f"{ANALYSIS}7{FINAL}23", "<think>7</think>23"),
        ("gpt-oss", "", f"{ANALYSIS}7<pad>8", "<think>7\n8"),
        ("gpt-oss", "", f"<|channel|>commentary<|message|>23{TO_FINAL}23", "23\n23"),
        ("gpt-oss", "", " to=functions.add<|channel|>commentary <|constrain|>json<|message|>{}", "{}"),
        ("gpt-oss", "", "<|channel|>analysis to=python<|message|>7", "<think>7"),
        ("template of words", "Start with My notes: and think.", "23\n--\n", "23\n--\n"),
    ],
)
def test_less_usual_replies(style, prefill, reply, text):
    tokenizer, prompt, *_ = STYLES[style]
    assert read(tokenizer, prompt + prefill, reply) == text


def test_a_template_may_know_reasoning_only_by_its_end():
    template = template_of({"open_pattern": r"(?=[\s\S]*?<done>)", "close": "<done>"})
    tokenizer = tokenizer_with("<bot> <done>", template)
    assert [read(tokenizer, "q<bot>", reply) for reply in ("7<done>23", "23")] == ["<think>7</think>23", "23"]


def test_a_template_that_cannot_be_read_is_reported(caplog, monkeypatch):
    monkeypatch.setattr("llm_rl.rewards.reply_marks.log.handlers", [caplog.handler])
    assert read(tokenizer_with("<bot>", template_of({"open_pattern": r"\p{L}:"})), "q<bot>", "23") == "23"
    assert "response template is not used" in caplog.text


@pytest.mark.parametrize(
    "template", [None, template_of({"open": "<mull>", "close": "<done>"}, {"open": "<answer>", "close": "</answer>"})]
)
def test_content_tags_stay_even_as_special_or_stop_tokens(template):
    tokenizer = tokenizer_with("<answer> </answer> <code> </code>", template)
    text = read(tokenizer, "q", "<code>1</code> 23<answer>23</answer>")
    assert text == "<code>1</code> 23<answer>23</answer>"
    assert grade(text, "23", format="tags").reward == 1
    assert read(tokenizer, "q", "<answer>23", stop="</answer>") == "<answer>23</answer>"


@pytest.mark.parametrize("between", ["<s>", "<pad><pad>", "<unused0>", "</assistant>", "<|im_start|>assistant\n"])
def test_a_dropped_token_never_fuses_its_neighbours(between):
    tokenizer = tokenizer_with("<unused0> <assistant> </assistant> <|im_start|>")
    text = read(tokenizer, "q", f"{between}23{between}23{between}")
    assert text == "23\n23"
    assert grade(text, "2323").reward == 0
    assert read(tokenizer, "q", f"2 {between}apples") == "2 apples"


CHATML = tokenizer_with(
    "<|im_start|> <|im_end|> <think> </think> <reasoning> </reasoning>",
    template_of({"open": "<think>", "close_pattern": r"</think>\s*"}, anchor="<|im_start|>assistant\n"),
)


@given(st.lists(st.sampled_from(["<think>", "</think>", "<reasoning>", "</reasoning>", "\n", " ", "23", "assistant"])))
def test_an_ordinary_models_text_is_unchanged(pieces):
    assert read(CHATML, "<|im_start|>assistant\n", "".join(pieces), stop="<|im_end|>") == "".join(pieces)


def test_a_control_token_that_is_only_spelled_out_is_text():
    spelled = Episode([string.printable.index(character) for character in "2<|im_end|>3"], [], "length")
    assert ReplyReader(CHATML).text(Prompt("q", []), spelled) == "2<|im_end|>3"
