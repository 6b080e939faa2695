"""Maps of what is uncertain: the error of the drift, and the noise in the dynamics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.ticker import FuncFormatter, LogLocator
from torch import Tensor

from torchvf.analysis.derivatives import CHUNK_VALUES
from torchvf.fields.base import Field
from torchvf.plot.canvas import DATA, ENVELOPE, FIELD, axes_or_new, to_numpy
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


@torch.no_grad()
def diffusion(
    field: Field, *, u: Any = None, columns: Sequence[Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the noise in the dynamics over the envelope. See `portrait` for the arguments.

    A single column is drawn against its diffusion. In a plane, the colour is the variance that
    the kicks add per unit time, as a share of the data's, and ellipses show their directions.
    Dots are the denoised states.
    """
    view, ax = View(field, u, columns), axes_or_new(ax)

    def along_axes(x: Tensor) -> Tensor:
        chunks = x.flatten(0, -2).split(max(CHUNK_VALUES // field.dim**2, 1))
        parts = [
            view.matrix.T @ field.diffusion(c, u=view.u).double() @ view.matrix for c in chunks
        ]
        return torch.cat(parts).view(*x.shape[:-1], -1)

    inside, grid = view.inside(), to_numpy(view.grid.movedim(-1, 0))
    matrices = view.average(along_axes)[0].unflatten(-1, 2 * [len(grid)])
    variances = matrices.diagonal(dim1=-2, dim2=-1).masked_fill(~inside[..., None], torch.nan)
    per_time, is_noisy = f"per unit of {field.layout.time_name}", bool(matrices[inside].any())
    if field.dim == 1:
        ax.plot(grid[0], to_numpy(variances[:, 0]), color=FIELD)
        ax.update_datalim([(grid[0, 0], 0), (grid[0, 0], 1.1 * float(variances[inside].max()))])
        ax.autoscale_view()
        shade(ax, view)
    else:
        ax.plot(
            *to_numpy(view.dots.T), ".", color=DATA, ms=2, alpha=0.4, zorder=1.5, rasterized=True
        )
    if is_noisy and field.dim > 1:
        shares = to_numpy((variances / view.dots.var(0)).mean(-1))
        pale = LinearSegmentedColormap.from_list("pale", [ENVELOPE, "#4f8fc9"])
        mesh = ax.pcolormesh(*grid, shares, vmin=0, cmap=pale, rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label=f"share of the data's variance added {per_time}")
        _ellipses(ax, view, matrices, inside)
    frame(ax, view, f"variance added {per_time}")
    if not is_noisy:
        ax.set_title("The data show no noise in the dynamics", fontsize="medium")
    return ax


def _ellipses(ax: Axes, view: View, matrices: Tensor, inside: Tensor) -> None:
    """The spread of the kicks over one short time, in which the widest about fills its cell."""
    some = 2 * (slice(3, None, 6),)
    centres, matrices = view.grid[some][inside[some]], matrices[some][inside[some]]
    variances, axes = torch.linalg.eigh(matrices / view.size / view.size[:, None])
    radii = variances.clamp(min=0).sqrt()
    angles = torch.linspace(0, 2 * torch.pi, 33).to(radii)
    rims = (radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1)) @ axes.mT
    rims = centres[:, None] + 0.033 * view.size * rims / max(radii.flatten().tolist(), default=1)
    ax.add_collection(LineCollection(list(to_numpy(rims)), colors="0.1", linewidths=0.8))
