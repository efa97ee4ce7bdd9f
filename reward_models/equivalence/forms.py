"""Whether a formula with the right value is also worked out, as far as the gold answer is."""

from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from itertools import combinations
from math import gcd
from typing import Any

from reward_models.equivalence.expressions import Expression, node, number
from reward_models.equivalence.task import Task
from reward_models.equivalence.values import TooCostly, real_value, same_value

_ARITHMETIC = {"number", "symbol", "constant", "sum", "product", "negative", "reciprocal"}
_ALGEBRA = _ARITHMETIC | {"power", "root", "degrees"}
_ONE = number("1")
_I = Expression("constant", text="i")
_MAX_TERMS_COMPARED = 12


def is_worked_out(given: Expression, gold: Expression, task: Task) -> bool:
    """Returns whether an answer with the right value also has an allowed form. These forms are allowed:

    1. The gold answer's own form, in any order.
    2. Where the question does not state the value, name a form or say "simplify": any form with no arithmetic
       left to do.
    3. Where it does, so that rewriting is the task: a respelling of the gold answer. Unless the form is named, also
       one that is as simple as the gold answer, and simpler than what the question states.
    """
    if written_form(given) == written_form(gold):
        return True
    if pending_operations(given) > pending_operations(gold) or _is_roundabout(given, gold):
        return False
    stated = [each for each in task.formulas if written_form(each) != written_form(gold) and _equal(each, gold)]
    if not (stated or task.names_a_form or task.asks_to_simplify):
        return True
    if normal_form(given) == normal_form(gold):
        return all(normal_form(each) != normal_form(gold) for each in stated)
    return (
        not task.names_a_form
        and _is_as_simple(given, gold, stated)
        and all(_is_simpler(given, each) for each in stated)
    )


def _is_roundabout(given: Expression, gold: Expression) -> bool:
    r"""Returns whether the answer is far longer than an algebraic gold answer, or leaves a function to look up.

    `\sin 60^\circ` for `\sqrt{3}/2` is an example.
    """
    if not gold.kinds <= _ALGEBRA:
        return False
    if any(each.kind not in _ALGEBRA and not each.variables for each in given.walk()):
        return True
    return _count(given, "sum") > _count(gold, "sum") and _size(given) > 2 * _size(gold)


def _is_as_simple(given: Expression, gold: Expression, stated: list[Expression]) -> bool:
    # With nothing stated, the work was to find the formula, and another way to write it may be somewhat longer.
    fits = _size(given) <= _size(gold) * (1 if stated else 2) and given.kinds <= gold.kinds | _ARITHMETIC
    return fits and _radicands(given) <= _radicands(gold) and (_has_nested_sum(gold) or not _has_nested_sum(given))


def _count(expression: Expression, kind: str) -> int:
    return sum(each.kind == kind for each in expression.walk())


def _radicands(expression: Expression) -> set[Expression]:
    return {each.operands[0] for each in expression.walk() if each.kind == "root" and not each.variables}


def _has_nested_sum(expression: Expression) -> bool:
    return any(each.kind == "sum" and _count(each, "sum") > 1 for each in expression.walk())


def _equal(one: Expression, other: Expression) -> bool:
    with suppress(TooCostly):
        return same_value(one, other)
    return False


def _size(expression: Expression) -> int:
    return sum(not each.operands for each in expression.walk())


def _is_simpler(given: Expression, stated: Expression) -> bool:
    return _size(given) < _size(stated) or not stated.kinds <= given.kinds | _ALGEBRA


def _factors(expression: Expression, power: int = 1) -> tuple[int, list[tuple[Expression, int]]]:
    """Returns a product's sign and its factors, each with the power 1 if it multiplies or -1 if it divides."""
    if expression.kind not in ("product", "negative", "reciprocal"):
        return 1, [(expression, power)]
    sign = -1 if expression.kind == "negative" else 1
    factors: list[tuple[Expression, int]] = []
    operands = expression.operands
    if len(operands) > 1 and operands[0] in (_ONE, node("negative", _ONE)) and operands[1].kind == "reciprocal":
        sign, operands = sign if operands[0] == _ONE else -sign, operands[1:]  # the 1 of 1/x is not a factor
    for operand in operands:
        inner_sign, inner = _factors(operand, -power if expression.kind == "reciprocal" else power)
        sign, factors = sign * inner_sign, factors + inner
    return sign, factors


def _terms(expression: Expression) -> list[Expression]:
    is_sum = expression.kind == "sum"
    return [term for operand in expression.operands for term in _terms(operand)] if is_sum else [expression]


def _sorted(items: Any) -> tuple[Any, ...]:
    return tuple(sorted(items, key=repr))


@lru_cache(maxsize=65_536)
def written_form(expression: Expression) -> Any:
    """Returns a key that is equal for formulas that differ only in order, brackets or the place of a product's sign."""
    if expression.kind == "sum":
        return "sum", _sorted(map(written_form, _terms(expression)))
    sign, factors = _factors(expression)
    if (sign, factors) != (1, [(expression, 1)]):
        return "product", sign, _sorted((written_form(factor), power) for factor, power in factors)
    text = Fraction(expression.text) if expression.kind == "number" else expression.text
    return expression.kind, text, *map(written_form, expression.operands)


type _Term = tuple[tuple[Any, ...], Fraction]
"""A product's factors, each with its exponent, and its coefficient."""


@lru_cache(maxsize=65_536)
def normal_form(expression: Expression) -> tuple[_Term, ...]:
    r"""Returns a key like `written_form`, but one that also ignores how coefficients and powers are spelled.

    It is equal for `0.5x` and `x/2`, `\sqrt{x}` and `x^{1/2}`, `(a+b)/2` and `a/2+b/2`, and `1-x` and `-(x-1)`.
    """
    if expression.kind == "sum":
        return _sorted(term for operand in expression.operands for term in normal_form(operand))
    sign, factors = _factors(expression)
    coefficient = Fraction(sign)
    rest: list[Any] = []
    for factor, power in factors:
        if factor.kind == "number" and (Fraction(factor.text) or power > 0):
            coefficient *= Fraction(factor.text) ** power
            continue
        base, exponent = _base_and_exponent(factor)
        if base.kind == "sum":
            terms = normal_form(base)
            if terms[0][1] < 0 and exponent.denominator == 1:
                terms, coefficient = _scaled(terms, Fraction(-1)), -coefficient if exponent % 2 else coefficient
            rest.append((("sum", terms), exponent * power))
        else:
            rest.append(((base.kind, base.text, *map(normal_form, base.operands)), exponent * power))
    if len(rest) == 1 and rest[0][0][0] == "sum" and rest[0][1] == 1 and abs(coefficient.numerator) == 1:
        return _scaled(rest[0][0][1], coefficient)
    return ((_sorted(rest), coefficient),)


def _scaled(terms: tuple[_Term, ...], scale: Fraction) -> tuple[_Term, ...]:
    return _sorted((factors, coefficient * scale) for factors, coefficient in terms)


def _base_and_exponent(factor: Expression) -> tuple[Expression, Fraction]:
    if factor.kind in ("power", "root") and (exponent := _literal(factor.operands[1])):
        base, inner = _base_and_exponent(factor.operands[0])
        return base, inner * (exponent if factor.kind == "power" else 1 / exponent)
    return factor, Fraction(1)


def _literal(expression: Expression) -> Fraction | None:
    """Returns the value of a signed number or fraction, or None for anything else."""
    _, factors = _factors(expression)
    powers = sorted(power for factor, power in factors if factor.kind == "number")
    return real_value(expression) if len(powers) == len(factors) and powers in ([1], [-1], [-1, 1]) else None


@lru_cache(maxsize=65_536)
def pending_operations(expression: Expression) -> int:
    r"""Counts the arithmetic that is left to do, as in `(48-16)\pi`, `2x+3x`, `x \cdot x`, `\sqrt{4}y` or `y/1`."""
    if expression.kind == "sum":
        terms = _terms(expression)
        return _like_terms(terms) + sum(map(pending_operations, terms))
    _, factors = _factors(expression)
    if factors != [(expression, 1)]:
        return _like_factors(factors) + sum(pending_operations(factor) for factor, _ in factors)
    is_idle_power = expression.kind in ("power", "root") and expression.operands[1] == _ONE
    is_power_of_a_sum = expression.kind == "power" and not expression.variables and expression.operands[0].kind == "sum"
    comes_out_even = expression.operands and expression.kind != "degrees" and _is_rational(expression)
    return bool(is_idle_power or is_power_of_a_sum or comes_out_even) + sum(
        map(pending_operations, expression.operands)
    )


def _is_rational(expression: Expression) -> bool:
    """Returns whether the value is a simple fraction.

    Variables take values with huge denominators, so a formula that depends on them is not.
    """
    if expression.variables and expression.kinds & {"floor", "ceiling", "min", "max"}:
        return False
    value = real_value(expression)
    if value is None:
        return False
    if not expression.variables and expression.kinds <= (_ARITHMETIC - {"constant"}) | {"factorial", "binomial", "abs"}:
        return True
    simple = value.limit_denominator(10**9)
    return abs(value - simple) <= abs(value) / 10**60 and (abs(value) < 10**30 or not expression.variables)


def _like_terms(terms: list[Expression]) -> int:
    pairs = combinations(terms[:_MAX_TERMS_COMPARED], 2)
    alike = {second for first, second in pairs if _is_rational(node("product", first, node("reciprocal", second)))}
    return len(alike) + terms.count(number("0"))


def _like_factors(factors: list[tuple[Expression, int]]) -> int:
    tops, bottoms = (
        [Fraction(factor.text) for factor, power in factors if factor.kind == "number" and power == side]
        for side in (1, -1)
    )
    whole = [
        (int(top), int(bottom)) for top in tops for bottom in bottoms if top.denominator == bottom.denominator == 1
    ]
    cancels = any(gcd(*pair) > 1 for pair in whole)
    idle = sum(value in (0, 1) for value in tops + bottoms) if len(factors) > 1 else 0
    bases = [written_form(_base_and_exponent(factor)[0]) for factor, _ in factors if factor.variables]
    sums = [(factor, power) for factor, power in factors if factor.kind == "sum" and not factor.variables]
    divides_by_complex = any(power < 0 and _I in factor.walk() for factor, power in sums)
    repeats = sum(max(0, len(alike) - 1) for alike in (tops, bottoms, sums)) + len(bases) - len(set(bases))
    return repeats + cancels + idle + divides_by_complex
