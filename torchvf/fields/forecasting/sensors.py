"""A user's histories as the fit would have read them."""

from copy import copy
from math import nan

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.fields.pointwise import Pointwise
from torchvf.inference.sensors import as_updates
from torchvf.model.chart import Chart


def as_fitted(
    field: Pointwise, given: Trajectories, partial: bool = True
) -> tuple[Pointwise, Trajectories]:
    """The data without cells that only repeat others, and both on any warped axes.

    What comes of the two is `restored`. ``partial`` is as in `Trajectories.conform`.
    """
    chart, straight = field.chart, straightened(field)
    if "repeats" in chart._modules:
        given = as_updates(given.conform(field.layout, partial), chart.repeats.held)
        given = given.with_values(
            given.y.index_fill(1, chart.repeats.spare.to(given.y.device), nan)
        )
    if straight is not field:
        given = given.conform(field.layout, partial)
        given = given.with_values(chart.warped(given.y))
    return straight, given


def straightened(field: Pointwise) -> Pointwise:
    """The same field on the warped axes; a network, which knows only the user's, stays as it is."""
    if not ("chart" in field._modules and field.chart.is_warped):
        return field
    straight = copy(field)
    straight._modules = field._modules | {"chart": field.chart.with_parts(warp=None)}
    return straight


def restored(field: Pointwise, states: Tensor) -> Tensor:
    """States of the `straightened` field, in the user's units."""
    return field.chart.unwarped(states) if "chart" in field._modules else states


def precisions(chart: Chart, y: Tensor) -> Tensor:
    """``(W, L, D)``: relative precisions of readings ``y``, from the level of their neighbours.

    A reading's own value would favour those that noise has made small.
    """
    if "noise_law" not in chart._modules:
        return torch.ones_like(y)
    around = torch.nn.functional.pad(y, (0, 0, 1, 1), value=torch.nan)
    level = torch.stack([around[:, :-2], around[:, 2:]]).nanmean(0)
    level = level.where(level.isfinite(), y).to(chart.centre)
    return chart.noise_factor(level.where(level.isfinite(), chart.centre)).reciprocal().to(y)
