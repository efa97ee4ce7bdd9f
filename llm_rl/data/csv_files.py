"""Rows from CSV and TSV files, as spreadsheets and people save them."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from llm_rl.data.columns import PROMPT_NAMES, canonical
from llm_rl.errors import InputError
from llm_rl.records import Row

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_ROWS = 20
_MAX_CELL_CHARACTERS = 1 << 24
# Semicolons are the mark of a spreadsheet with decimal commas, so there even 1,000 is in doubt.
_ANY_COMMA = re.compile(r"-?\d+(?:\.\d{3})*,\d+[^\d,]*")
_DECIMAL_COMMA = re.compile(rf"(?!-?[1-9]\d{{0,2}},\d{{3}}(?!\d)){_ANY_COMMA.pattern}")


def csv_rows(text: str, name: str, expected: Collection[str]) -> list[Row]:
    """`expected` holds column names, in canonical form, that tell the header from a title above it."""
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    separator, skipped = _find_header(text, expected)
    records = islice(_records(text, separator, name), skipped, None)
    header = [cell.strip() for cell in next(records, (0, []))[1]]
    while header and not header[-1]:
        header.pop()
    names = [column for column in header if column]
    if repeated := {column for column in names if names.count(column) > 1}:
        raise InputError(f"{name} has two columns named '{min(repeated)}'. Rename one.")
    answers = [column for column in names if canonical(column) in {*expected} - {*PROMPT_NAMES, "completion"}]
    rows = []
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{name}, line {line}, has more cells than the header. Put quotes around text that has {separator!r}."
            )
        if [cell.strip() for cell in cells[: len(header)]] == header:
            continue  # files that were joined end to end
        row = dict.fromkeys(names) | {
            key: cell.strip() or None for key, cell in zip(header, cells, strict=False) if key
        }
        if separator != ",":
            _refuse_decimal_comma(
                row, answers, _ANY_COMMA if separator == ";" else _DECIMAL_COMMA, f"{name}, line {line}"
            )
        rows.append(row)
    for column in names:
        _restore_numbers(rows, column)
    return rows


def _records(text: str, separator: str, name: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Rows that are not blank, each with the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t", strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line}, has a stray or unclosed quote ({error}). Write a quote as two."
        ) from None


def _find_header(text: str, expected: Collection[str]) -> tuple[str, int]:
    """The separator and the number of rows above the header: the row with most known names, or else most cells."""
    candidates = {}
    for separator in _SEPARATORS:
        rows = islice(_records(text[: 1 << 20], separator, "", strict=False), _HEADER_SEARCH_ROWS)
        for index, (_, cells) in enumerate(rows):
            known = len({canonical(cell) for cell in cells} & set(expected))
            looks_like_names = all(len(cell) < 50 and not cell.strip()[:1].isdigit() for cell in cells)
            candidates[separator, index] = (known * looks_like_names, looks_like_names * sum(map(bool, cells)), -index)
    return max(candidates, key=candidates.__getitem__, default=(",", 0))


def _refuse_decimal_comma(row: Row, answers: list[str], doubtful: re.Pattern[str], place: str) -> None:
    for column in answers:
        if (cell := row[column]) and doubtful.fullmatch(cell):
            raise InputError(
                f"{place}: the comma in the answer '{cell}' could mark decimals, thousands or a list. "
                "Write 3.5, 1000 or '3, 5'."
            )


def _restore_numbers(rows: list[Row], column: str) -> None:
    """Only where every cell reads back exactly as written, so that 025 and 1e3 stay text."""
    kinds: tuple[Any, ...] = (int, float)
    for kind in kinds:
        with suppress(ValueError):
            if all(row[column] is None or repr(kind(row[column])) == row[column] for row in rows):
                for row in rows:
                    row[column] = row[column] and kind(row[column])
                return
