"""Cells as numbers, and columns of every pandas type as plain ones."""

import re
import unicodedata
from collections.abc import Sequence
from math import inf, nan

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

MISSING = {"", "-", "--", "–", "—", "?", ".", "na", "n/a", "#na", "#n/a", "<na>", "nat", "nan"}
MISSING |= {"-nan", "null", "none", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}
SAMPLE = 1000  # cells from all over a column show what kind it is
TINY = 1e-8  # pandas 2 keeps 17 digits, leading zeros included, so smaller numbers lose theirs
BLOCK = 2000, 32  # rows and columns that are transposed at once, within the cache

_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([ed][-+−]?\d+)?|[-+]?inf(inity)?", re.I)
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}([.,])\d{3}")
_DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d{4}[-/]\d\d$|\d+:\d\d|\d\d?[ -][A-Za-z]{3}\w*[ -]\d\d"
_TRUTH = {"true": 1.0, "false": 0.0}
_PYTHONIC = str.maketrans("−,d", "-.e")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def could_be_grouped(cell: str) -> bool:
    """Whether the one mark in a number could separate thousands."""
    return bool(_GROUPED.fullmatch(cell))


def plain(column: pd.Series) -> pd.Series:
    """Nullable, Arrow, sparse and period columns as NumPy ones. Categories of text stay."""
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return column if dtype.categories.dtype.kind == "O" else plain(_dense(column))
    if isinstance(dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if isinstance(dtype, np.dtype):
        return column
    if dtype.kind in "biuf":
        return column.astype(float if column.hasnans or dtype.kind == "f" else np.int64)
    if dtype.kind in "mM":
        return _dense(column)
    return column


def _dense(column: pd.Series) -> pd.Series:
    return pd.Series(column.to_numpy(), column.index, name=column.name).infer_objects()


def present(column: pd.Series) -> pd.Series:
    """The cells that hold something, as text."""
    cells = column.dropna().astype(object).map(lambda cell: str(cell).strip()).astype(object)
    return cells[~cells.map(str.casefold).isin(MISSING)]


def sample(column: pd.Series) -> pd.Series:
    """Some of the cells that hold something, as text."""
    some = present(column.iloc[:: max(1, len(column) // SAMPLE)])
    return some if len(some) else present(column.drop_duplicates())


def place(column: pd.Series, label: object) -> str:
    if column.index.name == "cell":  # of a table that was transposed
        return f"cell {label} of the line {column.name!r}"
    return f"{column.index.name or 'row'} {label}, column {column.name!r}"


def is_measured(column: pd.Series) -> bool:
    """Whether a column holds numbers, however badly written, and not remarks, dates or nothing."""
    if column.dtype.kind in "biufc":
        return bool(pd.notna(column.iloc[0]) or column.notna().any())
    if column.dtype.kind in "mM" or not len(cells := sample(column)):
        return False
    numeric = cells.str.match(r"[-−+(<>~$€£]*[.,]?\d") & ~cells.str.match(_DATE)
    return bool(numeric.any() or cells.str.casefold().isin(_TRUTH).all())


def is_dated(column: pd.Series) -> bool:
    """Whether a column holds dates, clock times or durations, as such or as text."""
    if column.dtype.kind in "biufcmM" or isinstance(column.dtype, pd.PeriodDtype):
        return plain(column).dtype.kind in "mM"
    cells = sample(column)
    return bool(len(cells) and cells.str.contains(rf"{_DATE}|[A-Za-z]{{3}} .*\d{{4}}").mean() > 0.5)


def numbers(column: pd.Series) -> NDArray[np.float64]:
    """The values, NaN where missing. A cell that is no finite number is named in the error."""
    if column.dtype.kind in "cmM":
        kind = "complex; split it into two real columns" if column.dtype.kind == "c" else "times"
        raise ValueError(f"column {column.name!r} should hold real numbers, but is {kind}")
    values = column.to_numpy(float) if column.dtype.kind in "biuf" else _from_text(column)
    if (bad := np.isinf(values)).any():
        cell = str(column.iloc[bad.argmax()]).strip()
        raise ValueError(f"{place(column, column.index[bad.argmax()])}: {cell!r} {_flaw(cell)}")
    return values


def leniently(column: pd.Series) -> pd.Series:
    """The numbers among the cells, for judging what a column is."""
    if column.dtype.kind in "iuf":
        return column
    values = _from_text(column)
    return pd.Series(np.where(np.isinf(values), nan, values), name=column.name)


def _flaw(cell: str) -> str:
    if could_be_grouped(cell):
        return "has a mark that could stand for decimals or thousands; save it like 1234.5"
    if re.fullmatch(r"[-+−]?\d{1,3}([\s.,'’]\d{3})+([.,]\d+)?", cell):
        return "has thousands separators; save the numbers like 1234.5"
    return (
        "is not a plain finite number like -1234.5; correct it, leave the cell empty, "
        "or choose other columns"
    )


def _from_text(column: pd.Series) -> NDArray[np.float64]:
    """Numbers, with infinity for what is none."""
    decimal, cells = column.attrs.get("decimal", "."), column.to_numpy(object, na_value=nan)
    values = np.array(pd.to_numeric(cells, errors="coerce"), float)
    doubtful = ~(np.abs(values) >= TINY) | (decimal == ",")
    codes, distinct = pd.factorize(cells[doubtful])
    values[doubtful] = np.array([*(_number(cell, decimal) for cell in distinct), nan])[codes]
    return values


def _number(cell: object, decimal: str) -> float:
    if isinstance(cell, float):
        return cell
    text = unicodedata.normalize("NFKC", str(cell)).strip().casefold()
    if text in MISSING:
        return nan
    if not is_number(text) or (could_be_grouped(text) and decimal not in text):
        return _TRUTH.get(text, inf)
    return float(text.translate(_PYTHONIC))


def matrix(frame: pd.DataFrame, names: Sequence[str]) -> Tensor:
    """These columns as numbers ``(N, len(names))``."""
    values, (rows, width) = np.empty((len(frame), len(names))), BLOCK
    for left in range(0, len(names), width):
        columns = [numbers(frame[name]) for name in names[left : left + width]]
        for top in range(0, len(frame), rows):
            block = np.array([column[top : top + rows] for column in columns])
            values[top : top + rows, left : left + width] = block.T
    return torch.from_numpy(values)
