"""Reading matrices, vectors and ratios as rows of entries."""

import re
from math import gcd, lcm

from reward_models.equivalence.members import tuple_items
from reward_models.notation import split_outside_brackets, unwrapped
from reward_models.quantities import Description, as_number

type Rows = list[list[str]]

_MATRIX = re.compile(
    r"([(\[] ?)?\\begin\{(?:array|[pb]?matrix)\}(?:\{[lcr| ]*\})?(?P<body>(?:(?!\\begin).)*?)\\end\{\w+\}(?(1) ?[)\]])"
)
_PLACE = "\0"


def as_matrices(given: str, gold: str) -> tuple[Rows, Rows] | None:
    """Returns the rows of both answers, or None unless one is a matrix and the other a matrix or a bracketed list."""
    rows, gold_rows = _matrix_rows(given), _matrix_rows(gold)
    rows = rows or (gold_rows and _bracketed_rows(given, like=gold_rows))
    gold_rows = gold_rows or (rows and _bracketed_rows(gold, like=rows))
    return (rows, gold_rows) if rows and gold_rows else None


def _matrix_rows(tidied: str) -> Rows | None:
    """Returns the entries of a matrix, or of a sum of multiples of matrices.

    Returns None for anything else, such as a product or a power of matrices.
    """
    matrices = [_rows(matrix["body"]) for matrix in _MATRIX.finditer(tidied)]
    if not matrices or len({tuple(map(len, rows)) for rows in matrices}) > 1:
        return None
    frame = _MATRIX.sub(_PLACE, tidied)
    if frame == _PLACE:
        return matrices[0]
    terms = filter(None, split_outside_brackets(frame, "[-+]")[::2])
    if any(term.count(_PLACE) != 1 for term in terms) or re.search(
        rf"(?:[{{(/|]|\\[a-z]+(?<!\\cdot)) ?{_PLACE}|{_PLACE} ?[)}}^!]", frame
    ):
        return None
    rows = zip(*matrices, strict=True)
    return [[_entry(frame, entries) for entries in zip(*row, strict=True)] for row in rows]


def _rows(body: str) -> Rows:
    return [[entry.strip() for entry in row.split("&")] for row in body.split("\\\\") if row.strip()]


def _entry(frame: str, entries: tuple[str, ...]) -> str:
    scale, entry = as_number(frame.removesuffix(_PLACE).strip()), as_number(entries[0])
    if scale and entry and scale.terms and abs(scale.terms[0]) == 1:  # a factor such as 1/3 counts as worked out
        return str(scale.value * entry.value)
    remaining = iter(entries)
    return re.sub(_PLACE, lambda _: f"({next(remaining)})", frame)


def _bracketed_rows(tidied: str, like: Rows) -> Rows | None:
    """Reads `(1, 2)` as a row or a column, to match the shape of `like`, and `[[1, 2], [3, 4]]` as two rows."""

    def items(text: str) -> list[str] | None:
        return tuple_items(f"({text[1:-1]})" if text.startswith("[") and text.endswith("]") else text)

    outer = items(tidied)
    if outer is None:
        return None
    return [outer] if len(like) == 1 else [items(row) or [row] for row in outer]


def as_ratios(given: str, gold: str) -> tuple[list[str], list[str]] | None:
    """Returns the terms of both answers, or None unless one is a ratio, `2 : 3`, and the other a ratio or fraction."""
    if ":" not in given + gold:
        return None
    terms, gold_terms = _ratio_terms(given), _ratio_terms(gold)
    values = [number.value for term in gold_terms or () if (number := as_number(unwrapped(term)))]
    # Whole numbers are left as they are: 4:30 may be a time, and 4:6 a score.
    if gold_terms and len(values) == len(gold_terms) and any(value.denominator > 1 for value in values):
        whole = [int(value * lcm(*(each.denominator for each in values))) for value in values]
        if terms and all(map(str.isdigit, terms)):
            gold_terms = [str(term // gcd(*whole)) for term in whole]
    return (terms, gold_terms) if terms and gold_terms else None


def _ratio_terms(tidied: str) -> list[str] | None:
    terms = split_outside_brackets(tidied, ":")[::2]
    if len(terms) > 1:
        return terms
    number = as_number(tidied)
    is_bare = number and number.is_reduced and not number.decimals and number.description == Description()
    return [str(number.value.numerator), str(number.value.denominator)] if number and is_bare else None
