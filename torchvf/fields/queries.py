"""Users' states and inputs, checked and turned into the rows that a field computes on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchvf.data.arrays import as_tensor
from torchvf.data.layout import listed, match_columns
from torchvf.numerics.tracing import full_precision, is_recording

RowFunction = Callable[[Tensor, Tensor | None], Tensor]  # states (B, D), inputs (B, U) -> (B, ...)


def as_floats(values: Any, name: str) -> Tensor:
    """A float tensor as it is, with its graph; any other real numbers as a float tensor."""
    if isinstance(values, Tensor) and values.is_floating_point():
        return values
    if values is None:
        raise TypeError(f"{name} is missing; expected a tensor or an array")
    return as_tensor(values, name)


def as_states(x: Any, names: tuple[str, ...]) -> Tensor:
    """States ``(..., D)`` with these columns, which a DataFrame or its row gives by name."""
    if hasattr(x, "iloc") and x.axes[-1].inferred_type == "string":
        x = x.take(match_columns(tuple(x.axes[-1]), names), axis=x.ndim - 1)
    x, dim = as_floats(x, "x"), len(names)
    if x.ndim == 0 or x.shape[-1] != dim:
        hint = (
            "the columns go on the last axis"
            if dim in x.shape
            else f"the columns are {listed(names)}"
        )
        hint = "add a last axis with x[..., None]" if dim == 1 else hint
        raise ValueError(f"expected states of shape (..., {dim}), got {tuple(x.shape)}: {hint}")
    return x


def flattened(x: Any, grid: tuple[int, ...] | None) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """States with their grid's axes, if they have those, as one; and the way back for answers."""
    if grid and not hasattr(x, "iloc"):
        x = as_floats(x, "x")
        for shape in [grid, grid[1:]][: 1 + (grid[0] == 1)]:  # a lone channel needs no axis
            if x.shape[-len(shape) :] == shape:
                return x.flatten(-len(shape)), lambda flat: flat.unflatten(-1, shape)  # noqa: B023
    return x, lambda flat: flat


def as_inputs(u: Any, names: tuple[str, ...]) -> Tensor | None:
    """Inputs ``(..., U)`` for a field whose inputs have these names; a lone one needs no axis."""
    if u is None:
        if names:
            raise ValueError(f"this field was fitted with the inputs {listed(names)}: pass u=")
        return None
    if not names:
        raise ValueError("got u=, but this field was fitted without inputs")
    u = as_floats(u, "u")
    if u.shape[-1:] == (len(names),):
        return u
    if len(names) == 1:
        return u[..., None]
    raise ValueError(
        f"expected u of shape (..., {len(names)}) for {listed(names)}, got {tuple(u.shape)}"
    )


def input_rows(u: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Inputs ``(..., U)`` as one row for each state of a batch of this shape."""
    try:
        return u.expand(*batch, -1).reshape(-1, u.shape[-1])
    except RuntimeError as error:
        raise ValueError(
            f"u must broadcast to {(*batch, u.shape[-1])}, one input for each state, "
            f"got {tuple(u.shape)}"
        ) from error


def map_rows(function: RowFunction, x: Tensor, u: Tensor | None, like: Tensor, rows: int) -> Tensor:
    """Apply ``function`` to ``x`` (..., D), ``rows`` at a time, in the dtype of ``like``.

    The result has the batch shape and device of ``x`` and, unless boolean, its dtype.
    """

    def apply(states: Tensor, inputs: Tensor | None) -> Tensor:
        if like.dtype == torch.float64:  # which no setting rounds
            result = function(states.to(like), inputs)
        else:
            with full_precision(like.device):
                result = function(states.to(like), inputs)
        return result.to(x) if result.is_floating_point() else result.to(x.device)

    if u is not None:
        u = input_rows(u.to(like), x.shape[:-1])
    flat = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    if is_recording() or flat.shape[0] <= rows:
        result = apply(flat, u)
    else:
        chunks = [slice(start, start + rows) for start in range(0, len(flat), rows)]
        result = torch.cat([apply(flat[at], None if u is None else u[at]) for at in chunks])
    return result if x.ndim == 2 else result.reshape(x.shape[:-1] + result.shape[1:])
