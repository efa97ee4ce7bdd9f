"""Checks of answers that are numbers or polynomials."""

import re
from decimal import Decimal
from fractions import Fraction

from reward_models.gym.reading import Puzzle, Unreadable, integer, items, matched, number, rows

_DECIMAL = r"\d{1,40}(?:\.\d{1,40})?"
_COMPLEX = re.compile(rf"(?:(?P<real>-?{_DECIMAL})(?=[-+]|$))?(?:(?P<sign>[-+]?)(?P<size>{_DECIMAL})?(?P<i>[ij]))?")
_POWER = r"([a-zA-Z])(?:\^(\d{1,4}))?"
_TERM = re.compile(
    rf"(?P<sign>[-+]?)(?P<factor>{_DECIMAL}(?:/\d{{1,40}})?)?(?P<powers>(?:\*?{_POWER}){{0,26}})(?:/(?P<divisor>\d{{1,40}}))?"
)


def same_number(answer: str, puzzle: Puzzle) -> bool:
    return number(answer) == number(puzzle["answer"].strip("$"))


def same_count(unit: str, answer: str, puzzle: Puzzle) -> bool:
    """Whether the answer is the right number. `unit` is a pattern for what may follow the number."""
    return same_number(re.sub(rf" ?(?:{unit})$", "", answer), puzzle)


def solves_equation(answer: str, puzzle: Puzzle) -> bool:
    return same_number(re.sub(rf"^{re.escape(puzzle['variable'])} ?=", "", answer), puzzle)


def same_probability(answer: str, puzzle: Puzzle) -> bool:
    """Whether the answer is the right probability.

    The question names no precision, so four significant digits are enough.
    """
    exact = Fraction(puzzle["rational"]["numerator"], puzzle["rational"]["denominator"])
    return _is_rounding(answer, exact, _last_place(puzzle["answer"], 4))


def same_to_three_digits(answer: str, puzzle: Puzzle) -> bool:
    return _is_rounding(answer, number(puzzle["answer"]), _last_place(puzzle["answer"], 3))


def same_hexadecimal(answer: str, puzzle: Puzzle) -> bool:
    return int(matched(r"-?0x[0-9a-f]+", answer.lower())[0], 16) == int(puzzle["answer"], 16)


def same_numbers(answer: str, puzzle: Puzzle) -> bool:
    return _numbers(answer) == _numbers(puzzle["answer"])


def same_roots(answer: str, puzzle: Puzzle) -> bool:
    return sorted(_numbers(answer)) == sorted(_numbers(puzzle["answer"]))


def same_factors(answer: str, puzzle: Puzzle) -> bool:
    factors = re.split(r"[\N{MULTIPLICATION SIGN}x*]|\\times|\\cdot", answer)
    return sorted(integer(factor.strip()) for factor in factors) == sorted(puzzle["factors"])


def same_pooled_matrix(answer: str, puzzle: Puzzle) -> bool:
    given, exact = rows(answer), puzzle["solution"]
    return [len(row) for row in given] == [len(row) for row in exact] and all(
        _is_rounding(cell, Fraction(str(value)), Fraction(1, 100))
        for row, values in zip(given, exact, strict=True)
        for cell, value in zip(row, values, strict=True)
    )


def same_measure(answer: str, puzzle: Puzzle) -> bool:
    """Checks an angle, a radius or a point. The question asks for three decimals, but its own angles have two."""
    if "angle_ABC_degrees" not in puzzle:
        return same_numbers(answer, puzzle)
    angle = re.sub(r" ?(?:°|degrees|\^\\circ)$", "", answer)
    return _is_rounding(angle, Fraction(str(puzzle["angle_ABC_degrees"])), Fraction(1, 100))


def same_complex_number(answer: str, puzzle: Puzzle) -> bool:
    return _complex(answer) == _complex(puzzle["answer"])


def same_polynomial(answer: str, puzzle: Puzzle) -> bool:
    return _polynomial(answer) == _polynomial(puzzle["answer"])


def same_antiderivative(answer: str, puzzle: Puzzle) -> bool:
    given, own = (_polynomial(text) for text in (answer, puzzle["answer"]))
    constants = {(): Fraction(0), (("C", 1),): Fraction(0)}
    return given | constants == own | constants


def _numbers(text: str) -> list[Fraction]:
    return [number(item) for item in items(text)]


def _last_place(text: str, digits: int) -> Fraction:
    """Returns the place value of the number's last digit, when it is written to `digits` significant digits."""
    return Fraction(10) ** (Decimal(text).adjusted() + 1 - digits)


def _is_rounding(text: str, exact: Fraction, place: Fraction) -> bool:
    """Returns whether the text is `exact`, correctly rounded at this place or a later one.

    A tolerance would accept wrong digits.
    """
    value = number(text, reduced=False)
    if decimals := re.search(r"\.([0-9]+)(?:[eE](.+))?", text):
        steps = [min(place, Fraction(10) ** (int(decimals[2] or 0) - len(decimals[1])))]
    else:
        steps = [place / 10**extra for extra in range(20)]  # the zeros of 12300 may or may not be digits
    return value == exact or any(value % step == 0 and abs(value - exact) <= step / 2 for step in steps)


def _without_spaces(text: str) -> str:
    if re.search(r"[\d.] [\d.]", " ".join(text.split())):
        raise Unreadable  # two numbers must not become one
    return "".join(text.split())


def _complex(text: str) -> tuple[Fraction, Fraction]:
    parts = matched(_COMPLEX, _without_spaces(text))
    imaginary = number(parts["sign"] + (parts["size"] or "1")) if parts["i"] else Fraction(0)
    return number(parts["real"] or "0"), imaginary


def _polynomial(text: str) -> dict[tuple[tuple[str, int], ...], Fraction]:
    """Returns the coefficient of each product of variables.

    The text must be multiplied out, with like terms collected.
    """
    text = _without_spaces(text).replace("**", "^")
    text = re.sub(r"(?<=\^)\{(\d+)\}|(?<![^-+])\((\d+/\d+)\)", lambda match: match[1] or match[2], text)
    terms = {}
    for written in filter(None, re.split(r"(?=[-+])", text)):
        term = matched(_TERM, written)
        powers = [(name, int(power or 1)) for name, power in re.findall(_POWER, term["powers"])]
        key, divisor = tuple(sorted(powers)), int(term["divisor"] or 1)
        is_term = term["factor"] or term["powers"][:1].isalpha()
        if not is_term or not divisor or key in terms or len(dict(powers)) < len(powers):
            raise Unreadable
        terms[key] = number(term["sign"].strip("+") + (term["factor"] or "1")) / divisor
    return terms
