"""Put rows in time order: sort them, unwrap angles, merge repeated times and fill inputs."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchvf.data.arrays import check_values
from torchvf.data.layout import Layout

MIXED_RUNS = 10.0  # rows that scatter this many times more (in variance) than noise are not one run
MIN_EVIDENCE = 10  # fewer rows than this cannot show such scatter


class MixedRuns(ValueError):
    """The rows given as one trajectory are several."""


class Rows(NamedTuple):
    """Flat samples, with the index of the trajectory that owns each."""

    y: Tensor
    t: NDArray[np.float64]
    owner: NDArray[np.int64]
    u: Tensor | None

    def take(self, index: NDArray[np.int64]) -> "Rows":
        u = None if self.u is None else self.u[index]
        return Rows(self.y[index], self.t[index], self.owner[index], u)

    def grouped(self) -> "Rows":
        """With the rows of each trajectory together, in their order."""
        in_order = (self.owner[1:] >= self.owner[:-1]).all()
        return self if in_order else self.take(np.argsort(self.owner, kind="stable"))

    @property
    def linked(self) -> NDArray[np.bool_]:
        """``(N - 1,)``: whether the next row is in the same trajectory."""
        return self.owner[1:] == self.owner[:-1]


def put_in_order(rows: Rows, layout: Layout) -> tuple[Rows, NDArray[np.int64] | None]:
    """Checked rows in time order, and where each given row went (-1: dropped), if any moved."""
    check_values(rows.y, layout.names, "y")
    if rows.u is not None:
        check_values(rows.u, layout.input_names, "u")
    periods = layout.periods
    if np.isfinite(rows.t).all() and (rows.t[1:] > rows.t[:-1])[rows.linked].all():
        return _fill_inputs(_unwrap(rows, periods)), None
    timed = _timed(rows)
    order = timed[np.lexsort((rows.t[timed], rows.owner[timed]))]
    ordered = _unwrap(rows.take(order), periods)
    _check_restarts(ordered, order)
    first = np.r_[True, ~ordered.linked | (np.diff(ordered.t) > 0)]
    group = np.cumsum(first) - 1
    target = np.full(len(rows.t), -1)
    target[order] = group
    if not first.all():
        u = None if ordered.u is None else _means(ordered.u, group)
        merged = Rows(_means(ordered.y, group), ordered.t[first], ordered.owner[first], u)
        _check_repeats(ordered, merged, group)
        ordered = merged
    return _fill_inputs(ordered), target


def _timed(rows: Rows) -> NDArray[np.int64]:
    """The rows that have a time. The others must be padding."""
    untimed = np.flatnonzero(~np.isfinite(rows.t))
    filled = untimed[~rows.y[untimed].isnan().all(1).numpy(force=True)]
    if len(filled):
        raise ValueError(
            f"sample {filled[0]} has values, but its time is {rows.t[filled[0]]}; "
            "give it a time or remove it"
        )
    return np.flatnonzero(np.isfinite(rows.t))


def _unwrap(rows: Rows, periods: dict[int, float]) -> Rows:
    y = rows.y.clone() if periods else rows.y
    for column, period in periods.items():
        seen = np.flatnonzero(~y[:, column].isnan().numpy(force=True))
        angle, owner = y[seen, column].double().numpy(force=True), rows.owner[seen]
        if np.ptp(angle) < 2 * period:  # a wider range is unwrapped already
            shift = np.unwrap(angle, period=period) - angle
            angle = angle + shift - shift[np.searchsorted(owner, owner)]
            y[seen, column] = torch.from_numpy(angle).to(y)
    return rows._replace(y=y)


def _means(values: Tensor, group: NDArray[np.int64]) -> Tensor:
    index = torch.as_tensor(group, device=values.device)
    zeros = values.new_zeros(group[-1] + 1, values.shape[1])
    counts = zeros.index_add(0, index, (~values.isnan()).to(values))
    return zeros.index_add(0, index, values.nan_to_num()) / counts


def _scatters(scatter: Tensor, noise: Tensor) -> bool:
    """Whether the variances ``(D,)`` of at least half the columns are far above their noise."""
    varied = scatter > 0
    return bool(varied.any() and (scatter > MIXED_RUNS * noise)[varied].float().mean() >= 0.5)


def _check_restarts(ordered: Rows, order: NDArray[np.int64]) -> None:
    """Refuse rows that were smooth as given and that sorting shuffles."""
    if len(linked := np.flatnonzero(ordered.linked)) < MIN_EVIDENCE:
        return
    given = ordered.take(np.argsort(order))
    before, after = (r.y.diff(dim=0)[linked].abs().nanmean(0) ** 2 for r in (given, ordered))
    restarts = np.flatnonzero((np.diff(given.t) < 0) & given.linked)
    if len(restarts) and _scatters(after, before):
        raise MixedRuns(
            f"the time starts over at sample {restarts[0] + 1} and the values follow another "
            "path, so these are several runs; give each as its own trajectory"
        )


def _check_repeats(ordered: Rows, merged: Rows, group: NDArray[np.int64]) -> None:
    """Refuse rows at equal times that differ by far more than noise."""
    inner = np.flatnonzero(merged.linked[1:] & merged.linked[:-1])
    if len(inner) < MIN_EVIDENCE:
        return
    counts = np.bincount(group)
    repeated = np.flatnonzero(counts[group] > 1)
    scatter = (ordered.y - merged.y[group])[repeated].square().nanmean(0)
    bends = merged.y.diff(n=2, dim=0)[inner].square().nanmean(0) / 6  # the noise of a mean
    if _scatters(scatter, bends * float(counts.mean())):
        raise MixedRuns(
            f"samples share a time, such as {ordered.t[repeated][0]:.10g}, but differ by far more "
            "than noise, so these are several runs; give each as its own trajectory"
        )


def _fill_inputs(rows: Rows) -> Rows:
    """Interpolate missing inputs along each trajectory."""
    if rows.u is None or not rows.u.isnan().any():
        return rows
    u = rows.u.numpy(force=True).copy()
    cuts = np.flatnonzero(~rows.linked) + 1
    for i, (t, piece) in enumerate(zip(np.split(rows.t, cuts), np.split(u, cuts), strict=True)):
        for column in piece.T:
            if (missing := np.isnan(column)).all():
                raise ValueError(f"an input u has no value at all in trajectory {i}")
            column[missing] = np.interp(t[missing], t[~missing], column[~missing])
    return rows._replace(u=torch.from_numpy(u).to(rows.u))
