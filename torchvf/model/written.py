"""How a model says what its equations are: plain values, in the user's names and units.

A `Model` or `Term` that can be written down has ``written(chart, layout) -> list[Equation]``.
"""

from collections.abc import Mapping, Sequence
from math import isclose, pi
from types import MappingProxyType
from typing import NamedTuple

from torchvf.model.formula import quoted


class Summand(NamedTuple):
    term: str  # as `parse` reads it; "1" for a constant
    coefficient: float = 1.0
    std: float | None = None  # NaN where it is not known; None where the coefficient is given


class Equation(NamedTuple):
    """The sum that is one column's velocity, or that of many columns which share a law."""

    column: str  # on the left-hand side
    summands: Sequence[Summand]
    # The outputs that it holds for. With each, the formulas that its placeholders stand for there.
    outputs: Mapping[int, Mapping[str, str]]
    constants: Mapping[str, tuple[float, float]] = MappingProxyType({})  # in terms: value and std


def turned(name: str, radians: float) -> str:
    """A formula for an angle in radians, from a column with this many of them to its unit."""
    if isclose(radians, 1, rel_tol=1e-6):
        return quoted(name)
    return f"pi*{quoted(name)}/{pi / radians:.12g}"
