"""Trajectories from files: text tables, ``.npz`` and ``.npy``, one or several."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchvf.data import arrays
from torchvf.data.headings import stated_unit
from torchvf.data.inputs import flatten_inputs
from torchvf.data.layout import (
    Layout,
    check_grid_width,
    checked_grid,
    checked_names,
    listed,
    match_columns,
)
from torchvf.data.ordering import Rows, put_in_order
from torchvf.data.tables import (
    Options,
    Recording,
    as_list,
    check_roles,
    find,
    find_periods,
    from_table,
)
from torchvf.data.text import read_table
from torchvf.data.times import unit_of

ARRAY_SUFFIXES = (".npz", ".npy")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name before any complaint about its content."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def read_files(paths: Any, options: Options, like: Layout | None = None) -> Recording:
    """All the trajectories of one file, or of several with the same columns.

    Where a file has the names in ``like``, they stand in for the options that were left out.
    """
    if isinstance(paths, str | PathLike):
        paths = [paths]
    if not (paths := [Path(path) for path in paths]):
        raise ValueError("expected at least one file, got none")
    parts: list[Recording] = []
    for path in paths:
        with naming(path):
            part = _read(path, options, like)
            parts.append(_aligned(part, parts[0].layout) if parts else part)
    return parts[0] if len(parts) == 1 else _joined(parts, paths)


def _read(path: Path, options: Options, like: Layout | None) -> Recording:
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        if options.axes != "ntd":
            raise ValueError("axes apply to .npz and .npy; a table needs a row for each sample")
        named = as_list(options.time) + as_list(options.trajectory)
        table = read_table(path, named + ([like.time_name] if like else []))
        return from_table(table, _completed(options, like, list(table.columns)))
    content = read_arrays(path)
    y = content["y"]
    if len(content) == 1 and y.ndim == 2 and options.step is None and options.axes == "ntd":
        return from_table(pd.DataFrame(y, columns=range(1, y.shape[1] + 1)), options)
    names = content["names"].astype(str).ravel().tolist() if "names" in content else []
    return _from_arrays(content, _completed(options, like, names))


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


def read_arrays(path: Path) -> dict[str, Any]:
    """The arrays of an ``.npz``, or that of an ``.npy`` as ``y``, mapped and not loaded."""
    with path.open("rb") as file:
        if not file.read(6).startswith((b"PK", b"\x93NUMPY")):
            raise ValueError("this is not a NumPy file, whatever its name says")
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {"y": content}
        with content:
            size = sum(item.file_size for item in content.zip.infolist())
            arrays.check_size((size // 8,), "it")
            found = dict(content)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds Python objects, which could run code" if "bject" in str(error) else error
        raise ValueError(f"cannot be read as plain arrays: {cause}") from None
    if "y" not in found:
        raise ValueError(f"expected the samples in an array named 'y', found {listed(found)}")
    return found


def _from_arrays(content: dict[str, Any], options: Options) -> Recording:
    grid = checked_grid(options.grid)
    y, form = arrays.flatten_states(content["y"], options.axes, grid)
    time, label = (
        content[find(choice, list(content))[0]] if choice is not None else content.get(usual)
        for choice, usual in ((options.time, "t"), (options.trajectory, "trajectory"))
    )
    time = time if options.step is None else options.step
    names = array_names(content, "names", y.shape[1], "y")
    u = flatten_inputs(content["u"], form) if "u" in content else y[:, :0]
    input_names = array_names(content, "input_names", u.shape[1], "u")
    moved = [name for name in find(options.inputs, names + input_names) if name in names]
    states = find(options.columns, names) or [name for name in names if name not in moved]
    check_roles(states, moved, names)
    u = torch.cat([u, y[:, [names.index(name) for name in moved]]], 1)
    y = y if tuple(states) == names else y[:, [names.index(name) for name in states]]
    owner, labels = form.owner, np.arange(len(form.lengths))
    if label is not None and len(form.lengths) == 1:
        if label.shape != (len(y),):
            raise ValueError(f"expected {len(y)} trajectory labels, got shape {label.shape}")
        labels, owner = np.unique(label, return_inverse=True)
    rows = Rows(y, arrays.flatten_times(time, y, form), owner, u if u.shape[1] else None)
    if (np.diff(owner) < 0).any():
        rows = rows.take(np.argsort(owner, kind="stable"))
    if np.asarray(time).ndim == 0:
        rows = rows._replace(t=arrays.flatten_times(time, y, arrays.Form(np.bincount(owner), "t")))
    kept = checked_names(states if "names" in content else None, len(states))
    inputs = (*input_names, *moved) if "names" in content or not moved else None
    inputs = checked_names(inputs, u.shape[1], "u")
    periods = find_periods(options.periods, states, kept)
    layout = Layout(kept, inputs, periods, time_unit=unit_of(time), grid=grid)
    check_grid_width(grid, len(states))
    return Recording(put_in_order(rows, layout)[0], layout, [str(label) for label in labels])


def array_names(content: dict[str, Any], key: str, count: int, stem: str) -> tuple[str, ...]:
    return checked_names(content[key].astype(str).ravel() if key in content else None, count, stem)


def _aligned(part: Recording, first: Layout) -> Recording:
    """A later file's columns in the order of the first file's."""
    layout, rows = part.layout, part.rows
    if len(layout.names) != len(first.names):
        raise ValueError(
            f"its columns are {listed(layout.names)}, but the first file's are "
            f"{listed(first.names)}; choose the columns that they share"
        )
    units = {each.time_unit or stated_unit(each.time_name) for each in (layout, first)}
    if len(units - {None}) > 1 or layout.time_unit != first.time_unit:
        raise ValueError(
            f"its times, {layout.time_name!r}, are not of the kind and unit of the first file's, "
            f"{first.time_name!r}; convert one to the other"
        )
    columns = match_columns(layout.names, first.names)
    inputs = match_columns(layout.input_names, first.input_names, "u")
    u = None if rows.u is None else rows.u[:, inputs]
    return part._replace(rows=rows._replace(y=rows.y[:, columns], u=u))


def _joined(parts: list[Recording], paths: list[Path]) -> Recording:
    y, t, owners, u = zip(*(part.rows for part in parts), strict=True)
    arrays.check_size((sum(map(len, y)), y[0].shape[1]), "the set of files")
    shifts = np.cumsum([0] + [len(part.labels) for part in parts[:-1]])
    owner = np.concatenate([own + shift for own, shift in zip(owners, shifts, strict=True)])
    rows = Rows(torch.cat(y), np.concatenate(t), owner, None if u[0] is None else torch.cat(u))
    labels = [
        path.stem if len(part.labels) == 1 else f"{path.stem}/{label}"
        for part, path in zip(parts, paths, strict=True)
        for label in part.labels
    ]
    return Recording(rows, parts[0].layout, labels)
