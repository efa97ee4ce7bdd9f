"""Equations and inequalities that are not solved for one variable, such as those of lines and curves."""

from collections.abc import Callable
from typing import NamedTuple

from reward_models.equivalence.expressions import Expression, node, number, parse
from reward_models.equivalence.forms import normal_form, pending_operations, written_form
from reward_models.equivalence.regions import INEQUALITY
from reward_models.equivalence.task import Task
from reward_models.equivalence.values import TooCostly, real_value, same_value
from reward_models.notation import split_outside_brackets

_MIRRORED = {">": "<", r"\ge": r"\le"}


class Relation(NamedTuple):
    """An equation or a chain of inequalities: its sides, and the signs between them."""

    signs: tuple[str, ...]
    """The signs between the sides, with > turned into <."""
    sides: tuple[Expression, ...]


def as_relation(tidied: str) -> Relation | None:
    """Returns the inequality or equation in the text, or None if there is none or it is true for all values."""
    pieces = split_outside_brackets(tidied, f"{INEQUALITY}|=")
    if set(pieces[1::2]) <= {*_MIRRORED, "="} and _MIRRORED.keys() & pieces:
        pieces = [_MIRRORED.get(piece, piece) for piece in reversed(pieces)]
    signs, sides = tuple(pieces[1::2]), tuple(filter(None, map(parse, pieces[::2])))
    if not signs or len(sides) <= len(signs):
        return None
    is_arithmetic = signs[0] == "=" and (not any(side.variables for side in sides) or same_value(*sides[:2]))
    return None if is_arithmetic else Relation(signs, sides)


def same_relation(given: Relation, gold: Relation, task: Task) -> bool:
    """Returns whether the answer is a constant multiple of the gold relation.

    If the question states the relation or names a form for it, the answer must also have the gold answer's form.
    """
    if _form(given, written_form) == _form(gold, written_form):
        return True
    if not _equivalent(given, gold) or _pending(given) > _pending(gold):
        return False
    stated = _stated(gold, task)
    if not stated and not task.names_a_form:
        return True
    forms = [_form(relation, normal_form) for relation in (given, *stated)]
    return forms[0] == _form(gold, normal_form) and forms[0] not in forms[1:]


def _stated(gold: Relation, task: Task) -> list[Relation]:
    try:
        return [each for each in map(as_relation, task.statements) if each and _equivalent(each, gold)]
    except TooCostly:
        return []


def _form(relation: Relation, form_of: Callable[[Expression], object]) -> object:
    forms = [repr(form_of(side)) for side in relation.sides]
    return relation.signs, sorted(forms) if set(relation.signs) <= {"=", r"\ne"} else forms


def _pending(relation: Relation) -> int:
    return sum(map(pending_operations, relation.sides))


def _equivalent(given: Relation, gold: Relation) -> bool:
    if given.signs != gold.signs:
        return False
    if len(gold.signs) > 1 or not all(any(side.variables for side in each.sides) for each in (given, gold)):
        return all(map(same_value, given.sides, gold.sides))
    one, other = (node("sum", left, node("negative", right)) for left, right in (given.sides, gold.sides))
    if same_value(one, number("0")) or same_value(other, number("0")):
        return False
    # The quotient is constant if it does not change when every variable is given another value.
    quotient = node("product", one, node("reciprocal", other))
    if not same_value(quotient, _with_other_variables(quotient)):
        return False
    return gold.signs[0] in ("=", r"\ne") or (real_value(quotient) or 0) > 0


def _with_other_variables(expression: Expression) -> Expression:
    if expression.kind == "symbol":
        return expression._replace(text=f"other {expression.text}")
    return expression._replace(operands=tuple(map(_with_other_variables, expression.operands)))
