"""Comparing a whole answer with the gold answer: as a choice, a region, or a list of members matched one to one."""

import re
from collections.abc import Sequence
from fractions import Fraction

from reward_models.equivalence import arrays
from reward_models.equivalence.choices import same_choice
from reward_models.equivalence.expressions import parse, renamed
from reward_models.equivalence.forms import written_form
from reward_models.equivalence.members import Member, members_of, tuple_items, without_domain
from reward_models.equivalence.regions import INEQUALITY, as_region, may_be_region, same_region
from reward_models.equivalence.relations import as_relation, same_relation
from reward_models.equivalence.renaming import renamings
from reward_models.equivalence.scalars import constant_value, formula_of, is_rounding_of, same_scalar
from reward_models.equivalence.task import Task, task_of
from reward_models.equivalence.values import TooCostly, same_value
from reward_models.notation import compact, inside, split_outside_brackets, tidy, unwrapped
from reward_models.quantities import Description, as_number

TOO_COSTLY = "too costly to compare"
_MAX_COMPARISONS = 5000
_MAX_DEPTH = 10


def mismatch(parts: Sequence[str], gold: str, question: str = "") -> str | None:
    """Why the answer is not the gold, or None if it is. Several parts must be the gold's list, or each equal it."""
    comparison, gold = _Comparison(task_of(question)), tidy(gold)
    answers = list(dict.fromkeys(map(tidy, parts)))
    try:
        if all(comparison.same_answer(answer, gold) for answer in answers):
            return None
        if len(answers) > 1 and comparison.same_answer(", ".join(answers), gold):
            return None
        return _reason(", ".join(answers), gold)
    except TooCostly:
        return TOO_COSTLY


def _reason(answer: str, gold: str) -> str:
    given, expected = members_of(answer), members_of(gold)
    if len(given) != len(expected):
        return "several candidates" if len(given) > len(expected) else "incomplete"
    found, wanted = unwrapped(given[0].sides[-1]), expected[0].sides[-1]
    if len(given) == 1 and as_number(found) and as_number(wanted) and constant_value(found) != constant_value(wanted):
        return "another number"
    one, other = parse(found), parse(wanted)
    is_unfinished = len(given) == 1 and found != wanted and one and other and same_value(one, other)
    return "not worked out" if is_unfinished else "another value"


class _Comparison:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._count = self._depth = 0

    def same_answer(self, given: str, gold: str) -> bool:
        if compact(given) == compact(gold):
            return True
        if as_number(given) and as_number(gold):
            return same_scalar(given, gold, self._task)
        choice = same_choice(given, gold, self._task.options, self._same_up_to_renaming)
        return self._same_up_to_renaming(given, gold) if choice is None else choice

    def _same_up_to_renaming(self, given: str, gold: str) -> bool:
        (given, domain), (gold, gold_domain) = without_domain(given), without_domain(gold)
        if domain and gold_domain and domain != gold_domain:
            return False
        return self._same(given, gold) or any(self._same(each, gold) for each in renamings(given, gold, self._task))

    def _same(self, given: str, gold: str) -> bool:
        given, gold = unwrapped(given), unwrapped(gold)
        if compact(given) == compact(gold):
            return True
        if may_be_region(given) or may_be_region(gold):
            region, expected = as_region(given), as_region(gold)
            if region and expected and same_region(region, expected, self._same_value):
                return True
            if region and expected and re.search(INEQUALITY, given + gold):
                return False
        return self._same_list(members_of(given), members_of(gold), ordered=";" in gold)

    def _same_list(self, given: Sequence[Member], gold: Sequence[Member], ordered: bool = False) -> bool:
        if len(gold) == 1 and len(given) > 1 and (items := tuple_items(gold[0].sides[-1])):
            # x = 2, y = 3 for the point (2, 3). A bare 2, 3 might be two roots, and (2, 3) an interval.
            if _are_told_apart(given) or (len(items) > 2 and not tuple_items(given[0].sides[-1])):
                by_name = sorted(given, key=lambda member: member.key)
                is_point = {member.key for member in given} <= set("xyz")
                orders = [by_name] if is_point else [given, by_name]
                return any(self._in_order(order, [Member((item,)) for item in items]) for order in orders)
        if len(given) == 1 and len(gold) > 1 and (items := tuple_items(given[0].sides[-1])):
            return (len(items) > 2 or _are_told_apart(gold)) and self._in_order([Member((i,)) for i in items], gold)
        if len(gold) == 1 and not _are_told_apart(given[:2] if len(given) > 1 else ()):
            return bool(given) and all(self._same_member(member, gold[0]) for member in given)
        if len(gold) == 1:  # a = b = 3
            return len({member.sides for member in given}) == 1 and not gold[0].key and self._same_member(given[0], gold[0])
        if _are_told_apart(given) and not _are_told_apart(gold) and not any(map(_nouns, gold)):
            return any(self._in_order(order, gold) for order in self._orders(given, gold))
        is_labelled = _are_told_apart(given) or all(map(_nouns, given))
        if not is_labelled and (ordered or self._task.asks_for_an_order or _are_told_apart(gold) or len(set(map(_nouns, gold))) > 1):
            return self._in_order(given, gold)
        return self._in_any_order(given, gold)

    def _orders(self, given: Sequence[Member], gold: Sequence[Member]) -> list[Sequence[Member]]:
        """The orders in which named values may stand for a bare list."""
        by_name = sorted(given, key=lambda member: member.key)
        if [member.key for member in by_name] == ["max", "min"]:
            largest, smallest = (constant_value(member.sides[-1]) for member in by_name)
            if largest is not None and smallest is not None:
                return [by_name, by_name[::-1]] if smallest <= largest else []
        return [given, by_name] if all(member.name for member in given) else [given]

    def _in_order(self, given: Sequence[Member], gold: Sequence[Member]) -> bool:
        return len(given) == len(gold) and all(map(self._same_member, given, gold))

    def _in_any_order(self, given: Sequence[Member], gold: Sequence[Member]) -> bool:
        unmatched = list(gold)
        for member in given if len(given) == len(gold) else ():
            twin = member if member in unmatched else next((g for g in unmatched if self._same_member(member, g)), None)
            if twin is None:
                return False
            unmatched.remove(twin)
        return bool(gold) and not unmatched

    def _same_member(self, given: Member, gold: Member) -> bool:
        said, expected = given.label | Description(words=_nouns(given)), gold.label | Description(words=_nouns(gold))
        if (given.label.words or gold.label.words) and not said.fits(expected):
            return False
        if _is_relation(gold) or (_is_relation(given) and _has_variables(gold)) or not _names_agree(given, gold):
            one, other = as_relation(_written(given)), as_relation(_written(gold))
            is_solved = gold.name and not _has_variables(gold)  # 2x = 10 is no answer where x = 5 is asked for
            if one and other:
                return not is_solved and same_relation(one, other, self._task)
            if _is_relation(gold) or not _names_agree(given, gold):
                return compact(_written(given)) == compact(_written(gold))
            if _is_relation(given):
                return False
        if len(gold.sides) > 1:
            return self._same_chain(given, gold)
        return any(self._same_value(side, gold.sides[0]) for side in self._results(given))

    def _results(self, given: Member) -> list[str]:
        """The sides that state the member's value. There are none if the sides contradict each other."""
        *earlier, last = given.sides
        if not earlier:
            return [last]
        if _is_relation(given) and (self._task.states(_written(given)) or re.search(r"[-+] ?\d+$", earlier[0])):
            return []  # an equation, not its solution
        if any(_contradicts(side, last, given.is_approximation, side is earlier[-1]) for side in earlier):
            return []
        return [last, *(side for side in earlier if _agree(side, last))]

    def _same_chain(self, given: Member, gold: Member) -> bool:
        r"""For a gold answer that states its value twice, as `\frac{50}{3} \approx 16.67` and `\log_2 8 = 3` do."""
        if not gold.name and not gold.is_approximation:
            if len(given.sides) > 1:
                forms = [[written_form(tree) if (tree := parse(side)) else compact(side) for side in m.sides] for m in (given, gold)]
                return forms[0] in (forms[1], forms[1][::-1]) or (
                    forms[0][0] == forms[1][0] and self._same_value(given.sides[-1], gold.sides[-1]) and bool(self._results(given))
                )
            if self._task.mentions(r"\b(?:rewrite|equation|form)\b"):
                return False  # the equation itself is the answer
            return self._same_value(given.sides[0], gold.sides[-1])
        results = [side for side in gold.sides[:-1] if not self._task.states(side)] + [gold.sides[-1]]
        is_accounted_for = all(any(_agree(other, side) for other in gold.sides) for side in given.sides[:-1])
        last_fits = len(given.sides) == 1 or any(_agree(other, given.sides[-1]) for other in gold.sides)
        return is_accounted_for and last_fits and any(self._same_value(side, result) for side in given.sides for result in results)

    def _same_value(self, given: str, gold: str) -> bool:
        """For one value, which may be a tuple, a set, a matrix, a ratio or a region."""
        self._count += 1
        self._depth += 1
        try:
            if self._count > _MAX_COMPARISONS or self._depth > _MAX_DEPTH:
                raise TooCostly
            given, gold = unwrapped(given), unwrapped(gold)
            return compact(given) == compact(gold) or self._same_structure(given, gold)
        finally:
            self._depth -= 1

    def _same_structure(self, given: str, gold: str) -> bool:
        rows, gold_rows = arrays.matrix_rows(given), arrays.matrix_rows(gold)
        if rows or gold_rows:
            rows = rows or arrays.bracketed_rows(given, like=gold_rows or [])
            gold_rows = gold_rows or arrays.bracketed_rows(gold, like=rows or [])
            return bool(rows and gold_rows and len(rows) == len(gold_rows) and all(map(self._same_items, rows, gold_rows)))
        items, gold_items = tuple_items(given), tuple_items(gold)
        if items and gold_items:
            return self._same_items(items, gold_items)
        sets = [inside(text, (r"\{",), (r"\}",)) for text in (given, gold)]
        if sets[0] and sets[1]:
            return self._in_any_order(members_of(sets[0]), members_of(sets[1]))
        if (may_be_region(given) or may_be_region(gold)) and (region := as_region(given)) and (other := as_region(gold)):
            return same_region(region, other, self._same_value)
        if ":" in given + gold and (terms := arrays.ratio_terms(given)) and (gold_terms := arrays.ratio_terms(gold)):
            return self._same_items(terms, gold_terms)
        return same_scalar(given, gold, self._task)

    def _same_items(self, given: list[str], gold: list[str]) -> bool:
        return len(given) == len(gold) and all(map(self._same_value, given, gold))


def _nouns(member: Member) -> frozenset[str]:
    number = as_number(member.sides[-1])
    return number.description.words if number else frozenset()


def _are_told_apart(members: Sequence[Member]) -> bool:
    """Whether each has a name or label of its own. The roots x_1 and x_2 are numbered at will, so they have not."""
    keys = {re.sub(r"_\d$", "", member.key) if member.name.startswith(("x", "z", "r", "\\")) else member.key for member in members}
    return len(keys - {""}) == len(members) > 1


def _names_agree(given: Member, gold: Member) -> bool:
    one, other = compact(given.name), compact(gold.name)
    if not one or not other or one == other:
        return True
    short, long = sorted((one, other), key=len)
    if re.fullmatch(r"[xzr]_\d|\\lambda_\d", short) and short[:-1] == long[:-1]:
        return True
    is_function = re.fullmatch(r"[a-zA-Z]\([a-z]\)", long) and short == "y"
    return bool(is_function or re.fullmatch(rf"{re.escape(short)}(?:_.+|\([a-z]\))", long))


def _written(member: Member) -> str:
    return " = ".join(filter(None, (member.name, *member.sides)))


def _has_variables(member: Member) -> bool:
    formula = None if as_number(member.sides[-1]) else formula_of(member.sides[-1])
    return bool(formula and formula[0].variables)


def _is_relation(member: Member) -> bool:
    """Whether it is an inequality, or an equation that is not solved for a name."""
    if re.search(INEQUALITY, member.sides[0]):
        return True
    is_arithmetic = len(member.sides) != 2 or constant_value(member.sides[0]) is not None and not _has_variables(member)
    return not member.name and not is_arithmetic and as_relation(_written(member)) is not None


def _agree(side: str, last: str) -> bool:
    """Whether the last side of a chain has this side's value, perhaps rounded."""
    if compact(side) == compact(last) or is_rounding_of(last, side):
        return True
    one, other = formula_of(side), formula_of(last)
    return bool(one and other and same_value(one[0], other[0]))


def _contradicts(side: str, last: str, is_approximation: bool, is_adjacent: bool) -> bool:
    """Whether a chain such as 10 = 11 = 12 offers a value that is not even near its end."""
    one, other = as_number(side), as_number(last)
    value, result = constant_value(side), constant_value(last)
    if value is None or result is None or _agree(side, last) or value == result:
        return False
    if one and other and one.description.units != other.description.units:
        return False  # 90 minutes = 1.5 hours
    if value.denominator != 1 and result.denominator == 1 and abs(value - result) < Fraction(1, 2):
        return False
    return bool(one and other)
