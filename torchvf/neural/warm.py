"""Teaching a network a fitted field."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from math import isfinite
from typing import TypeVar

import torch
from torch import Tensor, nn

from torchvf.fields.base import Field
from torchvf.neural.calling import check_network, evaluating, placement
from torchvf.neural.fields import check_field
from torchvf.neural.mlp import build_empty
from torchvf.neural.optimizer import groups_of
from torchvf.neural.physical import fit_parameters, physical_parameters
from torchvf.neural.readout import output_scales
from torchvf.neural.scaling import Layer, data_readers, in_own_units, is_scaled
from torchvf.neural.teaching import BATCH, Descent, Student
from torchvf.neural.tube import Targets, draw_surface_targets, draw_targets, is_surface
from torchvf.numerics.tracing import full_precision

TARGETS = 4096  # twice the points that a field keeps
ROUNDS = 300, 600, 1200, 2400  # their steps
MIN_GAIN = 0.2  # a round that takes less than this share off the loss is the last
ENOUGH = 5e-4, 0.04  # bounds on the error at which to stop, which is else 1.5 times the field's
POOR = 0.05  # an error that is worth a warning
FRESH = 0.5  # a network with more error than this has learnt nothing worth keeping

Net = TypeVar("Net", bound=nn.Module)


def warm_start(net: Net, field: Field, *, steps: int | None = None, seed: int = 0) -> Net:
    """Teach ``net`` the velocities of ``field``, on the data and in a tube around them, in place.

    It goes on until the copy stops gaining or is about as close as the field's own standard error,
    or for ``steps`` of descent if they are given. A ``RuntimeWarning`` gives the error of a copy
    that stays poor. Frozen parameters, gradients, dtype, device and modes stay as they are.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.van_der_pol().sample(20, 40)
    >>> field = torchvf.KNNField().fit(y, t)
    >>> net = warm_start(torchvf.MLP(field, width=32), field)
    >>> x, _ = field.sample(100)
    >>> bool((net(x) - field(x)).norm() < 0.05 * field(x).norm())
    True
    """
    check_field(field)
    if steps is not None and steps < 0:
        raise ValueError(f"expected steps >= 0, got {steps}")
    with torch.inference_mode(False), torch.enable_grad():
        if isinstance(net, nn.Module):
            build_empty(net, field)
        check_network(net, field)
        groups_of(net)  # refuses a network that cannot learn
        restore = _bookmark(net)
        try:
            with evaluating(net), full_precision(placement(net)[0]):
                error = _teach(Student(net, field, torch.Generator().manual_seed(seed)), steps)
        except BaseException:
            restore()
            raise
    if not error < POOR:
        remedy = "a larger or more flexible network" if steps is None else "more steps"
        warnings.warn(
            f"after the warm start the network is still off by {error:.1%} of the field's speed "
            f"on the data; it may need {remedy}",
            RuntimeWarning,
            stacklevel=2,
        )
    return net


def _teach(student: Student, steps: int | None) -> float:
    """Gives the error on the data that is left."""
    net = student.net
    targets, readers = _targets(student)
    probe = targets.on_data(2 * BATCH)

    def misses() -> Tensor:
        return (student.predict(probe) - probe.v) * probe.weight

    error = float(student.errors(probe)[0])
    if not isfinite(error):
        raise ValueError("the network gave NaN or infinity on the data; are its weights finite?")
    if error > FRESH:
        student.widen(probe)
    if physical := physical_parameters(net):
        fit_parameters(physical, misses)
    if len(physical) < sum(p.requires_grad for p in net.parameters()):
        with in_own_units(net, misses, readers, error > FRESH), ExitStack() as hooks:
            student.stop_clocks(hooks)
            student.calibrate(keep=error <= FRESH)
            descent = Descent(student, targets, list(data_readers(net, misses)))
            _descend(descent, ROUNDS if steps is None else (steps,), _enough(student.field, probe))
    return float(student.errors(targets)[0])


def _targets(student: Student) -> tuple[Targets, dict[Layer, Tensor]]:
    """What to learn, and the layers whose inputs to standardise, with a sample of those."""
    net, field, generator = student.net, student.field, student.generator
    place = placement(net)
    probe = draw_targets(field, BATCH, generator).to(*place)
    readers = data_readers(net, lambda: student.predict(probe))
    if not is_surface(field):
        return draw_targets(field, TARGETS, generator).to(*place), readers
    # On a surface, a network cannot spare the units to follow columns that its maker left faint.
    unit = None
    if all(map(is_scaled, readers.values())):
        unit, readers = output_scales(net, student.predict, probe), {}
    unit = field.scales.extent if unit is None else unit.to(field.scales.scale)
    return draw_surface_targets(field, TARGETS, generator, unit).to(*place), readers


def _descend(descent: Descent, rounds: tuple[int, ...], enough: float) -> None:
    """Take the rounds while they pay, and keep the best weights."""
    student, rate, best = descent.student, 1.0, descent.loss()
    for steps in rounds:
        restore = _bookmark(student.net)
        loss = descent.round(steps, rate)
        stalled = not loss < (1 - MIN_GAIN) * best
        if loss < best and not (stalled and loss > FRESH and steps != rounds[-1]):
            best = loss
        else:
            restore()
        error = float(student.errors(descent.targets)[0])
        if error < enough or (stalled and (error < POOR or rate < 0.05)):
            return
        rate *= 0.1 if stalled else 0.7  # a poor copy may need far shorter steps


@torch.no_grad()
def _enough(field: Field, probe: Targets) -> float:
    doubt = field.std(probe.x, u=probe.u) * probe.weight
    return float((1.5 * doubt.square().mean().sqrt()).clamp(*ENOUGH))


def _bookmark(net: nn.Module) -> Callable[[], None]:
    """A function that gives ``net`` back its present weights and statistics."""
    tensors = chain(net.parameters(), net.buffers())
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors if not tensor.is_inference()]

    def restore() -> None:
        for tensor, value in saved:
            tensor.detach().copy_(value)

    return restore
