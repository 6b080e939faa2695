"""Forecasts against time."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from torchvf.analysis.support import column_index
from torchvf.data.times import as_times
from torchvf.data.trajectories import Trajectories, as_trajectories
from torchvf.fields.base import Field
from torchvf.plot.canvas import DATA, FIELD, MARK, axes_or_new, label, legend, to_numpy

TEST_SPAN = 30.0  # of a backtest, over the data's rate: about five laps of an oscillation


def forecast(
    field: Field,
    y: Any,
    t: Any = None,
    future: Any = None,
    *,
    u: Any = None,
    future_u: Any = None,
    with_noise: bool = False,
    column: str | int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw one column of a history, its forecast and the 95% band, and where it leaves the data.

    The arguments are those of `Field.forecast`, for a single history.
    """
    t, future = (None, t) if future is None and isinstance(y, Trajectories) else (t, future)
    history, layout = as_trajectories(y, t, u), field.layout
    if len(history) != 1:
        raise ValueError(f"expected one history, got {len(history)}; pass y[i] or data.select([i])")
    index, history = column_index(column, layout.observed), history.select([0])
    found = field.forecast(history, future, future_u=future_u, with_noise=with_noise)
    parts = found.mean, found.lower, found.upper
    mean, lower, upper = (to_numpy(part[0, :, index]) for part in parts)
    times, past = as_times(future).ravel(), history.conform(layout, partial=True)
    recent = past.t >= past.t[-1] - 3 * (times[-1] - past.t[-1])  # more would dwarf the forecast
    seen = _unwound(to_numpy(past.y[:, index]), layout.periods.get(index))[to_numpy(recent)]
    if period := layout.periods.get(index):  # on the turn on which the history ends
        turns = np.round((np.r_[mean[0], seen[np.isfinite(seen)]][-1] - mean[0]) / period)
        mean, lower, upper = (part + turns * period for part in (mean, lower, upper))

    ax = axes_or_new(ax)
    _samples(ax, to_numpy(past.t[recent]), seen, DATA, "history")
    ax.plot(times, mean, color=FIELD, zorder=3, label="forecast")
    ax.fill_between(times, lower, upper, color=FIELD, alpha=0.2, linewidth=0, label="95% band")
    if np.isfinite(left := float(found.left_envelope_at[0])):
        ax.axvline(left, color=MARK, linestyle=":", label="leaves the envelope")
    ax.locator_params(axis="x", nbins=5)
    unit = f" ({layout.time_unit})" if layout.time_unit else ""
    label(ax, layout.time_name + unit, layout.observed[index])
    legend(ax)
    return ax


def backtest(
    field: Field, data: Trajectories, *, column: str | int = 0, ax: Axes | None = None
) -> Axes:
    """Draw a forecast from the start of the longest trajectory, over the samples that follow."""
    longest = data.select([int(data.lengths.argmax())])
    t, embedding = longest.t - longest.t[0], field.layout.embedding
    begin, reach = embedding.span if embedding else 0.0, TEST_SPAN / field.scales.rate
    stop = int((t <= begin + reach).sum().clamp(min=min(len(t), 16)))  # however fast the system
    cut = max(int((t <= begin + (t[stop - 1] - begin) / 4).sum()), 1)
    if cut >= stop:
        raise ValueError("the longest trajectory is too short to test a forecast on")
    whole = longest.pieces(0, stop).conform(field.layout, partial=True)
    future_u = None if whole.u is None else whole.u[None, cut:]
    history, future = longest.pieces(0, cut), whole.t[cut:]
    ax = forecast(field, history, future, future_u=future_u, with_noise=True, column=column, ax=ax)
    index = column_index(column, field.layout.observed)
    later = _unwound(to_numpy(whole.y[:, index]), field.layout.periods.get(index))[cut:]
    _samples(ax, to_numpy(future), later, "0.35", "later samples")
    legend(ax)
    return ax


def _samples(ax: Axes, t: np.ndarray, values: np.ndarray, colour: str, name: str) -> None:
    """Dots under the forecast, smaller where there are many."""
    size = np.interp(np.log10(len(t)), [2, 3.5], [5, 2])
    ax.plot(t, values, ".", color=colour, markersize=size, markeredgewidth=0, zorder=2, label=name)


def _unwound(values: np.ndarray, period: float | None) -> np.ndarray:
    """An angle's samples without their jumps, as a forecast continues them."""
    values, seen = values.copy(), np.isfinite(values)
    if period:
        values[seen] = np.unwrap(values[seen], period=period)
    return values
