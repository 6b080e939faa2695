"""Teaching a network a fitted field."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from torchvf.fields.base import Field
from torchvf.neural.calling import call, check_network, evaluating, placement, takes_time
from torchvf.neural.fields import check_field
from torchvf.neural.mlp import build_empty, extents
from torchvf.neural.readout import Predict, output_scales, solve_readout
from torchvf.neural.tube import Lessons, draw_lessons, draw_surface_lessons, draw_time, is_surface
from torchvf.numerics.descent import RotatedAdam

LESSONS = 4096
BATCH = 256
STEPS = 200
RATE = 0.03  # about the size of a fresh layer's weights
RAMP = 10  # steps over which the rate rises, while the gradients' axes settle
DECAY = 0.1  # times the rate: wears away the random weights in directions that no lesson sets
RIDGE = 1e-6
TIMES = 32  # at which a network that takes the time is held to the field, in the last solve

Net = TypeVar("Net", bound=nn.Module)


def warm_start(net: Net, field: Field, *, steps: int = STEPS, seed: int = 0) -> Net:
    """Teach ``net`` the velocities of ``field``, on the data and in a tube around them, in place.

    ``steps`` of preconditioned descent shape the hidden layers, and least squares then gives the
    last linear one. Frozen parameters, gradients, dtype, device and train or eval mode stay as
    they are.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.van_der_pol().sample(20, 40)
    >>> field = torchvf.KNNField().fit(y, t)
    >>> net = warm_start(torchvf.MLP(field, width=32), field, steps=100)
    >>> x, _ = field.sample(100)
    >>> bool((net(x) - field(x)).norm() < 0.05 * field(x).norm())
    True
    """
    check_field(field)
    if steps < 0:
        raise ValueError(f"expected steps >= 0, got {steps}")
    with torch.inference_mode(False), torch.enable_grad():
        if isinstance(net, nn.Module):
            build_empty(net, field)
        check_network(net, field)
        if not (groups := _groups(net)):
            raise ValueError("the network has no parameter that requires a gradient to teach")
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
    first, last = field.chart.span.tolist()
    times = torch.linspace(first, last, TIMES if takes_time(net) else 1, dtype=torch.float64)

    def predict(lessons: Lessons) -> Tensor:
        parts = zip(times, torch.arange(len(lessons.x)).chunk(len(times)), strict=False)
        return torch.cat([call(net, t, *lessons.rows(rows)[:2]) for t, rows in parts])

    lessons = _lessons(net, predict, field, generator).to(*placement(net))
    optimizers = [RotatedAdam(_matrix(group)) for group in groups]
    parameters = [p for group in groups for p in group]
    for step in range(steps):
        start = step * BATCH % (LESSONS - BATCH + 1)
        batch = lessons.rows(slice(start, start + BATCH))
        loss = batch.loss(call(net, draw_time(field, generator), batch.x, batch.u))
        if not loss.isfinite():
            raise ValueError(
                "the network gave NaN or infinity on the data; are its weights finite?"
            )
        # The root keeps the gradients of one size while the error falls a thousandfold.
        gradients = iter(
            torch.autograd.grad((loss + 1e-20).sqrt(), parameters, materialize_grads=True)
        )
        rate = RATE * min((step + 1) / RAMP, 1 - step / steps)
        for group, optimizer in zip(groups, optimizers, strict=True):
            _move(group, optimizer.direction(_matrix([next(gradients) for _ in group])), rate)
    solve_readout(net, predict, lessons, RIDGE)


def _lessons(net: nn.Module, predict: Predict, field: Field, generator: torch.Generator) -> Lessons:
    if not is_surface(field):
        return draw_lessons(field, LESSONS, generator)
    # A network cannot spare the units to follow columns that are faint on its own scale.
    unit = output_scales(net, predict, draw_lessons(field, 2, generator))
    unit = extents(field.chart) if unit is None else unit.to(field.chart.scale)
    return draw_surface_lessons(field, LESSONS, generator, unit)


def _groups(net: nn.Module) -> list[list[Tensor]]:
    """The free parameters, with a linear layer's weight and bias together."""
    free: dict[Tensor, list[Tensor]] = {p: [p] for p in net.parameters() if p.requires_grad}
    for layer in net.modules():
        if isinstance(layer, nn.Linear) and layer.weight in free and layer.bias in free:
            free[layer.weight] += free.pop(layer.bias)
    return list(free.values())


def _matrix(group: list[Tensor]) -> Tensor:
    """A group side by side, as one matrix of at least single precision."""
    rows = len(group[0]) if group[0].ndim > 1 else 1
    matrix = torch.cat([part.detach().reshape(rows, -1) for part in group], 1)
    return matrix.to(torch.promote_types(matrix.dtype, torch.float32))


def _move(group: list[Tensor], direction: Tensor, rate: float) -> None:
    parts = direction.split([p.numel() // len(direction) for p in group], 1)
    for parameter, part in zip(group, parts, strict=True):
        parameter.detach().mul_(1 - rate * DECAY).add_(part.reshape(parameter.shape), alpha=-rate)
