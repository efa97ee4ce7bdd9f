"""Comparing a whole answer with the gold answer, from the outside in: choice, region, list, member, value."""

import re
from collections.abc import Sequence

from reward_models.equivalence import arrays
from reward_models.equivalence.chains import same_chain
from reward_models.equivalence.choices import same_choice
from reward_models.equivalence.expressions import parse, variables_in
from reward_models.equivalence.lists import in_any_order, same_list
from reward_models.equivalence.members import Member, members_of, tuple_items, without_domain
from reward_models.equivalence.regions import INEQUALITY, as_region, same_region
from reward_models.equivalence.relations import as_relation, same_relation
from reward_models.equivalence.renaming import renamings
from reward_models.equivalence.scalars import formula_of, same_scalar
from reward_models.equivalence.task import Task, task_of
from reward_models.equivalence.values import TooCostly, same_value
from reward_models.notation import compact, inside, tidy, unwrapped
from reward_models.quantities import as_number

TOO_COSTLY = "too costly to compare"
_MAX_COMPARISONS = 2000
_MAX_DEPTH = 10
_SPOKEN_AND = re.compile(r"(?:(?<=[a-z]{3})|(?<=[a-z]{3}\})) and (?=\d+ ?(?:\\text\{)?[a-z]{3})")
"""The "and" inside one quantity, as in "2 hours and 15 minutes"."""


def mismatch(parts: Sequence[str], gold: str, question: str = "") -> str | None:
    """Returns the reason why the answer is wrong, or None if it is right.

    An answer in several `parts`, such as two boxes, is right if they form the gold list or each equals the gold answer.
    """
    comparison, gold = _Comparison(task_of(question)), tidy(gold)
    answers = list(dict.fromkeys(map(tidy, parts)))
    # Tidying drops currency signs, but $5 is not 5 cents.
    if re.search(r"\bcents?\b", gold) and any(re.fullmatch(r"\\?\$ ?[\d.,]+", part) for part in parts):
        return "another number"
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
    if len(given) != 1:
        return "another value"
    found, wanted = unwrapped(given[0].sides[-1]), expected[0].sides[-1]
    if (number := as_number(found)) and (gold_number := as_number(wanted)) and number.value != gold_number.value:
        return "another number"
    one, other = parse(found), parse(wanted)
    return "not worked out" if one and other and one != other and same_value(one, other) else "another value"


class _Comparison:
    """Compares one answer with its gold answer, and raises TooCostly if it has too many or too deeply nested values."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._count = self._depth = 0

    def same_answer(self, given: str, gold: str) -> bool:
        if as_number(given) and as_number(gold) and "," not in given:
            return same_scalar(given, gold, self._task)
        if compact(_SPOKEN_AND.sub(" ", given)) == compact(_SPOKEN_AND.sub(" ", gold)):
            return True
        if self._task.asks_to_rewrite(given) and not self._task.states(gold) and not parse(given):
            return False  # forms.py decides this for a formula
        choice = same_choice(given, gold, self._task.options, self._same_up_to_renaming)
        return self._same_up_to_renaming(given, gold) if choice is None else choice

    def _same_up_to_renaming(self, given: str, gold: str) -> bool:
        (given, domain), (gold, gold_domain) = without_domain(given), without_domain(gold)
        # One side may leave out "k is an integer", unless that clause restricts an interval to its integers.
        if domain != gold_domain and ((domain and gold_domain) or _restricts_a_region(gold, domain | gold_domain)):
            return False
        return self._same(given, gold) or any(self._same(each, gold) for each in renamings(given, gold, self._task))

    def _same(self, given: str, gold: str) -> bool:
        given, gold = unwrapped(given), unwrapped(gold)
        if compact(given) == compact(gold):
            return True
        if (as_regions := same_region(given, gold, self._same_value)) is not None:
            return as_regions
        return same_list(members_of(given), members_of(gold), self._task, self._same_member, ordered=";" in gold)

    def _same_member(self, given: Member, gold: Member) -> bool:
        if (given.label.words or gold.label.words) and not given.words.fits(gold.words):
            return False
        names_agree = _names_agree(compact(given.name), compact(gold.name))
        # 2x - y = -3 is the line y = 2x + 3. But 2x = 10 is no answer where x = 5 is asked for.
        is_curve = gold.name and _has_variables(gold) and (_is_relation(given) or not names_agree)
        if is_curve or _is_relation(gold):
            one, other = as_relation(given.statement), as_relation(gold.statement)
            if one and other and (gold.name or not as_region(gold.statement)):  # x > 2 must be solved as well
                return same_relation(one, other, self._task)
            if re.search(INEQUALITY, gold.statement):
                return self._same_value(given.statement, gold.statement)
            return compact(given.statement) == compact(gold.statement)
        return names_agree and same_chain(given, gold, self._task, self._same_value)

    def _same_value(self, given: str, gold: str) -> bool:
        """Compares one value, which may be a matrix, a tuple, a set, a region, a ratio or a scalar."""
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
        if matrices := arrays.as_matrices(given, gold):
            rows, gold_rows = matrices
            return len(rows) == len(gold_rows) and all(map(self._same_items, rows, gold_rows))
        if (items := tuple_items(given)) and (gold_items := tuple_items(gold)):
            return self._same_items(items, gold_items)
        if (as_regions := same_region(given, gold, self._same_value)) is not None:
            return as_regions
        content, gold_content = (inside(text, (r"\{",), (r"\}",)) for text in (given, gold))
        if content and gold_content:
            return in_any_order(members_of(content), members_of(gold_content), self._same_member)
        if ratios := arrays.as_ratios(given, gold):
            return self._same_items(*ratios)
        return same_scalar(given, gold, self._task)

    def _same_items(self, given: list[str], gold: list[str]) -> bool:
        return len(given) == len(gold) and all(map(self._same_value, given, gold))


def _restricts_a_region(answer: str, domain: frozenset[str]) -> bool:
    region = as_region(answer) if domain != {"R"} and re.search(rf"{INEQUALITY}|,", answer) else None
    return bool(region and not any(map(variables_in, region.bounds)))


def _names_agree(given: str, gold: str) -> bool:
    """Returns whether two names can mean the same variable.

    A name may be left out or shortened, as k is for k_{max}, and y may stand for f(x).
    """
    short, long = sorted((given, gold), key=len)
    if not short or set(short.split("=")) <= set(long.split("=")):
        return True
    return bool(re.fullmatch(rf"{re.escape(short)}(?:_.+|\([a-z]\))" + (r"|[a-zA-Z]\(x\)" * (short == "y")), long))


def _has_variables(member: Member) -> bool:
    formula = None if as_number(member.sides[-1]) else formula_of(member.sides[-1])
    return bool(formula and formula[0].variables)


def _is_relation(member: Member) -> bool:
    """Returns whether the member is an inequality, or an equation that is not solved for a name."""
    if re.search(INEQUALITY, member.sides[0]):
        return True
    return not member.name and len(member.sides) == 2 and as_relation(member.statement) is not None
