"""Teaching a network a fitted field."""

from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from torchvf.fields.base import Field
from torchvf.neural.calling import call, check_network, evaluating, placement, takes_time
from torchvf.neural.fields import check_field
from torchvf.neural.mlp import build_empty
from torchvf.neural.optimizer import descend, groups_of
from torchvf.neural.readout import Predict, linear_inputs, output_scales, solve_readout
from torchvf.neural.tube import Lessons, draw_lessons, draw_surface_lessons, draw_time, is_surface
from torchvf.numerics.descent import FLOOR

LESSONS = 4096
BATCH = 256
STEPS = 200
SURFACE_STEPS = 400  # data on a thin surface have its shape to teach as well
RATE = 0.03  # about the size of a fresh layer's weights
NARROW = 32  # inputs, below which a layer's rate rises
RAMP = 10  # steps over which the rate rises, while the gradients' axes settle
DECAY = 0.1  # times the rate: wears away the random weights that point off a surface
SURFACE_FLOOR = 2e-3  # higher: a network that leans on a surface's faint directions is unstable
TIMES = 32  # at which a network that takes the time is held to the field, in the last solve

Net = TypeVar("Net", bound=nn.Module)


def warm_start(net: Net, field: Field, *, steps: int | None = None, seed: int = 0) -> Net:
    """Teach ``net`` the velocities of ``field``, on the data and in a tube around them, in place.

    ``steps`` of preconditioned descent, by default 200 or 400, shape the hidden layers, and least
    squares then gives the last linear one. Frozen parameters, gradients, dtype, device and train or
    eval mode stay as they are.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.van_der_pol().sample(20, 40)
    >>> field = torchvf.KNNField().fit(y, t)
    >>> net = warm_start(torchvf.MLP(field, width=32), field, steps=100)
    >>> x, _ = field.sample(100)
    >>> bool((net(x) - field(x)).norm() < 0.05 * field(x).norm())
    True
    """
    check_field(field)
    if steps is None:
        steps = SURFACE_STEPS if is_surface(field) else STEPS
    if steps < 0:
        raise ValueError(f"expected steps >= 0, got {steps}")
    with torch.inference_mode(False), torch.enable_grad():
        if isinstance(net, nn.Module):
            build_empty(net, field)
        check_network(net, field)
        groups = groups_of(net)
        before = {p: p.detach().clone() for group in groups for p in group}
        try:
            with evaluating(net), torch.autocast(placement(net)[0].type, enabled=False):
                _teach(net, groups, field, steps, torch.Generator().manual_seed(seed))
        except BaseException:
            for parameter, value in before.items():
                parameter.detach().copy_(value)
            raise
    return net


def _teach(
    net: nn.Module, groups: list[list[Tensor]], field: Field, steps: int, generator: torch.Generator
) -> None:
    first, last = field.scales.span.tolist()
    times = torch.linspace(first, last, TIMES if takes_time(net) else 1, dtype=torch.float64)

    def predict(lessons: Lessons) -> Tensor:
        parts = zip(times, torch.arange(len(lessons.x)).chunk(len(times)), strict=False)
        return torch.cat([call(net, t, *lessons.rows(rows)[:2]) for t, rows in parts])

    lessons = _lessons(net, predict, field, generator).to(*placement(net))
    parameters, clocks = [p for group in groups for p in group], _clock_weights(net, field)
    decay, floor = (DECAY, SURFACE_FLOOR) if is_surface(field) else (0, FLOOR)
    states: list[dict] = [{} for _ in groups]
    for step in range(steps):
        start = step * BATCH % (LESSONS - BATCH + 1)
        batch = lessons.rows(slice(start, start + BATCH))
        rate = RATE * min((step + 1) / RAMP, 1 - step / steps)
        _prune(parameters, clocks, 1 - rate * decay)
        loss = batch.loss(call(net, draw_time(field, generator), batch.x, batch.u))
        gradients = _gradients(loss, parameters, clocks)
        for group, state in zip(groups, states, strict=True):
            descend(group, [gradients[p] for p in group], state, rate * _reach(group), floor)
    _prune(parameters, clocks, 1)
    solve_readout(net, predict, lessons)


def _reach(group: list[Tensor]) -> float:
    """A layer with few inputs has large weights, and needs longer steps to move them."""
    inputs = group[0][0].numel() if group[0].ndim > 1 else NARROW
    return max(NARROW / inputs, 1) ** 0.5


def _gradients(
    loss: Tensor, parameters: list[Tensor], clocks: dict[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    if not loss.isfinite():
        raise ValueError("the network gave NaN or infinity on the data; are its weights finite?")
    # The root keeps the gradients of one size while the error falls a thousandfold.
    found = torch.autograd.grad((loss + 1e-20).sqrt(), parameters, materialize_grads=True)
    pairs = zip(parameters, found, strict=True)
    return {p: g.masked_fill(clocks[p], 0) if p in clocks else g for p, g in pairs}


@torch.no_grad()
def _prune(parameters: list[Tensor], clocks: dict[Tensor, Tensor], factor: float) -> None:
    torch._foreach_mul_(parameters, factor)
    for weight, columns in clocks.items():
        weight.masked_fill_(columns, 0)


def _lessons(net: nn.Module, predict: Predict, field: Field, generator: torch.Generator) -> Lessons:
    if not is_surface(field):
        return draw_lessons(field, LESSONS, generator)
    # A network cannot spare the units to follow columns that are faint on its own scale.
    unit = output_scales(net, predict, draw_lessons(field, 2, generator))
    unit = field.scales.extent if unit is None else unit.to(field.scales.scale)
    return draw_surface_lessons(field, LESSONS, generator, unit)


@torch.no_grad()
def _clock_weights(net: nn.Module, field: Field) -> dict[Tensor, Tensor]:
    """The columns of free linear weights that read the time alone, which the field ignores."""
    if not takes_time(net):
        return {}
    x, u = field.sample(TIMES, torch.Generator())
    early, late = (linear_inputs(net, partial(call, net, t, x, u))[0] for t in field.scales.span)
    return {
        layer.weight: (seen[0] != late[layer][0]) & (seen == seen[0]).all(0)
        for layer, seen in early.items()
        if layer.weight.requires_grad and layer in late
    }
