"""Finding a reply's one final answer. The gold answer has no say in this, so that listing guesses cannot pay."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from reward_models import prose
from reward_models.comparison import same_value
from reward_models.notation import MAX_ANSWER_CHARACTERS, as_number, tidy
from reward_models.reasoning import outside_reasoning

Format = Literal["boxed", "tags", "hash", "line"]

_MAX_MARKS = 32
_OPENING = re.compile(
    r"(?P<boxed>\\(?:boxed|fbox)(?![a-zA-Z])[ ]{0,4})|(?P<tags><answer>)|(?P<hash>(?<!#)####(?!#))", re.IGNORECASE
)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE_ARGUMENT = re.compile(r"[^\s$\\{}]{0,100}")
_CLOSING_TAG = re.compile(r"</answer>", re.IGNORECASE)
_STATEMENT = re.compile(
    r"\banswer(?: to [\w' ]{1,40}?)?[*_ ]{0,4}(?:(?:is|would be|should be|will be|must be)\b[*_ ]{0,4}:?|[:=]|(?=\n))"
    r"|^A:",
    re.IGNORECASE | re.MULTILINE,
)
_CORRECTION = re.compile(r"\b(?:wait|actually|mistake|wrong|incorrect|correct\w*|error|oops|re-?check\w*|no,)", re.I)
_PROGRESS = re.compile(r"\b(?:final|therefore|thus|hence|so|then|now|gives?|total)\b", re.IGNORECASE)
_BETWEEN = r"[\s$,(]{0,6}(?:\\[()\[\]])?[\s,]{0,3}"
_OR = rf"{_BETWEEN}(?:\\text\{{)?\s?(?:or|maybe|perhaps)(?: maybe| perhaps| possibly)?\s?\}}?{_BETWEEN}"
_GUESS_AFTER = re.compile(rf"\$?\.?{_OR}(-?\d+)(?![\d%/^]|[.,]\d|\$? ?[a-z\\+*-])", re.IGNORECASE)
_GUESS_BEFORE = re.compile(rf"(?:\b(?:is|be|either) |^)[$]?(-?\d+){_OR}$", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Extraction:
    parts: tuple[str, ...]
    """Empty if there is no answer. Several if the reply gave several side by side."""
    source: str
    """Where the answer was found, or why there is none."""


@dataclass(frozen=True, slots=True)
class _Mark:
    format: str
    start: int
    end: int
    content: str | None
    """None if it was never closed."""


def extract_answer(reply: str, truncated: bool = False, format: Format | None = None, question: str = "") -> Extraction:
    text, unfinished = outside_reasoning(reply)
    found = _from_text(text, truncated or unfinished, format, question)
    if not found.parts and unfinished:
        return Extraction((), "unfinished reasoning")
    if sum(map(len, found.parts)) > MAX_ANSWER_CHARACTERS:
        return Extraction((), "answer too long")
    return found


def _from_text(text: str, truncated: bool, format: Format | None, question: str) -> Extraction:
    marks = list(deque(_marks(text, truncated, format), maxlen=_MAX_MARKS))
    if marks and marks[-1].content is None:
        return Extraction((), "cut off before its answer")
    if any(len(mark.content or "") > MAX_ANSWER_CHARACTERS for mark in marks):
        return Extraction((), "answer too long")
    filled = [mark for mark in marks if tidy(mark.content or "")]
    start = marks[-1].end if marks else 0
    for statement in deque(_STATEMENT.finditer(text, start), maxlen=4):
        parts = prose.stated(text[statement.end() : statement.end() + prose.WINDOW + 1], truncated)
        # After a box, only a bare number is a second answer. "The answer is in the box above" is not.
        if parts and (not marks or (len(parts) == 1 and as_number(tidy(parts[0])))):
            end = max(statement.end(), text.find(parts[-1], statement.end(), statement.end() + prose.WINDOW))
            filled.append(_Mark("line", statement.start(), end + len(parts[-1]), ", ".join(parts)))
    if filled:
        final = _final_marks(text, filled)
        if format and all(mark.format != format for mark in final):
            return Extraction((), f"not in the {format} format")
        parts = [*(mark.content or "" for mark in final), *_guesses_beside(text, final)]
        return Extraction(tuple(dict.fromkeys(part.strip() for part in parts)), final[-1].format)
    if marks:
        return Extraction((), "empty answer")
    if truncated:
        return Extraction((), "cut off before its answer")
    if format:
        return Extraction((), f"not in the {format} format")
    parts, source = prose.concluded(text, question)
    return Extraction(tuple(parts), source)


def _marks(text: str, truncated: bool, format: Format | None) -> Iterator[_Mark]:
    position = 0
    while opening := _OPENING.search(text, position):
        kind, position = str(opening.lastgroup), opening.end()
        content: str | None
        if kind == "boxed":
            content, position = _argument(text, position)
        elif kind == "tags":
            closing = _CLOSING_TAG.search(text, position)
            content = text[position : closing.start()] if closing else None
            position = closing.end() if closing else len(text)
            if content and len(content) <= prose.WINDOW:
                inner = _from_text(content.replace("<answer>", " "), False, None, "")
                kind = "boxed" if format == inner.source == "boxed" else kind
                marked = inner.parts if inner.source != "conclusion" else ()
                content = ", ".join(marked or prose.stated(content, False) if _one_line(content) else inner.parts)
        else:
            line, newline, _ = text[position : position + 200].partition("\n")
            is_last = len(text) - position <= 200 and not text[position + len(line) :].strip()
            is_number = as_number(tidy(line)) and not re.match(r"\s*\d+[.)] ", line)
            # Otherwise it is a Markdown heading, or holds a mark of its own.
            if not (is_number or is_last) or _OPENING.search(line) or _STATEMENT.search(line):
                continue
            content, position = None if truncated and not newline else line, position + len(line)
        yield _Mark(kind, opening.start(), position, content)


def _one_line(content: str) -> bool:
    return len(prose.sentences(content)) == 1


def _argument(text: str, start: int) -> tuple[str | None, int]:
    if not text.startswith("{", start):
        bare = _BARE_ARGUMENT.match(text, start)
        assert bare
        return bare[0] if bare.end() < len(text) or bare[0] else None, bare.end()
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return text[start + 1 : brace.start()], brace.end()
    return None, len(text)


def _final_marks(text: str, marks: list[_Mark]) -> list[_Mark]:
    """The last mark, with those before it that the reply has neither taken back nor built on."""
    final = [marks[-1]]
    for mark in reversed(marks[:-1]):
        gap = text[mark.end : final[0].start]
        if not same_value(mark.content or "", final[0].content or ""):
            moved_on = (_PROGRESS.search(gap) or len(gap) > 200) and not prose.HEDGE.search(gap[-100:])
            if _CORRECTION.search(gap) or moved_on:
                break
        final.insert(0, mark)
    return final


def _guesses_beside(text: str, final: list[_Mark]) -> list[str]:
    """The 8 of "\\boxed{7} or 8". Other numbers than whole ones are left alone: they restate, as in "1/3 or 0.33"."""
    if not re.fullmatch(r"-?\d+", tidy(final[-1].content or "")):
        return []
    before = _GUESS_BEFORE.search(text[max(0, final[0].start - 60) : final[0].start])
    return [guess[1] for guess in (before, _GUESS_AFTER.match(text, final[-1].end)) if guess]
