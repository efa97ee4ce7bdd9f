r"""Chains of equalities, such as `x = 48 - 16 = 32` or `\frac{1}{3} \approx 0.33`. Every side must be accounted for."""

import re
from collections.abc import Callable
from fractions import Fraction
from itertools import pairwise

from reward_models.equivalence.expressions import parse
from reward_models.equivalence.forms import written_form
from reward_models.equivalence.members import Member
from reward_models.equivalence.scalars import constant_value, formula_of, is_rounding_of
from reward_models.equivalence.task import Task
from reward_models.equivalence.values import same_value
from reward_models.notation import compact, unmarked
from reward_models.quantities import as_number, same_number


def same_chain(given: Member, gold: Member, task: Task, same: Callable[[str, str], bool]) -> bool:
    """Returns whether the answer states the gold value and nothing that contradicts it. `same` compares two values."""
    if len(gold.sides) == 1:
        results = _results(given.sides)
        return any(same(result, gold.sides[0]) for result in results) and all(
            side in results or _may_lead_to(side, following, given, gold, task)
            for side, following in pairwise(given.sides)
        )
    if not all(any(_agree(other, side) or same(side, other) for other in gold.sides) for side in given.sides):
        return False
    if gold.name or gold.is_approximation:
        results = [*(side for side in gold.sides[:-1] if not task.states(side)), gold.sides[-1]]
        return any(same(side, result) for side in given.sides for result in results)
    # The gold answer is a true statement, such as \log_2 8 = 3. Another true one, such as 3 = 3, is no answer.
    if len(given.sides) == 1:
        return not task.mentions(r"\b(?:rewrite|equation|form)\b") and same(given.sides[0], gold.sides[-1])
    ends = [(given.sides[0], given.sides[-1]), (given.sides[-1], given.sides[0])]
    return any(_form(first) == _form(gold.sides[0]) and same(last, gold.sides[-1]) for first, last in ends)


def _results(sides: tuple[str, ...]) -> list[str]:
    """Returns the sides that state the final value.

    Only one value may round to the last side, or a chain of guesses would earn reward.
    """
    *working, last = sides
    exact = working[-1] if working and _agree(working[-1], last) else last
    return [last, *(side for side in working if _equal(side, exact))]


def _form(side: str) -> object:
    return written_form(formula) if (formula := parse(side)) else compact(side)


def _agree(side: str, later: str) -> bool:
    """Returns whether the later side has this side's value, perhaps rounded."""
    return _equal(side, later) or is_rounding_of(later, side)


def _equal(side: str, other_side: str) -> bool:
    if compact(side) == compact(other_side):
        return True
    if (number := as_number(side)) and (other_number := as_number(other_side)):
        return same_number(number, other_number)
    if (value := constant_value(side)) is not None and value == constant_value(other_side):
        return True
    one, other = formula_of(side), formula_of(other_side)
    return bool(one and other and same_value(one[0], other[0]))


def _may_lead_to(side: str, following: str, given: Member, gold: Member, task: Task) -> bool:
    """Returns whether a side whose value differs from the last side's is a step of working, and not a second claim."""
    value, next_value = constant_value(side), constant_value(following)
    if value is not None and next_value is not None:
        return _is_a_step(side, value, following, next_value)
    if task.states(f"{side}={given.sides[-1]}") or re.search(r"\bnot\b", side):
        return False  # the question's equation is not its solution
    if given.name or given.label.words or task.states(side):
        return True
    if gold.name:
        return False
    formula = parse(side)
    if formula is None:  # notation such as an integral, or words
        return bool(re.search("[a-zA-Z]", side)) and not re.search(r"[-+] ?\d+$", side)
    # a + b = 7 and |z| = 5 state a quantity, while 2x = 10 and x + y - 7 = 0 are equations.
    result = constant_value(given.sides[-1])
    has_constant_term = formula.kind == "sum" and not all(term.variables for term in formula.operands)
    combines_variables = len(formula.variables) > 1 and not has_constant_term and result != 0
    has_no_number = formula.kind != "negative" and not re.search(r"\d", side)
    return result is not None and (len(given.sides) > 2 or combines_variables or has_no_number)


def _is_a_step(side: str, value: Fraction, following: str, next_value: Fraction) -> bool:
    """Allows loose working, such as `2 + 3 = 5 * 2`, `4 * 50 = $2`, `10 / 3 = 4 buses` and `90 min = 1.5 hours`."""
    one, other = as_number(side), as_number(following)
    rounds = value.denominator != 1 and next_value.denominator == 1 and abs(value - next_value) < 1
    if one and other:
        units = one.description.units, other.description.units
        converts = all(units) and units[0] != units[1]
        return converts or value == next_value or (rounds and abs(value - next_value) <= Fraction(1, 2))
    runs_on = not other and constant_value(re.split(r"(?<=\d) ?[-+*/x\\]", following)[0]) == value
    has_words = bool(re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2}|%", unmarked(side)))
    return rounds or runs_on or has_words or _agree(side, following) or next_value in (100 * value, value / 100)
