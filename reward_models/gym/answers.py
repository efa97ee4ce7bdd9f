"""Finding the answers that a reply gives to a generated task. They may be long, and of several lines."""

import re
from collections.abc import Iterator

from reward_models.extraction import Format, extract_answer
from reward_models.notation import closing_brace
from reward_models.reasoning import outside_reasoning

MAX_CHARACTERS = 100_000
_MAX_MARKS = 32
_OPENING = re.compile(r"(?P<tags><answer>)|(?P<boxed>\\boxed ?\{)", re.IGNORECASE)
_CLOSING_TAG = re.compile(r"</answer>", re.IGNORECASE)
_LABEL = re.compile(r"(?:\banswer(?: is:?|\*{0,2}:)\*{0,2}|^####)", re.IGNORECASE | re.MULTILINE)
_VALUE = r"[ *$]{0,4}(-?\d[\d.,/]{0,40}|yes|no|true|false)[.*$ ]{0,4}$"
_LABELLED_VALUE = re.compile(_LABEL.pattern + _VALUE, re.IGNORECASE | re.MULTILINE)
# In the text around the marked answers, each of them is replaced by this character.
_MARK = "\0"
_HEDGE = re.compile(rf"{_MARK}\W{{0,8}}(?:or|maybe|perhaps|possibly)\b|\bor\W{{0,8}}{_MARK}", re.IGNORECASE)
_QUOTED_INSTRUCTION = ("", "and", "...")
_WRAPPER = re.compile(
    r"```(?:\w*\n)?(.*)```|`(.*)`|\$\$?([^$]*)\$\$?|\\\((.*)\\\)|\\\[(.*)\\\]|\\(?:boxed|text)\{(.*)\}"
    r"|\*\*(.*)\*\*|\"(.*)\"|(.*[^.])\.",
    re.DOTALL,
)


def given_answers(reply: str, truncated: bool, format: Format | None, question: str, is_short: bool) -> list[str]:
    """Returns all answers that the reply commits to, or none if it hedges or stops in the middle of one.

    `is_short` says that the task's answer is one number or word, which can be picked out of a sentence.
    """
    text, unfinished = outside_reasoning(reply)
    if _OPENING.search(text):
        return _marked(text, format)
    parts = extract_answer(reply, truncated, format, question).parts if is_short else ()
    if parts and all(_stands_alone(part, text) for part in parts):
        return list(parts)
    if truncated or unfinished:
        return []
    before, *labelled = _LABEL.split(text)
    if format and format != ("hash" if "####" in text else "line" if labelled else None):
        return []
    return [answer.strip() for answer in labelled or [before] if answer.strip()]


def spellings(answer: str) -> Iterator[str]:
    """Yields the answer, and then what is left as each code fence, dollar sign, quote or full stop is taken off."""
    for _ in range(5):
        yield answer
        if not (wrapped := _WRAPPER.fullmatch(answer)):
            return
        answer = wrapped[wrapped.lastindex or 0].strip()


def _stands_alone(value: str, text: str) -> bool:
    """Returns whether the value has words or a line's end on both sides. The 9 of "9**9" or of "9 9 9" does not."""
    before, after = r"(?:^|[A-Za-z:=,*#] )[ *$\\(]{0,6}", r"[*$\\).,!]{0,6}(?:\s{0,8}$| [A-Za-z])"
    return bool(re.search(before + re.escape(value) + after, text, re.MULTILINE))


def _marked(text: str, format: Format | None) -> list[str]:
    answers: list[str] = []
    formats: set[str | None] = set()
    around, position = "", 0
    while opening := _OPENING.search(text, position):
        if opening["tags"]:
            end = tag.start() if (tag := _CLOSING_TAG.search(text, opening.end())) else None
        else:
            end = closing_brace(text, opening.end() - 1)
        if end is None or len(answers) == _MAX_MARKS:
            return []
        answers.append(text[opening.end() : end].strip())
        formats |= {opening.lastgroup, "boxed" if "\\boxed" in answers[-1] else opening.lastgroup}
        around += text[position : opening.start()] + (" " if answers[-1] in _QUOTED_INSTRUCTION else _MARK)
        position = end + len("</answer>" if opening["tags"] else "}")
    around += text[position:]
    if _HEDGE.search(around) or (format and format not in formats):
        return []
    meant = [answer for answer in answers if answer not in _QUOTED_INSTRUCTION] or answers[-1:]
    return [*(value.rstrip(".") for value in _LABELLED_VALUE.findall(around)), *meant]
