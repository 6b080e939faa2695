"""Colours, new axes, and labels that stay text."""

import textwrap
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from torch import Tensor

FIELD, DATA, ENVELOPE, MARK = "#1f4e79", "#e08a2e", "#e6eef6", "#b3123c"
BAND = 1.96  # standard errors in a 95% band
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
    ax.legend(
        entries.values(),
        entries,
        ncols=4 if len(entries) <= 4 else 3,
        columnspacing=1,
        **style,
        **place,
    )


def to_numpy(values: Tensor) -> np.ndarray:
    return values.numpy(force=True)


def _brief(text: str) -> str:
    """A longer label would squeeze the axes away."""
    return textwrap.fill(text, 60, max_lines=2, placeholder="…")
