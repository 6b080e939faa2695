"""Who drives whom."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from torchvf.fields.base import Field
from torchvf.plot.canvas import DATA, FIELD, MARK, PLAIN, axes_or_new, label, legend

MAX_NAMED = 30  # columns whose names fit along an axis
SIDE = 220.0  # of the axes, in points
MIN_AREA = 1.0  # of a mark, in square points, so that links among thousands stay visible
ONE_SIGN = 0.5  # of a link's RMS slope: with a smaller mean, its sign depends on the state


def links(field: Field, *, ax: Axes | None = None) -> Axes:
    """Draw `Field.links` as a matrix. A mark's area is the strength, and its colour the sign."""
    table, layout, ax = field.links(), field.layout, axes_or_new(ax)
    names = pd.Index([*layout.names, *layout.input_names])
    x, y = names.get_indexer(table.source), names.get_indexer(table.target)
    areas = (SIDE / max(len(names), 12)) ** 2 * table.strength / table.strength.max()
    signs = table.slope / table.rms_slope
    for text, colour, chosen in (
        ("raises", MARK, signs >= ONE_SIGN),
        ("lowers", FIELD, signs <= -ONE_SIGN),
        ("either", DATA, signs.abs() < ONE_SIGN),
    ):
        sizes = areas[chosen].clip(lower=MIN_AREA)
        ax.scatter(x[chosen], y[chosen], sizes, colour, marker="s", linewidths=0, label=text)
    for axis, count in ((ax.xaxis, len(names)), (ax.yaxis, field.dim)):
        ticks = map(int, MaxNLocator(8, integer=True).tick_values(0, count - 1))
        shown = range(count) if count <= MAX_NAMED else [k for k in ticks if 0 <= k < count]
        axis.set_ticks(shown, names[list(shown)], fontsize="small", **PLAIN)
    ax.tick_params("x", labelrotation=90)
    ax.set(xlim=(-0.5, len(names) - 0.5), ylim=(field.dim - 0.5, -0.5), aspect="equal")
    label(ax, "source", "target", f"{len(table):,} links")
    legend(ax)
    for handle in ax.get_legend().legend_handles:  # type: ignore[union-attr]
        handle.set_sizes([30])  # type: ignore[union-attr]
    return ax
