"""From the shapes in which users hold ``y`` and ``t`` to flat rows, and back."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchvf.data.layout import check_grid_width
from torchvf.data.times import as_duration, as_times

MAX_VALUES = 2_000_000_000  # samples times columns: 8 GB in float32
MAX_COLUMNS = 100_000  # beyond this, the columns are almost surely the time axis
CHUNK_VALUES = 1 << 22  # checks read this many values at once, which bounds their memory
ROUGHER = 25.0  # squared steps this much larger along "time" than along another axis give it away


@dataclass(frozen=True)
class Form:
    """The shape in which trajectories came."""

    lengths: NDArray[np.int64]
    axes: str  # of the one array, or of each item in the list
    is_list: bool = False
    sample: tuple[int, ...] = ()  # the axes that stood for d, where y had the shape of its grid

    @property
    def owner(self) -> NDArray[np.int64]:
        """The trajectory of each row."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def restore(self, values: Tensor) -> Tensor | list[Tensor]:
        """Rows ``(N, K)`` in this shape."""
        if self.is_list:
            return [self._arrange(piece[None]) for piece in values.split(self.lengths.tolist())]
        return self._arrange(values.reshape(len(self.lengths), -1, values.shape[1]))

    def _arrange(self, grid: Tensor) -> Tensor:
        absent = [i for i, axis in enumerate("ntd") if axis not in self.axes]
        grid = grid.permute(*("ntd".index(axis) for axis in self.axes), *absent)
        grid = grid.squeeze(tuple(range(len(self.axes), 3)))
        if self.sample and grid.shape[at := self.axes.index("d")] == prod(self.sample):
            return grid.unflatten(at, self.sample)
        return grid


def as_tensor(values: Any, name: str) -> Tensor:
    """Real numbers as a float32 or float64 tensor, which shares their memory where it can."""
    if not isinstance(values, Tensor):
        values = _from_numpy(values, name)
    check_size(values.shape, name)
    if values.is_complex():
        raise TypeError(f"{name} is complex; give its real and imaginary parts as separate columns")
    if not values.is_floating_point():
        return values.double()
    return values.detach() if values.itemsize >= 4 else values.detach().float()


def check_size(shape: tuple[int, ...], name: str) -> None:
    if prod(shape) > MAX_VALUES:
        raise ValueError(
            f"{name} holds {prod(shape):,} values, past the limit of {MAX_VALUES:,}; "
            "keep fewer trajectories, samples or columns"
        )


def check_axes(axes: str) -> None:
    if "t" not in axes or set(axes) - set("ntd") or len(set(axes)) < len(axes):
        raise ValueError(
            f"axes must order n (trajectory), t (time) and d (column), like 'ndt'; got {axes!r}"
        )


@contextmanager
def within_memory() -> Iterator[None]:
    """Turn the ways in which NumPy, torch and a memory map fail to allocate into one error."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not isinstance(error, MemoryError) and "allocate memory" not in str(error):
            raise
        raise ValueError(
            "these data need more memory than is free; keep fewer trajectories, samples or "
            "columns, or store them as float32 in C order, which is used without a copy"
        ) from None


def _from_numpy(values: Any, name: str) -> Tensor:
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(np.result_type(values, np.float32)), np.nan)
    try:
        array = np.asarray(values)
        check_size(array.shape, name)
        if array.dtype == object and hasattr(values, "isna"):  # pandas' NA is no float
            array = np.where(values.isna(), np.nan, array)
        array = array.astype(np.float64) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} cannot be read as an array of numbers: {error}") from None
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"{name} must hold numbers, got {array.dtype}; Trajectories.from_file reads a file"
        )
    narrow = array.dtype.kind == "f" and array.itemsize <= 4
    dtype = complex if array.dtype.kind == "c" else np.float32 if narrow else np.float64
    array = np.asarray(array, dtype, order="C")
    # Nothing here writes to a read-only array, of which torch warns.
    with nullcontext() if array.flags.writeable else warnings.catch_warnings(action="ignore"):
        return torch.from_numpy(array)


def is_list(values: Any) -> bool:
    """Whether these are separate arrays, and not the rows of one typed as nested lists."""
    if isinstance(values, np.ndarray):
        return values.dtype == object and values.ndim == 1 and is_list(list(values))
    if not isinstance(values, list | tuple) or not any(map(_is_sequence, values)):
        return False
    if not all(isinstance(item, list | tuple) for item in values):
        return True
    return len({len(item) for item in values}) > 1 or any(map(_is_sequence, values[0]))


def _is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def flatten_states(y: Any, axes: str, grid: tuple[int, ...] | None = None) -> tuple[Tensor, Form]:
    """The rows ``(N, D)`` of all trajectories, one after another."""
    check_axes(axes)
    items = [as_tensor(item, "y") for item in (y if is_list(y) else [y])]
    if is_list(y) and all(item.shape == grid for item in items):
        raise ValueError("a list holds trajectories, so stack the states of one into an array")
    items, samples = map(
        list, zip(*(_merge_sites(item, axes, grid) for item in items), strict=True)
    )
    if is_list(y):
        flat, form = _flatten_list(items, axes.replace("n", ""))
    else:
        axes = _own_axes(items[0], axes)
        batch = as_batch(items[0], axes)
        flat, form = batch.flatten(0, 1), Form(np.full(len(batch), batch.shape[1]), axes)
    if not flat.numel():
        raise ValueError("y is empty; expected at least one sample of at least one column")
    if flat.shape[1] > MAX_COLUMNS:
        raise ValueError(
            f"y has {flat.shape[1]:,} columns, past the limit of {MAX_COLUMNS:,}; "
            "if its last axis is time, pass axes='ndt'"
        )
    check_grid_width(grid, flat.shape[1])
    return flat.contiguous(), replace(form, sample=samples[0])


def _merge_sites(y: Tensor, axes: str, grid: tuple[int, ...] | None) -> tuple[Tensor, Any]:
    """``y`` with the axes of its grid as one, and those axes. A lone channel needs no axis."""
    if grid is None or "d" not in axes:
        return y, ()
    own = axes.replace("n", "")
    for sample, order in product([grid, grid[1:]][: 1 + (grid[0] == 1)], [axes, own]):
        at = order.index("d")
        if y.ndim == len(order) + len(sample) - 1 and y.shape[at : at + len(sample)] == sample:
            return y.flatten(at, at + len(sample) - 1), sample
    if y.ndim > len(axes):
        raise ValueError(f"y of shape {tuple(y.shape)} does not have the axes of the grid {grid}")
    return y, ()


def _flatten_list(items: list[Tensor], axes: str) -> tuple[Tensor, Form]:
    if (deepest := max(items, key=Tensor.dim)).ndim > len(axes):
        raise ValueError(
            f"a list or tuple for y must hold single trajectories, got one of shape "
            f"{tuple(deepest.shape)}; pass y and t as separate arguments, and join batches first"
        )
    axes = _own_axes(deepest, axes)
    pieces = [as_batch(item, _own_axes(item, axes))[0] for item in items]
    full = [piece for piece in pieces if len(piece)] or pieces
    if len(widths := sorted({piece.shape[1] for piece in full})) > 1:
        hint = f"; if time is on the other axis, pass axes='n{axes[::-1]}'"
        raise ValueError(
            f"all trajectories must have the same columns, got from {widths[0]} to {widths[-1]}"
            + (hint if len({len(piece) for piece in full}) == 1 else "")
        )
    lengths = np.array([len(piece) for piece in pieces])
    check_size((int(lengths.sum()), widths[0]), "y")
    return torch.cat(full), Form(lengths, axes, is_list=True)


def frame_names(y: Any) -> list[Any] | None:
    """The headings of a DataFrame, or those that a list of them shares."""
    items = y if isinstance(y, list | tuple) else [y]
    headings = {tuple(item.columns) for item in items if hasattr(item, "columns")}
    if len(headings) > 1:
        raise ValueError("the DataFrames in y must have the same columns in the same order")
    names = list(headings.pop()) if headings else []
    return names if any(isinstance(name, str) for name in names) else None


def _own_axes(array: Tensor, axes: str) -> str:
    """The axes that an array has: one trajectory lacks n, and one column d."""
    if not 1 <= array.ndim <= len(axes):
        raise ValueError(
            "y must be (n, m, D), (m, D), (m,) or a list of (m, D) trajectories; "
            f"got an array of shape {tuple(array.shape)} for axes {axes!r}"
            + ("; for channels on sites, pass grid=" if array.ndim > 3 else "")
        )
    return axes if array.ndim == len(axes) else "t" if array.ndim == 1 else axes.replace("n", "")


def as_batch(array: Tensor, axes: str) -> Tensor:
    """A view as ``(n, m, D)``."""
    order = axes + "".join(axis for axis in "ntd" if axis not in axes)
    return array[(..., *[None] * (3 - array.ndim))].permute(*map(order.index, "ntd"))


def flatten_times(t: Any, y: Tensor, form: Form) -> NDArray[np.float64]:
    """The time ``(N,)`` of each row, from a step, shared times, or each trajectory's own."""
    lengths = form.lengths
    if t is None:
        raise ValueError("t is missing; give the sample times, or the step between samples")
    if is_list(t):
        own = [as_times(item).ravel() for item in t]
        if (given := [len(item) for item in own]) == lengths.tolist():
            return np.concatenate(own)
        raise _mismatch(f"{len(own)} sets of times, the first of {given[0]}", given, y, form)
    times = as_times(t)
    if times.ndim == 0:
        return _from_step(as_duration(t, "a single t is the step, which"), y, form)
    if times.ndim == 2 and form.axes.replace("d", "") == "tn" and len(times) == lengths[0]:
        times = times.T
    rows = times.reshape(1, -1) if times.size == max(times.shape) == lengths[0] else times
    if rows.ndim == 2 and len(rows) in (1, len(lengths)) and (lengths == rows.shape[1]).all():
        return np.broadcast_to(rows, (len(lengths), rows.shape[1])).flatten()
    raise _mismatch(f"shape {times.shape}", [times.shape[-1]], y, form)


def _mismatch(got: str, given: list[int], y: Tensor, form: Form) -> ValueError:
    lengths, hint = form.lengths, ""
    if set(given) == {y.shape[1]}:
        hint = f"; if time runs along what was read as columns, pass {_swapped(form, 'd')}"
    elif set(given) == {len(lengths)} and not form.is_list and "n" in form.axes:
        hint = f"; if time runs along what was read as trajectories, pass {_swapped(form, 'n')}"
    elif given == [len(lengths)]:
        hint = "; a list holds trajectories, so stack the states of a single one into an array"
    elif len(set(given)) == len(set(lengths)) > 1 and len(given) == len(lengths):
        first = int(np.flatnonzero(lengths != given)[0])
        hint = f"; trajectory {first} has {lengths[first]} samples and {given[first]} times"
    elif form.axes == "td" and not form.is_list and got == f"shape {tuple(y.shape)}":
        hint = "; for many trajectories of one column, pass axes='nt'"
    samples = f"{lengths.min()} to " * int(lengths.min() < lengths.max()) + str(lengths.max())
    return ValueError(
        f"t must give a time for each sample, but has {got}, while y was read as {len(lengths)} "
        f"trajectories of {samples} samples and {y.shape[1]} columns{hint}"
    )


def _swapped(form: Form, axis: str) -> str:
    axes = form.axes.translate(str.maketrans("t" + axis, axis + "t"))
    if axes == "dt" and not form.is_list:
        return "axes='dt' (or 'nt' if each row is a trajectory of one column)"
    return f"axes={'n' * form.is_list + axes!r}"


def _from_step(step: float, y: Tensor, form: Form) -> NDArray[np.float64]:
    if (form.lengths == form.lengths[0]).all():
        _check_time_axis(y.reshape(len(form.lengths), -1, y.shape[1]), form)
    starts = np.repeat(np.cumsum(form.lengths) - form.lengths, form.lengths)
    return np.multiply(np.arange(len(y)) - starts, step, dtype=np.float64)


def _check_time_axis(grid: Tensor, form: Form) -> None:
    """A step says nothing about which axis is time, so refuse values that flow along another."""
    corner = grid[:64, :256, :256].double()
    along_time = corner.diff(dim=1).square().nanmean()
    spread = (corner - corner.nanmean(1, keepdim=True)).square().nanmean()
    if not along_time > spread / 2:
        return
    for dim, axis in ((2, "d"), (0, "n")):
        across = corner.diff(dim=dim).square().nanmean()
        if grid.shape[dim] >= 16 and axis in form.axes and 0 < ROUGHER * across < along_time:
            raise ValueError(
                f"y jumps along the axis read as time ({grid.shape[1]} samples) and is smooth "
                f"along the one of length {grid.shape[dim]}; pass {_swapped(form, axis)}, "
                "or give t as an array of times to confirm the order"
            )


def check_values(values: Tensor, names: tuple[str, ...], name: str) -> None:
    """Refuse infinities, and columns without a single value."""
    seen = torch.zeros(values.shape[1], dtype=torch.bool, device=values.device)
    rows = max(1, CHUNK_VALUES // values.shape[1])
    for start in range(0, len(values), rows):
        chunk = values[start : start + rows]
        if chunk.sum().isfinite():
            seen[:] = True
            continue
        if (infinite := chunk.isinf()).any():
            row, column = infinite.nonzero()[0].tolist()
            raise ValueError(
                f"{name} is infinite in column {names[column]!r} at sample {start + row}; "
                "mark a missing value with NaN"
            )
        seen |= ~chunk.isnan().all(0)
    if not seen.all():
        raise ValueError(f"column {names[int(seen.int().argmin())]!r} of {name} is all NaN")
