r"""Chains of equalities, such as `x = 48 - 16 = 32` or `\frac{1}{3} \approx 0.33`. Every side must be accounted for."""

import re
from collections.abc import Callable
from fractions import Fraction

from reward_models.equivalence.expressions import parse
from reward_models.equivalence.forms import written_form
from reward_models.equivalence.members import Member
from reward_models.equivalence.scalars import constant_value, formula_of, is_rounding_of
from reward_models.equivalence.task import Task
from reward_models.equivalence.values import same_value
from reward_models.notation import compact, unmarked
from reward_models.quantities import as_number, same_number


def same_chain(given: Member, gold: Member, task: Task, same: Callable[[str, str], bool]) -> bool:
    """Whether the answer states the gold member's value, and nothing that contradicts it. `same` compares values."""
    if len(gold.sides) == 1:
        *working, last = given.sides
        results = [last, *(side for side in working if _agree(side, last))]
        if not any(same(result, gold.sides[0]) for result in results):
            return False
        return all(side in results or _may_lead_to(side, given, gold, task) for side in working)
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


def _form(side: str) -> object:
    return written_form(formula) if (formula := parse(side)) else compact(side)


def _agree(side: str, last: str) -> bool:
    """Whether a later side has this side's value, perhaps rounded."""
    if compact(side) == compact(last) or is_rounding_of(last, side):
        return True
    if (number := as_number(side)) and (other_number := as_number(last)):
        return same_number(number, other_number)
    if (value := constant_value(side)) is not None and value == constant_value(last):
        return True
    one, other = formula_of(side), formula_of(last)
    return bool(one and other and same_value(one[0], other[0]))


def _may_lead_to(side: str, given: Member, gold: Member, task: Task) -> bool:
    """For a side with another value than the last: whether it is a step toward it, and not a second claim."""
    last = given.sides[-1]
    value, result = constant_value(side), constant_value(last)
    if value is not None and result is not None:
        one, other = as_number(side), as_number(last)
        is_rounded = value.denominator != 1 and result.denominator == 1 and abs(value - result) < 1
        if one and other:
            converts = one.description.units != other.description.units  # 90 minutes = 1.5 hours
            return converts or (is_rounded and abs(value - result) <= Fraction(1, 2))
        return is_rounded or result in (100 * value, value / 100) or side != given.sides[-2] or _has_words(side)
    if given.name or given.label.words or task.states(side):
        return not task.states(f"{side}={last}")  # else it is the question's equation, and not its solution
    formula = parse(side)
    if formula is None:  # notation such as an integral, or words
        return not gold.name and bool(re.search("[a-zA-Z]", side)) and not re.search(r"[-+] ?\d+$", side)
    # a + b = 7 states a quantity, while 2x = 10 and x + y - 7 = 0 are equations.
    has_constant_term = formula.kind == "sum" and not all(term.variables for term in formula.operands)
    is_quantity = len(given.sides) > 2 or (len(formula.variables) > 1 and not has_constant_term and result != 0)
    return is_quantity and result is not None and not gold.name and not task.states(f"{side}={last}")


def _has_words(side: str) -> bool:
    return bool(re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2}|%", unmarked(side)))
