"""Maps of the state space: the phase portrait and the field's uncertainty."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm, Normalize, to_rgba
from matplotlib.ticker import FuncFormatter, LogLocator
from torch import Tensor

from torchvf.analysis.equilibria import fixed_points
from torchvf.data.trajectories import Trajectories
from torchvf.fields.base import Field
from torchvf.plot.canvas import DATA, ENVELOPE, FIELD, MARK, axes_or_new, label, legend
from torchvf.plot.view import View

FADED = 0.16  # opacity outside the envelope
MAX_DISAGREEMENT = 0.5  # of the typical speed: beyond, a projection overlays different flows
DOT_STYLES = (20, 4), (1, 0.45)  # area and opacity, from 100 dots to 3,000
BAND = 1.96  # standard errors in a 95% band
MARKERS = {"node": "s", "spiral": "o", "saddle": "X", "centre": "D", "degenerate": "^"}


@torch.no_grad()
def portrait(
    field: Field,
    data: Trajectories | None = None,
    *,
    u: Any = None,
    columns: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the data, the streamlines and the fixed points, faded outside the envelope.

    Args:
        data: samples to draw, in place of the denoised states that the field keeps.
        u: constant inputs; by default, their medians in the data.
        columns: two names or indices to use as axes. The default is the pair that shows most, or
            from seven columns on, two principal components.

    A single column is drawn against its velocity. The pull is left out.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.pendulum().sample(20, 40)
    >>> data = Trajectories(y, t, names=["angle", "rate"])
    >>> portrait(torchvf.KNNField().fit(data), data).get_xlabel()
    'angle'
    """
    view = View(field, u, columns, data)
    dots, points = _numpy(view.samples), fixed_points(field, u=view.u)
    ax = axes_or_new(ax)
    name = "denoised data" if data is None else "data"
    size, alpha = (np.interp(np.log10(len(dots)), [2, 3.5], ends) for ends in DOT_STYLES)
    if field.dim == 1:
        _phase_line(ax, view)
        rug: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "rasterized": True}
        ax.plot(dots[:, 0], np.full(len(dots), 0.02), "|", color=DATA, alpha=alpha / 2, **rug)
    else:
        ax.scatter(dots[:, 0], dots[:, 1], size, DATA, alpha=alpha, lw=0, rasterized=True, zorder=1)
        _streamlines(ax, view)
    ax.plot([], [], ".", color=DATA, label=name)
    ax.fill([], [], color=ENVELOPE, label="envelope")
    for found in points:
        x, y, *_ = [*view.project(found.point[None])[0].tolist(), 0.0]
        face = MARK if found.kind.startswith("stable") else "white"
        marker = MARKERS[found.kind.split()[-1]]
        ax.plot(x, y, marker, ms=8, mew=1.5, mec=MARK, mfc=face, zorder=4, label=found.kind)
    _frame(ax, view, f"d({view.labels[0]})/d{field.layout.time_name}")
    legend(ax)
    return ax


@torch.no_grad()
def uncertainty(
    field: Field, *, u: Any = None, columns: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the field's standard error as a share of its typical speed. See `portrait`."""
    view, ax, scale = View(field, u, columns), axes_or_new(ax), field.scales.scale
    speed = (field(view.states, u=view.u, pull=False) / scale).square().sum(1).mean().sqrt()
    errors, _ = view.average(lambda x: (field.std(x) / scale).norm(dim=-1, keepdim=True) / speed)
    shares, inside = _numpy(errors[..., 0].nan_to_num(1, 1).clamp(min=1e-9)), _numpy(view.inside())
    title, grid = "standard error / typical speed", _numpy(view.grid.movedim(-1, 0))
    if field.dim == 1:
        ax.semilogy(grid[0], shares, color=FIELD)
        ax.yaxis.set_major_formatter(_percent())
        _shade(ax, grid[0], inside)
    else:
        shown = shares if view.is_whole else np.ma.masked_where(~inside, shares)
        mesh = ax.pcolormesh(*grid, shown, norm=_log_range(shown), cmap="viridis", rasterized=True)
        ticks = LogLocator(subs=(1, 2, 5))
        bar = ax.figure.colorbar(mesh, ax=ax, label=title, ticks=ticks, format=_percent())
        bar.minorticks_off()
        ax.contour(*grid, inside.astype(float), [0.5], colors="white", linewidths=0.8)
    _frame(ax, view, title)
    return ax


def _streamlines(ax: Axes, view: View) -> None:
    (velocity, scatter), inside = view.velocities(), view.inside()
    speed = (velocity / view.size)[inside].square().sum(1).mean().sqrt()
    trusted = inside & ((scatter / view.size).norm(dim=-1) <= MAX_DISAGREEMENT * speed)
    grid = _numpy(view.grid.movedim(-1, 0))
    ax.contourf(*grid, _numpy(inside.double()), [0.5, 1.5], colors=[ENVELOPE], zorder=0)
    if not view.is_whole:  # off the data, a projection has no state to read the field at
        velocity = velocity.masked_fill(~inside[..., None], torch.nan)
    fade = LinearSegmentedColormap.from_list("fade", [to_rgba(FIELD, FADED), to_rgba(FIELD)])
    colour: dict[str, Any] = {"color": _numpy(trusted * 1.0), "cmap": fade, "norm": Normalize(0, 1)}
    (x, y), (dx, dy) = grid, np.ma.masked_invalid(_numpy(velocity.movedim(-1, 0)))
    ax.streamplot(x, y, dx, dy, density=1.3, linewidth=0.8, arrowsize=0.8, **colour)


def _phase_line(ax: Axes, view: View) -> None:
    parts = view.grid, view.velocities()[0], BAND * view.field.std(view.grid)
    (x, velocity, width), inside = (_numpy(part[:, 0]) for part in parts), _numpy(view.inside())
    ax.axhline(0, color="0.5", linewidth=0.6)
    ax.plot(x, velocity, color=FIELD, alpha=FADED)
    ax.plot(x, np.ma.masked_where(~inside, velocity), color=FIELD)
    band: dict[str, Any] = {"color": FIELD, "alpha": 0.25, "linewidth": 0, "label": "95% band"}
    ax.fill_between(x, velocity - width, velocity + width, where=inside.tolist(), **band)
    _shade(ax, x, inside)


def _shade(ax: Axes, x: np.ndarray, inside: np.ndarray) -> None:
    whole_height: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "zorder": 0}
    ax.fill_between(x, 0, 1, where=inside.tolist(), color=ENVELOPE, **whole_height)


def _frame(ax: Axes, view: View, ordinate: str) -> None:
    """Limits and labels; ``ordinate`` names the second axis if the view has none."""
    limits = torch.stack([view.low, view.low + view.size], 1).tolist()
    ax.set(**dict(zip(("xlim", "ylim"), limits, strict=False)))
    x, y, *_ = [*view.labels, ordinate]
    label(ax, x, y, view.title)


def _log_range(values: np.ndarray) -> LogNorm:
    """At least a factor of ten, so that an even error looks even."""
    return LogNorm(values.min(), max(values.max(), 10 * values.min()))


def _percent() -> FuncFormatter:
    return FuncFormatter(lambda share, _: f"{100 * share:g}%")


def _numpy(values: Tensor) -> np.ndarray:
    return values.numpy(force=True)
