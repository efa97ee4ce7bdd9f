"""Strict readers of an answer's text. Each accounts for every character, or raises `Unreadable`."""

import json
import re
from fractions import Fraction
from typing import Any

Puzzle = dict[str, Any]
"""A generated problem: its `task`, its own `answer`, and the facts that its check needs."""

_DECIMAL = re.compile(r"[-+]?(?:\d{1,400}(?:\.\d{1,400})?|\.\d{1,400})(?:e[-+]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?", re.ASCII)
_FRACTION = re.compile(r"(-?\d{1,400}) ?/ ?(\d{1,400})|(-?)\\[dt]?frac\{(\d{1,400})\}\{(\d{1,400})\}", re.ASCII)
_INTEGER = re.compile(r"-?\d{1,400}", re.ASCII)


class Unreadable(ValueError):
    """The answer is not in the form that the task asks for."""


def matched(pattern: str | re.Pattern[str], text: str) -> re.Match[str]:
    """Returns the pattern's match of the whole text."""
    if not (match := re.fullmatch(pattern, text)):
        raise Unreadable
    return match


def integer(text: str) -> int:
    return int(matched(_INTEGER, text)[0])


def number(text: str, reduced: bool = True) -> Fraction:
    """Reads a finished number: a decimal, scientific notation or a fraction.

    With `reduced`, a fraction must be in lowest terms.
    """
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if fraction := _FRACTION.fullmatch(text):
        top, bottom = int(fraction[1] or fraction[3] + fraction[4]), int(fraction[2] or fraction[5])
        # 12/4 may be the question again, with its work undone.
        if not bottom or (reduced and Fraction(top, bottom).denominator != bottom):
            raise Unreadable
        return Fraction(top, bottom)
    return Fraction(matched(_DECIMAL, text.replace(",", "") if _GROUPED.fullmatch(text) else text)[0])


def items(text: str) -> list[str]:
    """Returns the items of a list that commas or white space separate. Brackets and quotes are optional."""
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1].strip()
    parts = re.split(r", ?| ", " ".join(text.split()).replace(" ,", ",")) if text else []
    return [part[1:-1] if len(part) > 1 and part[0] + part[-1] in ("''", '""') else part for part in parts]


def rows(text: str) -> list[list[str]]:
    """Returns the rows of a grid, which is given as lines or as a list of lists."""
    if nested := re.fullmatch(r"\[ ?\[(.*)\] ?\]", " ".join(text.split())):
        return [items(row.strip()) for row in re.split(r"\],? ?\[", nested[1])]
    return [items(line.strip()) for line in text.splitlines() if line.strip()]


def integer_rows(text: str) -> list[list[int]]:
    return [[integer(cell) for cell in row] for row in rows(text)]


def strings(value: Any) -> list[str]:
    """Returns the value if it is a list of strings, and otherwise raises `Unreadable`."""
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise Unreadable
    return value


def from_json(text: str) -> Any:
    """Returns the value in a JSON text, which may use single quotes throughout, or raises `Unreadable`."""
    try:
        return json.loads(text if '"' in text else text.replace("'", '"'), object_pairs_hook=mapping)
    except (ValueError, RecursionError):
        raise Unreadable from None


def mapping[Value](pairs: list[tuple[str, Value]]) -> dict[str, Value]:
    """Returns the pairs as a dictionary. A key that is given twice is refused, because that is two guesses."""
    if len(dict(pairs)) < len(pairs):
        raise Unreadable
    return dict(pairs)
