"""Forecasts against time."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from torchvf.data.times import as_times
from torchvf.data.trajectories import Trajectories, as_trajectories
from torchvf.fields.base import Field
from torchvf.plot.canvas import DATA, FIELD, MARK, axes_or_new, column_index, label, legend

MAX_HISTORY = 3.0  # times the forecast's length: more of the past would dwarf it
TEST_SPAN = 30.0  # of a backtest, over the data's rate: about five laps of an oscillation
MIN_TEST = 16  # samples in it, however fast the system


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
    mean, lower, upper = (part[0, :, index].numpy(force=True) for part in parts)
    times, past = as_times(future).ravel(), history.conform(layout, partial=True)
    recent = past.t >= past.t[-1] - MAX_HISTORY * (times[-1] - past.t[-1])

    ax = axes_or_new(ax)
    samples = torch.stack([past.t, past.y[:, index]])[:, recent].numpy(force=True)
    ax.plot(*samples, ".", color=DATA, markersize=4, label="history")
    ax.plot(times, mean, color=FIELD, label="forecast")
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
    stop = int((t <= begin + reach).sum().clamp(min=min(len(t), MIN_TEST)))
    cut = max(int((t <= begin + (t[stop - 1] - begin) / 4).sum()), 1)
    if cut >= stop:
        raise ValueError("the longest trajectory is too short to test a forecast on")
    whole = longest.pieces(0, stop).conform(field.layout, partial=True)
    future_u = None if whole.u is None else whole.u[None, cut:]
    history, future = longest.pieces(0, cut), whole.t[cut:]
    ax = forecast(field, history, future, future_u=future_u, with_noise=True, column=column, ax=ax)
    later = whole.y[cut:, column_index(column, field.layout.observed)]
    points = future.numpy(force=True), later.numpy(force=True)
    ax.plot(*points, ".", color="0.35", markersize=3, label="later samples")
    legend(ax)
    return ax
