"""The phase portrait, and what other maps of the state space share with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgba

from torchvf.analysis.equilibria import described_zeros
from torchvf.analysis.stability import FixedPoint
from torchvf.analysis.support import Support
from torchvf.data.trajectories import Trajectories
from torchvf.fields.base import Field
from torchvf.plot.canvas import (
    BAND,
    DATA,
    ENVELOPE,
    FIELD,
    MARK,
    axes_or_new,
    label,
    legend,
    to_numpy,
)
from torchvf.plot.view import View

FADED = 0.16  # opacity outside the envelope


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
            from seven columns on, two principal components. A delay that nearly repeats its
            column gives way to their difference.

    A single column is drawn against its velocity. The pull is left out.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.pendulum().sample(20, 40)
    >>> data = Trajectories(y, t, names=["angle", "rate"])
    >>> portrait(torchvf.KNNField().fit(data), data).get_xlabel()
    'angle'
    """
    view = View(field, u, columns, data)
    dots, points = to_numpy(view.samples), described_zeros(Support(field, view.u))
    ax = axes_or_new(ax)
    name = "denoised data" if data is None else "data"
    size, alpha = (np.interp(np.log10(len(dots)), [2, 3.5], ends) for ends in ((20, 4), (1, 0.45)))
    if field.dim == 1:
        phase_line(ax, view)
        shade(ax, view)
        rug: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "rasterized": True}
        ax.plot(dots[:, 0], np.full(len(dots), 0.02), "|", color=DATA, alpha=alpha / 2, **rug)
    else:
        ax.scatter(dots[:, 0], dots[:, 1], size, DATA, alpha=alpha, lw=0, rasterized=True, zorder=1)
        _streamlines(ax, view)
    ax.plot([], [], ".", color=DATA, label=name)
    ax.fill([], [], color=ENVELOPE, label="envelope")
    mark_fixed_points(ax, view, points)
    frame(ax, view)
    legend(ax)
    return ax


def mark_fixed_points(ax: Axes, view: View, points: list[FixedPoint]) -> None:
    """Filled where stable. One on the cut of an angle shows at both edges."""
    markers = {"node": "s", "spiral": "o", "saddle": "X", "centre": "D", "degenerate": "^"}
    for found in points:
        x, y, *_ = [*to_numpy(view.repeats(view.project(found.point[None])[0]).T), None]
        face = MARK if found.kind.startswith("stable") else "white"
        style: dict[str, Any] = {"ms": 8, "mew": 1.5, "mec": MARK, "mfc": face, "zorder": 4}
        marker = markers[found.kind.split()[-1]]
        ax.plot(x, 0 * x if y is None else y, marker, label=found.kind, **style)


def _streamlines(ax: Axes, view: View) -> None:
    (velocity, scatter), inside = view.velocities(), view.inside()
    speed = (velocity / view.size)[inside].square().sum(1).mean().sqrt()
    # Where the states under a point disagree, the projection overlays different flows.
    trusted = inside & ((scatter / view.size).norm(dim=-1) <= speed / 2)
    grid = to_numpy(view.grid.movedim(-1, 0))
    ax.contourf(*grid, to_numpy(inside.double()), [0.5, 1.5], colors=[ENVELOPE], zorder=0)
    if not view.is_whole:  # off the data, a projection has no state to read the field at
        velocity = velocity.masked_fill(~inside[..., None], torch.nan)
    fade = LinearSegmentedColormap.from_list("fade", [to_rgba(FIELD, FADED), to_rgba(FIELD)])
    colour: dict[str, Any] = {
        "color": to_numpy(trusted * 1.0),
        "cmap": fade,
        "norm": Normalize(0, 1),
    }
    (x, y), (dx, dy) = grid, np.ma.masked_invalid(to_numpy(velocity.movedim(-1, 0)))
    ax.streamplot(x, y, dx, dy, density=1.3, linewidth=0.8, arrowsize=0.8, **colour)


def phase_line(ax: Axes, view: View) -> None:
    parts = view.grid, view.velocities()[0], BAND * view.field.std(view.grid, u=view.u)
    (x, velocity, width), inside = (to_numpy(part[:, 0]) for part in parts), to_numpy(view.inside())
    ax.axhline(0, color="0.5", linewidth=0.6)
    ax.plot(x, velocity, color=FIELD, alpha=FADED)
    ax.plot(x, np.ma.masked_where(~inside, velocity), color=FIELD)
    band: dict[str, Any] = {"color": FIELD, "alpha": 0.25, "linewidth": 0, "label": "95% band"}
    ax.fill_between(x, velocity - width, velocity + width, where=inside.tolist(), **band)


def shade(ax: Axes, view: View) -> None:
    """The envelope of a single column."""
    whole_height: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "zorder": 0}
    x, inside = to_numpy(view.grid[:, 0]), view.inside().tolist()
    ax.fill_between(x, 0, 1, where=inside, color=ENVELOPE, **whole_height)


def frame(ax: Axes, view: View, ordinate: str = "") -> None:
    """Limits and labels; ``ordinate`` names the second axis if the view has none."""
    ordinate = ordinate or f"d({view.labels[0]})/d{view.field.layout.time_name}"
    limits = torch.stack([view.low, view.low + view.size], 1).tolist()
    ax.set(**dict(zip(("xlim", "ylim"), limits, strict=False)))
    x, y, *_ = [*view.labels, ordinate]
    label(ax, x, y, view.title)
