"""Exact evaluation of + - * / and parentheses, without handing the text to an interpreter."""

import re
from collections import deque
from fractions import Fraction

from reward_models.gym.reading import Unreadable

_MAX_TOKENS = 1000  # bounds the size of the numbers
_MAX_PARENTHESES = 100  # bounds the depth of the recursion
_TOKEN = re.compile(r"\d{1,30}(?:\.\d{1,30})?|\S", re.ASCII)
_OTHER_SPELLINGS = {
    "\N{MULTIPLICATION SIGN}": "*", "\N{DIVISION SIGN}": "/", "\N{MINUS SIGN}": "-",
    r"\times": "*", r"\cdot": "*", r"\div": "/", r"\left(": "(", r"\right)": ")",
}  # fmt: skip


def evaluate(expression: str) -> tuple[Fraction, list[Fraction]]:
    """Returns the formula's exact value, and the numbers that are written in it."""
    for spelling, symbol in _OTHER_SPELLINGS.items():
        expression = expression.replace(spelling, symbol)
    parser = _Parser(_TOKEN.findall(expression))
    if len(parser.tokens) > _MAX_TOKENS or parser.tokens.count("(") > _MAX_PARENTHESES:
        raise Unreadable
    value = parser.sum()
    if parser.tokens:
        raise Unreadable
    return value, parser.numbers


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self.tokens = deque(tokens)
        self.numbers: list[Fraction] = []

    def sum(self) -> Fraction:
        value = self._product()
        while symbol := self._take("+", "-"):
            value += self._product() * (1 if symbol == "+" else -1)
        return value

    def _product(self) -> Fraction:
        value = self._factor()
        while symbol := self._take("*", "/"):
            factor = self._factor()
            if symbol == "/" and not factor:
                raise Unreadable
            value = value * factor if symbol == "*" else value / factor
        return value

    def _factor(self) -> Fraction:
        sign = 1
        while self._take("-"):
            sign = -sign
        if self._take("("):
            value = self.sum()
            if not self._take(")"):
                raise Unreadable
            return sign * value
        if not self.tokens or self.tokens[0][0] not in "0123456789":
            raise Unreadable
        self.numbers.append(Fraction(self.tokens.popleft()))
        return sign * self.numbers[-1]

    def _take(self, *symbols: str) -> str | None:
        return self.tokens.popleft() if self.tokens and self.tokens[0] in symbols else None
