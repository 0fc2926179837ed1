"""Excel workbooks. Formulas are never evaluated."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection
from typing import Any

from probing_jax.data.limits import MAX_CELLS
from probing_jax.data.readers.header import HEADER_ROWS, from_grid
from probing_jax.data.readers.table import Table
from probing_jax.data.user_files import check_size
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]{1,3})(\d+):[A-Z]{1,3}(\d+)""")


def read_workbook(name: str, data: bytes, wanted: Collection[str], sheet: str | None) -> Table:
    from openpyxl.reader.excel import ExcelReader, load_workbook

    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        check_size(f"{name}, unpacked,", sum(part.file_size for part in archive.infolist()))
        with warnings.catch_warnings():
            # About styles and extensions, which we do not read.
            warnings.filterwarnings("ignore", ".*(style|extension|header or footer|print area)", module="openpyxl")
            reader = ExcelReader(io.BytesIO(data), read_only=True, keep_links=False)
            reader.read()
            title = _choose_sheet(name, reader.wb, sheet)
            cells = saved = _cells(reader.wb[title])
            if any(cell.data_type == "f" for row in cells for cell in row):
                saved = _cells(load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)[title])
            # openpyxl gives merged ranges only in the mode that builds every cell, and takes many times the memory.
            part = next(link.target for found, link in reader.parser.find_sheets() if found.name == title)
            merged = _MERGED.findall(archive.read(part))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged workbook can fail in the zip, XML or spreadsheet layer.
        raise InputError(
            f"{name} is not a readable Excel workbook ({error!r}). Save it again as .xlsx or CSV."
        ) from None
    rows = [list(map(_value, *pair)) for pair in zip(cells, saved, strict=True)]
    width = max(map(len, rows), default=0)
    rows = [row + [None] * (width - len(row)) if row else row for row in rows]
    _fill_down(rows, merged)
    return from_grid(name, list(enumerate(rows, 1)), wanted, "row")


def _cells(sheet: Any) -> list[tuple[Any, ...]]:
    sheet.reset_dimensions()  # The range that a sheet declares is often wrong.
    rows, filled, width = [], 0, 0
    for row in sheet.iter_rows():
        filled += bool(row)
        width = max(width, len(row))
        if filled * width > MAX_CELLS:
            raise InputError(f"The sheet {sheet.title!r} has more than the limit of {MAX_CELLS:,} cells. Use CSV.")
        rows.append(row)
    return rows


def _value(cell: Any, saved: Any) -> Any:
    """A formula gives its saved result. One that has none is a text that happens to start with "="."""
    from openpyxl.utils.escape import unescape

    if saved.data_type == "e":
        return None
    value = cell.value if saved.value is None and saved.data_type != "str" else saved.value
    return unescape(value) if isinstance(value, str) else value


def _fill_down(rows: list[list[Any]], merged: list[tuple[bytes, bytes, bytes]]) -> None:
    """A cell that is merged over several rows, as a thread's id may be, belongs to each of them."""
    from openpyxl.utils import column_index_from_string

    for letters, first, last in merged:
        column = column_index_from_string(letters.decode()) - 1
        span = [row for row in rows[int(first) - 1 : int(last)] if column < len(row)]
        for row in span:
            row[column] = span[0][column]


def _choose_sheet(name: str, book: Any, sheet: str | None) -> str:
    shown = [each for each in book.worksheets if each.sheet_state == "visible"]
    filled = [each.title for each in shown if any(map(any, each.iter_rows(1, HEADER_ROWS, 1, 50, values_only=True)))]
    if sheet is None and len(filled) > 1:
        raise InputError(f"{name} has data on several sheets: {listed(filled)}. Choose one with sheet (--sheet).")
    if sheet is not None and sheet not in book.sheetnames:
        raise InputError(f"{name} has no sheet {sheet!r}. It has {listed(book.sheetnames)}.")
    return sheet or (filled or book.sheetnames)[0]
