"""The sheets of a workbook, which are read as the text tables that they would be saved as."""

import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchvf.data.layout import listed
from torchvf.data.readers.cells import is_number
from torchvf.data.readers.notes import library, say
from torchvf.data.readers.options import Choice, find
from torchvf.data.readers.text import check_text_size

Cells = list[list[str]]


def read_sheets(path: Path, choice: Choice) -> dict[str, Cells]:
    """The chosen sheets, or else the only one that holds a table."""
    openpyxl = library("openpyxl")
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles
        try:
            check_text_size(sum(item.file_size for item in zipfile.ZipFile(file).infolist()))
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            names = [sheet.title for sheet in book.worksheets]
            sheets = {name: _cells(book[name]) for name in find(choice, names, "sheet") or names}
        except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
            raise ValueError(
                f"this is not a whole .xlsx workbook, or it has a password ({error})"
            ) from None
    if choice is not None:
        return sheets
    filled = [name for name in names if any(sheets[name])]
    tables = [name for name in filled if _rows_of_numbers(sheets[name]) > 1] or filled
    if not tables:
        raise ValueError("all of its sheets are empty")
    if len(tables) > 1:
        raise ValueError(
            f"the data could be in any of the sheets {listed(tables, 20)}; name one as sheet, "
            "or several to read them as separate trajectories"
        )
    if others := [name for name in filled if name not in tables]:
        say(f"left out the sheet {listed(others)} (no table of numbers)")
    return {tables[0]: sheets[tables[0]]}


def _rows_of_numbers(rows: Cells) -> int:
    return sum(any(map(is_number, row)) for row in rows)


def _cells(sheet: Any) -> Cells:
    """The text of each cell, without the empty columns on both sides."""
    sheet.reset_dimensions()  # some programs state them wrongly
    rows = [_texts(row) for row in sheet.iter_rows(values_only=True)]
    used = {i for row in rows for i, cell in enumerate(row) if cell} or {0}
    left, right = min(used), max(used) + 1
    return [(row + [""] * (right - len(row)))[left:right] if any(row) else [] for row in rows]


def _texts(row: Sequence[Any]) -> list[str]:
    return ["" if cell is None else " ".join(str(cell).split()) for cell in row]
