"""From a spreadsheet's cells to rows, whatever the kind of file."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from llm_rl.data.cells import Unusable, canonical
from llm_rl.data.columns import PROMPT_NAMES
from llm_rl.errors import InputError
from llm_rl.records import Row
from reward_models.backslashes import with_backslashes

log = logging.getLogger(__name__)

HEADER_SEARCH_ROWS = 20
TOTALS = "a spreadsheet's totals"

_LONGEST_NAME = 50
# A summary row has at most one number after its label. "Mean 2,4,6" is a real question.
_COUNT = r"[\s:.=(]*+(?:\d++(?:[.,]\d{3})*(?:[.,]\d++)?\s*+[a-z]*+\)?)?"
_TOTAL = re.compile(rf"(?:grand |sub-? ?)?totals?(?: (?:rows|questions|problems))?{_COUNT}", re.IGNORECASE)
_SUMMARY = re.compile(
    rf"(?:sum|average|avg|mean|count|summe|gesamt|totale|totaal|итого|合计|总计|合計){_COUNT}", re.IGNORECASE
)
_SUMMARY_ROWS = 3
_ERROR_VALUE = re.compile(r"#(?:REF!|NAME\?|VALUE!|DIV/0!|N/A|NULL!|NUM!|SPILL!|CALC!)")


def header_rank(cells: Sequence[Any], expected: Collection[str]) -> tuple[int, int]:
    """Returns how many `expected` names a row has, and how many names in all.

    The row with the highest such pair is the header.
    """
    texts = [str(cell) for cell in cells]
    if any(len(text) >= _LONGEST_NAME or text.strip()[:1].isdigit() for text in texts):
        known = {canonical(text) for text in texts} & set(expected)
        return (len(known), 0) if len(known) > 1 else (0, 0)  # a column may be named 2024
    return len({canonical(text) for text in texts} & set(expected)), sum(map(bool, texts))


def is_answer_column(name: str, expected: Collection[str]) -> bool:
    """Whether `name` is among the `expected` column names, and is not one for a prompt or a completion."""
    return canonical(name) in {*expected} - {*PROMPT_NAMES, "completion"}


def named_rows(
    records: Iterable[tuple[str, Sequence[Any]]], name: str, expected: Collection[str], overflow_fix: str
) -> Iterator[tuple[str, Row]]:
    """Takes the header and the rows below it, each as a location for messages and a list of cells.

    Yields each row's location and its values by column. `overflow_fix` is the advice for a row that is wider than the
    header.
    """
    records = iter(records)
    header = [str(cell).strip() for cell in next(records, ("", []))[1]]
    while header and not header[-1]:
        header.pop()
    _check_header(header, name, expected)
    names = [column for column in header if column]
    unnamed = set()
    for place, given in records:
        cells = [_stripped(cell) if isinstance(cell, str) else cell for cell in given]
        if any(cell != "" for cell in cells[len(header) :]):
            raise InputError(f"{place}, has more cells than the header. {overflow_fix}")
        if cells[: len(header)] == header:
            continue  # files that were joined end to end
        filled = [(number, cell) for number, cell in enumerate(cells[: len(header)]) if cell != ""]
        unnamed |= {number + 1 for number, _ in filled if not header[number]}
        yield place, dict.fromkeys(names) | {header[number]: cell for number, cell in filled if header[number]}
    if unnamed:
        log.warning("%s: unused columns without a header: number %s.", name, ", ".join(map(str, sorted(unnamed))))


def restore_numbers(rows: list[Row]) -> None:
    """Converts a column's texts to numbers in place, if all would print back the same. So 025 and 1e3 stay text."""
    kinds: tuple[Any, ...] = (int, float)
    for column in rows[0] if rows else ():
        for kind in kinds:
            with suppress(ValueError, TypeError):
                if all(row[column] is None or repr(kind(row[column])) == row[column] for row in rows):
                    for row in rows:
                        row[column] = row[column] and kind(row[column])
                    break


def check_sheet_row(row: Row, prompt_column: str | None, rows_after: int) -> None:
    """Raises `Unusable` for a row that sums up the others, or whose prompt is a formula's error."""
    prompt = str(row.get(prompt_column or "") or "")
    if _ERROR_VALUE.fullmatch(prompt):
        raise Unusable("a formula's error as the prompt")
    # If the prompt cell is empty or just a number, a label such as "Total" may be in another column.
    labels = [cell for cell in row.values() if isinstance(cell, str)] if not prompt.strip("0123456789.,") else [prompt]
    if any(_TOTAL.fullmatch(text) or (rows_after < _SUMMARY_ROWS and _SUMMARY.fullmatch(text)) for text in labels):
        raise Unusable(TOTALS)


def _check_header(header: list[str], name: str, expected: Collection[str]) -> None:
    names = [column for column in header if column]
    is_question = any("?" in column or len(column.split()) > 4 for column in names)
    has_numbers = sum(bool(re.match(r"[-$\\]?\d|\$|\\", column)) for column in names) >= len(names) / 2
    if names and (is_question or has_numbers) and not any(canonical(column) in expected for column in names):
        raise InputError(
            f"{name} seems to have no header row: it starts with {', '.join(names)[:80]!r}. "
            "Add a first row that names the columns, such as question,answer."
        )
    if repeated := {column for column in names if names.count(column) > 1}:
        raise InputError(f"{name} has two columns named '{min(repeated)}'. Rename one.")


def _stripped(cell: str) -> str:
    r"""Strips the cell. It restores backslashes first, because a leading form feed may be the `\f` of `\frac`."""
    return (with_backslashes(cell) if cell[:1] in ("\f", "\t", "\v") else cell).strip()
