"""Colours, new axes, and labels that stay text."""

import textwrap
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes

from torchvf.data.layout import listed

FIELD, DATA, ENVELOPE, MARK = "#1f4e79", "#e08a2e", "#e6eef6", "#b3123c"
MAX_LABEL = 60  # characters: a longer label would squeeze the axes away
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # users' names are no formulas


def axes_or_new(ax: Axes | None) -> Axes:
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def label(ax: Axes, x: str, y: str, title: str = "") -> None:
    ax.set_xlabel(_brief(x), **PLAIN)
    ax.set_ylabel(_brief(y), **PLAIN)
    ax.set_title(_brief(title), fontsize="medium", **PLAIN)


def legend(ax: Axes) -> None:
    """One entry for each label, below the axes, where it hides nothing."""
    handles, labels = ax.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4}
    style: dict[str, Any] = {"frameon": False, "fontsize": "small", "handlelength": 1.2}
    ax.legend(entries.values(), entries, ncols=4, columnspacing=1, **style, **place)


def column_index(column: Any, names: Sequence[str]) -> int:
    """The place of a column that is given by its name or index."""
    if column in names:
        return names.index(column)
    if isinstance(column, Integral) and -len(names) <= int(column) < len(names):
        return int(column) % len(names)
    raise ValueError(f"there is no column {column!r}; the field has {listed(names)}")


def _brief(text: str) -> str:
    return textwrap.fill(text, MAX_LABEL, max_lines=2, placeholder="…")
