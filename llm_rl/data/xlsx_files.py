"""Rows from Excel workbooks."""

import logging
import math
from collections.abc import Collection
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

from llm_rl.data.sheets import HEADER_SEARCH_ROWS, header_rank, is_answer_column, named_rows, restore_numbers
from llm_rl.errors import InputError, briefly
from llm_rl.records import Row

log = logging.getLogger(__name__)

Lines = list[tuple[int, list[Any]]]
"""A sheet's rows that are not blank, each with the number that Excel shows beside it."""

_EXCEL_DIGITS = 15
_LARGEST_DENOMINATOR = 1000


def xlsx_rows(path: Path, chosen: str | None, default_split: str, expected: Collection[str]) -> list[Row]:
    """Returns the rows of the `chosen` sheet, else of the sheet named `default_split`, else of the only likely one.

    `expected` holds likely column names, in canonical form. They help to tell the header from a title above it.
    """
    sheets = _sheets(path, chosen)
    if not sheets:
        return []
    title = chosen or _only_sheet(path, sheets, default_split, expected)
    name = f"{path}, sheet '{title}'"
    lines = sheets[title]
    records = ((f"{name}, row {number}", cells) for number, cells in lines[_find_header(lines, expected)[1] :])
    rows = [row for _, row in named_rows(records, name, expected, "Give that column a name, or clear the cell.")]
    for column in rows[0] if rows else ():
        is_answer = is_answer_column(column, expected)
        for row in rows:
            if isinstance(row[column], float):
                row[column] = _number_text(row[column], is_answer)
    restore_numbers(rows)
    return rows


def _sheets(path: Path, chosen: str | None) -> dict[str, Lines]:
    """Returns the chosen sheet, or else all that are visible and not empty."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with CalamineWorkbook.from_path(path) as book:
            tables = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            if chosen and chosen not in (names := [sheet.name for sheet in tables]):
                raise InputError(f"{path} has no sheet '{chosen}'. Set its split to one of: {', '.join(names)}.")
            visible = [sheet.name for sheet in tables if sheet.visible == SheetVisibleEnum.Visible]
            sheets = {
                title: _lines(book.get_sheet_by_name(title, load_merged_cells=True))
                for title in ([chosen] if chosen else visible)
            }
    except (CalamineError, OSError) as error:
        raise InputError(
            f"Cannot read {path}: {briefly(error)}. Save it as an Excel workbook without a password, or as CSV."
        ) from None
    return {title: lines for title, lines in sheets.items() if lines}


def _lines(sheet: Any) -> Lines:
    """Returns the sheet's rows that are not blank, with their numbers.

    Formulas give their saved values. Dates and times stay Python objects, so they are never taken for answers.
    """
    from python_calamine import CellError

    top, left = sheet.start or (0, 0)
    grid = [
        [cell.value if isinstance(cell, CellError) else cell for cell in cells]
        for cells in sheet.to_python(preserve_errors=True)
    ]
    # Cells merged downwards, such as a passage beside its questions, belong to each of their rows.
    for (first, column), (last, _) in sheet.merged_cell_ranges:
        if first >= top and 0 <= column - left < sheet.width:
            for row in range(first + 1 - top, min(last + 1 - top, len(grid))):
                if _is_filled(grid[row]):
                    grid[row][column - left] = grid[first - top][column - left]
    return [(number, cells) for number, cells in enumerate(grid, start=top + 1) if _is_filled(cells)]


def _is_filled(cells: list[Any]) -> bool:
    return any(str(cell).strip() for cell in cells)


def _only_sheet(path: Path, sheets: dict[str, Lines], default_split: str, expected: Collection[str]) -> str:
    candidates = [title for title in sheets if title.strip().lower() == default_split]
    candidates = candidates or [title for title, lines in sheets.items() if _find_header(lines, expected)[0]]
    title, *rivals = candidates or sheets
    if rivals:
        raise InputError(
            f"{path} has several sheets that may hold the problems: {', '.join([title, *rivals])}. "
            f"Keep only one, or name it as in '{{name: {path}, split: \"{title}\"}}'."
        )
    if others := [other for other in sheets if other != title]:
        log.warning("%s: read the sheet '%s', and not: %s.", path, title, ", ".join(others))
    return title


def _find_header(lines: Lines, expected: Collection[str]) -> tuple[int, int]:
    """Returns how many known names the header has, and how many lines are above it."""
    ranks = [header_rank(cells, expected) for _, cells in lines[:HEADER_SEARCH_ROWS]]
    return max(ranks)[0], ranks.index(max(ranks))


def _number_text(number: float, is_answer: bool) -> str:
    """Returns the number as text, to Excel's precision. An answer that was typed as 1/3 becomes "1/3" again."""
    rounded = float(f"{number:.{_EXCEL_DIGITS}g}")
    if rounded.is_integer():
        return str(int(number if abs(number) < 2**53 and number.is_integer() else Decimal(repr(rounded))))
    if is_answer and math.isfinite(number) and float(f"{number:.12g}") != rounded:
        fraction = Fraction(number).limit_denominator(_LARGEST_DENOMINATOR)
        if math.isclose(fraction, number, rel_tol=1e-14):
            return str(fraction)
    return format(Decimal(repr(rounded)), "f")
