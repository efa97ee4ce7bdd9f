"""Reading matrices, vectors and ratios as rows of entries."""

import re

from reward_models.equivalence.members import tuple_items
from reward_models.notation import split_outside_brackets
from reward_models.quantities import as_number

type Rows = list[list[str]]

_MATRIX = re.compile(
    r"(?:[(\[] ?\\begin\{(array|matrix)\}(?:\{[lcr| ]*\})?|\\begin\{([pb]matrix)\})(?P<body>(?:(?!\\begin).)*?)"
    r"\\end\{\w+\}(?(1) ?[)\]])"
)
_PLACE = "\0"


def matrix_rows(tidied: str) -> Rows | None:
    """The entries of a matrix, or of a sum of multiples of matrices. None for a product or a power of them."""
    matrices = [_rows(matrix["body"]) for matrix in _MATRIX.finditer(tidied)]
    if not matrices or len({tuple(map(len, rows)) for rows in matrices}) > 1:
        return None
    frame = _MATRIX.sub(_PLACE, tidied)
    if frame == _PLACE:
        return matrices[0]
    terms = filter(None, split_outside_brackets(frame, "[-+]")[::2])
    if any(term.count(_PLACE) != 1 for term in terms) or re.search(rf"[{{(/] ?{_PLACE}|{_PLACE} ?[)}}^!]", frame):
        return None
    rows = zip(*matrices, strict=True)
    return [[_entry(frame, entries) for entries in zip(*row, strict=True)] for row in rows]


def _rows(body: str) -> Rows:
    return [[entry.strip() for entry in row.split("&")] for row in body.split("\\\\") if row.strip()]


def _entry(frame: str, entries: tuple[str, ...]) -> str:
    scale, entry = as_number(frame.removesuffix(_PLACE).strip()), as_number(entries[0])
    if scale and entry and scale.terms and abs(scale.terms[0]) == 1:  # a common denominator in front is no work left
        return str(scale.value * entry.value)
    remaining = iter(entries)
    return re.sub(_PLACE, lambda _: f"({next(remaining)})", frame)


def bracketed_rows(tidied: str, like: Rows) -> Rows | None:
    """`(1, 2)` as a row or a column, whichever `like` is, and `[[1, 2], [3, 4]]` as its rows."""

    def items(text: str) -> list[str] | None:
        return tuple_items(f"({text[1:-1]})" if text.startswith("[") and text.endswith("]") else text)

    outer = items(tidied)
    if outer is None:
        return None
    return [outer] if len(like) == 1 else [items(row) or [row] for row in outer]


def ratio_terms(tidied: str) -> list[str] | None:
    """The terms of `2 : 3`. A fraction has them too, so that it can be compared with a ratio."""
    terms = split_outside_brackets(tidied, ":")[::2]
    if len(terms) > 1:
        return terms
    number = as_number(tidied)
    return [str(number.value.numerator), str(number.value.denominator)] if number and number.is_reduced else None
