r"""Sets of real numbers, written as intervals, inequalities or set-builders.

Two regions are equal if they have the same bounds and cover the same cells. The bounds cut the line into cells:
cell 2i + 1 is the i-th bound itself, and the even cells lie between bounds.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import permutations

from reward_models.equivalence.expressions import SYMBOL, variables_in
from reward_models.equivalence.scalars import formula_of
from reward_models.equivalence.values import SAMPLE_POINTS, real_value, sample_point
from reward_models.notation import compact, inside, split_outside_brackets, unmarked, unwrapped, with_each_sign
from reward_models.quantities import as_number

INEQUALITY = r"[<>]|\\[lgn]e(?![a-z])"
_EVERYTHING = re.compile(r"\\mathbb ?\{R\}|(?:all |any |the set of all )?real(?: numbers?|s)(?: [a-z])?", re.IGNORECASE)
_VARIABLE = rf"(?:{SYMBOL})(?: ?\([a-z]\))?"
_SET_BUILDER = re.compile(rf"({_VARIABLE}) ?(?:\\in ?(?:\\mathbb ?\{{R\}}|R) ?)?[|:](.+)")
# A bare (1, 2) or {1, 2} is a region only if it is compared with a text that has one of these.
_SIGN_OF_A_REGION = re.compile(rf"{INEQUALITY}|\\(?:cup|infty|mathbb|setminus)|\[[^][]*,|,[^][,]*\]|[Rr]eal")
_MAX_DEPTH = 8


@dataclass(frozen=True, slots=True)
class Interval:
    """The numbers between two bounds. `has_low` and `has_high` say whether each bound is included."""

    low: str | None
    """None stands for infinity."""
    high: str | None
    has_low: bool = False
    has_high: bool = False


@dataclass(frozen=True, slots=True)
class Region:
    """A set of real numbers, made by joining intervals or other regions with one operator."""

    operator: str
    """`or`, `and`, `without`, or a comma, which means "and" unless that leaves nothing."""
    parts: tuple["Region | Interval", ...]
    variable: str = ""

    def walk(self) -> Iterator["Region | Interval"]:
        yield self
        for part in self.parts:
            yield from part.walk() if isinstance(part, Region) else [part]

    @property
    def bounds(self) -> list[str]:
        """The distinct finite bounds of its intervals, as written."""
        ends = (end for part in self.walk() if isinstance(part, Interval) for end in (part.low, part.high))
        return list(dict.fromkeys(filter(None, ends)))

    @property
    def variables(self) -> set[str]:
        return {part.variable for part in self.walk() if isinstance(part, Region) and part.variable}


@lru_cache(maxsize=4096)
def as_region(tidied: str) -> Region | None:
    """Returns the set of numbers that the text describes, or None unless it is solved for one variable."""
    region = _read(re.sub(r"\\text\{(except|but)\}", r" \1 ", tidied), 0)
    return region if region and len(region.variables) <= 1 else None


def same_region(given_text: str, gold_text: str, same_bound: Callable[[str, str], bool]) -> bool | None:
    """Returns whether the two texts describe the same set of numbers, where `same_bound` compares two bounds.

    Returns None if either is not a region, or if the gold answer has a redundant bound, which this comparison would
    ignore.
    """
    if not _SIGN_OF_A_REGION.search(f"{given_text} {gold_text}"):
        return None
    given, gold = as_region(given_text), as_region(gold_text)
    placed = _placed(gold) if given and gold else None
    if not given or not gold or not placed:
        return None
    places, expected = placed
    if given.variables and gold.variables and given.variables != gold.variables:
        return False
    given_places = {}
    for bound in given.bounds:
        if (twin := next((each for each in gold.bounds if same_bound(bound, each)), None)) is None:
            return False
        given_places[bound] = places[twin]
    return _cells(given, given_places, max(places.values(), default=-1) + 1) == expected


def _placed(gold: Region) -> tuple[dict[str, int], set[int]] | None:
    """Returns the cell of each bound, and the cells that the region covers."""
    for index in range(SAMPLE_POINTS):  # bounds such as a and 2a are in order only at some points
        values = {bound: value for bound in gold.bounds if (value := _value(bound, index)) is not None}
        order = sorted(set(values.values()))
        places = {bound: 2 * order.index(value) + 1 for bound, value in values.items()}
        cells = _cells(gold, places, 2 * len(order)) if len(values) == len(gold.bounds) else None
        if cells and all(len(cells & {place - 1, place, place + 1}) in (1, 2) for place in places.values()):
            return places, cells
    return None


def _value(bound: str, index: int) -> Fraction | None:
    if (number := as_number(bound)) and not number.letter:
        return number.value
    formula = formula_of(bound)
    return real_value(formula[0], sample_point(index)) if formula else None


def _cells(region: Region | Interval, places: dict[str, int], last: int) -> set[int] | None:
    """Returns the cells that the region covers.

    Returns None if an interval is empty or backwards, as the point (3, 1) is, or contains another, which is a hedge.
    """
    if isinstance(region, Interval):
        start = places[region.low] + (not region.has_low) if region.low else 0
        end = places[region.high] - (not region.has_high) if region.high else last
        return set(range(start, end + 1)) or None
    parts = [cells for part in region.parts if (cells := _cells(part, places, last)) is not None]
    if len(parts) < len(region.parts):
        return None
    if region.operator == "without":
        return parts[0].difference(*parts[1:])
    if any(one <= other for one, other in permutations(parts, 2)):
        return None
    shared = set.intersection(*parts)
    return shared if region.operator == "and" or (region.operator == "," and shared) else set.union(*parts)


def _read(text: str, depth: int) -> Region | None:
    text = unwrapped(text)
    if depth > _MAX_DEPTH:
        return None
    if _EVERYTHING.fullmatch(unmarked(text)):
        return Region("or", (Interval(None, None),))
    for operator, separator in (
        ("or", r"(?:, ?)?\bor\b"), (",", r"[,;](?! ?and\b)"), ("and", r"(?:, ?)?\b(?:and|but)\b"),
        ("named", r"\\in(?![a-z])"), ("or", r"\\cup|(?<=[)\]]) ?U ?(?=[(\[])"),
        ("without", r"\\setminus|\bexcept\b|-(?= ?\\\{)"),
    ):  # fmt: skip
        pieces = split_outside_brackets(text, separator)[::2]
        if len(pieces) > 1:
            return _named(pieces, depth) if operator == "named" else _joined(operator, pieces, depth)
    if (content := inside(text, (r"\{",), (r"\}",))) is not None:
        if builder := _SET_BUILDER.fullmatch(content):
            region = _read(builder[2].strip(), depth + 1)
            # The variable of a set-builder is only a placeholder.
            return _anonymous(region) if region and region.variables == {compact(builder[1])} else None
        return Region("or", tuple(map(_point, split_outside_brackets(content, ",")[::2]))) if content else None
    if (content := inside(text, ("(", "["), (")", "]"))) is not None:
        ends = split_outside_brackets(content, "[,;]")[::2]
        return _interval(ends[0], ends[1], text[0] == "[", text[-1] == "]") if len(ends) == 2 else None
    return _relation(text, depth)


def _joined(operator: str, pieces: list[str], depth: int) -> Region | None:
    parts: list[Region | None] = []
    for index, piece in enumerate(pieces):
        part = _read(piece, depth + 1)
        if not part and operator == "without" and index:
            part = Region("or", (_point(piece),))
        elif not part and index and re.fullmatch(rf"{_VARIABLE} ?\\ne .+", pieces[0]):
            part = _read(pieces[0].partition(r"\ne ")[0] + r"\ne " + piece, depth + 1)  # x is not 1, 2
        parts.append(part)
    if operator in ("and", ",") and not re.search(INEQUALITY, "".join(pieces)):
        operator = "or"  # "(0, 1) and (2, 3)" lists two intervals
    return Region(operator, tuple(filter(None, parts))) if all(parts) else None


def _named(pieces: list[str], depth: int) -> Region | None:
    region = _read(pieces[1], depth + 1) if len(pieces) == 2 and re.fullmatch(_VARIABLE, pieces[0]) else None
    return region and Region("or", (region,), compact(pieces[0]))


def _anonymous(region: Region) -> Region:
    return Region(
        region.operator, tuple(_anonymous(each) if isinstance(each, Region) else each for each in region.parts)
    )


def _point(value: str) -> Interval:
    return Interval(value or "?", value or "?", True, True)


def _interval(low: str, high: str, has_low: bool, has_high: bool, variable: str = "") -> Region | None:
    if not low or not high:
        return None
    start, end = None if compact(low) == r"-\infty" else low, None if compact(high).lstrip("+") == r"\infty" else high
    if (has_low and not start) or (has_high and not end):
        return None
    return Region("or", (Interval(start, end, has_low, has_high),), compact(variable))


def _relation(text: str, depth: int) -> Region | None:
    pieces = split_outside_brackets(text, f"{INEQUALITY}|=")
    if pieces[1:2] in ([">"], [r"\ge"]):
        pieces = [{">": "<", r"\ge": r"\le", "<": ">", r"\le": r"\ge"}.get(piece, piece) for piece in reversed(pieces)]
    sides, signs = pieces[::2], pieces[1::2]
    places = [index for index, side in enumerate(sides) if re.fullmatch(_VARIABLE, side) and variables_in(side)]
    if len(sides) == 3 and 1 in places and set(signs) <= {"<", r"\le"}:
        places = [1]
    if len(places) != 1 or not signs or not all(sides):
        return None
    variable = sides.pop(places[0])
    if any(variables_in(variable) & variables_in(side) for side in sides):
        return None
    closed = [sign == r"\le" for sign in signs]
    match signs, places[0]:
        case ["<" | r"\le", "<" | r"\le"], 1:
            return _interval(sides[0], sides[1], closed[0], closed[1], variable)
        case ["<" | r"\le"], 0:
            return _interval(r"-\infty", sides[0], False, closed[0], variable)
        case ["<" | r"\le"], 1:
            return _interval(sides[0], r"\infty", closed[0], False, variable)
        case ["="], _:
            return Region("or", (_read(sides[0], depth + 1) or _point(sides[0]),), compact(variable))
        case [r"\ne"], _:
            values = with_each_sign(sides[0])
            return Region("without", (Interval(None, None), *map(_point, values)), compact(variable))
    return None
