"""Whether two formulas have one value, by evaluating both at fixed sample points.

Rational values are exact. The rest get a precision that grows with the largest and smallest magnitude in the formulas,
so a tiny term is never rounded away. Work is counted and capped, so that no reply can hang the caller.
"""

import math
import operator
import random
import threading
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache, lru_cache, reduce
from typing import Any

from reward_models.equivalence.expressions import Expression

type Value = Any
"""A Fraction, or one of mpmath's real or complex numbers."""
type Point = Callable[[str], Fraction]
"""Gives each variable its value."""

_RANGES = ((0.1, 0.9), (1.1, 2.9), (3, 9), (0.1, 0.9), (-3, -0.1), (-5, 5), (-1, 1), (11, 29), (-120, -60), (60, 120))
SAMPLE_POINTS = len(_RANGES)
_AGREEMENTS_NEEDED = 2
_STEPPED = {"floor", "ceiling", "factorial", "binomial"}
_PIECEWISE = {"abs", "min", "max", "floor", "ceiling"}
_REAL_VARIABLES = ("x", "y", "z", "t", r"\theta")

_FIRST_PRECISION, _MAX_PRECISION, _GUARD_BITS = 320, 10_000, 100
_MAX_EXACT_BITS = 120_000
_MAX_WORK = 300_000
"""The most work that one comparison may take, in units of about a microsecond."""

_threads = threading.local()


class TooCostly(Exception):
    """The comparison would take more work or precision than a reply is allowed."""


@lru_cache(maxsize=65_536)
def same_value(given: Expression, gold: Expression) -> bool:
    """Returns whether the formulas agree at the sample points, and raises TooCostly if it cannot tell.

    A point at which either is undefined or not real is skipped.
    """
    nodes = [*given.walk(), *gold.walk()]
    has_variables = any(node.kind == "symbol" for node in nodes)
    is_complex = not has_variables or any(node.text == "i" for node in nodes)
    evaluator, agreements, costly = _Evaluator(), 0, False
    for point in _points(nodes) if has_variables else [sample_point(0)]:
        try:
            equal, given_is_real, gold_is_real = evaluator.compare(given, gold, point)
        except ArithmeticError:
            continue
        except TooCostly:
            if evaluator.work > _MAX_WORK:
                raise
            costly = True
            continue
        # If the gold answer is ln|x|, then ln x is wrong at the points where it is not real.
        if not equal and (is_complex or (gold_is_real and (given_is_real or "abs" in gold.kinds))):
            return False
        agreements += equal
    if agreements >= (_AGREEMENTS_NEEDED if has_variables else 1):
        return True
    if costly:
        raise TooCostly
    return False


def real_value(expression: Expression, point: Point | None = None) -> Fraction | None:
    """Returns the value at `point`, or at the first sample point, to about 90 digits.

    Returns None if the value is undefined, complex or too costly to compute.
    """
    evaluator = _Evaluator()
    try:
        value = evaluator.evaluate(expression, point or sample_point(0))
    except (ArithmeticError, TooCostly):
        return None
    if isinstance(value, Fraction):
        return value
    if not evaluator.is_real(value) or evaluator.span > _MAX_EXACT_BITS:
        return None
    mantissa, exponent = value.real.man_exp
    return (-1 if value.real < 0 else 1) * int(mantissa) * Fraction(2) ** int(exponent)


def sample_point(index: int) -> Point:
    """Returns the sample point with this index. It gives a variable the same value on every call."""
    return lambda name: _drawn(name, index)


@lru_cache(maxsize=4096)
def _drawn(name: str, index: int) -> Fraction:
    return Fraction(random.Random(f"{name} {index}").uniform(*_RANGES[index % SAMPLE_POINTS]))


def _points(nodes: list[Expression]) -> Iterator[Point]:
    kinds = {node.kind for node in nodes}
    alternates = any(node.kind == "power" and node.operands[0].kind == "negative" for node in nodes)
    counts = alternates or bool(kinds & _STEPPED)  # then n and k stand for whole numbers
    if not counts:
        yield from map(sample_point, range(SAMPLE_POINTS))
    if not counts and not kinds & _PIECEWISE:
        return
    # A floor or an absolute value changes its course near the numbers that it is written with.
    written = sorted({int(Fraction(node.text)) for node in nodes if node.kind == "number"})[-4:]
    centres = [*range(1, 25), *(size + step for size in written if size > 20 for step in range(-9, 10))]
    for index, centre in enumerate(centres):
        yield _point_near(centre, index, counts)


def _point_near(centre: int, index: int, counts: bool) -> Point:
    first: list[str] = []

    def value_of(name: str) -> Fraction:
        first.append(name)
        draw = random.Random(f"{name} {index}")
        whole = Fraction(centre if name == first[0] else draw.randint(1, centre + 3))
        if counts and (name not in _REAL_VARIABLES or index % 3 == 0):
            return whole
        return draw.choice((-1, 1)) * (whole - _drawn(name, index * SAMPLE_POINTS))

    return cache(value_of)


class _Evaluator:
    """Evaluates formulas within one budget of work, and raises ArithmeticError where a formula is undefined."""

    def __init__(self) -> None:
        self.work = 0.0
        self.span = 0
        """The most binary digits by which any value so far lay above or below 1."""
        self._precision = _FIRST_PRECISION
        self._point = sample_point(0)

    @property
    def _math(self) -> Any:
        """This thread's mpmath context. Each thread needs its own, because the context holds the precision."""
        if not hasattr(_threads, "context"):
            import mpmath

            _threads.context = mpmath.MPContext()
        if _threads.context.prec != self._precision:
            _threads.context.prec = self._precision
        return _threads.context

    def compare(self, given: Expression, gold: Expression, point: Point) -> tuple[bool, bool, bool]:
        """Returns whether the two are equal at this point, and whether each is real there."""
        self.span, self._precision = 0, _FIRST_PRECISION
        one, other = self.evaluate(given, point), self.evaluate(gold, point)
        if isinstance(one, Fraction) and isinstance(other, Fraction):
            return one == other, True, True
        span, needed = self.span, 3 * self.span + 2 * _GUARD_BITS
        equal = self._within_rounding(one, other, span)
        if equal and needed > _MAX_PRECISION:
            raise TooCostly
        if equal and needed > self._precision:
            self._precision = needed
            equal = self._within_rounding(self.evaluate(given, point), self.evaluate(gold, point), span)
        return equal, self.is_real(one), self.is_real(other)

    def _within_rounding(self, one: Value, other: Value, span: int) -> bool:
        gap = self._math.mag(self._inexact(one) - self._inexact(other))
        if span > _MAX_PRECISION // 4 and gap > max(self._magnitude(one), self._magnitude(other)) - 20:
            return False  # no precision within reach could make up for so large a gap
        return bool(gap <= span + _GUARD_BITS - self._precision)

    def is_real(self, value: Value) -> bool:
        return not value.imag or self._math.mag(value.imag) < self._math.mag(value) - self._precision // 2

    def evaluate(self, expression: Expression, point: Point) -> Value:
        self._point = point
        return self._value(expression)

    def _value(self, expression: Expression) -> Value:
        value = self._apply(expression, [self._value(operand) for operand in expression.operands])
        if not isinstance(value, Fraction) and not self._math.isfinite(value):
            raise ArithmeticError
        self.span = max(self.span, abs(self._magnitude(value)))
        return value

    def _apply(self, expression: Expression, operands: list[Value]) -> Value:
        match expression.kind, operands:
            case "number", _:
                return Fraction(expression.text)
            case "symbol", _:
                return self._point(expression.text)
            case "constant", _:
                return +{r"\pi": self._math.pi, "e": self._math.e, "i": self._math.j}[expression.text]
            case "sum" | "product", _:
                combine = operator.add if expression.kind == "sum" else operator.mul
                return reduce(lambda one, other: self._combine(combine, one, other), operands)
            case "negative", [value]:
                return -value
            case "reciprocal", [value]:
                return 1 / value
            case "abs", [value]:
                return abs(value)
            case "degrees", [value]:
                return self._inexact(value) * self._math.pi / 180
            case "power", [base, exponent]:
                return self._power(base, exponent)
            case "root", [value, degree]:
                return self._power(value, 1 / degree)
            case "log", [value, base]:
                return self._call("ln", value) / self._call("ln", base)
            case "floor" | "ceiling", [value]:
                return self._floor(value) if expression.kind == "floor" else -self._floor(-value)
            case "min" | "max", _:
                return (min if expression.kind == "min" else max)(operands, key=self._real)
            case "factorial" | "binomial", _:
                return self._count(*operands)
            case "call", _:  # any fixed function will do for an unknown one, if it has no symmetry
                terms = (self._inexact(v) * self._inexact(_drawn(expression.text, i)) for i, v in enumerate(operands))
                return self._call("atan", sum(terms) + self._math.euler) + 2
        return self._call(expression.kind.replace("arc", "a"), *operands)

    def _spend(self, work: float) -> None:
        self.work += work
        if self.work > _MAX_WORK:
            raise TooCostly

    def _magnitude(self, value: Value) -> int:
        if isinstance(value, Fraction):
            return value.numerator.bit_length() - value.denominator.bit_length()
        return int(self._math.mag(value)) if value else 0

    def _inexact(self, value: Value) -> Value:
        return self._math.mpf(value.numerator) / value.denominator if isinstance(value, Fraction) else value

    def _real(self, value: Value) -> Value:
        if not self.is_real(value):
            raise ArithmeticError
        return self._inexact(value).real

    def _combine(self, combine: Callable[[Value, Value], Value], one: Value, other: Value) -> Value:
        if isinstance(one, Fraction) and isinstance(other, Fraction):
            self._spend(2 + ((_bits(one) + _bits(other)) / 1000) ** 2 / 2)
            return combine(one, other)
        self._spend(5 + (self._precision / 1000) ** 2)
        return combine(self._inexact(one), self._inexact(other))

    def _call(self, name: str, *arguments: Value) -> Value:
        self._spend(50 + 60 * (self._precision / 1000) ** 2)
        # Sines, like exponentials, take time and memory in proportion to their argument's size.
        if name not in ("ln", "power") and self._magnitude(arguments[0]) > 60:
            raise TooCostly
        return getattr(self._math, name)(*map(self._inexact, arguments))

    def _power(self, base: Value, exponent: Value) -> Value:
        if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
            bits = 0 if abs(base) in (0, 1) else _bits(base) * abs(exponent.numerator)
            if bits <= _MAX_EXACT_BITS:
                self._spend(2 + (bits / 1000) ** 2 / 10)
                return base**exponent
        if self._magnitude(exponent) > 60 or abs(self._magnitude(base)) > 2**60:
            raise TooCostly
        if isinstance(exponent, Fraction) and exponent.denominator % 2 and self.is_real(base) and base.real < 0:
            return (-1) ** (exponent.numerator % 2) * self._call("power", -base, exponent)  # the real cube root
        return self._call("power", base, exponent)

    def _floor(self, value: Value) -> Fraction:
        if isinstance(value, Fraction):
            return Fraction(math.floor(value))
        if self._magnitude(value) > self._precision // 3:
            raise TooCostly
        # A value that should be whole may have been rounded to just below it.
        return Fraction(int(self._math.floor(self._real(value) + self._math.ldexp(1, -self._precision // 2))))

    def _count(self, *arguments: Value) -> Fraction:
        """Returns the factorial of one argument, or the binomial coefficient of two."""
        if not all(isinstance(each, Fraction) and each.denominator == 1 and each >= 0 for each in arguments):
            raise ArithmeticError
        total, *chosen = map(int, arguments)
        bits = (min(chosen[0], max(0, total - chosen[0])) if chosen else total) * total.bit_length()
        if bits > _MAX_EXACT_BITS:
            raise TooCostly
        self._spend(2 + (bits / 1000) ** 2)
        return Fraction(math.comb(total, *chosen) if chosen else math.factorial(total))


def _bits(value: Fraction) -> int:
    return value.numerator.bit_length() + value.denominator.bit_length()
