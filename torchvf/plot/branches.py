"""The bifurcation diagram."""

from itertools import groupby
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from torchvf.analysis import bifurcations
from torchvf.analysis.bifurcations import Bifurcation, Branch
from torchvf.analysis.support import column_index
from torchvf.fields.base import Field
from torchvf.plot.canvas import BAND, DATA, FIELD, MARK, axes_or_new, label, legend, to_numpy


def bifurcation(
    field: Field | Bifurcation,
    name: str | int = 0,
    *,
    u: Any = None,
    column: str | int = 0,
    cycles: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw one ``column`` of the fixed points against the input ``name``, with a 95% band.

    Stable branches are solid and unstable ones dashed, and both fade outside the envelope. With
    ``cycles``, dots mark the extremes of attracting cycles. ``field`` may also be the result of
    `torchvf.bifurcation`, whose other arguments these are.
    """
    found = field if isinstance(field, Bifurcation) else bifurcations.bifurcation(field, name, u=u)
    index = column_index(column, found.layout.names)
    period = found.layout.periods.get(index, np.inf)
    ax = axes_or_new(ax)
    for branch in found:
        _branch(ax, branch, index, period)
    for value, states in found.cycles.items() if cycles else ():
        extremes = to_numpy(torch.stack(states[:, index].aminmax()))
        if np.ptp(extremes) < 0.9 * period:  # an angle that goes round has none
            ax.plot([value, value], extremes, "o", ms=3.5, color=DATA, label="cycle's extremes")
    for point in found.bifurcations:
        place = point.value, float(point.point[index])
        marker = {"fold": "o", "Hopf point": "D", "branch point": "s"}[point.kind]
        ax.errorbar(*place, xerr=BAND * np.nan_to_num(point.value_std), color=MARK, zorder=4)
        ax.plot(*place, marker, color=MARK, label=point.kind, zorder=4)
    held = ", ".join(f"{other} = {value:.3g}" for other, value in found.u.items())
    label(ax, found.name, found.layout.names[index], found.reason or held)
    ax.update_datalim([(end, 0) for end in found.span], updatey=False)
    ax.autoscale_view()
    legend(ax)
    return ax


def _branch(ax: Axes, branch: Branch, index: int, period: float) -> None:
    values, states, std = map(
        to_numpy, (branch.values, branch.points[:, index], branch.points_std[:, index])
    )
    states = np.where(abs(np.diff(states, prepend=states[0])) > period / 2, np.nan, states)
    # Near a fold a state's error has no bound, and the fold's own error bar takes over.
    width = np.where(
        BAND * std < max((np.nanmax(states) - np.nanmin(states)) / 4, 3 * np.median(std)),
        BAND * std,
        np.nan,
    )
    styles = list(zip(branch.stable.tolist(), branch.in_envelope.tolist(), strict=True))
    for (stable, inside), run in groupby(range(len(values)), styles.__getitem__):
        rows = list(run)
        part = slice(rows[0], rows[-1] + 2)
        name = ("stable" if stable else "unstable") if inside else "outside the envelope"
        line: dict[str, Any] = {"color": FIELD, "alpha": 1 if inside else 0.4, "label": name}
        ax.plot(values[part], states[part], "-" if stable else "--", **line)
        if np.isfinite(width[part]).any():
            ends = (states - width)[part], (states + width)[part]
            ax.fill_between(values[part], *ends, color=FIELD, alpha=0.2, lw=0, label="95% band")
