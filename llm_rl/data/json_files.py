"""Rows from JSON Lines and JSON."""

import json
from collections.abc import Iterable
from typing import Any

from llm_rl.errors import InputError
from llm_rl.records import Row

_EXAMPLE = '{"prompt": "...", "answer": "..."}'


def json_lines_rows(lines: Iterable[str], name: str) -> list[Row]:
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
    return rows


def json_rows(text: str, name: str) -> list[Row]:
    """A list of objects, bare or as an object's only list; or JSON Lines under the other suffix."""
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
    return document


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)
