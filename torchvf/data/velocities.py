"""Measured velocities at scattered states, checked."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchvf.data.arrays import as_tensor
from torchvf.data.layout import Layout, checked_names, checked_periods

MIN_POINTS = 5


class Velocities(NamedTuple):
    x: Tensor  # (N, D)
    v: Tensor  # (N, D)
    u: Tensor | None  # (N, U)
    layout: Layout


def as_velocities(x: Any, v: Any, u: Any, names: Any, periods: Any) -> Velocities:
    """Rows of states, velocities and inputs, from arrays ``(..., D)``, ``(N,)`` or DataFrames."""
    columns, input_names = _columns(x), _columns(u)
    if columns and set(_columns(v) or ()) == set(columns):
        v = v[list(x.columns)]
    x, v = as_tensor(x, "x").detach().double(), as_tensor(v, "v").detach().double()
    if x.shape != v.shape or not x.ndim:
        raise ValueError(
            "expected x and v of one shape (N, D), a state and its velocity in each row, got "
            f"{tuple(x.shape)} and {tuple(v.shape)}"
        )
    batch = x.shape[: max(x.ndim - 1, 1)]
    if u is not None:
        u = as_tensor(u, "u").detach().to(x)
        if batch not in (u.shape, u.shape[:-1]):
            raise ValueError(
                f"expected u of shape {(*batch, 'U')}, one row for each state, got {tuple(u.shape)}"
            )
    parts = [part.reshape(batch.numel(), -1).to(x) for part in (x, v, u) if part is not None]
    if any(part.isinf().any() for part in parts):
        raise ValueError("x, v or u holds infinities; write NaN where a value is missing")
    whole = torch.stack([part.isfinite().all(1) for part in parts]).all(0)
    if (count := int(whole.sum())) < MIN_POINTS:
        raise ValueError(
            f"expected at least {MIN_POINTS} rows without a missing value, got {count} of "
            f"{len(whole)}; the points go along the first axis"
        )
    if count < len(whole):
        message = f"left out {len(whole) - count} of {len(whole)} rows, which have missing values"
        warnings.warn(message, stacklevel=3)
    x, v, *inputs = (part[whole] for part in parts)
    names = checked_names(columns if names is None else names, x.shape[1])
    input_names = checked_names(input_names, inputs[0].shape[1], "u") if inputs else ()
    layout = Layout(names, input_names, checked_periods(periods, names))
    return Velocities(x, v, inputs[0] if inputs else None, layout)


def _columns(table: Any) -> tuple[str, ...] | None:
    named = hasattr(table, "columns") and table.columns.inferred_type == "string"
    return tuple(table.columns) if named else None
