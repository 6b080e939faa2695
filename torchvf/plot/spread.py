"""Maps of what is uncertain: the error of the drift, and the noise in the dynamics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import FuncFormatter, LogLocator

from torchvf.fields.base import Field
from torchvf.plot.canvas import FIELD, axes_or_new, to_numpy
from torchvf.plot.maps import frame, shade
from torchvf.plot.view import View


@torch.no_grad()
def uncertainty(
    field: Field, *, u: Any = None, columns: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the field's standard error as a share of its typical speed. See `portrait`."""
    view, ax, scale = View(field, u, columns), axes_or_new(ax), field.scales.scale
    speed = (field(view.states, u=view.u, pull=False) / scale).square().sum(1).mean().sqrt()
    errors, _ = view.average(lambda x: (field.std(x, u=view.u) / scale).norm(dim=-1, keepdim=True))
    shares = to_numpy((errors[..., 0] / speed).nan_to_num(1, 1).clamp(min=1e-9))
    inside, grid = to_numpy(view.inside()), to_numpy(view.grid.movedim(-1, 0))
    title, percent = "standard error / typical speed", FuncFormatter(lambda x, _: f"{100 * x:g}%")
    if field.dim == 1:
        ax.semilogy(grid[0], shares, color=FIELD)
        ax.yaxis.set_major_formatter(percent)
        shade(ax, view)
    else:
        shown = shares if view.is_whole else np.ma.masked_where(~inside, shares)
        # At least a factor of ten, so that an even error looks even.
        norm = LogNorm(shown.min(), max(shown.max(), 10 * shown.min()))
        mesh = ax.pcolormesh(*grid, shown, norm=norm, cmap="viridis", rasterized=True)
        ticks = LogLocator(subs=(1, 2, 5))
        ax.figure.colorbar(mesh, ax=ax, label=title, ticks=ticks, format=percent).minorticks_off()
        ax.contour(*grid, inside.astype(float), [0.5], colors="white", linewidths=0.8)
    frame(ax, view, title)
    return ax
