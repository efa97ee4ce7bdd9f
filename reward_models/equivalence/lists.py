"""Matching the members of two lists one to one. Order matters only if nothing else tells the members apart."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from reward_models.equivalence.members import Member, tuple_items
from reward_models.equivalence.scalars import constant_value
from reward_models.equivalence.task import Task
from reward_models.notation import compact

type Members = Sequence[Member]
type Same = Callable[[Member, Member], bool]

_ROOTS = ("x", "z", "r", r"\lambda")


def same_list(given: Members, gold: Members, task: Task, same: Same, ordered: bool = False) -> bool:
    """Returns whether the members match one to one, where `same` compares two members.

    With `ordered`, values without names must come in the gold answer's order.
    """
    if task.question or not (_are_numbered(given) and _are_numbered(gold)):
        given, gold = _as_roots(given, task), _as_roots(gold, task)
    # (1, 2, 3) is the list 1, 2, 3. But a bare 2, 3 may be two roots, and (2, 3) an interval.
    if len(gold) == 1 < len(given) and (items := _coordinates(gold[0], beside=given)):
        gold, ordered = items, True
    elif len(given) == 1 < len(gold) and (items := _coordinates(given[0], beside=gold)):
        given, ordered = items, True
    if len(gold) == 1:  # the answer may say it again, as in "x = 5, so 5" or "a = b = 5"
        return bool(given) and all(same(member, gold[0]) for member in given)
    if len(given) == 1 and not given[0].key and _are_named(gold):  # one value for x = y = z
        return all(same(given[0], member) for member in gold)
    if len(given) != len(gold) or not gold:
        return False
    gold_is_labelled = _are_named(gold) or len({member.nouns for member in gold}) > 1
    if _are_named(given) and not gold_is_labelled:
        return any(all(map(same, order, gold)) for order in _orders(given, task))
    is_labelled = _are_named(given) or all(member.nouns for member in given)
    if (gold_is_labelled and not is_labelled) or ((ordered or task.asks_for_an_order) and not gold_is_labelled):
        return all(map(same, given, gold))
    return in_any_order(given, gold, same)


def in_any_order(given: Members, gold: Members, same: Same) -> bool:
    """Returns whether each member has a gold member of its own, with none left over."""
    if len(given) != len(gold):
        return False
    unmatched = list(gold)
    for member in given:
        twin = member if member in unmatched else next((each for each in unmatched if same(member, each)), None)
        if twin is None:
            return False
        unmatched.remove(twin)
    return True


def _are_named(members: Members) -> bool:
    """Returns whether there are several members, each with a different name or label."""
    return len({member.key for member in members} - {""}) == len(members) > 1


def _are_numbered(members: Members) -> bool:
    names = {compact(member.name) for member in members}
    return any(names == {f"{root}_{n + 1}" for n in range(len(members))} for root in _ROOTS) and len(members) > 1


def _as_roots(members: Members, task: Task) -> Members:
    """Drops the numbers from the names x_1 and x_2, which are arbitrary unless the question uses those names."""
    if not _are_numbered(members) or compact(members[0].name) in task.variables:
        return members
    return [replace(member, name=compact(member.name)[:-2]) for member in members]


def _coordinates(point: Member, beside: Members) -> Members | None:
    items = tuple_items(point.sides[0]) if len(point.sides) == 1 else None
    if not items or tuple_items(beside[0].sides[-1]) or not (len(items) > 2 or _are_named(beside)):
        return None
    return [Member((item,)) for item in items]


def _orders(named: Members, task: Task) -> list[Members]:
    """Returns the orders in which named values may match a gold list that has no names.

    They may match as written, sorted by name, or in the order in which the question mentions them.
    """
    by_name = sorted(named, key=lambda member: member.key)
    keys = [member.key for member in by_name]
    if keys == ["max", "min"]:
        largest, smallest = (constant_value(member.sides[-1]) for member in by_name)
        if largest is not None and smallest is not None:
            return [by_name, by_name[::-1]] if smallest <= largest else []
    if set(keys) <= set("xyz") or task.states(f"({','.join(keys)})"):
        return [by_name]
    if all(member.name for member in named):
        return [named, by_name]
    return [named, sorted(named, key=lambda member: task.question.lower().rfind(member.key))]
