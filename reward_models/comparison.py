"""Whether a written answer equals the gold answer. Cheap, exact rules come first; math-verify gets the rest."""

import re
from collections.abc import Sequence

from reward_models.estimate import clearly_differ
from reward_models.notation import Number, as_number, as_words, compact, has_qualifier, split_list, tidy
from reward_models.symbolic import symbolically_equal

TOO_COSTLY = "too costly to compare"

_NAME = re.compile(r"\\?[A-Za-z]+(?:_\{?\w+\}?)?")
_UNWORKED = re.compile(r"[-(\s]*[\d.,]+(?:[)\s]*(?:[-+*x/]|\\times|\\cdot|\\div)[-(\s]*[\d.,]+)+[)\s]*")
_SEVERAL = re.compile(r"\\(?:pm|mp|cup)|\\\{")
_RELATION = re.compile(r"[<>]|\\(?:[lg]eq?|neq?|in)(?![a-z])|!=")


def mismatch(parts: Sequence[str], gold: str, question: str = "") -> str | None:
    """Why the answer is not the gold, or None if it is. Several parts must be the gold's list, or each equal it."""
    gold = tidy(gold)
    answer = ", ".join(tidy(part) for part in parts)
    if compact(answer) == compact(gold) and as_number(answer) == as_number(gold):
        return None
    members = [member for part in parts for member in split_list(tidy(part))]
    if len(split_list(gold)) > 1 or (len(members) > 1 and _SEVERAL.search(gold)):
        if len(members) == 1 and answer.startswith(("(", "[")):
            return "another value"  # math-verify would take a point or an interval for a list
        return _symbolic(", ".join(members), ", ".join(split_list(gold)))
    objection = next(filter(None, (_one(member, gold, question) for member in dict.fromkeys(members))), None)
    return "several candidates" if objection and len(set(members)) > 1 else objection if members else "empty answer"


def same_value(first: str, second: str) -> bool:
    """By the cheap rules alone."""
    first, second = (tidy(text).rpartition("=")[2].strip() for text in (first, second))
    one, other = as_number(first), as_number(second)
    return _same_number(one, other) if one and other else compact(first) == compact(second)


def _one(answer: str, gold: str, question: str) -> str | None:
    name, _, value = gold.partition("=")
    if value and "=" not in answer and _NAME.fullmatch(name.strip()):
        gold = value.strip()
    if "=" in answer and "=" not in gold and not _RELATION.search(answer):
        *earlier, answer = (side.strip() for side in answer.split("="))
        if _contradicts([*earlier, answer]):
            return "several candidates"
    expected, given = as_number(gold), as_number(answer)
    if expected and given and _same_number(given, expected) and given.value.denominator != 1:
        return None
    if compact(answer) == compact(gold) and expected == given:
        return None
    # A comparison by value would do the model's work for it.
    is_expression = re.search(r"\d\s*[-+*/^!]|\\[a-z]+\{|[a-z)]\s*[-+*/^(]", answer)
    if (is_expression and compact(answer) in compact(tidy(question))) or (
        expected and not given and _UNWORKED.fullmatch(answer)
    ):
        return "not worked out"
    if expected and given:
        return None if _same_number(given, expected) else "another number"
    words = as_words(gold), as_words(answer)
    if words[0] and words[0] == words[1]:
        return None
    if not answer or answer == "?" or (any(words) and (all(words) or expected or given or len(words[0] or "") > 1)):
        return "another answer"
    return "another value" if clearly_differ(gold, answer) else _symbolic(answer, gold)


def _symbolic(answer: str, gold: str) -> str | None:
    if has_qualifier(answer):
        return "another value"
    equal = symbolically_equal(gold.replace("%", r"\%"), answer.replace("%", r"\%"))
    return TOO_COSTLY if equal is None else None if equal else "another value"


def _contradicts(sides: list[str]) -> bool:
    """Whether a chain such as 10 = 11 = 12 offers plain numbers that are not even near each other."""
    numbers = [number for side in sides if (number := as_number(side))]
    last = numbers[-1] if numbers else None
    return any(
        last and number.unit == last.unit and number.value != last.value and not _rounds_to(number, last)
        for number in numbers
    )


def _rounds_to(exact: Number, rounded: Number) -> bool:
    return exact.value.denominator != 1 and abs(exact.value - rounded.value) <= abs(exact.value) / 100


def _same_number(given: Number, expected: Number) -> bool:
    if given.unit and expected.unit:
        return given == expected
    if (given.unit or "").startswith("base"):
        return False
    if "%" in (given.unit, expected.unit):
        percentage, bare = (given, expected) if given.unit else (expected, given)
        # The sign is often left off, but 0.35% is not the share 0.35.
        return percentage.value == 100 * bare.value or (
            percentage.value == bare.value and (bare is given or abs(bare.value) >= 1)
        )
    return given.value == expected.value
