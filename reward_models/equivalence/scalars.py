"""Comparing one value with another: numbers, words and formulas, each with its units."""

import re
from fractions import Fraction

from reward_models.equivalence.expressions import Expression, parse
from reward_models.equivalence.forms import is_worked_out, written_form
from reward_models.equivalence.task import Task
from reward_models.equivalence.values import real_value, same_value
from reward_models.notation import compact, is_word, unmarked, unwrapped
from reward_models.quantities import Description, Number, as_number, describe, same_number, starts_with_words

_SYNONYMS = {
    phrase: phrases[0]
    for phrases in (
        ("no solution", "no solutions", "no real solution", "no real solutions", "empty set", "none", r"\emptyset"),
        ("does not exist", "doesn't exist", "dne"),
        ("yes", "true"),
        ("no", "false"),
        ("converges", "convergent"),
        ("diverges", "divergent"),
        (r"\infty", r"+\infty", r"+ \infty", "infinite", "infinitely many", "infinitely many solutions"),
    )
    for phrase in phrases
} | {r"\{\}": "no solution"}
_PI = Expression("constant", text=r"\pi")
_KINDS_OF_A_PLAIN_ANGLE = {"number", "constant", "degrees", "product", "reciprocal", "negative"}


def same_scalar(given: str, gold: str, task: Task) -> bool:
    """Returns whether two numbers, phrases or formulas are equal, and the answer is worked out.

    Where the gold answer is a plain number, only a finished number can be right.
    """
    given, gold = unwrapped(given), unwrapped(gold)
    if compact(given) == compact(gold):
        return True
    expected = _gold_number(gold, task)
    if expected and (found := _given_number(given, expected, task)):
        is_equal = same_number(found, expected) or _rounds_to(found, expected, task)
        return is_equal and _is_finished(found, expected, task)
    if expected and "degree" not in expected.description.units:
        return False
    if (words := as_words(gold)) or as_words(given):
        return as_words(given) == words
    return _same_formula(given, gold, task)


def _gold_number(text: str, task: Task) -> Number | None:
    """Returns the gold answer as a number, or None if it is a formula.

    `5 m` may be 5 metres or 5 times m. In doubt it is a product, so that an answer without the letter earns nothing.
    """
    number = as_number(text)
    if number is None or not number.letter:
        return number
    letter = unmarked(number.letter)
    if task.has_variable(letter):
        return None
    unit = {"m": "met(?:er|re)", "g": "gram", "s": "second", "l": "lit(?:er|re)", "h": "hour"}.get(letter.lower())
    is_unit = letter != number.letter or task.mentions(rf"{unit or letter * 3}|\d\W?[kcm]?{letter}\b")
    return number if is_unit else None


def _given_number(text: str, gold: Number, task: Task) -> Number | None:
    """Returns the answer as a number, without a unit that the question asks to count in, such as millions."""
    unit = re.search(r"(?<=[\d ])(?:\\text\{)?(dozen|thousand|[mb]illion|%)\}?$", text)
    if unit and task.mentions("what percent" if unit[1] == "%" else rf"\b(?:in|many) {unit[1]}"):
        bare = as_number(text[: unit.start()].strip())
        if bare and bare.value == gold.value:
            return bare
    number = as_number(text)
    return None if number and len(number.letter) == 1 and task.has_variable(number.letter) else number


def as_words(tidied: str) -> str | None:
    """Returns a name or phrase in lower case, or None for mathematics.

    `mgh` is a product, while `BCA` is a name, because the order of its letters matters.
    """
    bare = re.sub(r"^(?:an?|the|there (?:is|are)) (?=\w\w)", "", unmarked(tidied).rstrip("."), flags=re.IGNORECASE)
    if bare.lower() in _SYNONYMS:
        return _SYNONYMS[bare.lower()]
    if not re.fullmatch(r"[A-Za-z][A-Za-z' -]*", bare):
        return None
    runs = re.findall("[A-Za-z]+", bare)
    is_name = len(runs) == 1 and len(bare) > 1 and bare.isupper()
    return " ".join(runs).lower() if is_name or any(map(is_word, runs)) else None


def _rounds_to(given: Number, gold: Number, task: Task) -> bool:
    """Returns whether the answer is a simple fraction that rounds to the gold answer, as 307/14 does to 21.93."""
    places = 10**gold.decimals
    value = given.value * (100 if gold.is_percentage and not given.is_percentage else 1)
    return (
        bool(given.terms)
        and gold.decimals >= 2
        and abs(gold.value) * places >= 100
        and value.denominator < places
        and gold.value.denominator >= 20  # otherwise the gold answer is exact, as 1.25 is
        and abs(value - gold.value) * places < Fraction(1, 2)
        and given.description.fits(gold.description)
        and (gold.is_percentage or not given.is_percentage)
        # In these cases the question asks for a decimal, or the gold answer may be the exact result of its numbers.
        and not (task.asks_for_rounding or task.mentions(r"\d\.\d") or set(given.terms) <= task.numbers)
    )


def _is_finished(given: Number, gold: Number, task: Task) -> bool:
    """Returns False for a division that is left undone, and for a number that was to be converted but is not."""
    if not task.question:
        return True
    is_a_count = gold.value.denominator == 1 and gold.value > 1 and not gold.is_percentage
    if is_a_count and given.is_percentage and given.value != gold.value and not task.mentions("%|percent"):
        return False  # 300% is no answer to "How many?"
    divides_stated_numbers = bool(given.terms) and set(map(abs, given.terms)) <= task.numbers
    if not given.is_reduced and gold.is_reduced:
        names_the_form = task.asks_to_simplify or task.mentions("scientific notation")
        if given.value.denominator == 1 or names_the_form or divides_stated_numbers:
            return False
    if (given.form, given.value) == (gold.form, gold.value):
        return True
    if gold.form == "scientific" and task.mentions("scientific notation"):
        return False
    if given.form == "scaled":
        return not task.mentions(r"dozen|hundred|thousand|illion") or not task.mentions(r"how many|write|convert")
    stated = filter(None, map(as_number, task.sides))
    states_the_value = any(
        same_number(each, gold) and (each.form, each.value) != (gold.form, gold.value) for each in stated
    )
    return not (task.is_a_conversion and (states_the_value or (divides_stated_numbers and gold.form == "decimal")))


def formula_of(text: str) -> tuple[Expression, Description] | None:
    r"""Returns the formula and the units of a text such as `2\sqrt{3} cm`, or None if it is not a formula."""
    if expression := parse(text):
        # `2\pi cm` parses too, as a product with c and m.
        if not (unit := re.search(r" (?:[ckm]m|ft|kg)(?:\^\{?\d\}?)?$", text)):
            return expression, Description()
        starts = [unit.start()]
    else:
        starts = [match.start() for match in re.finditer(r" ?\\text\{| [a-zA-Z]{2}", text)][:1]
    for start in starts:
        expression, description = parse(text[:start]), describe(text[start:])
        if expression and description and starts_with_words(text[start:]):
            if description.units == {"degree"}:
                return Expression("degrees", (expression,)), Description(words=description.words)
            return expression, description
    expression = parse(unmarked(text))  # some books set their variables upright
    return (expression, Description()) if expression else None


def _same_formula(given: str, gold: str, task: Task) -> bool:
    found, expected = (formula_of(_with_variables_unmarked(text, task)) for text in (given, gold))
    if not found or not expected or not found[1].fits(expected[1]):
        return False
    one, other = found[0], expected[0]
    given_in_degrees, gold_in_degrees = _without_degrees(one) != one, _without_degrees(other) != other
    if given_in_degrees != gold_in_degrees and _PI in (other if given_in_degrees else one).walk():
        if task.mentions("convert|(?:in|to|many) degrees|degree measure" if gold_in_degrees else "convert|radian"):
            return False
        if not one.kinds <= other.kinds | _KINDS_OF_A_PLAIN_ANGLE:
            return False
    elif as_number(gold) and gold_in_degrees:
        return False
    elif given_in_degrees != gold_in_degrees:  # the sign was only left off
        one, other = _without_degrees(one), _without_degrees(other)
    return written_form(one) == written_form(other) or (same_value(one, other) and is_worked_out(one, other, task))


def _with_variables_unmarked(text: str, task: Task) -> str:
    return re.sub(r"\\text\{([a-zA-Z])\}", lambda each: each[1] if task.has_variable(each[1]) else each[0], text)


def _without_degrees(expression: Expression) -> Expression:
    r"""Drops degree signs, except inside a function, because `\sin 30` is not `\sin 30^\circ`."""
    if expression.kind == "degrees":
        return expression.operands[0]
    if expression.kind not in ("sum", "product", "negative"):
        return expression
    return expression._replace(operands=tuple(map(_without_degrees, expression.operands)))


def constant_value(text: str) -> Fraction | None:
    """Returns the value of a number or of a formula without variables, ignoring units. Otherwise returns None."""
    if number := as_number(text):
        return number.value
    formula = formula_of(re.sub(r"(?<=[\d)]) ?x ?(?=[\d(])", "*", re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)))
    return real_value(_without_degrees(formula[0])) if formula and not formula[0].variables else None


def is_rounding_of(rounded: str, exact: str) -> bool:
    """Returns whether `rounded` is a decimal with the value of `exact`, rounded or cut off after its last digit."""
    number, value = as_number(rounded), constant_value(exact)
    if not number or value is None or not number.decimals or not number.value:
        return False
    values = [value, 100 * value] if number.is_percentage else [value]
    return any(abs(number.value - each) * 10**number.decimals < Fraction(99, 100) for each in values)
