"""A column of a table as numbers or as times."""

import re
import warnings

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from torchvf.data.text import MISSING
from torchvf.data.times import as_times

CLOCK = r"\d+:\d\d:\d\d(\.\d+)?"
_DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d+:\d\d|\d\d?[ -][A-Za-z]{3}\w*[ -]\d\d"


def present(column: pd.Series) -> pd.Series:
    """The cells that hold something, as text."""
    cells = column.dropna().astype(str).str.strip()
    return cells[~cells.str.casefold().isin(MISSING)]


def place(column: pd.Series, label: object) -> str:
    return f"{column.index.name or 'row'} {label}, column {column.name!r}"


def is_measured(column: pd.Series) -> bool:
    """Whether a column holds numbers, however badly written, and not remarks, dates or nothing."""
    if column.dtype.kind in "biufc":
        return bool(column.notna().any())
    cells = present(column)
    numeric = cells.str.match(r"[-+(<>~$€£]*\.?\d") & ~cells.str.match(_DATE)
    return column.dtype.kind == "O" and bool(numeric.any())


def numbers(column: pd.Series) -> NDArray[np.float64]:
    """The values, NaN where missing. A cell that is no finite number is named in the error."""
    if column.dtype.kind == "c":
        raise ValueError(f"column {column.name!r} is complex; split it into two real columns")
    if column.dtype.kind in "biuf":
        values, bad = column.astype(float), np.isinf(column.astype(float))
    else:
        cells = present(column)
        values = pd.to_numeric(cells, errors="coerce").astype(float)
        bad = ~np.isfinite(values)
    if bad.any():
        raise ValueError(
            f"{place(column, bad.idxmax())}: {str(column[bad.idxmax()])!r} is not a plain finite "
            "number; correct it, leave the cell empty, or choose other columns"
        )
    return values.reindex(column.index).to_numpy()


def times(column: pd.Series) -> tuple[NDArray[np.float64], str | None]:
    """The times, NaN where missing, and ``"s"`` if dates or durations were turned into seconds."""
    is_date = "date" in str(column.name).casefold()
    if column.dtype.kind in "iuf" and not is_date:
        return as_times(column.to_numpy()), None
    if column.dtype.kind not in "mM":
        cells = present(column)
        compact = is_date and cells.str.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d").all()
        if not compact and pd.to_numeric(cells, errors="coerce").notna().mean() > 0.5:
            return numbers(column), None
        durations = cells.str.fullmatch(rf"(-?\d+ days? \+?)?{CLOCK}").all()
        column = (_durations(cells) if durations else _dates(cells)).reindex(column.index)
    return as_times(column), "s"


def _durations(cells: pd.Series) -> pd.Series:
    """Durations; or times of day, which run on where they only ever fall at midnight."""
    durations = pd.to_timedelta(cells)
    falls = durations.diff() < pd.Timedelta(0)
    if (durations.diff()[falls] < -pd.Timedelta(hours=12)).all():
        return durations + falls.cumsum() * pd.Timedelta(days=1)
    return durations


def _dates(cells: pd.Series) -> pd.Series:
    first = cells.iloc[0]
    formats = ["ISO8601"]
    if not re.match(r"\d{4}\D|\d{8}", first):
        with warnings.catch_warnings(action="ignore"):  # about the orders that are tried here
            guesses = [guess_datetime_format(first, dayfirst=day) for day in (True, False)]
        dotted = re.match(r"\d+\.\d+\.", first)  # nobody writes the month first with dots
        formats = [guess for guess in guesses[: 1 if dotted else 2] if guess and "%Y" in guess]
    readings = [pd.to_datetime(cells, format=f, errors="coerce", utc=True) for f in formats]
    readings.sort(key=lambda dates: dates.isna().sum())
    if not readings or readings[0].isna().any():
        label = readings[0].isna().idxmax() if readings else cells.index[0]
        raise ValueError(
            f"{place(cells, label)}: {cells[label]!r} is not a time; "
            "write a plain number, or a date like 2024-01-31 13:45:00"
        )
    if readings[-1].notna().all() and (differ := readings[0] != readings[-1]).any():
        raise ValueError(
            f"{place(cells, differ.idxmax())}: {cells[differ.idxmax()]!r} could have the day or "
            "the month first; write dates like 2024-01-31"
        )
    return readings[0]
