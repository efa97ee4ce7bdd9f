"""Finding a reply's one final answer. The gold answer has no say in this, so that listing guesses cannot pay."""

import math
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from reward_models import phrases, prose
from reward_models.notation import MAX_ANSWER_CHARACTERS, closing_brace, tidy
from reward_models.quantities import as_number
from reward_models.reasoning import outside_reasoning
from reward_models.spellings import restates, same_value

Format = Literal["boxed", "tags", "hash", "line"]

_MAX_MARKS = 32
_OPENING = re.compile(
    r"\\(?P<boxed>(?i:boxed|fbox)(?![a-zA-Z])[ ]{0,4})|<(?P<tags>(?i:answer)>)|#(?P<hash>(?<!##)###(?!#))"
)
_BARE_ARGUMENT = re.compile(r"[^\s$\\{}]{0,100}")
_OPENING_TAG = re.compile(r"<answer>", re.IGNORECASE)
_CLOSING_TAG = re.compile(r"</answer>", re.IGNORECASE)
_STATEMENT = re.compile(
    r"\banswer(?: to [\w' ]{1,40}?)?[*_ ]{0,4}(?:(?:is|would be|should be|will be|must be)\b[*_ ]{0,4}:?|[:=]|(?=\n))"
    r"|^A:",
    re.IGNORECASE | re.MULTILINE,
)
_BARE_NUMBER = re.compile(r"[\s*$]{0,8}-?\d[\d.,/]{0,30}(?![\d.,/]| ?[-+*/=a-z])")
_GUESS_BEFORE = re.compile(
    r"(?:\b(?:is|be|either) |^|\b[a-z] ?= ?)[$]?(-?\d+)[\s$,]{0,4}or[\s$]{0,3}(?:\\[(\[])?\s?(?:[a-z] ?= ?)?$",
    re.IGNORECASE,
)
_MINUS_BEFORE = re.compile(r"[$=(\[] ?-$")
"""The sign of `x = -\\boxed{5}`, which belongs to the answer. A bullet or a subtraction does not."""
_MORE_NUMBERS = re.compile(r"\$?((?:, -?\d+)+)\$?\.?\s*$")
_GUESS_AFTER = re.compile(
    rf"(?:\$|\\[)\]])?[ ,.]*[Oo]r (?:maybe )?(\(?[A-J]\)?(?![\w'])(?! [a-z])|[a-z] ?= ?-?\d\S*|{prose.VALUE.pattern})"
)
_AND_ANOTHER = re.compile(r"\W*and\b(?!.*(?:answer|\n|\. ))")
"""The words between the parts of one answer, as in "the least is 2 and the greatest is 7"."""
_ENDS_IN_A_SUM = re.compile(r"\w ?(?:[-+*/]|\\cdot|\\times) ?\w+ ?=[\s$]*$")
_NEXT_WORD = re.compile(r"[\s$*]{0,4}(?:\\[)\]])?\s?([a-z]{1,20})")


@dataclass(frozen=True, slots=True)
class Extraction:
    """The final answer that was found in a reply."""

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
    """The text inside the mark, or None if the mark was never closed."""


def extract_answer(reply: str, truncated: bool = False, format: Format | None = None, question: str = "") -> Extraction:
    """Returns the reply's final answer, from outside its reasoning.

    `truncated` says that the reply was cut off. With `format`, an answer given in any other way is not found. The
    `question` is used only to recognise a reply that repeats it.
    """
    text, unfinished = outside_reasoning(reply)
    found = _from_text(text, truncated or unfinished, format, question)
    if not found.parts and unfinished:
        return Extraction((), "unfinished reasoning")
    if sum(map(len, found.parts)) > MAX_ANSWER_CHARACTERS:
        return Extraction((), "answer too long")
    return found


def _from_text(text: str, truncated: bool, format: Format | None, question: str) -> Extraction:
    marks = [_unwrapped(mark, format) for mark in deque(_marks(text, truncated), maxlen=_MAX_MARKS)]
    if marks and marks[-1].content is None:
        return Extraction((), "cut off before its answer")
    if any(len(mark.content or "") > MAX_ANSWER_CHARACTERS for mark in marks):
        return Extraction((), "answer too long")
    filled = [mark for mark in marks if tidy(mark.content or "") and not _is_only_mentioned(text, mark)]
    start = marks[-1].end if marks else 0
    for statement in deque(_STATEMENT.finditer(text, start), maxlen=4):
        parts = prose.stated(text[statement.end() : statement.end() + prose.WINDOW + 1], truncated)
        # After a box, only a bare number is a second answer: "this answer is 2 more than ..." is not.
        is_bare = _BARE_NUMBER.match(text, statement.end()) and len(parts) == 1 and as_number(tidy(parts[0]))
        if parts and (not marks or (is_bare and "would" not in statement[0])):
            end = max(statement.end(), text.find(parts[-1], statement.end(), statement.end() + prose.WINDOW))
            filled.append(_Mark("line", statement.start(), end + len(parts[-1]), ", ".join(parts)))
    if filled:
        final = _final_marks(text, filled)
        if revised := _revision(text, final[-1], truncated):
            return Extraction((), f"not in the {format} format") if format else Extraction(revised, "conclusion")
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


def _marks(text: str, truncated: bool) -> Iterator[_Mark]:
    position = 0
    while opening := _OPENING.search(text, position):
        kind, position = str(opening.lastgroup), opening.end()
        content: str | None
        if kind == "boxed":
            content, position = _argument(text, position)
            if content and _MINUS_BEFORE.search(text, max(0, opening.start() - 4), opening.start()):
                content = f"-{content}"
        elif kind == "tags":
            closing = _CLOSING_TAG.search(text, position)
            content = text[position : closing.start()] if closing else None
            position = closing.end() if closing else len(text)
        else:
            line, newline, _ = text[position : position + 200].partition("\n")
            is_last = len(text) - position <= 200 and not text[position + len(line) :].strip()
            is_number = as_number(tidy(line)) and not re.match(r"\s*\d+[.)] ", line)
            # Otherwise it is a Markdown heading, or holds a mark of its own.
            if not (is_number or is_last) or _OPENING.search(line) or _STATEMENT.search(line):
                continue
            content, position = None if truncated and not newline else line, position + len(line)
        yield _Mark(kind, opening.start(), position, content)


def _is_only_mentioned(text: str, mark: _Mark) -> bool:
    lead = text[max(0, mark.start - 80) : mark.start]
    return ("answer" in lead.lower() and bool(phrases.EXAMPLE.search(lead))) or lead.rstrip("$ ").endswith(" is not")


def _unwrapped(mark: _Mark, format: Format | None) -> _Mark:
    """Reduces the content of answer tags, which may be a box or whole sentences, to the answer itself."""
    if mark.format != "tags" or not mark.content or len(mark.content) > prose.WINDOW:
        return mark
    inner = _from_text(_OPENING_TAG.sub(" ", mark.content), False, None, "")
    parts: Sequence[str] = inner.parts
    if len(prose.sentences(mark.content)) == 1 and (inner.source == "conclusion" or not parts):
        parts = prose.stated(mark.content.strip(), False)
    return replace(mark, format="boxed" if format == inner.source == "boxed" else "tags", content=", ".join(parts))


def _argument(text: str, start: int) -> tuple[str | None, int]:
    if not text.startswith("{", start):
        bare = _BARE_ARGUMENT.match(text, start)
        assert bare
        return bare[0] if bare.end() < len(text) or bare[0] else None, bare.end()
    end = closing_brace(text, start)
    return (None, len(text)) if end is None else (text[start + 1 : end], end + 1)


def _final_marks(text: str, marks: list[_Mark]) -> list[_Mark]:
    """Returns the last mark, and those before it that the reply has neither taken back nor built on."""
    final, steps = [marks[-1]], [marks[-1]]
    for mark in reversed(marks[:-1]):
        gap = text[mark.end : steps[0].start][-prose.WINDOW :]
        if not same_value(mark.content or "", steps[0].content or ""):
            if phrases.CORRECTION.search(gap):
                break
            if len(steps) > len(final):
                return [mark, *steps]  # a third value: these are candidates, however they are dressed up
            words = len(re.findall(r"[A-Za-z]{2,}", phrases.LEAD_IN.sub(" ", gap)))
            words_needed = 1 if phrases.PROGRESS.search(gap) else math.inf if _AND_ANOTHER.match(gap) else 3
            builds_on_it = words >= words_needed or _ENDS_IN_A_SUM.search(gap[-40:])
            if builds_on_it and not phrases.HEDGE.search(gap[-100:]):
                steps.insert(0, mark)
                continue
        if len(steps) == len(final):
            final.insert(0, mark)
        steps.insert(0, mark)
    return final


def _revision(text: str, last: _Mark, truncated: bool) -> tuple[str, ...]:
    """Returns the answer that replaces the last mark, as after "Wait, I miscounted", or nothing."""
    after = text[last.end :][-prose.WINDOW :]
    if truncated or not phrases.SECOND_THOUGHT.search(after) or phrases.CHECK.search(after):
        return ()
    if statements := list(_STATEMENT.finditer(after)):
        return tuple(prose.stated(after[statements[-1].end() :], False))
    parts = prose.concluded(after, "")[0]
    return tuple(parts) if len(parts) == 1 and as_number(tidy(parts[0])) else ()


def _guesses_beside(text: str, final: list[_Mark]) -> list[str]:
    r"""Returns other guesses beside the marked answer, such as the 8 of "\boxed{7} or 8".

    A restatement, as in "1.5 hours, or 90 minutes", is not a guess.
    """
    content, after = final[-1].content or "", text[final[-1].end : final[-1].end + 200]
    if adjacent := _GUESS_AFTER.match(after):
        guess = prose.trimmed(adjacent[1])
        if not as_number(tidy(content)) or "=" in guess:
            return [] if restates(guess, content) else [guess]
    if not as_number(tidy(content)):
        return []
    before = _GUESS_BEFORE.search(text[max(0, final[0].start - 60) : final[0].start])
    guesses = [before[1]] if before else []
    guesses += listed[1].split(", ")[1:] if (listed := _MORE_NUMBERS.match(after)) else []
    own, *later = prose.sentences("x" + after)
    if later and phrases.ANOTHER_GUESS.match(re.sub(r"^\W*(?:but |it )*", "", later[0], flags=re.IGNORECASE)):
        own += later[0]
    for hedge in phrases.ANOTHER_GUESS.finditer(own):
        if prose.VALUE.search(own, 0, hedge.start()):
            break  # the "or" is about those other numbers
        if (value := prose.VALUE.match(own, hedge.end())) and as_number(tidy(guess := prose.trimmed(value[0]))):
            units = _unit(content, after), _unit(guess, own[value.end() :])
            if not (all(units) and units[0] != units[1]):
                guesses.append(guess)
    return [guess for guess in guesses if not restates(guess, content)]


def _unit(value: str, following: str) -> frozenset[str]:
    word = _NEXT_WORD.match(following)
    number = as_number(f"{tidy(value)} {word[1]}" if word else "") or as_number(tidy(value))
    return number.description.units if number else frozenset()
