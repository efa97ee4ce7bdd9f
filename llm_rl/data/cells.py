"""Reading a row's values, including nested columns, and lists or mappings that were saved as text."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from llm_rl.records import Row

_MAX_LITERAL_CHARACTERS = 1 << 20  # Python's parser needs about a hundred bytes of memory per character
_NUMPY_NOTATION = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)"""
    r"|(?P<wrapper>array\(|,\s*+dtype=[^()]{1,20}\))"
    r"""|(?P<gap>(?<=['"}\]\d.])\s++(?=['"{\[\d-]))""",
    re.DOTALL,
)
_MISSING_AS_TEXT = ("nan", "NaN", "None", "<NA>")
_SURROGATE = re.compile("[\ud800-\udfff]")


def canonical(name: str) -> str:
    """Returns a column's name in lower case, with underscores between its words."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def value_at(row: Row, column: str | None) -> Any:
    """Returns the value of a column such as `answer` or `reward_model.ground_truth`, or None."""
    if column is None or column in row:
        return row.get(column or "")
    outer, _, inner = column.partition(".")
    mapping = decoded(row.get(outer))
    return mapping.get(inner) if isinstance(mapping, dict) else None


def decoded(value: Any) -> Any:
    """Returns the list or mapping in a text that JSON, Python or numpy printed. Other values come back unchanged."""
    if not isinstance(value, str):  # rows passed from Python may hold arrays and tuples
        return value.tolist() if isinstance(value, np.ndarray) else list(value) if isinstance(value, tuple) else value
    if (text := value.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) <= _MAX_LITERAL_CHARACTERS:
        # numpy prints no commas, and Python would read its ['1' '2'] as ['12'].
        literal = _NUMPY_NOTATION.sub(lambda match: match["string"] or ("," if match["gap"] else ""), text)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes such as \s in LaTeX
            return json.loads(json.dumps(ast.literal_eval(literal)))  # JSON rejects sets and the like
    return value


def is_empty(value: Any) -> bool:
    """Whether a cell holds nothing. pandas writes a missing value as NaN."""
    if isinstance(value, str):
        return not value.strip()
    return (
        value is None
        or (isinstance(value, float) and math.isnan(value))
        or (isinstance(value, list | dict) and not value)
    )


def is_missing_as_text(value: Any) -> bool:
    """Whether the value is what pandas' `astype(str)` makes of an empty cell, such as "nan" or "None"."""
    return isinstance(value, str) and value.strip() in _MISSING_AS_TEXT


def is_text(value: Any) -> bool:
    """Whether the value is a string that can be tokenised. JSON can hold half of a surrogate pair, which cannot."""
    return isinstance(value, str) and (value.isascii() or not _SURROGATE.search(value))


def without_nulls(value: Any) -> Any:
    """Returns a copy without null entries in its mappings. Parquet pads each mapping with the others' keys."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


class Unusable(Exception):
    """A row cannot become a problem. The message completes "3 rows with ..."."""
