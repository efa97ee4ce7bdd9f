"""Small .xlsx files, written without a library."""

import zipfile
from dataclasses import dataclass
from xml.sax.saxutils import escape

MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
PACKAGE = "http://schemas.openxmlformats.org/package/2006"
GENERAL, DATE, TIME, PERCENT = range(4)
FORMATS = "".join(f'<xf numFmtId="{number}"/>' for number in (0, 14, 20, 9))


@dataclass
class Cell:
    value: object
    style: int = GENERAL
    formula: str = ""
    is_error: bool = False


def write_workbook(path, sheets, hidden=(), merged=()):
    """`sheets` maps titles to rows of cells. `merged` has ranges such as "A2:A3"."""
    listed = "".join(
        f'<sheet name="{title}" sheetId="{n}" r:id="s{n}" state="{"hidden" if title in hidden else "visible"}"/>'
        for n, title in enumerate(sheets, start=1)
    )
    parts = [(f"s{n}", "worksheet", f"worksheets/sheet{n}.xml") for n in range(1, len(sheets) + 1)]
    merges = "".join(f'<mergeCell ref="{cells}"/>' for cells in merged)
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("[Content_Types].xml", f'<Types xmlns="{PACKAGE}/content-types"/>')
        book.writestr("_rels/.rels", _relations([("w", "officeDocument", "xl/workbook.xml")]))
        book.writestr("xl/workbook.xml", f'<workbook {MAIN} xmlns:r="{RELATIONS}"><sheets>{listed}</sheets></workbook>')
        book.writestr("xl/_rels/workbook.xml.rels", _relations([*parts, ("t", "styles", "styles.xml")]))
        book.writestr("xl/styles.xml", f"<styleSheet {MAIN}><cellXfs>{FORMATS}</cellXfs></styleSheet>")
        for (_, _, name), rows in zip(parts, sheets.values(), strict=True):
            data = "".join(_row(number, cells) for number, cells in enumerate(rows, start=1))
            ending = f"<mergeCells>{merges}</mergeCells>" if merges else ""
            book.writestr(f"xl/{name}", f"<worksheet {MAIN}><sheetData>{data}</sheetData>{ending}</worksheet>")
    return path


def _relations(parts):
    listed = "".join(f'<Relationship Id="{key}" Type="{RELATIONS}/{kind}" Target="{to}"/>' for key, kind, to in parts)
    return f'<Relationships xmlns="{PACKAGE}/relationships">{listed}</Relationships>'


def _row(number, cells):
    filled = (_cell(f"{chr(65 + column)}{number}", cell) for column, cell in enumerate(cells) if cell is not None)
    return f'<row r="{number}">{"".join(filled)}</row>'


def _cell(place, cell):
    if isinstance(cell, str):
        return f'<c r="{place}" t="inlineStr"><is><t xml:space="preserve">{escape(cell)}</t></is></c>'
    cell = cell if isinstance(cell, Cell) else Cell(cell)
    formula = f"<f>{cell.formula}</f>" if cell.formula else ""
    value = "" if cell.value is None else f"<v>{cell.value}</v>"
    return f'<c r="{place}" s="{cell.style}" t="{"e" if cell.is_error else "n"}">{formula}{value}</c>'
