"""A field seen along one or two axes: columns of its own, or principal components."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchvf.analysis.support import (
    column_index,
    constant_inputs,
    inputs_on_data,
    periods_of,
    states_on_data,
    wrapped,
)
from torchvf.data.trajectories import Trajectories
from torchvf.fields.base import Field
from torchvf.numerics.coordinates import principal_axes
from torchvf.numerics.neighbors import nearest
from torchvf.numerics.windows import thin

MAX_NAMED = 6  # columns up to which two of them show about as much as two components
GRID = 80  # points along each axis
MAX_SAMPLES = 5000  # more hide the field, and add nothing to a histogram


class View:
    """``grid`` ``(G, k)`` or ``(G, G, k)`` covers the data on ``k`` axes, which have ``labels``.

    ``dots`` are the field's denoised states on those axes, and ``samples`` some of ``data``.
    """

    def __init__(
        self, field: Field, u: Any, columns: Sequence[Any] | None, data: Trajectories | None = None
    ) -> None:
        self.field, self.states = field, states_on_data(field)
        inputs = inputs_on_data(field)
        u = inputs.median(0).values if u is None and inputs is not None else u
        self.u = constant_inputs(field, self.states, u)
        self.centre = field.scales.centre.double()
        self.matrix, self.origin, self.labels = self._axes(columns)
        self.periods = (periods_of(field)[:, None] * (self.matrix != 0)).amax(0)
        self.is_whole = field.dim == len(self.labels)
        self.dots = self.project(self.states)
        self.samples = self.dots if data is None else self._some_of(data)
        low, high = self.dots.aminmax(dim=0)
        ends = self.samples.nanquantile(low.new_tensor([0.002, 0.998]), 0)  # outliers set no limits
        low, high = low.fmin(ends[0]), high.fmax(ends[1])
        margin = 0.12 * torch.where(high > low, high - low, low.abs().clamp(min=1))
        self.low, self.size = low - margin, high - low + 2 * margin
        ticks = [torch.linspace(0, 1, GRID, dtype=torch.float64)] * len(low)
        unit = torch.stack(torch.meshgrid(ticks, indexing="xy"), -1).to(low)
        self.grid = self.low + self.size * unit

    @property
    def title(self) -> str:
        """The inputs that the picture holds for, and a warning if the fit failed its own test."""
        values = [] if self.u is None else self.u.tolist()
        pairs = zip(self.field.layout.input_names, values, strict=True)
        inputs = ", ".join(f"{name} = {value:.3g}" for name, value in pairs)
        warnings = {
            "incomplete": "Do not trust this field: see its report. ",
            "noise": "The data look like pure noise. ",
            "at rest": "The data are at rest. ",
        }
        return warnings.get(self.field.report.finding, "") + inputs

    def project(self, x: Tensor) -> Tensor:
        """States ``(N, D)`` on the axes. NaN in a column that is not shown does no harm."""
        offsets = x.to(self.centre) - self.centre
        unseen = offsets.isnan().double() @ self.matrix.square() > self.matrix.square().sum(0) / 2
        dots = wrapped(offsets.nan_to_num() @ self.matrix, self.periods) + self.origin
        return dots.masked_fill(unseen, torch.nan)

    def curve(self, x: Tensor) -> Tensor:
        """`project` for a path, which breaks where it crosses the cut of an angle."""
        dots = self.project(x)
        jumps = dots.diff(dim=0, prepend=dots[:1]).abs() > self.periods / 2
        return dots.masked_fill((jumps & (self.periods > 0)).any(1, keepdim=True), torch.nan)

    def repeats(self, dot: Tensor) -> Tensor:
        """A point ``(k,)``, and its copies a turn away that are in the picture."""
        turns = self.periods.diag()[self.periods > 0]
        copies = torch.cat([dot + turns, dot - turns])
        shown = ((copies > self.low) & (copies < self.low + self.size)).all(1)
        return torch.cat([dot[None], copies[shown]])

    def velocities(self) -> tuple[Tensor, Tensor]:
        """The velocity along the axes at the grid, and the spread of what each point averages."""
        return self.average(lambda x: self.field(x, u=self.u, pull=False).double() @ self.matrix)

    def inside(self) -> Tensor:
        """Which points of the grid are on the data."""
        if self.is_whole:
            return self.field.in_envelope(self.grid_states(), u=self.u)
        rows, distances = self._neighbors(self.grid)
        radii = (self._neighbors(self.dots)[1][:, -1] / 2).clamp(0.03, 0.08)  # of the width
        return (distances < radii[rows]).any(-1)

    def average(self, function: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """A function of states ``(..., D) -> (..., c)`` on the grid, and its standard deviation.

        In a projection, it is averaged over the states on the data that fall near each point.
        """
        if self.is_whole:
            values = function(self.grid_states())
            return values, torch.zeros_like(values)
        rows, distances = self._neighbors(self.grid)
        shares = (-2 * (distances / distances[..., -1:].clamp(min=1e-9)) ** 2).softmax(-1)
        shares, values = shares[..., None], function(self.states)[rows]
        mean = (shares * values).sum(-2, keepdim=True)
        return mean[..., 0, :], (shares * (values - mean) ** 2).sum(-2).sqrt()

    def grid_states(self) -> Tensor:
        """The states at the grid of a view that ``is_whole``."""
        return (self.grid - self.origin) @ self.matrix.inverse() + self.centre

    def _some_of(self, data: Trajectories) -> Tensor:
        if not isinstance(data, Trajectories):
            raise TypeError(f"expected data as Trajectories(y, t), got a {type(data).__name__}")
        layout = self.field.layout
        if not layout.hidden:
            y = data.conform(layout).y
            return self.project(y[thin(len(y), MAX_SAMPLES)])
        data = excerpt(data)
        y, states = data.conform(layout, partial=True).y, self.field.denoise(data, full=True)
        return self.project(y.where(y.isfinite(), torch.cat(list(states)).to(y)))

    def _neighbors(self, grid: Tensor) -> tuple[Tensor, Tensor]:
        grid, dots = ((points - self.low) / self.size for points in (grid, self.dots))
        rows = nearest(grid.flatten(0, -2), dots, 16).unflatten(0, grid.shape[:-1])
        return rows, (dots[rows] - grid[..., None, :]).norm(dim=-1)

    def _axes(self, columns: Sequence[Any] | None) -> tuple[Tensor, Tensor, list[str]]:
        """The matrix ``(D, k)`` from offsets to the axes, where the centre falls, and labels."""
        layout, scale = self.field.layout, self.field.scales.scale.double()
        names = layout.names
        scaled = (self.states - self.centre) / scale
        if columns is not None:
            chosen = _given_pair(columns, names)
        elif len(names) <= 2:
            chosen = list(range(len(names)))
        elif len(names) <= MAX_NAMED or layout.periods or len(layout.observed) == 1:
            chosen = _widest_pair(scaled, with_first=len(layout.observed) == 1)
        else:
            axes, labels = _components(scaled - scaled.mean(0), names)
            return axes / scale[:, None], scale.new_zeros(2), labels
        matrix = torch.nn.functional.one_hot(torch.tensor(chosen), len(names)).T.to(scale)
        labels = [names[i] for i in chosen]
        if columns is None and self._is_sliver(chosen):
            matrix[:, 1], labels[1] = matrix[:, 0] - matrix[:, 1], f"{labels[0]} − {labels[1]}"
        return matrix, self.centre @ matrix, labels

    def _is_sliver(self, pair: list[int]) -> bool:
        """Whether the second is a delay of the first, and more like it than their difference is."""
        layout = self.field.layout
        if not layout.embedding or (pair[1] - pair[0]) % len(layout.observed):
            return False
        now, before = self.states[:, pair].T
        change = wrapped(now - before, periods_of(self.field)[pair[0]])
        return bool(change.std() < now.std())


def excerpt(data: Trajectories) -> Trajectories:
    """The beginnings of a dozen trajectories: few enough samples to denoise quickly."""
    some = data.select(thin(len(data), 12))
    first = some.offsets[:-1]
    return some.pieces(first, first + some.lengths.clamp(max=MAX_SAMPLES // len(some)))


def _given_pair(columns: Sequence[Any], names: tuple[str, ...]) -> list[int]:
    chosen = [column_index(column, names) for column in columns]
    if len(set(chosen)) != len(chosen) or len(chosen) != min(len(names), 2):
        raise ValueError(f"expected {min(len(names), 2)} different columns, got {list(columns)}")
    return chosen


def _widest_pair(scaled: Tensor, with_first: bool) -> list[int]:
    """The two columns on which the data cover the most area."""
    covariance = scaled.T.cov(correction=0)
    areas = covariance.diag().outer(covariance.diag()) - covariance**2
    areas = areas.where(torch.ones_like(areas).triu(1) > 0, -torch.inf)
    return list(divmod(int(areas[: 1 if with_first else None].argmax()), len(areas)))


def _components(centred: Tensor, names: tuple[str, ...]) -> tuple[Tensor, list[str]]:
    """The two principal axes ``(D, 2)``, labelled with their shares and heaviest columns."""
    variances, axes = principal_axes(centred, 2)
    shares = (variances / centred.square().mean(0).sum()).nan_to_num()
    labels = [
        f"PC {i + 1} ({share:.0%}): {', '.join(names[j] for j in axis.abs().topk(3).indices)}, …"
        for i, (share, axis) in enumerate(zip(shares, axes.T, strict=True))
    ]
    return axes, labels
