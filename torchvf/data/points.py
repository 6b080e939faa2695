"""States and inputs from a file, without times, in the order of a field's columns."""

from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from torchvf.data.arrays import as_tensor
from torchvf.data.files import ARRAY_SUFFIXES, array_names, naming, read_arrays
from torchvf.data.headings import time_rank
from torchvf.data.layout import default_names, listed
from torchvf.data.tables import find, is_clock, is_state, matrix, tidy
from torchvf.data.text import read_table


def read_points(path: Path, names: tuple[str, ...]) -> Tensor:
    """The columns ``(N, len(names))``: by name, or in order where either side has no names."""
    with naming(path):
        is_array = path.suffix.lower() in ARRAY_SUFFIXES
        frame, named = tidy(_array_table(path) if is_array else read_table(path, names))
        given = list(frame.columns)
        if set(names) <= set(given) or (named and names[:1] != default_names(1)):
            return matrix(frame, find(names, given))
        columns = [name for name in given if is_state(frame[name]) and time_rank(name) is None]
        if not named and len(columns) == len(names) + 1 and is_clock(frame[columns[0]]):
            columns = columns[1:]
        if len(columns) != len(names):
            raise ValueError(
                f"expected {len(names)} columns of numbers, for {listed(names)}; got {len(columns)}"
            )
        return matrix(frame, columns)


def _array_table(path: Path) -> pd.DataFrame:
    content = read_arrays(path)
    y = torch.atleast_1d(as_tensor(content["y"], "y"))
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
