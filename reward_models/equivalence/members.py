"""Reading an answer as a list of members, each a value with what is said about it."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice

from reward_models.equivalence.expressions import SYMBOL
from reward_models.equivalence.regions import INEQUALITY
from reward_models.equivalence.scalars import as_words, constant_value, is_rounding_of
from reward_models.notation import (
    APPROXIMATELY,
    compact,
    inside,
    is_word,
    split_list,
    split_outside_brackets,
    unmarked,
    unwrapped,
    with_each_sign,
)
from reward_models.quantities import Description, as_number, describe

_NAME = re.compile(
    rf"(?:\\Delta ?|d ?)?(?:{SYMBOL})(?:\^\{{(?:-1|\*|\\prime)\}}|\^\*)? ?(?:\([^()]*\)|\[[^][]*\])?"
    r"|\|?[A-Z](?: ?[A-Z]){1,3}\|?|(?:m ?)?\\angle ?[A-Z\d ]+|\\frac\{d ?\w\}\{d ?\w\}|d ?\w ?/ ?d ?\w"
)
_NAMED_SET = re.compile(rf"({SYMBOL}|\([a-z, ]+\)) ?(?:=|\\in) ?\\\{{((?:(?!\\[{{}}]|[|:]).)+)\\\}}")
_LEADING_WORDS = re.compile(
    r"((?:(?:\\text\{[^{}]*\}|\\m(?:in|ax)(?![a-z(_])|[A-Za-z][A-Za-z']+\.?(?![\w(^])|(?<=[a-z] )a(?= [a-z]{3})) ?)++)"
    rf"(?:(?:\d\d?|[A-Z]) ?(?=[:=]))?[:={APPROXIMATELY}]? ?(?=\S)"
)
_END_OF_A_LABEL = re.compile(
    rf"(?:[:={APPROXIMATELY}]|\w \w+(?:s|ed)|\b(?:is|are|was|were|be|has|have|had|at|when|only|about|approx\w*|exactly"
    r"|total(?: of)?|min\w*|max\w*|rs|usd|quadrant|number|page|row|day|week|year)\.?)$",
    re.IGNORECASE,
)
_DOMAINS = {"integer": "Z", "real": "R", "rational": "Q", "natural": "N", "positive": "+", "nonnegative": "0+"}
_QUALIFIER_START = re.compile(
    r"[,;]? ?\(? ?(?:(?:\\text\{)?\b(?:for|where|with)\b|\\forall)"
    r"|(?:[,;(] ?\(? ?(?:[a-zA-Z] ?, ?)*?| )[a-zA-Z] ?\\in ?(?:\\mathbb|\\text\{[ZNR]\}|[ZNR]\b)"
)
_BEFORE_NEXT_EQUATION = re.compile(r"(?=(?:[,;]|(?<!,)) (?:and|or) \S{1,6} ?=)")
_QUALIFIER_WORDS = re.compile(
    r"\b(?:for|where|with|all|every|each|any|some|is|are|being|an?|and|arbitrary|constants?|numbers?|of integration)\b"
    r"|\\(?:forall|in|mathbb)\b|[{}(),;.^_]"
)


@dataclass(frozen=True, slots=True)
class Member:
    r"""One entry of a list.

    For example, `Minimum: x = \frac{1}{3} \approx 0.33` has the label "min", the name x and two sides.
    """

    sides: tuple[str, ...]
    name: str = ""
    label: Description = Description()
    is_approximation: bool = False

    @property
    def key(self) -> str:
        """The label and the name, which tell this member from the others of its list."""
        return " ".join([*sorted(self.label.words), compact(self.name)]).strip()

    @property
    def nouns(self) -> frozenset[str]:
        """The words after its number, such as "cat" for `12 cats`."""
        number = as_number(self.sides[-1])
        return number.description.words if number else frozenset()

    @property
    def words(self) -> Description:
        """The words before and after its value, so that `Cats: 12` can match `12 cats`."""
        return Description(words=self.label.words | self.nouns)

    @property
    def statement(self) -> str:
        """The name and the sides, written as one equation."""
        return " = ".join(filter(None, (self.name, *self.sides)))


@lru_cache(maxsize=65_536)
def without_domain(tidied: str) -> tuple[str, frozenset[str]]:
    r"""Returns the text without a closing clause that gives a variable's domain, and the domains that it gave.

    `k\pi, k \in \mathbb{Z}` and `k\pi for any integer k` both give `k\pi` and {"Z"}.
    """
    pieces = _BEFORE_NEXT_EQUATION.split(tidied)
    heads, domains = zip(*map(_without_clause, pieces), strict=True)
    return " ".join(heads) if any(map(str.__ne__, heads, pieces)) else tidied, frozenset().union(*domains)


def _without_clause(tidied: str) -> tuple[str, frozenset[str]]:
    for start in islice(_QUALIFIER_START.finditer(tidied), 5):
        head, clause = tidied[: start.start()], unmarked(tidied[start.start() :])
        tokens = re.sub(
            r"\b[a-zA-MOPS-Y](?:_\{?\d\}?)?(?![a-zA-Z])",
            " ",
            re.sub(r"_\{> ?0\}", " + ", clause.replace("non-", "non")),
        )
        said = [_DOMAINS.get(token.removesuffix("s"), token) for token in _QUALIFIER_WORDS.sub(" ", tokens).split()]
        if head and set(said) <= {*_DOMAINS.values(), "*"} and re.search(r"[a-zA-Z]", head) and not as_number(head):
            return head.rstrip(",; ").strip(), frozenset(said)
    return tidied, frozenset()


def tuple_items(tidied: str) -> list[str] | None:
    """Returns the items of `(1, 2)` or of the point `P(1, 2)`.

    Returns None for any other text, including `[1, 2]`, which is an interval.
    """
    text = re.sub(r"^[A-Z]'? ?(?=\()|(?<=\))\^(?:T|\{T\}|\{?\\top\}?)$", "", tidied)
    content = inside(text, ("(",), (")",)) or inside(text, ("<",), (">",)) or inside(text, ("[",), ("]",))
    items = split_outside_brackets(content or "", "[,;]")[::2]
    is_interval = text.startswith("[") and len(items) == 2 and not items[0].startswith("[")
    return items if len(items) > 1 and not is_interval else None


@lru_cache(maxsize=65_536)
def members_of(tidied: str) -> tuple[Member, ...]:
    r"""Returns the members of a list or set, with `\pm`, `x = y = 1` and `(x, y) = (1, 2)` written out."""
    text = unwrapped(tidied)
    if as_number(text):
        return (Member((text,)),)
    if system := re.fullmatch(r"(?:\\\{ ?)?\\begin\{(cases|aligned|array)\}(?:\{[lcr]+\})?(.*=.*)\\end\{\1\}", text):
        text = system[2].replace("&", " ")
    pieces = split_list(inside(text, (r"\{",), (r"\}",)) or text)
    if named_set := _NAMED_SET.fullmatch(text):
        pieces = [f"{named_set[1]} = {piece}" for piece in split_list(named_set[2])]
    values = (unwrapped(value) for piece in pieces for value in with_each_sign(piece))
    return tuple(member for value in values for member in _read(value, alone=len(pieces) == 1))


def _read(text: str, alone: bool) -> list[Member]:
    label, text = Description(), re.sub(r"^\\text\{([a-zA-Z])\}(?= ?[=_(])", r"\1", text)
    words = None if as_words(text) else _LEADING_WORDS.match(text)
    if words and _introduces_a_value(words[0]):
        if (said := describe(words[1].replace(r"\m", "m"))) is not None:
            # "min" is no unit here.
            label = Description(words=said.words | said.units)
            text = unwrapped(text[words.end() :])
    elif named := re.fullmatch(r"([A-Za-z]): ?(.+)", text):
        text = text if len(named[2]) < 2 or ":" in named[2] or named[2][0].isalpha() else f"{named[1]} = {named[2]}"
    if re.search(INEQUALITY, text):
        return [Member((text,), label=label)]
    pieces = split_outside_brackets(text, f"[={APPROXIMATELY}]")
    sides = [side for index, side in enumerate(pieces[::2]) if index or side]
    if len(sides) == 2 and as_number(sides[0]) and re.fullmatch("[a-df-hj-z]", sides[1]):
        sides.reverse()
    names = []
    while len(sides) > 1 and (_NAME.fullmatch(sides[0]) or _are_names(sides[0])):
        names.append(sides.pop(0))
    member = Member(_with_restatement(sides), "=".join(names), label, APPROXIMATELY in pieces)
    if alone and label.words and not names and inside(text, (r"\{",), (r"\}",)):
        return list(members_of(text))
    if _are_names(member.name):
        variables, values = tuple_items(member.name) or [], tuple_items(sides[-1]) or []
        if len(sides) == 1 and len(variables) == len(values) and alone:
            return [Member((value,), name, label) for name, value in zip(variables, values, strict=True)]
    if len(names) > 1 and all(re.fullmatch(SYMBOL, name) for name in names):
        return [replace(member, name=name) for name in names]
    return [member]


def _introduces_a_value(words: str) -> bool:
    """Returns whether the words only introduce a value, as `Area:`, `John has` and `about` do.

    Other words may change the value, as `double` and `anything but` do.
    """
    first = re.search("[A-Za-z]+", words)
    is_english = bool(re.search(r"\\text|\\m", words) or (first and is_word(first[0])))
    return is_english and bool(_END_OF_A_LABEL.search(unmarked(words)))


def _are_names(text: str) -> bool:
    return text.startswith("(") and all(map(_NAME.fullmatch, tuple_items(text) or [""]))


def _with_restatement(sides: list[str]) -> tuple[str, ...]:
    """Splits a last side that says its value twice, as `3/4 (0.75)` and `45 (5 * 9)` do, into two sides."""
    if sides and (bracketed := re.fullmatch(rf"(.+?) \([={APPROXIMATELY}]? ?(.+)\)", sides[-1])):
        value, again = bracketed.groups()
        if is_rounding_of(again, value) or is_rounding_of(value, again):
            return *sides[:-1], *sorted((value, again), key=lambda side: "." in side)
        if constant_value(value) is not None and constant_value(value) == constant_value(again):
            return *sides[:-1], again, value
    return tuple(sides) or ("",)
