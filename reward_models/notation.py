"""Reading one short written answer: its tidy form, and its exact value if it is a plain number."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

MAX_ANSWER_CHARACTERS = 1000
"""Longer text is no answer. The bound also keeps every pattern here cheap."""

_SYMBOLS = str.maketrans({
    "\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "\u00b7": r"\cdot ", "\u22c5": r"\cdot ", "\u00f7": "/",
    "\u03c0": r"\pi ", "\u221e": r"\infty ", "\u00b1": r"\pm ", "\u222a": r"\cup ", "\u2264": r"\le ",
    "\u2265": r"\ge ", "\u2260": r"\ne ", "\u2248": "=", "\u00b0": r"^\circ ", "\u221a": r"\sqrt ",
    "\u00a0": " ", "\u202f": " ", "\u2009": " ", "\u2044": "/", "\u221b": r"\sqrt[3] ", "\u00a2": " cents",
    "\u2205": r"\emptyset ", "\u27e8": "(", "\u27e9": ")", "\u03a9": " ohms",
})  # fmt: skip
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\(?:\[[\d.]+[a-z]{2}\])?", r"\\\\ "),  # a matrix's row break must not be taken for the start of a command
        (
            r"\\?[$\u20ac\u00a3\u00a5\u20b9]|\*\*|`|(?<!\\)\\[()\[\]]|\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-z])",
            "",
        ),
        (r"\\phantom\{[^{}]*\}|(?<!\\)\\! ?", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad", " "),
        (r"\\(?:text)?color\{\w+\}(?:\{([^{}]*)\})?", r"\1"),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\\varnothing", r"\\emptyset"),
        (r"(?<=[\d ])\\Omega$", " ohms"),
        (r"(?<![\\a-zA-Z])(pi|sqrt)\b", r"\\\1"),
        (r"\{,\}", ","),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\approx", "="),
        (r"\\%", "%"),
        (r"\^\s*\{\s*\\circ\s*\}|\\degree\b", r"^\\circ"),
        (r"\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm)\s*\{", r"\\text{"),
        (r"\\(?:mathbf|boldsymbol|boxed)\s*\{([^{}]*)\}", r"\1"),
        (r"\\text\{\s*([-\d.,/]+)([^{}]*)\}", r"\1\\text{\2}"),
        (r"\\text\{\s*\}", ""),
        (r"\\text\{\s*(or|and)\s*\}", r" \1 "),
        (r"\\frac\s*(\w)", r"\\frac{\1}"),
        (r"(\\frac\s*\{[^{}]*\})\s*(\w)", r"\1{\2}"),
        (r"(\\sqrt(?:\[\d\])?)\s*(\d+|[a-z])", r"\1{\2}"),
        (r"\\sqrt\s*\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"\s+", " "),
    ]
]
_FRACTION_SIGN = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_SUPERSCRIPTS = re.compile("[\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207b]+")

_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?:[ ]\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\s*(?:
        (?:(?P<whole>\d+)\s*)?\\frac\s*\{{\s*(?P<top>-?(?:{_DECIMAL}))\s*\}}\s*\{{\s*(?P<bottom>-?(?:{_DECIMAL}))\s*\}}
      | (?:(?P<whole2>\d+)\s+)?(?P<top2>{_DECIMAL})\s*/\s*(?P<bottom2>-?(?:{_DECIMAL}))
      | (?P<digits>{_DECIMAL})
        (?:(?:[eE]|\s*(?:\\times|\\cdot|[*x])\s*10\s*\^\s*)(?:(?P<power>[-+]?\d{{1,3}})|\{{(?P<power2>[-+]?\d{{1,3}})\}}))?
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
        "cent", "am", "pm", "mph",
    )
    for name in names.split()
    for spelling in (name, f"{name}s" if len(name) > 1 else name)
}  # fmt: skip
# After a number, these change its value or take it back.
_COUNTS = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
    "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty",
)  # fmt: skip
_NOT_UNITS = re.compile(
    r"\b(?:or|not|maybe|perhaps|least|most|than|plus|minus|negative|twice|pi|sqrt|root|factorial|sin|cos|tan|log|ln)\b"
    rf"|\b(?:hal(?:f|ves)|thirds?|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths?|{'|'.join(_COUNTS[2:])})"
    r"(?: of.*)?$|^(?:squared|cubed|over|under|above|below|up to)$"
)
_WORDS = re.compile(r"\(?([A-Za-z][A-Za-z' -]*)\)?\.?")


@dataclass(frozen=True, slots=True)
class Number:
    value: Fraction
    unit: str | None = None
    """Only one that is known by name, such as `cm`, `%` or `base 8`. Other words after a number are ignored."""


@lru_cache(maxsize=65_536)
def tidy(text: str) -> str:
    """One spelling for what people and models write in many, with the meaning unchanged."""
    if not text.isascii():
        text = _FRACTION_SIGN.sub(lambda sign: r"\frac{%s}{%s}" % tuple(_plain(sign[0]).split("\u2044")), text)  # noqa: UP031
        text = _plain(_SUPERSCRIPTS.sub(lambda power: f"^{{{_plain(power[0])}}}", text)).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.replace("~", " ").strip().rstrip(".,;: ")


def compact(tidied: str) -> str:
    """Equal for two answers that differ only in spacing, text markup or needless braces."""
    return re.sub(r"\\text\{([^{}]*)\}|(?<=[_^])\{(\w)\}", r"\1\2", tidied).replace(" ", "").rstrip(".")


@lru_cache(maxsize=65_536)
def as_number(tidied: str) -> Number | None:
    if tidied.lower() in _COUNTS:
        return Number(Fraction(_COUNTS.index(tidied.lower())))
    if repeating := re.fullmatch(r"(-?)(\d*\.(\d*))\\(?:overline|bar)\{(\d+)\}", tidied, re.ASCII):
        sign, start, decimals, cycle = repeating.groups()
        value = _exact(f"0{start}") + Fraction(int(cycle), 10 ** len(decimals) * (10 ** len(cycle) - 1))
        return Number(-value if sign else value)
    match = _NUMBER.fullmatch(tidied)
    if match is None:
        return None
    part = {name.rstrip("2"): text for name, text in match.groupdict().items() if text is not None}
    if "digits" in part:
        value = _exact(part["digits"]) * Fraction(10) ** int(part.get("power", 0))
    elif denominator := _exact(part["bottom"]):
        value = int(part.get("whole", 0)) + _exact(part["top"]) / denominator
    else:
        return None
    return _with_suffix(-value if part["sign"] == "-" else value, part["suffix"])


def after_words(tidied: str) -> Number | None:
    """The 15 of "John has 15 apples"."""
    match = re.fullmatch(r"([A-Za-z]{2}[A-Za-z' ]*[:.]?) +([-\d\\].*)", unmarked(tidied))
    return as_number(match[2]) if match and not _NOT_UNITS.search(match[1].strip().lower()) else None


def unmarked(tidied: str) -> str:
    return " ".join(re.sub(r"\\text\{([^{}]*)\}", r" \1 ", tidied).split())


def has_qualifier(tidied: str) -> bool:
    """Whether its text markup, which math-verify would drop, holds words such as "or more" or "million"."""
    texts = [text.strip().lower() for text in re.findall(r"\\text\{([^{}]*)\}", tidied)]
    return any(_NOT_UNITS.search(text) or text.removesuffix("s") in _SCALES for text in texts)


def as_words(tidied: str) -> str | None:
    """A name, a word or a choice such as (C), in lower case. Short runs of letters such as xy are algebra."""
    bare = re.sub(r"^(?:an?|the|option|choice) ", "", unmarked(tidied).strip(" \"'"), flags=re.IGNORECASE)
    if (match := _WORDS.fullmatch(bare)) is None:
        return None
    words = " ".join(match[1].lower().split())
    return words if re.search(r"[a-z]{3}", words) or len(words) == 1 or words == "no" else None


def split_list(tidied: str) -> list[str]:
    """The members of a list such as `1, 2 or 3`. Commas inside brackets and numbers do not count."""
    if as_number(tidied):
        return [tidied]
    members, depth, start = [], 0, 0
    for token in re.finditer(r"[({\[]|[)}\]]|[,;]|\b(?:or|and)\b", tidied):
        depth += (token[0] in "({[") - (token[0] in ")}]")
        if depth == 0 and token[0] not in ")}]":
            members.append(tidied[start : token.start()])
            start = token.end()
    return [member.strip() for member in (*members, tidied[start:]) if member.strip()]


def _with_suffix(value: Fraction, suffix: str) -> Number | None:
    if not suffix.strip():
        return Number(value)
    if base := re.fullmatch(r"_\{?(\d+)\}?", suffix):
        return Number(value, f"base {base[1]}")
    marked = suffix.lstrip().startswith((r"\text{", "%", r"^\circ"))
    spelled = re.sub(r"\^\s*\\circ", " degree ", suffix).replace("%", " % ").replace(".", "").lower()
    words = re.sub(r"\\text\{|\}|(?<=[a-z}])\^\{?[23]\b|[/()]", " ", spelled).split()
    if not words or not all(re.fullmatch(r"[a-z][a-z'-]*|%", word) for word in words):
        return None
    # Unmarked, `2k`, `5 x` and `3ab` are algebra, while `5cm` and `8 apples` are not.
    spaced, first = suffix.startswith(" "), words[0]
    if not marked and not ((first in _UNITS and (spaced or len(first) > 1)) or (spaced and len(first) > 2)):
        return None
    while words and words[0].removesuffix("s") in _SCALES:
        value *= _SCALES[words.pop(0).removesuffix("s")]
    if _NOT_UNITS.search(" ".join(words)):
        return None
    unit = next((_UNITS[word] for word in words if word in _UNITS), None) if len(words) < 3 else None
    if unit and (power := re.search(r"(\^\{?2|\bsq)|\^\{?3|\bcub", spelled)):
        unit += "^2" if power[1] else "^3"
    return Number(value, unit)


def _exact(digits: str) -> Fraction:
    return Fraction(digits.replace(",", "").replace(" ", ""))


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text)
