"""Multiple choice: a letter, its option's value, or both."""

import re
from collections.abc import Callable
from typing import NamedTuple

from reward_models.notation import split_list, unmarked, unwrapped

_LETTER = r"(?:(?i:(?:the )?(?:correct )?(?:option|choice|answer|letter)(?: is)?:?) )?"
_LABELLED = re.compile(
    rf"{_LETTER}(?:[(\[] ?([A-Za-z]) ?[)\]][.:]?(?![(\w^])|\(([A-Z])\)(?=\d)|([A-Za-z]) ?(?:\)|$)"
    r"|([A-Z])(?: ?[.:]| - | (?=\()))(.*)"
)
_LABEL_LAST = re.compile(r"(.+) \((?:option |choice )?([A-Z])\)")
_ANOTHER_LABEL = re.compile(
    r"\( ?[A-J] ?\)|(?:^|[\s,])[A-J] ?(?:[.),]|$)|\b(?:or|and|maybe|option) [A-J]\b"
    r"|^(?:or|not|is (?:not|wrong|incorrect|false))\b"
)


class Choice(NamedTuple):
    """The option that an answer picks."""

    letter: str
    value: str
    """What was written beside the letter, if anything."""


def as_choice(tidied: str) -> Choice | None:
    """Returns the choice in `B`, `(b)`, `Option B`, `B. Granite` or `25 (B)`, and None for any other text."""
    text = unwrapped(unmarked(tidied))
    if labelled := _LABELLED.fullmatch(text):
        return Choice(next(filter(None, labelled.groups())).upper(), labelled[5].strip())
    last = _LABEL_LAST.fullmatch(text)
    return Choice(last[2], last[1]) if last else None


def same_choice(given: str, gold: str, options: dict[str, str], same: Callable[[str, str], bool]) -> bool | None:
    """Returns whether the answer picks the gold option, by its letter or by its value.

    Returns None if this is not multiple choice, and the caller then compares the two as values.
    """
    letters = "".join(options) or "ABCDEFGHIJ"
    expected, chosen = as_choice(gold), as_choice(given)
    if expected and not (expected.letter in letters and (options or re.match(r"\W*[A-Z]|\(", unmarked(gold)))):
        expected = None  # a variable such as x
    if chosen and (
        chosen.letter not in letters
        or not (options or expected or re.match(r"\(?[A-E] ?\)", unmarked(given).replace("( ", "(")))
    ):
        chosen = None
    if options and (several := _letters(gold, letters)) and len(several) > 1:
        return _letters(given, letters) == several
    if not expected:
        if not chosen or _ANOTHER_LABEL.search(chosen.value):
            return None
        values = list(filter(None, (chosen.value, options.get(chosen.letter))))
        return all(same(value, gold) for value in values) or None if values else None
    value = options.get(expected.letter) or expected.value
    others = [text for letter, text in options.items() if letter != expected.letter and text != value]
    if not chosen:
        return bool(value) and same(given, value) and not any(same(given, other) for other in others)
    if chosen.letter != expected.letter:
        return False
    if not chosen.value or (value and same(chosen.value, value)):
        return True
    if value:  # the option may be cut short, but nothing may be added to it
        is_its_start = f"{unmarked(value)} ".lower().startswith(f"{chosen.value} ".lower())
        return is_its_start and not any(same(chosen.value, other) for other in others)
    return not _ANOTHER_LABEL.search(chosen.value)


def _letters(text: str, letters: str) -> set[str] | None:
    """Returns the letters of `ACD` or `A, C and D`, or None for any other text."""
    chosen = "".join(unwrapped(member) for member in split_list(unmarked(text))).replace(" ", "")
    return set(chosen) if set(chosen) <= set(letters) and len(set(chosen)) == len(chosen) else None
