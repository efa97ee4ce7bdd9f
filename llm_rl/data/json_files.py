"""Rows from JSON Lines and JSON."""

import json
from collections.abc import Iterable
from typing import Any

from llm_rl.data.cells import canonical
from llm_rl.errors import InputError
from llm_rl.records import Row

_EXAMPLE = '{"prompt": "...", "answer": "..."}'


def json_lines_rows(lines: Iterable[str | bytes], name: str) -> list[Row]:
    """Returns the object on each line. `name` is the file's, for messages."""
    rows = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(f"{name}, line {number}, is not JSON: {cause}. Put one object on each line.") from None
        if not isinstance(row, dict):
            raise InputError(f"{name}, line {number}, must be an object such as {_EXAMPLE}.")
        rows.append(row)
    return _one_spelling(rows)


def json_rows(text: str, name: str) -> list[Row]:
    """Returns the rows of a .json file: a list of objects, an object that holds one such list, or JSON Lines."""
    try:
        document: Any = json.loads(text or "[]")
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":
            return json_lines_rows(text.split("\n"), name)
        raise InputError(f"{name} is not JSON: {error}.") from None
    if isinstance(document, dict):
        lists = [value for value in document.values() if _is_rows(value) and not any("role" in row for row in value)]
        document = lists[0] if len(lists) == 1 else None if lists else [document]
    if not _is_rows(document):
        raise InputError(f"{name} must hold one list of objects such as {_EXAMPLE}.")
    return _one_spelling(document)


def _one_spelling(rows: list[Row]) -> list[Row]:
    """Merges keys that differ only in spelling, such as `Answer` and `answer`, into one column."""
    first: dict[str, str] = {}
    keys = dict.fromkeys(key for row in rows for key in row)
    renamed = {key: name for key in keys if (name := first.setdefault(canonical(key), key)) != key}
    for row in rows if renamed else ():
        for key, name in renamed.items():
            if key in row and name not in row:
                row[name] = row.pop(key)
    return rows


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)
