"""How a tokenizer marks the parts of a reply: its reasoning, its message headers and its control tokens."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from reward_models.reasoning import REASONING_TAG

log = logging.getLogger(__name__)

ANSWER_TAGS = ("<answer>", "</answer>")


class Effect(Enum):
    """What a mark in a reply's text does."""

    OPEN = auto()
    """Starts reasoning."""
    CLOSE = auto()
    """Ends reasoning. If none is open, the text before it was reasoning."""
    CLOSE_IF_OPEN = auto()
    """Ends reasoning, but has other uses too, such as ending any message."""
    HEADER = auto()
    """Starts a message for the reader, and so ends any reasoning."""
    HIDE = auto()
    """Is removed from the text, and changes nothing else."""


@dataclass(frozen=True)
class Mark:
    """A pattern to look for in a decoded reply, and its effect."""

    effect: Effect
    pattern: re.Pattern[str]


@dataclass(frozen=True)
class _Convention:
    """How one family of models marks its reasoning."""

    tokens: tuple[str, ...]
    """A tokenizer that has all of these follows the convention."""
    patterns: Mapping[Effect, str]
    """If two match at the same position, the one listed first wins."""
    other_tokens: tuple[str, ...] = ()
    """More control tokens of this family, which a tokenizer need not have."""


def _pair(opening: str, closing: str, *other_tokens: str) -> _Convention:
    patterns = {Effect.OPEN: re.escape(opening), Effect.CLOSE: re.escape(closing)}
    return _Convention((opening, closing), patterns, other_tokens)


# A harmony header is <|start|>ROLE to=RECIPIENT<|channel|>NAME <|constrain|>TYPE<|message|>, with optional parts.
_HEADER_REST = r"(?:[\w .=/-]|<\|(?:channel|constrain)\|>){0,200}<\|message\|>"
_HARMONY = _Convention(
    ("<|message|>",),
    {
        Effect.OPEN: (
            rf"(?:<\|start\|>[\w .=-]{{0,100}})?<\|channel\|> ?analysis(?:{_HEADER_REST})?"
            r"|<\|start\|>assistant to=self<\|message\|>"
        ),
        Effect.HEADER: (
            rf"<\|(?:start|channel)\|>(?:{_HEADER_REST}"
            # A header that is malformed, or that the reply ends in.
            r"|(?:assistant|commentary|final|[a-z]*\Z)?(?: to=[\w.-]*| to?\Z)?)"
        ),
        Effect.CLOSE_IF_OPEN: r"<\|(?:end|eom)\|>",
    },
    ("<|start|>", "<|channel|>", "<|constrain|>", "<|end|>", "<|eom|>", "<|return|>", "<|call|>"),
)
_CONVENTIONS = (
    _HARMONY,  # gpt-oss, Muse
    _Convention(  # Gemma 4, whose chat template takes any channel for reasoning
        ("<|channel>", "<channel|>"),
        {Effect.OPEN: r"<\|channel>(?:thought\n?|[a-z]*(?:\n|\Z))?", Effect.CLOSE: r"<channel\|>"},
    ),
    _Convention(  # Kimi K3
        ("<|open|>", "<|close|>", "<|sep|>"),
        {
            Effect.OPEN: r"<\|open\|>think<\|sep\|>",
            Effect.CLOSE: r"<\|close\|>think<\|sep\|>",
            Effect.HEADER: r"<\|(?:open|close)\|>\w*(?:<\|sep\|>|\Z)",
        },
    ),
    _Convention(  # Inkling
        ("<|content_thinking|>", "<|content_text|>", "<|end_message|>"),
        {
            Effect.OPEN: r"<\|content_thinking\|>",
            Effect.HEADER: r"<\|content_text\|>",
            Effect.CLOSE_IF_OPEN: r"<\|end_message\|>",
        },
    ),
    _pair("<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"),  # Cohere
    _pair("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
    _pair("[THINK]", "[/THINK]"),  # Mistral
)
_VENDOR_THINK_TAG = re.compile(r"<(?:\w+[:|]think\w*|think:\w+)>")  # such as <seed:think>
_XML_TAG = re.compile(r"</?([A-Za-z][\w-]*)>")
_TURN_TAG_NAMES = ("s", "system", "user", "assistant")
_ROLE_FOLLOWS = ("<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "<|turn>")
_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")


class ReplyMarks:
    """The marks of one tokenizer, found from its response template and its added tokens."""

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder
        names = {token.content for token in added.values()}
        conventions = [convention for convention in _conventions(names) if names.issuperset(convention.tokens)]
        structural = {name for convention in conventions for name in (*convention.tokens, *convention.other_tokens)}
        content_tags = _content_tags(tokenizer, names) - structural

        self.content_tag_ids = {number for number, token in added.items() if token.content in content_tags}
        self.control_tokens: dict[int, str] = {
            number: token.content
            for number, token in added.items()
            if token.content in structural
            or (token.special and token.content not in content_tags and not REASONING_TAG.fullmatch(token.content))
        }
        self.delimiters: list[Mark] = [
            Mark(effect, re.compile(pattern)) for known in conventions for effect, pattern in known.patterns.items()
        ]
        try:
            self.delimiters += _template_marks(getattr(tokenizer, "response_template", None) or {})
        except re.error as error:
            log.warning(
                "The tokenizer's response template is not used, so rewards may take reasoning for the answer. "
                f"Python's re module cannot read its pattern {error.pattern!r}: {error}."
            )

    def among(self, token_ids: Collection[int]) -> list[Mark]:
        """Returns the marks to look for in these tokens' text. A control token that is only spelled out is not one."""
        controls = [self.control_tokens[number] for number in self.control_tokens.keys() & token_ids]
        patterns = [
            re.escape(name) + (r"(?:(?:system|user|assistant|model|tool)\b\n?)?" if name in _ROLE_FOLLOWS else "")
            for name in sorted(controls, key=len, reverse=True)
        ]
        return [*self.delimiters, Mark(Effect.HIDE, re.compile("|".join(patterns)))] if patterns else self.delimiters


def _conventions(names: set[str]) -> list[_Convention]:
    vendor_tags = sorted(filter(_VENDOR_THINK_TAG.fullmatch, names))
    return [*_CONVENTIONS, *(_pair(tag, f"</{tag[1:]}") for tag in vendor_tags)]


def _content_tags(tokenizer: Any, names: set[str]) -> set[str]:
    """Returns the tags that are part of a reply's text, such as <answer> and <code>, and so are not control tokens."""
    reserved = {getattr(tokenizer, f"{role}_token", None) for role in ("bos", "eos", "pad", "unk")}
    tags = {name for name in names if name.lower() in ANSWER_TAGS}
    for tag in filter(None, map(_XML_TAG.fullmatch, names)):
        pair = {f"<{tag[1]}>", f"</{tag[1]}>"}
        if pair <= names and pair.isdisjoint(reserved) and tag[1] not in _TURN_TAG_NAMES:
            tags |= pair
    return tags


def _template_marks(template: Mapping[str, Any]) -> list[Mark]:
    """Returns the marks in transformers' `response_template`. None are needed for <think> tags or no reasoning."""
    fields = template.get("fields", {})
    reasoning: Mapping[str, Any] = next((fields[name] for name in _REASONING_FIELDS if name in fields), {})
    opening, closing = _delimiter(reasoning, "open"), _delimiter(reasoning, "close")
    if not reasoning or "</think>" in (closing or ""):
        return []
    if opening and re.search(r"\(\?=(?:\[\\s\\S\]|\.)\*", opening):
        opening = None  # it only looks ahead for the closing mark, and that mark is enough
    content = fields.get("content", {})
    patterns = [
        (Effect.OPEN, opening),
        (Effect.CLOSE_IF_OPEN if opening else Effect.CLOSE, closing),
        (Effect.HIDE if closing else Effect.HEADER, _delimiter(content, "open")),
        (Effect.HIDE, _delimiter(content, "close")),
        (Effect.HIDE, _delimiter(template, "start_anchor")),
    ]
    return [Mark(effect, re.compile(pattern, re.DOTALL)) for effect, pattern in patterns if pattern]


def _delimiter(section: Mapping[str, Any], key: str) -> str | None:
    """Returns a pattern for the delimiter, which a template gives as a string, a list of strings or a pattern."""
    if key not in section:
        return section.get(f"{key}_pattern")
    literals = [section[key]] if isinstance(section[key], str) else section[key]
    return "|".join(re.escape(literal) for literal in sorted(literals, key=len, reverse=True))
