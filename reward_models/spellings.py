"""Whether two answers of one reply, or of one problem's replies, say the same. No gold answer is involved."""

import re
from fractions import Fraction

from reward_models.equivalence.scalars import constant_value, is_rounding_of
from reward_models.notation import APPROXIMATELY, compact, tidy
from reward_models.quantities import as_number, same_number


def same_value(first: str, second: str) -> bool:
    """Returns True for equal numbers in any spelling, and for texts that differ only in markup."""
    first, second = _last_side(first), _last_side(second)
    one, other = as_number(first), as_number(second)
    return same_number(one, other) if one and other else compact(first) == compact(second)


def value_keys(answer: str) -> list[str | Fraction]:
    """Returns keys for an index of answers: any two answers with the `same_value` share a key.

    One key would not do, because 50% is the same as both 50 and 0.5, which differ.
    """
    text = _last_side(answer)
    if (number := as_number(text)) is None:
        return [compact(text)]
    return [compact(text), number.value, *([number.value / 100] if number.is_percentage else [])]


def restates(first: str, second: str) -> bool:
    """Returns whether one is the other's value, perhaps as a rounded decimal."""
    first, second = tidy(first), tidy(second)
    if same_value(first, second) or (constant_value(first) or 0) == constant_value(second) != 0:
        return True
    # Two decimals may be two guesses, unless one has fewer places.
    places = [number.decimals if (number := as_number(text)) else 0 for text in (first, second)]
    return places[0] != places[1] and (is_rounding_of(first, second) or is_rounding_of(second, first))


def _last_side(answer: str) -> str:
    return re.split(f"[={APPROXIMATELY}]", tidy(answer))[-1].strip()
