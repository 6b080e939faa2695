"""`Trajectories`, the one gate for input."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvf.data import arrays
from torchvf.data.delays import choose_embedding
from torchvf.data.embedding import checked_lag, delay_rows
from torchvf.data.inputs import flatten_inputs
from torchvf.data.layout import (
    Embedding,
    Layout,
    checked_grid,
    checked_names,
    checked_periods,
    default_names,
    listed,
    match_columns,
)
from torchvf.data.ordering import Rows, put_in_order
from torchvf.data.readers.notes import noting
from torchvf.data.readers.options import Options, Recording
from torchvf.data.selection import held_out_blocks, originals
from torchvf.data.times import unit_of
from torchvf.numerics.glitches import find_glitches
from torchvf.numerics.windows import parts_of


class Trajectories:
    """Checked trajectories, stored flat and in time order.

    Args:
        y: ``(n, m, D)``, one trajectory ``(m, D)`` or ``(m,)``, or a list of trajectories of any
            lengths. NaN marks a missing value.
        t: one step, shared times ``(m,)``, or times for each trajectory. Dates and durations
            become seconds. Samples are sorted by time, and those at one time are averaged.
        u: inputs for each sample, ``(n, m, U)``, or for each trajectory, ``(n, U)``.
        names, input_names: of the columns of ``y`` and ``u``.
        periods: the period of each angle, by column name or index.
        axes: the order of trajectory, time and column in ``y``, such as ``"ndt"`` or ``"tnd"``.
        grid: the channels and sites of a field in space, such as ``(2, 16, 16)``, or ``(128,)``
            for one channel on a line. ``y`` is flat, or has these axes in place of ``D``.

    Trajectory ``i`` is rows ``offsets[i]:offsets[i + 1]`` of ``y (N, D)``, ``t (N,)`` and
    ``u (N, U)``. Clean, contiguous input is not copied.

    >>> data = Trajectories([np.zeros((5, 2)), np.ones((3, 2))], 0.1, names=["prey", "predator"])
    >>> data
    Trajectories(2 trajectories, 8 samples, columns 'prey', 'predator')
    >>> data.offsets
    tensor([0, 5, 8])
    """

    y: Tensor
    t: Tensor
    offsets: Tensor
    u: Tensor | None
    layout: Layout
    _form: arrays.Form | None = None
    _sample: tuple[int, ...] = ()  # the shape of a sample, which pieces keep
    _target: Any = None  # the row that each given sample became, where any moved

    @arrays.within_memory()
    def __init__(
        self,
        y: Any,
        t: Any,
        u: Any = None,
        names: Iterable[Any] | None = None,
        periods: Mapping[Any, float] | None = None,
        axes: str = "ntd",
        *,
        input_names: Iterable[Any] | None = None,
        grid: Sequence[int] | None = None,
    ) -> None:
        grid = checked_grid(grid)
        states, form = arrays.flatten_states(y, axes, grid)
        times = arrays.flatten_times(t, states, form)
        inputs = None if u is None else flatten_inputs(u, form).to(states.device)
        inputs = inputs if inputs is not None and inputs.shape[1] else None
        names = arrays.frame_names(y) if names is None and form.axes == "td" else names
        names = checked_names(names, states.shape[1])
        input_names = checked_names(input_names, 0 if inputs is None else inputs.shape[1], "u")
        periods = checked_periods(periods, names)
        layout = Layout(names, input_names, periods, time_unit=unit_of(t), grid=grid)
        rows, self._target = put_in_order(Rows(states, times, form.owner, inputs), layout)
        self._form = form
        self._store(rows, layout)

    def _store(self, rows: Rows, layout: Layout) -> None:
        self.y, self.u, self.layout = rows.y, rows.u, layout
        self.t = torch.as_tensor(np.require(rows.t, requirements="W"), device=rows.y.device)
        offsets = np.flatnonzero(np.r_[True, ~rows.linked, True])
        self.offsets = torch.as_tensor(offsets, device=rows.y.device)

    def _rows(self) -> Rows:
        owner = np.repeat(np.arange(len(self)), self.lengths.numpy(force=True))
        return Rows(self.y, self.t.numpy(force=True), owner, self.u)

    def _with(self, **changes: Any) -> "Trajectories":
        data = object.__new__(Trajectories)
        vars(data).update(vars(self), **changes)
        return data

    @classmethod
    def from_flat(
        cls,
        y: Tensor,
        t: Tensor,
        offsets: Tensor,
        u: Tensor | None = None,
        layout: Layout | None = None,
    ) -> "Trajectories":
        """Wrap tensors that are already in the stored form, without any check."""
        inputs = default_names(0 if u is None else u.shape[1], "u")
        data = object.__new__(cls)
        data.y, data.t, data.offsets, data.u = y, t, offsets, u
        data.layout = layout or Layout(default_names(y.shape[1]), inputs)
        return data

    @classmethod
    def from_file(
        cls,
        path: str | PathLike[str] | Iterable[str | PathLike[str]],
        time: str | int | None = None,
        trajectory: Any = None,
        columns: Any = None,
        **options: Any,
    ) -> "Trajectories":
        """Read one file, or several as separate trajectories.

        A file is a text table, ``.xlsx``, ``.parquet``, ``.npz``, ``.npy``, ``.mat`` or ``.h5``.
        Whatever is left out or merged is said in a warning.

        Args:
            time, trajectory: the columns of times and of labels, if they have no usual name.
            columns: those of the state; by default, all other columns of numbers.
            **options: ``inputs``, the columns of ``u``; ``step``, the time between rows where
                no column holds it; ``sheet`` or ``variable``, where a file holds several;
                ``dayfirst``, for dates like 01/02/2024; and ``periods``, ``axes`` and ``grid``,
                as in the constructor.
        """
        from torchvf.data.readers.files import read_files

        with noting():
            recording = read_files(path, Options(time, trajectory, columns, **options))
        return cls.from_recording(recording)

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        time: str | int | None = None,
        trajectory: Any = None,
        columns: Any = None,
        **options: Any,
    ) -> "Trajectories":
        """Read a pandas DataFrame with a row for each sample. See `from_file` for the options.

        >>> import pandas as pd
        >>> table = {"Run": list("aabb"), "Time (s)": [0, 1, 0, 1], "height": [3, 2.5, 4, 3.5]}
        >>> Trajectories.from_frame(pd.DataFrame(table))
        Trajectories(2 trajectories, 4 samples, columns 'height')
        """
        from torchvf.data.readers.tables import as_table, from_table

        how = Options(time, trajectory, columns, **options)
        with noting():
            recording = from_table(as_table(frame, how), how)
        return cls.from_recording(recording)

    @classmethod
    def from_recording(cls, recording: Recording) -> "Trajectories":
        """Wrap what a reader returned."""
        data = object.__new__(cls)
        data._store(recording.rows, recording.layout)
        return data

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        return f"Trajectories({self.summary()})"

    def summary(self) -> str:
        """The counts and names, in words."""
        count = "1 trajectory" if len(self) == 1 else f"{len(self)} trajectories"
        inputs = f", inputs {listed(self.layout.input_names)}" if self.u is not None else ""
        return f"{count}, {len(self.y)} samples, columns {listed(self.names)}{inputs}"

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    @property
    def dim(self) -> int:
        return self.y.shape[1]

    @property
    def names(self) -> tuple[str, ...]:
        return self.layout.names

    @property
    def periods(self) -> dict[int, float]:
        return self.layout.periods

    def select(self, indices: Sequence[int] | Tensor | slice) -> "Trajectories":
        """The trajectories at these indices."""
        return self.pieces(self.offsets[:-1][indices], self.offsets[1:][indices])

    def pieces(self, starts: Any, stops: Any) -> "Trajectories":
        """Each range of rows ``starts[i]:stops[i]`` as a trajectory."""
        starts, stops = (
            torch.as_tensor(ends, dtype=torch.long, device=self.y.device).reshape(-1)
            for ends in (starts, stops)
        )
        lengths = stops - starts
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        piece, rank = parts_of(lengths)
        rows = starts[piece] + rank
        u = None if self.u is None else self.u[rows]
        data = self.from_flat(self.y[rows], self.t[rows], offsets, u, self.layout)
        data._sample = self._form.sample if self._form else self._sample
        return data

    def split(self, share: float, seed: int = 0) -> tuple["Trajectories", "Trajectories"]:
        """``(kept, held_out)``, with about ``share`` of the trajectories held out.

        Where trajectories are few, blocks of time are held out instead.
        """
        edges, held = held_out_blocks(self.offsets.numpy(force=True), share, seed)
        starts, stops = edges[:-1], edges[1:]
        return self.pieces(starts[~held], stops[~held]), self.pieces(starts[held], stops[held])

    def restore(self, values: Tensor) -> Tensor | list[Tensor]:
        """One row of ``values (N, K)`` for each sample, in the shape and order that ``y`` had."""
        if self._target is not None:
            padded = torch.cat([values, torch.full_like(values[:1], torch.nan)])
            values = padded[self._target]
        return self.form.restore(values)

    @property
    def form(self) -> arrays.Form:
        """The shape in which ``y`` came."""
        if self._form is not None:
            return self._form
        lengths = self.lengths.numpy(force=True)
        ragged = bool(np.ptp(lengths))
        return arrays.Form(lengths, "td" if ragged else "ntd", ragged, self._sample)

    def distinct(self) -> "Trajectories":
        """Without exact copies of trajectories, which would let held-out data into a fit."""
        keep = originals(self.y, self.t, self.u, self.offsets)
        return self if keep.all() else self.select(torch.from_numpy(keep))

    def with_values(self, y: Tensor, layout: Layout | None = None) -> "Trajectories":
        """The same samples with other values ``(N, D)``, unchecked."""
        return self._with(y=y, layout=layout or self.layout)

    def without_glitches(self) -> "Trajectories":
        """The same data with one-sample glitches marked as missing."""
        rows, columns = find_glitches(self.y, self.t, self.offsets).T
        if not len(rows):
            return self
        return self._with(y=self.y.index_put((rows, columns), self.y.new_tensor(torch.nan)))

    def embed(self, delays: int | None = None, lag: float | None = None) -> "Trajectories":
        """States ``[y(t), y(t - lag), ...]`` of ``delays`` parts, for columns that are not a state.

        ``lag`` is a time. What is left as ``None`` is chosen by held-out forecasts. A field fitted
        on the result takes histories, and gives forecasts, in the original columns.

        >>> Trajectories(np.sin(np.arange(200) / 5), 0.2, names=["x"]).embed().names
        ('x', 'x[-1]')
        """
        if self.layout.embedding is not None:
            raise ValueError("these data are embedded already; call embed() on the measured ones")
        if delays is not None and not (isinstance(delays, Integral) and delays >= 1):
            raise ValueError(f"delays must be a whole number from 1 up, got {delays!r}")
        lag = None if lag is None else checked_lag(lag, self._rows())
        if delays is not None and lag is not None:
            return self._embedded(Embedding(int(delays), lag))
        rows = self.without_glitches()._rows()
        return self._embedded(choose_embedding(rows, self.periods, delays and int(delays), lag))

    def _embedded(self, embedding: Embedding, partial: bool = False) -> "Trajectories":
        rows, target = delay_rows(self._rows(), embedding, partial)
        target = target if self._target is None else np.r_[target, -1][self._target]
        data = self._with(_form=self.form, _target=target)
        data._store(rows, self.layout.embedded(embedding))
        return data

    def conform(self, layout: Layout, partial: bool = False) -> "Trajectories":
        """These data as a field with that layout needs them: its columns, angles and delays.

        With ``partial``, samples too early for all their delays stay, with NaN for those.
        Hidden columns are NaN.
        """
        if self.layout == layout:
            return self
        grids = self.layout.measured.grid, layout.measured.grid
        if all(grids) and grids[0] != grids[1]:
            raise ValueError(f"these data have the grid {grids[0]}, but the field has {grids[1]}")
        if self.layout.embedding is not None:
            widths = len(self.layout.observed), len(layout.observed)
            if self.layout.embedding == layout.embedding and widths[0] == widths[1]:
                return self._padded(layout)
            raise ValueError(
                f"these data have {self.layout.embedding}, but the field has {layout.embedding}; "
                "pass them as measured, without embed()"
            )
        columns = match_columns(self.names, layout.observed)
        y = self.y if columns == list(range(self.dim)) else self.y[:, columns]
        inputs = match_columns(self.layout.input_names, layout.input_names, "u")
        u = None if self.u is None else self.u[:, inputs]
        plain = layout.measured
        rows, _ = put_in_order(self._rows()._replace(y=y, u=u), plain)
        data = self._with(y=rows.y, u=u, layout=plain)
        data = data._embedded(layout.embedding, partial) if layout.embedding else data
        return data._padded(layout)

    def _padded(self, layout: Layout) -> "Trajectories":
        absent = len(layout.names) - self.dim
        y = torch.nn.functional.pad(self.y, (0, absent), value=torch.nan) if absent else self.y
        return self._with(y=y, layout=layout)


def as_trajectories(
    y: Any, t: Any = None, u: Any = None, axes: str = "ntd", grid: Any = None
) -> Trajectories:
    """``y`` itself if it is a `Trajectories`, and otherwise the one that these arguments make."""
    if not isinstance(y, Trajectories):
        return Trajectories(y, t, u, axes=axes, grid=grid)
    if t is not None or u is not None or axes != "ntd":
        raise ValueError("a Trajectories holds its own times and inputs; leave out t, u and axes")
    return y


def with_validation(
    y: Any, t: Any, u: Any, validation: Any, axes: str
) -> tuple[Trajectories, Trajectories | None]:
    """A fit's data. Bare ``validation`` is ``(y, t)``, ``(y, t, u)``, or ``y`` at times ``t``."""
    data = as_trajectories(y, t, u, axes)
    if validation is None:
        return data, None
    if not isinstance(validation, Trajectories):
        given = validation if isinstance(validation, tuple) else (validation, t)
        own_y, own_t, own_u = (*given, None, None)[:3]
        validation = as_trajectories(own_y, own_t, own_u, axes, data.layout.measured.grid)
    return data, validation.conform(data.layout)
