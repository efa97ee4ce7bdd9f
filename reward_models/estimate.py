"""A floating-point estimate of an expression, which settles most mismatches without symbolic algebra."""

import math
import re
from contextlib import suppress

_TOKEN = re.compile(r"\d+\.?\d*|\.\d+|\\[a-zA-Z]+|\S", re.ASCII)
# Mixed numbers, words, units and the imaginary unit have readings that only the real parser should choose between.
_UNCLEAR = re.compile(r"\d\s*\\frac|(?<![\\a-zA-Z])[a-zA-Z]{2}|(?<![a-zA-Z])[ieIE]|\^\s*\d\d|\d\s+\d|!!")
_CLOSING = {"(": ")", "{": "}"}
_TIMES = ("*", r"\cdot", r"\times")
_OVER = ("/", r"\div")


def clearly_differ(first: str, second: str) -> bool:
    """False proves nothing: it also means that one of the two could not be estimated."""
    one, other = estimate(first), estimate(second)
    if math.isnan(one) or math.isnan(other):
        return False
    return not math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-6)


def estimate(tidied: str) -> float:
    """NaN if there is none."""
    if not _UNCLEAR.search(tidied):
        parser = _Parser(tidied)
        with suppress(ValueError, ArithmeticError, RecursionError):
            return parser.sum_until("")
    return math.nan


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = ["", *reversed(_TOKEN.findall(text))]

    def sum_until(self, closing: str) -> float:
        total = self._product()
        while self._tokens[-1] in ("+", "-"):
            total += self._product()
        if self._tokens[-1] != closing:
            raise ValueError
        self._next()
        return total

    def _next(self) -> str:
        return self._tokens.pop() if len(self._tokens) > 1 else ""

    def _product(self) -> float:
        value = self._power()
        while (token := self._tokens[-1]) not in ("", "+", "-", ")", "}"):
            if token in _TIMES + _OVER:
                self._next()
            value = value / self._power() if token in _OVER else value * self._power()
        return value

    def _power(self) -> float:
        if self._tokens[-1] in ("+", "-"):
            return (-1 if self._next() == "-" else 1) * self._power()
        value = self._atom()
        try:
            if self._tokens[-1] == "!":
                self._next()
                value = math.gamma(value + 1)
            if self._tokens[-1] == "^":
                self._next()
                value = math.pow(value, self._power())
        except OverflowError:
            return math.inf
        return value

    def _atom(self) -> float:
        token = self._next()
        if token in _CLOSING:
            return self.sum_until(_CLOSING[token])
        if token == r"\frac":
            return self._atom() / self._atom()
        if token == r"\sqrt":
            return math.sqrt(self._atom())
        if token == r"\pi":
            return math.pi
        if len(token) == 1 and token.isalpha():
            return 1.1 + math.sqrt(ord(token.lower())) * 7 % 1  # any fixed, unremarkable value for a variable
        return float(token)
