"""The options of a multiple-choice problem: the columns that hold them, and the forms that they take there."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from string import ascii_uppercase as LETTERS
from typing import Any, Literal

from llm_rl.data.cells import Unusable, canonical, decoded, is_empty, is_text, value_at
from llm_rl.records import Row

_ONE_COLUMN = ("options", "choices", "answer_choices", "answer_options", "endings", "question.choices")
_SERIES = re.compile(r"(option|choice|answer|ending|op|sol|)_?([a-z]|\d\d?)")
_WRONG_ANSWERS = re.compile(r"(?:incorrect_answer|wrong_answer|distractor)s?_?\d?")
# Marks at the start of a line are tried first, since a letter with a full stop can also end a sentence.
_MARKS = [
    re.compile(rf"{before}{mark}")
    for before in (r"(?m:^) {0,8}", r"(?<![^\s,;{])")
    for mark in (r"\(([A-Za-z])\)[.:]?", r"([A-Za-z]) ?\)", r"([A-Za-z])[.:\uff0e\u3001]")
]
_NUMBER_MARK = re.compile(r"(?<!\S)\(?(\d\d?)[).] ")
_KEY_PREFIX = re.compile(r"^(?:option|choice)[ _]?", re.IGNORECASE)
# Matches quoted text and $maths$, but not prices or inches, as in $5|$10 and 5", 6".
_QUOTED = re.compile(r'(?<!\w)(?:"[^"]*+"|\$(?!\s)[^$]++(?<!\s)\$(?!\d))')
_CUT_OFF_LIST = re.compile(r"""[\[{]\s*+['"\[{]""")
# Here a leading letter is part of the option: the ratio "a:b", or "(a) only" and "(a) and (b)" about statements.
_STARTS_WITH_OWN_LETTER = re.compile(r"[A-Za-z](?::[A-Za-z])+$|\(?[A-Za-z]\) ?(?:only\b|(?:and|or|&|,) \(?[A-Za-z]\b)")
_UNREADABLE = "options that are not 2 to 26 texts"


@dataclass(frozen=True)
class Options:
    """One problem's options, such as `Options(texts=["12", "15"], labels=["A", "B"])`."""

    texts: list[str]
    labels: list[str]
    """The file's own label for each option: an upper-case letter or a number."""

    def lines(self) -> str:
        """Returns the options as the prompt shows them: "A. 12", "B. 15" and so on, one on each line."""
        return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False))

    def places_in(self, question: str) -> list[int] | None:
        """Returns each option's index among those that the question already lists, or None if it lists none."""
        if len(shown := split_lettered(question)) < len(self.texts):
            return None
        texts = [_squeezed(text) for text in self.texts]
        listed = [_squeezed(text) for text in shown]
        if "".join(texts).upper() == LETTERS[: len(texts)] or all(map(_starts_with, shown, self.texts)):
            return list(range(len(texts)))
        last = len(texts) - 1  # the rest of the question may follow the last option
        places = [listed.index(text) if text in listed else last if text in listed[last] else -1 for text in texts]
        return places if sorted(places) == list(range(len(texts))) else None


@dataclass(frozen=True)
class OptionColumns:
    """The columns that hold the options. In the form "right answer first", the other columns are wrong answers."""

    names: tuple[str, ...]
    form: Literal["one column", "a column each", "right answer first"]

    def read(self, row: Row) -> Options | None:
        """Returns the row's options, or None if it has none. Raises `Unusable` if they cannot be read."""
        values = [value_at(row, name) for name in self.names]
        if self.form == "one column":
            return _from_cell(values[0])
        if self.form == "a column each":
            return _options(values)
        wrong = [decoded(value) if len(values) == 2 else value for value in values[1:]]
        if len(values) == 2 and isinstance(wrong[0], str) and canonical(self.names[1]).endswith("s"):
            wrong = [_separated(wrong[0], ("|", ";"))]  # not at commas, which one wrong answer may contain
        wrong = [text for value in wrong for text in (value if isinstance(value, list) else [value])]
        if not (wrong := [text for text in wrong if not is_empty(text)]):
            return None
        if is_empty(values[0]):
            raise Unusable("wrong answers but no right one")
        # Shuffle by hash, so that the order is the same on every run and does not depend on which option is right.
        seed = sorted(map(ascii, texts := [values[0], *wrong]))
        return _options(sorted(texts, key=lambda text: hashlib.sha256(f"{text!a}{seed}".encode()).digest()))


def option_columns(names: Sequence[str], answer: str | None) -> list[OptionColumns]:
    """Returns the sets of columns whose names suggest options, the likeliest first."""
    by_canonical = {canonical(name): name for name in names}
    found = [OptionColumns((by_canonical[name],), "one column") for name in _ONE_COLUMN if name in by_canonical]
    series: dict[str, dict[str, str]] = {}
    for key, name in by_canonical.items():
        if match := _SERIES.fullmatch(key):
            series.setdefault(match[1], {})[match[2]] = name
    for members in series.values():
        first = 0 if "0" in members else 1
        suffixes = list(LETTERS.lower()) if "a" in members else [str(number) for number in range(first, first + 26)]
        count = next((index for index, suffix in enumerate(suffixes) if suffix not in members), len(suffixes))
        if count > 1:
            found.append(OptionColumns(tuple(members[suffix] for suffix in suffixes[:count]), "a column each"))
    if answer and (wrong := [name for key, name in by_canonical.items() if _WRONG_ANSWERS.fullmatch(key)]):
        found.append(OptionColumns((answer, *wrong), "right answer first"))
    return found


def split_lettered(text: str) -> list[str]:
    """Returns ["1", "2"] for "Which? (A) 1 (B) 2", and an empty list for a text without lettered options."""
    best: list[re.Match[str]] = []
    for pattern in _MARKS:
        marks: list[re.Match[str]] = []
        for mark in pattern.finditer(text):
            if marks and ord(mark[1]) == ord(marks[-1][1]) + 1:
                marks.append(mark)
            elif mark[1] in "Aa" and len(marks) < 2:
                marks = [mark]
        best = max(best, marks, key=len)
    ends = [mark.start() for mark in best[1:]] + [len(text)]
    texts = [text[mark.end() : end].strip().rstrip(",;").rstrip() for mark, end in zip(best, ends, strict=False)]
    return texts if len(texts) > 1 else []


def without_mark(text: str, letter: str) -> str | None:
    """Returns "23" for "(B) 23" or "b. 23" and the letter B; None if the text does not start with that mark."""
    mark = next(filter(None, (pattern.match(text) for pattern in _MARKS[:3])), None)
    return text[mark.end() :].strip() if mark and mark[1].upper() == letter else None


def _from_cell(cell: Any) -> Options | None:
    """Returns the options in one cell, which may be a text, a list or a mapping."""
    value = decoded(cell)
    if is_empty(value):
        return None
    if isinstance(value, str):
        if len(numbered := _NUMBER_MARK.split(value.strip())) > 3 and _counts_up(numbered[1::2]) and not numbered[0]:
            return _options(numbered[2::2], numbered[1::2])
        if without_mark(text := value.strip(), "A") is not None and (texts := split_lettered(text)):
            return _options(texts)
        if _CUT_OFF_LIST.match(text):
            raise Unusable(_UNREADABLE)
        return _options(_separated(text, ("|", ";", ", ")))
    if isinstance(value, list) and all(isinstance(entry, dict) and len(entry) == 1 for entry in value):
        merged = {key: text for entry in value for key, text in entry.items()}  # as in [{"A": 1}, {"B": 2}]
        value = merged if len(merged) == len(value) else value
    elif isinstance(value, list) and all(isinstance(entry, list) and len(entry) == 2 for entry in value):
        value = {str(label): text for label, text in value}
    if isinstance(value, dict):
        value = {_KEY_PREFIX.sub("", str(k)): decoded(v) if k in ("text", "label") else v for k, v in value.items()}
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC, CommonsenseQA
        return _options(value["text"], value.get("label"))
    if isinstance(value, dict) and all(re.fullmatch(r"\(?(?:[A-Za-z]|\d\d?)[).]?", key) for key in value):
        keys = sorted(value, key=lambda key: (len(key), key))
        return _options([value[key] for key in keys], [key.strip("().") for key in keys])
    if not isinstance(value, list):
        raise Unusable(_UNREADABLE)
    if all(isinstance(entry, dict) for entry in value):
        labels = [entry.get("label", entry.get("key")) for entry in value]
        return _options([entry.get("text", entry.get("value")) for entry in value], labels if all(labels) else None)
    return _options(value)


def _separated(text: str, separators: Sequence[str]) -> list[str]:
    """Splits at line breaks, or else at the first of the separators that occurs outside brackets, quotes and maths."""
    if "\n" in text:
        return [line.strip() for line in text.split("\n") if line.strip()]
    hidden = _QUOTED.sub(lambda match: "_" * len(match[0]), text)
    depths = list(accumulate((character in "([{") - (character in ")]}") for character in hidden))
    for separator in separators:
        if cuts := [match.span() for match in re.finditer(re.escape(separator), hidden) if depths[match.start()] <= 0]:
            ends = [0, *chain.from_iterable(cuts), len(text)]
            return [text[start:end] for start, end in zip(ends[::2], ends[1::2], strict=True)]
    return [text]


def _options(values: list[Any], labels: Any = None) -> Options | None:
    """Returns the values as options, without trailing empty ones, and without letters that they all start with."""
    count = max((number for number, value in enumerate(values, start=1) if not is_empty(value)), default=0)
    if not count:
        return None
    values = values[:count]
    labels = labels[:count] if isinstance(labels, list) else LETTERS[:count]
    are_texts = all(not is_empty(value) and (is_text(value) or isinstance(value, int | float)) for value in values)
    if count < 2 or len(labels) != count or count > len(LETTERS) or not are_texts:
        raise Unusable(_UNREADABLE)
    texts = [str(value).strip(" \n") for value in values]
    while all(bare := [without_mark(text, letter) or "" for text, letter in zip(texts, LETTERS, strict=False)]):
        if all(map(_STARTS_WITH_OWN_LETTER.match, texts)):
            break
        texts = bare
    return Options(texts, [str(label).upper() for label in labels])


def _counts_up(numbers: list[str]) -> bool:
    return numbers == [str(number) for number in range(1, len(numbers) + 1)]


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _starts_with(shown: str, option: str) -> bool:
    """Whether `shown` starts with `option`, going by whole words and numbers, so that 1 is not found in 21.

    It allows LaTeX around the option, and a unit after it.
    """
    words, own = (re.findall(r"\d+|[^\W\d]+", re.sub(r"\\[a-zA-Z]+", " ", text)) for text in (shown, option))
    return _squeezed(option) in _squeezed(shown) and words[: len(own)] == own
