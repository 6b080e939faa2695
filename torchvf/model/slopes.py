"""Jacobians by the chain rule, where differentiating one output at a time would cost far more."""

import torch
from torch import Tensor

from torchvf.model.chart import Chart
from torchvf.model.drift import Model
from torchvf.model.local import Local
from torchvf.model.local_patches import LocalPatches
from torchvf.model.smooth import SmoothModel
from torchvf.model.terms import Kernels, Surface, Trend

Sparse = Local | LocalPatches


def sparse_part(model: torch.nn.Module) -> Sparse | None:
    """The part in which each output reads a few arguments, if there is one."""
    return next((part for part in model.modules() if isinstance(part, Sparse)), None)


def slot_slopes(part: Sparse, arguments: Tensor) -> Tensor:
    """``(S, B)``: the derivative of each slot's output in the slot's column or input."""
    slots = part.slots
    inner = torch.func.grad(lambda values: part.velocity(values).sum())(slots(arguments))
    turns = slots.readings.slopes(slots.readings.lowered(arguments))
    return inner * slots.gains * turns[slots.sources]


def jacobian(model: Model, chart: Chart, w: Tensor, u: Tensor, pull: bool) -> Tensor | None:
    """``(B, D, D)`` in the user's units; ``None`` for a model with no rule here."""
    arguments, width = torch.cat([chart.lift(w), u], 1), w.shape[1]
    parts = model.parts if isinstance(model, SmoothModel) else [model]
    rules = Sparse if len(chart.sources) > width else Sparse | Kernels | Trend
    has_surface = pull and "surface" in model._modules
    if not all(isinstance(part, rules) for part in parts):
        return None
    total = sum(
        (_slopes(part, arguments, width) for part in parts[1:]), _slopes(parts[0], arguments, width)
    )
    if has_surface:
        offset = _slopes(model.surface, arguments, width) - torch.eye(width).to(w)
        total = total + model.contraction[:, None] * offset  # type: ignore[index]
    if chart.frame.numel():  # off the frame, the pull leads back to it
        identity = torch.eye(width).to(w) * (pull * chart.rate)
        off = torch.eye(len(chart.scale)).to(w) * (pull * chart.rate)
        total = chart.frame @ (total + identity) @ chart.frame.T - off
    return total * (chart.scale[:, None] / chart.scale)


def _slopes(part: object, arguments: Tensor, width: int) -> Tensor:
    if isinstance(part, Sparse):
        slots, count = part.slots, part.slots.readings.scale.shape[0]
        places, entries = slots.outputs * count + slots.columns, slot_slopes(part, arguments).T
        table = entries.new_zeros(len(entries), width * count).scatter_add(
            1, places.expand_as(entries), entries
        )
        return table.view(-1, width, count)[..., :width]
    if isinstance(part, Trend):
        slopes = torch.vmap(torch.func.jacfwd(lambda row: part.basis(row[None])[0]))(arguments)
        return part.coefficients.T @ slopes[..., :width]
    assert isinstance(part, Kernels | Surface)
    basis, centres, z = part.basis(arguments)[..., None], part.centres.T, arguments @ part.metric
    if isinstance(part, Kernels):
        slopes = 4 * basis**1.5 * (centres - z[:, None])
    else:
        slopes = basis * (centres - basis.mT @ centres)
    return part.coefficients.T @ slopes @ part.metric[:width].T
