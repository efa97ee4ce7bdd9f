"""Finished numbers, and the units and words that go with a value."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from math import gcd
from typing import Literal

from reward_models.notation import is_word, unmarked

Form = Literal["decimal", "fraction", "mixed number", "scientific", "scaled"]

_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?:[ ]\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_POWER_OF_TEN = r"10\^(?:[-+]?\d{1,3}|\{[-+]?[ ]?\d{1,3}\}|\([-+]?\d{1,3}\))"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\s*(?:
        (?:(?P<whole>\d+)\s*)?\\frac\s*\{{(?P<top>-?[ ]?(?:{_DECIMAL}))\}}\s*\{{(?P<bottom>-?[ ]?(?:{_DECIMAL}))\}}
      | (?:(?P<whole2>\d+)\s+(?:and\s)?)?(?P<top2>{_DECIMAL})\s*/\s*(?P<bottom2>-?(?:{_DECIMAL}))
      | (?P<start>\d*\.\d*)\\(?:overline|bar)\{{(?P<cycle>\d+)\}}
      | (?P<power>{_POWER_OF_TEN})
      | (?P<digits>{_DECIMAL})(?P<power2>[eE][-+]?\d{{1,3}}|\s*(?:\\times|\\cdot|[*x])\s*{_POWER_OF_TEN})?
    )(?P<suffix>(?![\d,]).*)""",
    re.VERBOSE | re.ASCII,
)
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_UNITS = {
    spelling: names.split()[0]
    for names in (
        "% percent", "degree deg", "radian rad", "mm millimeter millimetre", "cm centimeter centimetre",
        "m meter metre", "km kilometer kilometre", "in inch inches", "ft foot feet", "yd yard", "mi mile",
        "mg milligram", "g gram", "kg kilogram", "lb pound", "oz ounce", "ml milliliter millilitre", "l liter litre",
        "gal gallon", "s sec second", "min minute", "h hr hour", "day", "week", "month", "yr year", "dollar usd",
        "cent", "am", "pm", "n newton", "j joule", "w watt", "v volt", "ohm", "c celsius", "f fahrenheit",
        "k kelvin", "dm", "nm", "kj", "kw", "kwh", "ev", "hz", "kpa", "mol mole", "rpm", "mpg", "gb", "tb",
    )
    for name in names.split()
    for spelling in (name, f"{name}s" if len(name) > 2 else name)
}  # fmt: skip
_LETTER = re.compile(r"( [mgslhLNJWV]| ?\\text\{[a-zA-Z]\})(?:\^\{?[23]\}?)?")
_COUNTS = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
    "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty",
)  # fmt: skip
# Beside a value, these change it or take it back.
_QUALIFIER = re.compile(
    r"\b(?:or|not|no|never|except|unless|maybe|perhaps|least|most|than|plus|minus|negative|twice|pi|sqrt|root|factorial"
    r"|sin|cos|tan|log|ln|wrong|incorrect|divided|multipl\w+|below zero|cannot|doubled|tripled|halved|lakhs?|crores?)\b"
    r"|n't\b|\band (?:up|above|below|over|under|more)$|\btimes [a-z]$"
    rf"|\b(?:hal(?:f|ves)|thirds?|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths?|{'|'.join(_COUNTS[2:])})"
    r"(?: of.*)?$|^(?:squared|cubed|over|under|above|below|up to)$"
)
_FILLERS = frozenset({
    "the", "a", "an", "is", "are", "of", "at", "and", "has", "have", "there", "so", "only", "about",
    "approximately", "exactly", "answer", "final", "result", "value", "solution", "total", "each", "unit", "in",
    "for", "to", "st", "nd", "rd", "th",
})  # fmt: skip
_DIRECTION = re.compile(
    r"left|right|up|down|north|south|east|west|(?:in|de)creas|loss|profit|gain|(?:counter)?clockwise"
)
_SUFFIX = re.compile(r"(?:[a-zA-Z][a-zA-Z'.-]*+|(?<=[a-zA-Z])[ ]?\^(?:-?\d|\{-?\d\})|\\cdot|[%/() ])++")
# A noun may not contain the characters for numbers, "half", "or", "not", "more" or "less than".
_CHINESE_NOUN = re.compile(" ?(?:(?![一二三四五六七八九十百千万亿半或不非多以至之])[\u4e00-\u9fff]){1,4}")
_POWERS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cu": 3, "cubed": 3}


@dataclass(frozen=True, slots=True)
class Description:
    """What the words beside a value say: `3 km/h uphill` has the units km and h^-1, and the word "uphill"."""

    units: frozenset[str] = frozenset()
    words: frozenset[str] = frozenset()

    def fits(self, gold: "Description") -> bool:
        """Returns whether the two agree.

        Either may say less than the other, but a direction such as "left" is part of the answer and must be given.
        """
        if self.units and gold.units and self.units != gold.units:
            return False
        if any(_DIRECTION.match(word) for word in gold.words - self.words):
            return False
        if self.units and gold.units:
            return self.words <= gold.words or gold.words <= self.words
        said, expected = self.units | self.words, gold.units | gold.words
        return said <= expected or expected <= said


@dataclass(frozen=True, slots=True)
class Number:
    """A number with no work left in it: a decimal, a fraction or scientific notation, perhaps with words."""

    value: Fraction
    form: Form = "decimal"
    description: Description = Description()
    terms: tuple[Fraction, ...] = ()
    """A fraction's numerator and denominator, as written."""
    is_reduced: bool = True
    r"""Whether it is in its simplest form. 6/8, 5/1 and 45 \times 10^3 are not."""
    decimals: int = 0
    letter: str = ""
    r"""The m of `5 m` or the \text{m} of `5 \text{m}`, which may be a unit or a variable."""

    @property
    def is_percentage(self) -> bool:
        return "%" in self.description.units


@lru_cache(maxsize=65_536)
def as_number(tidied: str) -> Number | None:
    """Returns the number, or None unless the whole text is one finished number with optional units."""
    if tidied.lower() in _COUNTS:
        return Number(Fraction(_COUNTS.index(tidied.lower())))
    match = _NUMBER.fullmatch(tidied)
    if match is None:
        return None
    part = {name.rstrip("2"): text for name, text in match.groupdict().items() if text is not None}
    number = _unsigned(part)
    if number and part["sign"] == "-":
        number = replace(number, value=-number.value)
    return _with_suffix(number, part["suffix"]) if number and part["suffix"].strip() else number


def _unsigned(part: dict[str, str]) -> Number | None:
    if "cycle" in part:
        shift = 10 ** len(part["start"].partition(".")[2]) * (10 ** len(part["cycle"]) - 1)
        return Number(_exact("0" + part["start"]) + Fraction(int(part["cycle"]), shift))
    if "power" in part:
        exponent = int(re.findall(r"[-+]?\d+", part["power"].replace(" ", ""))[-1])
        mantissa = _exact(part.get("digits", "1"))
        return Number(mantissa * Fraction(10) ** exponent, "scientific", is_reduced=1 <= mantissa < 10)
    if "digits" in part:
        return Number(_exact(part["digits"]), decimals=len(part["digits"].partition(".")[2]))
    top, bottom = _exact(part["top"]), _exact(part["bottom"])
    if not bottom or ("whole" in part and not 0 < top < bottom):
        return None
    is_reduced = top.denominator == bottom.denominator == 1 == gcd(int(top), int(bottom)) and abs(bottom) > 1
    form: Form = "mixed number" if "whole" in part else "fraction"
    return Number(int(part.get("whole", 0)) + top / bottom, form, terms=(top, bottom), is_reduced=is_reduced)


def _exact(digits: str) -> Fraction:
    return Fraction(digits.replace(",", "").replace(" ", ""))


def _with_suffix(number: Number, suffix: str) -> Number | None:
    if base := re.fullmatch(r"_\{?(\d+)\}?", suffix):
        return replace(number, description=Description(frozenset([f"base {base[1]}"])))
    if _CHINESE_NOUN.fullmatch(suffix):
        return replace(number, description=Description(words=frozenset(suffix.split())))
    letter = _LETTER.fullmatch(suffix)
    if not letter and not starts_with_words(suffix):
        return None
    words = unmarked(suffix)
    while (scale := re.match(r"[a-zA-Z]+", words)) and (size := _SCALES.get(scale[0].lower().removesuffix("s"))):
        number, words = replace(number, value=number.value * size, form="scaled"), words[scale.end() :].strip()
    description = describe(words)
    if description is None:
        return None
    return replace(number, description=description, letter=letter[1].strip() if letter else "")


def starts_with_words(suffix: str) -> bool:
    """Returns whether what follows a number is units or words.

    `2k`, `5 x` and `3ab` are algebra, while `5cm`, `3rd`, `9 m/s` and `8 apples` are not.
    """
    if re.match(r" ?(?:[(/] ?)?\\text\{| ?%|\^\\circ|(?:st|nd|rd|th)\b| \([A-Za-z]{2,}\)$| m ?/ ?s\b", suffix):
        return True
    first = re.match(r"( ?/? ?)([a-zA-Z]{2,}|[ap]\.m)", suffix)
    if not first:
        return False
    name = first[2].lower().replace(".", "")
    return name in _UNITS or name in _POWERS or name in ("mph", "kph") or bool(first[1] and is_word(first[2]))


@lru_cache(maxsize=65_536)
def describe(text: str) -> Description | None:
    """Returns the units and words in the text, or None if it holds anything else or a word that changes the value."""
    text = (
        re.sub(r"\^\\circ", " degree ", unmarked(text))
        .lower()
        .replace("mph", "mi/h")
        .replace("kph", "km/h")
        .replace(".", "")
        .strip()
    )
    if text and (not _SUFFIX.fullmatch(text) or _QUALIFIER.search(text)):
        return None
    tokens = re.findall(r"\\cdot|[a-z][a-z']*|[%/]|(?<=\^)\{?-?\d", text)
    powers: dict[str, int] = {}
    words, power, unit = set(), 1, ""
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        if token in ("/", "per"):
            power = -1
        elif token in ("squared", "cubed") or token[-1].isdigit():
            if unit:
                powers[unit] *= _POWERS.get(token) or int(token.lstrip("{"))
        elif token in _POWERS and following:
            power *= _POWERS[token]
        elif token.removesuffix("s") in _SCALES:
            return None
        elif token in _UNITS and not (token == "in" and following.isalpha() and following != "per"):
            unit = _UNITS[token]
            powers[unit], power = power, 1
        elif token != r"\cdot" and (word := _stem(token)) not in _FILLERS and token not in _FILLERS:
            words.add(word)
    if powers.keys() >= {"degree", "c"} or powers.keys() >= {"degree", "f"}:
        words.update(powers.keys() - {"degree"})  # so that 20 degrees fits 20 degrees C
        powers = {"degree": 1}
    units = (name if exponent == 1 else f"{name}^{exponent}" for name, exponent in powers.items())
    return Description(frozenset(units), frozenset(words))


def _stem(word: str) -> str:
    if extreme := re.match(r"(min|max)im", word):
        return extreme[1]
    return re.sub(r"(?<=\w{3})(?:'s|ies|y|(?<!s)s|(?<=[sxh])es|ed?|es)$", "", word) if word not in _FILLERS else word


def same_number(given: Number, expected: Number) -> bool:
    """Returns whether the values are exactly equal and their units fit. `35%` equals both 35 and 0.35."""
    if not given.description.fits(expected.description):
        return False
    if not expected.description.units and any(unit.startswith("base") for unit in given.description.units):
        return False
    if given.is_percentage != expected.is_percentage:
        percentage, bare = (given, expected) if given.is_percentage else (expected, given)
        # The sign is often left off, but 0.35% is not the share 0.35.
        return (percentage.value == 100 * bare.value and abs(bare.value) <= 5) or (
            percentage.value == bare.value and (bare is given or abs(bare.value) >= 1)
        )
    return given.value == expected.value
