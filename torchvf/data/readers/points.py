"""States, inputs and velocities from a file without times."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from torchvf.data.arrays import as_tensor, flatten_states
from torchvf.data.layout import checked_grid, default_names, listed
from torchvf.data.readers.cells import matrix
from torchvf.data.readers.files import contents, source
from torchvf.data.readers.headings import time_rank
from torchvf.data.readers.notes import naming, say
from torchvf.data.readers.options import Options, check_roles, find
from torchvf.data.readers.stored import array_names, array_table
from torchvf.data.readers.tables import is_clock, state_columns, tidy
from torchvf.data.readers.variables import Arrays


def read_points(path: Path, names: tuple[str, ...], options: Options) -> Tensor:
    """The columns ``(N, len(names))``: by name, or in order where either side has no names."""
    with _table(path, options, names) as (frame, named):
        given = list(frame.columns)
        if set(names) <= set(given) or (named and names[:1] != default_names(1)):
            return matrix(frame, find(names, given))
        columns = _untimed_states(frame, given)
        if not named and len(columns) == len(names) + 1 and is_clock(frame[columns[0]]):
            say(f"left out {columns.pop(0)!r} (a clock)")
        if len(columns) != len(names):
            raise ValueError(
                f"expected {len(names)} columns of numbers, for {listed(names)}; got {len(columns)}"
            )
        return matrix(frame, columns)


def read_velocities(path: Path, velocities: list[str], options: Options) -> list[pd.DataFrame]:
    """The states, their velocities in the same order, and the inputs, under their headings."""
    with _table(path, options, tuple(velocities)) as (frame, named):
        names = list(frame.columns)
        velocities, inputs = find(velocities, names), find(options.inputs, names)
        if not (states := find(options.columns, names)):
            states = _untimed_states(frame, [n for n in names if n not in velocities + inputs])
            velocities = _by_name(velocities, states)
        check_roles(states, velocities + inputs, names)
        if len(states) != len(set(velocities)):
            raise ValueError(
                f"expected a velocity for each of {listed(states)}, got {listed(velocities)}; "
                "name the state as columns, in the order of its velocities"
            )
        return [
            pd.DataFrame(matrix(frame, part).numpy(), columns=part if named else None)
            for part in (states, velocities, inputs)
            if part
        ]


def _by_name(velocities: list[str], states: list[str]) -> list[str]:
    """Velocities in the order of the states, where one pattern such as ``d{}/dt`` names all."""
    for state in states:
        for found in re.finditer(re.escape(state), velocities[0]):
            before, after = velocities[0][: found.start()], velocities[0][found.end() :]
            if sorted(ordered := [before + name + after for name in states]) == sorted(velocities):
                return ordered
    return velocities


def _untimed_states(frame: pd.DataFrame, names: list[str]) -> list[str]:
    columns = state_columns(frame, names, set())
    clocks = [c for c in columns if time_rank(c) is not None and is_clock(frame[c], rising=0.9)]
    if clocks:
        say(f"left out {listed(clocks)} (a clock)")
    return [name for name in columns if name not in clocks]


@contextmanager
def _table(
    path: Path, options: Options, expected: tuple[str, ...]
) -> Iterator[tuple[pd.DataFrame, bool]]:
    """A file's one table, and whether its headings are names."""
    (name, content), *others = contents(path, replace(options, step=None), expected)
    with naming(source(path, name)):
        if others:
            raise ValueError("expected one table of points, but there are several; name one")
        yield tidy(_array_points(content, options) if isinstance(content, dict) else content)


def _array_points(content: Arrays, options: Options) -> pd.DataFrame:
    if isinstance(content["y"], list):
        raise ValueError("expected one array of points, but it is a cell array")
    if isinstance(content["y"], dict) or content["y"].dtype.names:
        found = array_table(content, replace(options, axes="ntd"))
        if found is not None:
            return found[0]
    y = torch.atleast_1d(as_tensor(content["y"], "y"))
    if options.grid or options.axes != "ntd":
        table = flatten_states(y, options.axes, checked_grid(options.grid))[0]
    else:
        table = y.reshape(-1, y.shape[-1] if y.ndim > 1 else 1)
    names = array_names(content, "names", table.shape[1], "y")
    if "u" in content:
        u = as_tensor(content["u"], "u")
        if len(u) != len(y) or u.numel() % len(table):
            raise ValueError(f"expected u at each of the points {tuple(y.shape)}, got {u.shape}")
        u = u.reshape(len(table), -1)
        table, names = (
            torch.cat([table, u], 1),
            names + array_names(content, "input_names", u.shape[1], "u"),
        )
    return pd.DataFrame(
        table.numpy(), columns=names if "names" in content else range(1, len(names) + 1)
    )
