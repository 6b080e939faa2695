"""Trajectories from files of every format, one or several."""

from collections.abc import Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchvf.data.arrays import check_size
from torchvf.data.layout import Layout, listed, match_columns
from torchvf.data.ordering import Rows
from torchvf.data.readers import containers, variables
from torchvf.data.readers.headings import stated_unit
from torchvf.data.readers.notes import library, naming, say
from torchvf.data.readers.options import Options, Recording
from torchvf.data.readers.stored import array_table, from_arrays
from torchvf.data.readers.tables import as_table, from_table
from torchvf.data.readers.text import from_rows, read_text
from torchvf.data.readers.variables import Arrays
from torchvf.data.readers.workbooks import read_sheets

CONTAINERS = {
    **dict.fromkeys([".npz", ".npy"], containers.open_numpy),
    **dict.fromkeys([".h5", ".hdf5", ".hdf", ".he5"], containers.open_hdf5),
    ".mat": containers.open_matlab,
}
WORKBOOKS, PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")
BINARY_SUFFIXES = (*CONTAINERS, *WORKBOOKS, *PARQUET)


def read_files(paths: Any, options: Options, like: Layout | None = None) -> Recording:
    """All the trajectories of one file, or of several with the same columns.

    Where a file has the names in ``like``, they stand in for the options that were left out.
    """
    if isinstance(paths, str | PathLike):
        paths = [paths]
    if not (paths := [Path(path) for path in paths]):
        raise ValueError("expected at least one file, got none")
    parts: list[Recording] = []
    names = []
    for path in paths:
        for name, content in contents(path, options, (like.time_name,) if like else ()):
            with naming(source(path, name)):
                part = _recording(content, options, like)
                parts.append(_aligned(part, parts[0].layout) if parts else part)
            names.append("/".join(filter(None, [path.stem * (len(paths) > 1), name])))
    return parts[0] if len(parts) == 1 else _joined(parts, names)


def source(path: Path, part: str) -> str:
    return f"{path}, in {part!r}" if part else str(path)


def contents(
    path: Path, options: Options, expected: tuple[str, ...]
) -> Iterator[tuple[str, pd.DataFrame | Arrays]]:
    """The name and the table or arrays of each part of a file: a sheet, a group, or all of it."""
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        with naming(path):
            sheets = read_sheets(path, options.sheet)
        for name, rows in sheets.items():
            with naming(source(path, name)):
                table = from_rows(rows, options, expected)
            yield name, table
        return
    parts: dict[str, Any]
    with naming(path):
        _check_format(suffix, options)
        if suffix in CONTAINERS:
            with CONTAINERS[suffix](path) as content:
                parts = variables.select(content, options, suffix == ".npz")
        elif suffix in PARQUET:
            parts = {"": as_table(_read_parquet(path), options)}
        else:
            parts = {"": read_text(path, options, expected)}
    yield from parts.items()


def _check_format(suffix: str, options: Options) -> None:
    if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
        raise ValueError(f"a {suffix} workbook cannot be read; save it as .xlsx or CSV UTF-8")
    if options.sheet is not None:
        say("ignored sheet, as this is no workbook")
    if options.variable is not None and suffix not in CONTAINERS:
        say("ignored variable, as this is a table; its state is chosen by columns")


def _read_parquet(path: Path) -> pd.DataFrame:
    parquet = library("pyarrow.parquet")
    with path.open("rb") as file:
        try:
            stored = parquet.ParquetFile(file)
            check_size((stored.metadata.num_rows, stored.metadata.num_columns), "the table")
            return stored.read(use_pandas_metadata=True).to_pandas()
        except (library("pyarrow").ArrowInvalid, OSError) as error:
            raise ValueError(f"this is not a whole Parquet file ({error})") from None


def _recording(content: pd.DataFrame | Arrays, options: Options, like: Layout | None) -> Recording:
    if isinstance(content, dict):
        if (found := array_table(content, options)) is None:
            names = content.get("names", np.array([])).astype(str).ravel().tolist()
            return from_arrays(content, _completed(options, like, names))
        content, options = found
    return from_table(content, _completed(options, like, list(content.columns)))


def _completed(options: Options, like: Layout | None, present: list[str]) -> Options:
    if like is None:
        return options
    time = like.time_name if like.time_name in present and options.step is None else None
    columns, inputs = (
        names if set(names) <= set(present) else None for names in (like.observed, like.input_names)
    )
    return replace(
        options,
        time=options.time or time,
        columns=options.columns or columns,
        inputs=options.inputs or inputs,
        grid=options.grid or like.measured.grid,
    )


def _aligned(part: Recording, first: Layout) -> Recording:
    """A later part's columns in the order of the first one's."""
    layout, rows = part.layout, part.rows
    if len(layout.names) != len(first.names):
        raise ValueError(
            f"its columns are {listed(layout.names)}, but the first one's are "
            f"{listed(first.names)}; choose the columns that they share"
        )
    units = {each.time_unit or stated_unit(each.time_name) for each in (layout, first)}
    if len(units - {None}) > 1 or layout.time_unit != first.time_unit:
        raise ValueError(
            f"its times, {layout.time_name!r}, are not of the kind and unit of the first one's, "
            f"{first.time_name!r}; convert one to the other"
        )
    columns = match_columns(layout.names, first.names)
    inputs = match_columns(layout.input_names, first.input_names, "u")
    u = None if rows.u is None else rows.u[:, inputs]
    return part._replace(rows=rows._replace(y=rows.y[:, columns], u=u))


def _joined(parts: list[Recording], names: list[str]) -> Recording:
    y, t, owners, u = zip(*(part.rows for part in parts), strict=True)
    check_size((sum(map(len, y)), y[0].shape[1]), "the set of files")
    shifts = np.cumsum([0] + [len(part.labels) for part in parts[:-1]])
    owner = np.concatenate([own + shift for own, shift in zip(owners, shifts, strict=True)])
    rows = Rows(torch.cat(y), np.concatenate(t), owner, None if u[0] is None else torch.cat(u))
    labels = [
        name if len(part.labels) == 1 else f"{name}/{label}"
        for part, name in zip(parts, names, strict=True)
        for label in part.labels
    ]
    return Recording(rows, parts[0].layout, labels)
