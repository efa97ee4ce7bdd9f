"""Rows from CSV and TSV files, as spreadsheets and people save them."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice

from llm_rl.data.sheets import HEADER_SEARCH_ROWS, header_rank, is_answer_column, named_rows, restore_numbers
from llm_rl.errors import InputError
from llm_rl.records import Row

_SEPARATORS = ",;\t|"
_MAX_CELL_CHARACTERS = 1 << 24
# Spreadsheets that use decimal commas separate cells with semicolons, so in such a file even 1,000 is ambiguous.
_ANY_COMMA = re.compile(r"-?\d+(?:\.\d{3})*,\d+[^\d,]*")
_DECIMAL_COMMA = re.compile(rf"(?!-?[1-9]\d{{0,2}},\d{{3}}(?!\d)){_ANY_COMMA.pattern}")


def csv_rows(text: str, name: str, expected: Collection[str]) -> list[Row]:
    """Returns the rows of a CSV or TSV text. `name` is the file's, for messages.

    `expected` holds likely column names, in canonical form. They help to tell the header from a title above it.
    """
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    separator, skipped = _find_header(text, expected)
    records = (
        (f"{name}, line {line}", cells) for line, cells in islice(_records(text, separator, name), skipped, None)
    )
    rows: list[Row] = []
    answers: list[str] = []
    for place, row in named_rows(records, name, expected, f"Put quotes around text that has {separator!r}."):
        if not rows:
            answers = [column for column in row if is_answer_column(column, expected)]
        if separator != ",":
            _refuse_decimal_comma(row, answers, _ANY_COMMA if separator == ";" else _DECIMAL_COMMA, place)
        rows.append(row)
    restore_numbers(rows)
    return rows


def _records(text: str, separator: str, name: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that is not blank, with the number of the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t", strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line}, has a stray or unclosed quote ({error}). Inside quotes, write a quote twice."
        ) from None


def _find_header(text: str, expected: Collection[str]) -> tuple[str, int]:
    """Returns the separator and the number of rows above the header, which is the row that `header_rank` prefers."""
    candidates = {}
    for separator in _SEPARATORS:
        rows = islice(_records(text[: 1 << 20], separator, "", strict=False), HEADER_SEARCH_ROWS)
        for index, (_, cells) in enumerate(rows):
            candidates[separator, index] = (*header_rank(cells, expected), -index)
    return max(candidates, key=candidates.__getitem__, default=(",", 0))


def _refuse_decimal_comma(row: Row, answers: list[str], doubtful: re.Pattern[str], place: str) -> None:
    for column in answers:
        if (cell := row[column]) and doubtful.fullmatch(cell):
            raise InputError(
                f"{place}: the comma in the answer '{cell}' could mark decimals, thousands or a list. "
                "Write 3.5, 1000 or '3, 5'."
            )
