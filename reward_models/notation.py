"""The spelling of one short written answer: tidying it, and splitting it at its outermost brackets."""

import re
import unicodedata
from functools import lru_cache
from itertools import product
from string import ascii_lowercase

MAX_ANSWER_CHARACTERS = 1000
"""Longer text is not taken for an answer. The bound also keeps every pattern here cheap."""

APPROXIMATELY = "\u2248"
FUNCTIONS = (
    "arcsin", "arccos", "arctan", "arccot", "arcsec", "arccsc", "sinh", "cosh", "tanh", "coth", "sech", "csch",
    "sin", "cos", "tan", "cot", "sec", "csc", "log", "ln", "lg", "exp",
)  # fmt: skip

_SYMBOLS = str.maketrans({
    "\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "\u00b7": r"\cdot ", "\u22c5": r"\cdot ", "\u00f7": "/",
    "\u221e": r"\infty ", "\u00b1": r"\pm ", "\u2213": r"\mp ", "\u222a": r"\cup ", "\u2229": r"\cap ",
    "\u2264": r"\le ", "\u2a7d": r"\le ", "\u2265": r"\ge ", "\u2a7e": r"\ge ", "\u2260": r"\ne ", "\u2208": r"\in ",
    "\u00b0": r"^\circ ", "\u221a": r"\sqrt ", "\u221b": r"\sqrt[3] ", "\u2044": "/", "\u00a2": " cents",
    "\u2205": r"\emptyset ", "\u27e8": "(", "\u27e9": ")", "\u03a9": " ohms", "\u2200": r"\forall ",
    "\u2220": r"\angle ", "\u230a": r"\lfloor ", "\u230b": r"\rfloor ", "\u2308": r"\lceil ", "\u2309": r"\rceil ",
    "\u201c": '"', "\u201d": '"', "\u00ab": '"', "\u00bb": '"', "\u2018": "'", "\u2019": "'",
    "\u3001": ", ", "\u3002": ".", "\u6216": " or ",
    **{chr(code): f"\\{unicodedata.name(chr(code)).split()[-1].lower()} " for code in range(0x3B1, 0x3CA)},
    "\u03bb": r"\lambda ",  # Unicode spells it "lamda"
})  # fmt: skip
# Unicode's normal form would turn these into plain letters and digits, which mean something else.
_BEFORE_NORMAL_FORM = str.maketrans({
    "\u211d": r"\mathbb{R}", "\u2124": r"\mathbb{Z}", "\u2115": r"\mathbb{N}",
    **{chr(0x245F + digit): rf"\textcircled{{{digit}}}" for digit in range(1, 10)},
})  # fmt: skip
_FRACTION_SIGN = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_SUPERSCRIPTS = re.compile("[\u2070\u00b9\u00b2\u00b3\u2074-\u207b\u207f]+")
_SUBSCRIPTS = re.compile("[\u2080-\u2089\u2099]+")


def _rules(*rules: tuple[str, str]) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


_LAYOUT = _rules(
    (r"\\\\(?:\[[\d.]+[a-z]{2}\])?", r"\\\\ "),  # a matrix's row break must not be taken for the start of a command
    (r"(?<=[\w)])\*\*(?=[\w(]|-\d)|(?<=[\w)]) \*\* ", "^"),
    (r"(?<=\d)(?:,\\! ?|\{,\})(?=\d{3}(?!\d))", ""),
    (r"\\?[$\u20ac\u00a3\u00a5\u20b9]|\*\*|`|(?<!\\)\\[()\[\]]", ""),
    (r"\\(?:left|right)\.|\\(?:left|right|middle|displaystyle|textstyle|[bB]igg?[lr]?)(?![a-z])", ""),
    (r"\\phantom\{[^{}]*\}|(?<!\\)\\! ?|\\(?:text)?color\{\w+\}(?!\{)", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s", " "),
    (r"\{,\}", ","),
    (r"(?<=\\mathbf\{\d) (\d)(?: (\d))?(?: (\d))?(?=\})", r"\1\2\3"),  # scanned books space out bold digits
    (r"\\(?:operatorname|text|mathrm) ?\{ ?(" + "|".join(FUNCTIONS) + r") ?\}(?= ?[\w(\\])", r" \\\1 "),
    (r"<sup>([^<>]*)</sup>", r"^{\1}"),
)
_STYLE = re.compile(
    r"\\(?:(?P<text>text(?:bf|it|rm|sf|tt|normal)?|mbox|mathrm|operatorname|emph)"
    r"|math(?:bf|it|sf)|boldsymbol|bm|boxed|fbox|underline|(?:text)?color\{\w+\}) *\{"
)
_WORD_RUN = re.compile(r"(?<![\\a-zA-Z])(?!(?:and|or)\b)[a-zA-Z](?:[a-zA-Z'.]|[ -](?!(?:and|or)\b)(?=[a-zA-Z]))*")
_SPELLINGS = _rules(
    (r" *([_^]) *", r"\1"),
    (r"\{ +", "{"),
    (r"(?<!\\) +\}", "}"),
    (r"\\text\{([eixyz])\}", r" \1 "),
    (r"\^\{?\\text\{(st|nd|rd|th)\}\}|\^\{(st|nd|rd|th)\}", r"\1\2"),
    (r"\\textcircled\{(\d)\}[ ,]*", r"\1, "),
    (r"\^\{\\prime\}|\^\\prime", "'"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\\lbrace", r"\\{"),
    (r"\\rbrace", r"\\}"),
    (r"\\(?:[lr]?vert|mid)(?![a-z])", "|"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\\backslash", r"\\setminus"),
    (r"(?:\\le(?:q|qslant)?(?![a-z])|<=) *", r"\\le "),
    (r"(?:\\ge(?:q|qslant)?(?![a-z])|>=) *", r"\\ge "),
    (r"(?:\\neq?(?![a-z])|(?<= )!=|\\not ?=) *", r"\\ne "),
    (r"\\lt(?![a-z])", "<"),
    (r"\\gt(?![a-z])", ">"),
    (r"\+/-", r"\\pm "),
    (r"\\lor(?![a-z])|\\vee(?![a-z])", " or "),
    (r"(?<=[\d ])\\Omega$", " ohms"),
    (r"\\AA(?![a-zA-Z])", " angstroms"),
    (r"\\mu +\\text\{", r"\\text{micro"),
    (r"(?<![\\a-zA-Z{])(?:infinity|inf)\b", r"\\infty"),
    (r"(?<![\\a-zA-Z{])(pi|sqrt)\b", r"\\\1"),
    (r"(?<![\\a-zA-Z{])(" + "|".join(FUNCTIONS) + r")(?=[(_^\d\\]|[a-z]\b(?<!secs|logs|cost)| [\w(\\]\d*\b)", r"\\\1 "),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (r"\{([^{}]+)\\choose([^{}]+)\}", r"\\binom{\1}{\2}"),
    (r"\{([^{}]+)\\over(?![a-z])([^{}]+)\}", r"\\frac{\1}{\2}"),
    (r"\\approx", APPROXIMATELY),
    (r"\\%", "%"),
    (r"(?:\{\})?\^\{\\circ\}|\\degree\b", r"^\\circ"),
    (r"\\frac *(\w)", r"\\frac{\1}"),
    (r"(\\frac *\{[^{}]*\}) *(\w)", r"\1{\2}"),
    (r"(\\sqrt(?:\[\d\])?) *(\d+(?:\.\d+)?|[a-z])", r"\1{\2}"),
    (r" +", " "),
)
_TEXT = re.compile(r"\\text\{([^{}]*)\}")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BRACKET = r"(?P<open>[({\[]|\\begin\b)|(?P<close>[)}\]]|\\end\b)"
_ENCLOSURES = ('""', "''", "**", "__", "()", "[]", "{}", "<>")
_SHORT_WORDS = frozenset({
    "or", "and", "for", "all", "is", "of", "to", "in", "at", "as", "if", "by", "be", "no", "on", "so", "it", "we",
    "he", "up", "the", "not", "any", "has", "boy", "buy", "fly", "try", "dry", "why", "act", "amp", "amps", "ant",
    "ants", "art", "almost",
})  # fmt: skip


@lru_cache(maxsize=65_536)
def tidy(text: str) -> str:
    """Returns the answer in one standard spelling, with its meaning unchanged. Arguments named `tidied` take this."""
    if text.isascii() and text.isdigit():
        return text
    if not text.isascii():
        text = _FRACTION_SIGN.sub(lambda sign: r"\frac{%s}{%s}" % tuple(_plain(sign[0]).split("\u2044")), text)  # noqa: UP031
        text = _SUPERSCRIPTS.sub(lambda power: f"^{{{_plain(power[0])}}}", text)
        text = _SUBSCRIPTS.sub(lambda index: f"_{{{_plain(index[0])}}}", text)
        text = _plain(text.translate(_BEFORE_NORMAL_FORM)).translate(_SYMBOLS)
    for pattern, replacement in _LAYOUT:
        text = pattern.sub(replacement, text)
    text = _without_styles(text)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip().rstrip(".,;: ")


def _without_styles(text: str) -> str:
    r"""Drops fonts and colours. Words stay marked as \text, because `5\text{ m}` is a length and `5m` is algebra."""
    for style in reversed(list(_STYLE.finditer(text))):
        if (end := closing_brace(text, style.end() - 1)) is None:
            continue
        content = text[style.end() : end]
        if style["text"] and "{" not in re.sub(r"\^\{-?\d\}", "", content):
            content = _WORD_RUN.sub(lambda words: rf"\text{{{words[0]}}}", content)
        if text.endswith(("^", "_"), 0, style.start()):
            content = f"{{{content}}}"
        text = f"{text[: style.start()]} {content} {text[end + 1 :]}"
    return text


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def closing_brace(text: str, opening: int) -> int | None:
    """Returns the index of the brace that closes the one at `opening`, or None if none does."""
    depth = 0
    for brace in _BRACE.finditer(text, opening):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.start()
    return None


def unmarked(tidied: str) -> str:
    r"""Returns the text without the \text around its words."""
    return " ".join(_TEXT.sub(r" \1 ", tidied).split())


@lru_cache(maxsize=65_536)
def compact(tidied: str) -> str:
    """Returns a key that is equal for answers that differ only in spacing, text markup or needless braces.

    `1 2` and `12` keep different keys.
    """
    text = re.sub(r"(?<=[_^])\{(\w)\}(?!\d)", r"\1", unmarked(tidied))
    return re.sub(r"(\d \d|\d, \d{3}\b)| ", lambda space: space[1] or "", text).rstrip(".")


def is_word(letters: str) -> bool:
    """Returns whether the letters are an English word, as `apples` is, and not a product such as `abc` or `nRT`."""
    if letters.lower() in _SHORT_WORDS:
        return not letters.isupper()
    is_product = letters in ascii_lowercase or (letters[0] == "a" and list(letters) == sorted(letters))
    return len(letters) > 2 and letters[1:].islower() and not is_product and bool(re.search("(?i)[aeiou]", letters))


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Splits at each match of the pattern `separator` that is outside all brackets.

    Returns the pieces with the separators between them, as `re.split` does for a pattern with a group.
    """
    pieces, depth, start = [], 0, 0
    for token in re.finditer(f"{_BRACKET}|{separator}", text):
        if token["open"] or token["close"]:
            depth += 1 if token["open"] else -1
        elif depth == 0:
            pieces += [text[start : token.start()].strip(), token[0].strip()]
            start = token.end()
    return [*pieces, text[start:].strip()]


def inside(text: str, openings: tuple[str, ...], closings: tuple[str, ...]) -> str | None:
    """Returns what one pair of these brackets around the whole text holds, or None, as for `(a)(b)`."""
    opening = next(filter(text.startswith, openings), None)
    closing = next(filter(text.endswith, closings), None)
    if not opening or not closing or len(text) < len(opening + closing):
        return None
    content, depth = text[len(opening) : -len(closing)], 0
    for bracket in re.finditer(_BRACKET, content):
        depth += 1 if bracket["open"] else -1
        if depth < 0:
            return None
    return content.strip()


@lru_cache(maxsize=65_536)
def unwrapped(tidied: str) -> str:
    """Returns the text without quotes and brackets around all of it, unless they make it a tuple or an interval."""
    while pair := next((pair for pair in _ENCLOSURES if tidied[:1] + tidied[-1:] == pair), None):
        content = inside(tidied, (pair[0],), (pair[1],))
        if not content or (pair in ("()", "[]", "<>") and len(split_outside_brackets(content, "[,;]")) > 1):
            break
        tidied = content.rstrip(". ")
    return tidied


def split_list(tidied: str) -> list[str]:
    """Returns the members of a list such as `1, 2 or 3`. In `1,000, 2,000`, only the comma before a space separates."""
    if re.search(r"[,;] |\b(?:or|and)\b", tidied):
        tidied = re.sub(r"(?<![\d.,(\[{])\d{1,3}(?:,\d{3})+(?![\d)\]]|,\d)", lambda n: n[0].replace(",", ""), tidied)
    return list(filter(None, split_outside_brackets(tidied, r"[,;]|\b(?:or|and)\b|\\\\")[::2]))


def with_each_sign(tidied: str) -> list[str]:
    r"""Returns the values that `1 \pm 2` stands for. Several signs vary freely, unless a `\mp` ties them together."""
    pieces = re.split(r"\\(pm|mp)(?![a-z])", tidied)
    signs = pieces[1::2]
    if "mp" in signs or len(signs) > 3:
        choices = [tuple(pair[sign == "mp"] for sign in signs) for pair in ("+-", "-+")]
    else:
        choices = list(product("+-", repeat=len(signs)))
    values = []
    for choice in choices:
        pieces[1::2] = choice
        values.append("".join(pieces))
    return values
