"""A page of diagnostics for a fit."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from scipy.stats import norm
from torch import Tensor

from torchvf.analysis.support import periods_of, wrapped
from torchvf.data.trajectories import Trajectories, as_trajectories
from torchvf.fields.base import Field
from torchvf.numerics.windows import owners
from torchvf.plot.canvas import DATA, FIELD, PLAIN, label, legend
from torchvf.plot.maps import portrait
from torchvf.plot.series import backtest
from torchvf.plot.spread import uncertainty
from torchvf.plot.view import excerpt

SHAPE, SIZE = (2, 3), (15, 9)  # panels, and inches


@torch.no_grad()
def diagnostics(
    field: Field,
    y: Any,
    t: Any = None,
    *,
    u: Any = None,
    columns: Sequence[Any] | None = None,
    axes: Any = None,
) -> np.ndarray:
    """Draw a page that shows whether to trust a fit, on six ``axes``, and return them ``(2, 3)``.

    It holds the portrait, the uncertainty, a forecast over the samples that it should match, the
    residuals' distribution and autocorrelation, and the report. ``y, t, u`` are trajectories,
    best some that were not fitted. ``columns`` is as in `portrait`.
    """
    data = as_trajectories(y, t, u)
    residuals, owner = _residuals(field, data)
    if axes is None:
        axes = pyplot.subplots(*SHAPE, figsize=SIZE, layout="constrained")[1]
    if np.size(axes) != np.prod(SHAPE):
        raise ValueError(f"expected {np.prod(SHAPE)} axes, got {np.size(axes)}")
    axes = np.reshape(axes, SHAPE)
    portrait(field, data, columns=columns, ax=axes[0, 0])
    uncertainty(field, columns=columns, ax=axes[0, 1])
    backtest(field, data, ax=axes[0, 2])
    _histogram(axes[1, 0], residuals)
    _autocorrelation(axes[1, 1], residuals, owner)
    _report(axes[1, 2], field)
    return axes


def _report(ax: Axes, field: Field) -> None:
    entries = re.split(r"\n  (?=\S)", str(field.report))
    lines = [re.sub(r"\n +", " ", entry) for entry in entries]
    text = "\n".join(textwrap.fill(line, 52, subsequent_indent=" " * 12) for line in lines)
    ax.set_axis_off()
    ax.text(-0.1, 1, text, va="top", family="monospace", fontsize=9, in_layout=False, **PLAIN)


def _residuals(field: Field, data: Trajectories) -> tuple[Tensor, Tensor]:
    """Samples less their denoised states ``(N, D)``, over the noise, and each row's trajectory."""
    some = excerpt(data)
    states = torch.cat(list(field.denoise(some)))
    width = states.shape[1]
    misses = some.conform(field.layout, partial=True).y[:, :width] - states
    misses = wrapped(misses, periods_of(field)[:width].to(misses))
    noise = field.scales.noise[:width].to(misses)
    return (misses / noise.where(noise > 0, torch.nan)).cpu(), owners(some.offsets).cpu()


def _histogram(ax: Axes, residuals: Tensor) -> None:
    """Residuals beyond the axis fall in its outermost bins."""
    values, edges = residuals[residuals.isfinite()], np.linspace(-5, 5, 51)
    title = "No residuals: the fit found no noise"
    if len(values):
        shown = values.clamp(edges[0], edges[-1]).numpy()
        ax.hist(shown, edges.tolist(), density=True, color=DATA, label="residuals")
        title = f"Residuals: {values.square().mean().sqrt():.2f} times the noise"
    ax.plot(edges, norm.pdf(edges), color=FIELD, label="Gaussian noise")
    label(ax, "(sample − denoised state) / noise", "density", title)
    legend(ax)


def _autocorrelation(ax: Axes, residuals: Tensor, owner: Tensor) -> None:
    lags = range(1, 21)
    products = [(residuals[k:] * residuals[:-k])[owner[k:] == owner[:-k]].nanmean() for k in lags]
    correlations = (torch.stack(products) / residuals.square().nanmean()).nan_to_num()
    ax.bar(lags, correlations.numpy(), color=DATA)
    ax.axhline(0, color=FIELD)
    ax.set(ylim=(-1, 1), xlim=(0, lags.stop), xticks=range(0, lags.stop, 5))
    title = f"Residuals: autocorrelation of at most {correlations.abs().max():.2f}"
    label(ax, "lag in samples", "autocorrelation", title)
