"""Basins of attraction, with the separatrices between them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from torchvf.analysis import basins as analysis
from torchvf.analysis.equilibria import described_zeros
from torchvf.analysis.errors import brief
from torchvf.analysis.support import Support
from torchvf.fields.base import Field
from torchvf.plot.canvas import MARK, axes_or_new, legend, to_numpy
from torchvf.plot.maps import frame, mark_fixed_points, phase_line
from torchvf.plot.view import View


@torch.no_grad()
def basins(
    field: Field, *, u: Any = None, columns: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Colour each start in the envelope by the fixed point or cycle that it ends on.

    In a plane, the paths into each saddle divide the basins, and are drawn as separatrices. In a
    projection, the denoised states are coloured. See `portrait` for the arguments.
    """
    view = View(field, u, columns)
    support = Support(field, view.u)
    points, inside = described_zeros(support), view.inside()
    starts = view.grid_states()[inside] if view.is_whole else view.states
    attractors, labels = analysis.basins(support, points, starts)
    palette = [colormaps["Pastel1"]((i + 2) % 8) for i in range(len(attractors))]
    colours = np.array([*palette, to_rgba("0.9")])[to_numpy(labels)]

    ax = axes_or_new(ax)
    if view.is_whole:
        image = np.zeros((*inside.shape, 4))
        image[to_numpy(inside)] = colours
        _paint(ax, view, image)
    else:
        x, y = to_numpy(view.dots.T)
        ax.scatter(x, y, 30, colours, linewidths=0, rasterized=True)
    for states, colour in zip(attractors, palette, strict=True):
        name = brief(view.project(states)[0].round(decimals=_decimals(view)) + 0.0)
        ax.fill([], [], color=colour, label=f"to {name}" if len(states) == 1 else "to a cycle")
        if len(states) > 1 and field.dim > 1:
            ax.plot(
                *to_numpy(view.curve(states[[*range(len(states)), 0]]).T), color=MARK, label="cycle"
            )
    if (labels < 0).any():
        ax.fill([], [], color="0.9", label="leaves the data or does not settle")
    for path in analysis.separatrices(support, points):
        ax.plot(*to_numpy(view.curve(path).T), color="0.15", linewidth=1, label="separatrix")
    mark_fixed_points(ax, view, points)
    frame(ax, view)
    legend(ax)
    return ax


def _paint(ax: Axes, view: View, image: np.ndarray) -> None:
    """Colours ``(G, 4)`` or ``(G, G, 4)`` on the grid."""
    grid = to_numpy(view.grid.movedim(-1, 0))
    if len(grid) == 2:
        ax.pcolormesh(*grid, image, rasterized=True, zorder=0)
        return
    phase_line(ax, view)
    half = (grid[0, 1] - grid[0, 0]) / 2
    for x, colour in zip(grid[0], image, strict=True):
        ax.axvspan(x - half, x + half, color=colour, linewidth=0, antialiased=False, zorder=0)


def _decimals(view: View) -> int:
    """As many as the picture resolves."""
    return 1 - int(view.size.min().log10().floor())
