"""Rounds of descent that bring a network to its targets, and leave weights fit for more training.

A user's optimiser moves every weight by about its learning rate. That is harmless where the
hidden weights are large beside such a step, and the last layer's are small and cancel nothing.
So the hidden layers start wide and learn fast, and the last one starts near zero and learns slowly.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from torchvf.fields.base import Field
from torchvf.neural.calling import call, reads_time
from torchvf.neural.optimizer import descend, groups_of
from torchvf.neural.physical import physical_parameters
from torchvf.neural.readout import solve_readout
from torchvf.neural.scaling import Layer, by_channel, free_layers, layer_inputs
from torchvf.neural.tube import Targets, draw_time, is_surface

BATCH = 256
RATE = 0.04  # about the size of a fresh layer's weights
NARROW = 32  # inputs: a layer with fewer needs longer steps, and a last one with more, shorter
RAMP = 10  # steps over which the rate rises, while the gradients' axes settle
WIDE = 1.2  # the norm of a hidden unit's weights at the start: twice torch's default
TUBE_WEIGHT = 0.01  # off the data the field needs the right sign, not the right digits
FLOORS = 1e-6, 2e-3  # of `RotatedAdam`; the second keeps inputs off a surface's faint directions
TIMES = 32  # at which a network that reads the time is held to the field


class Student:
    """A network as it is taught ``field``, whatever its signature."""

    def __init__(self, net: nn.Module, field: Field, generator: torch.Generator) -> None:
        self.net, self.field, self.generator = net, field, generator
        first, last = field.scales.span.tolist()
        self.times = torch.linspace(
            first, last, TIMES if reads_time(net, field) else 1, dtype=torch.float64
        )
        self.norms = [
            module
            for module in net.modules()
            if isinstance(module, _BatchNorm)
            and module.track_running_stats
            and all(p.requires_grad for p in module.parameters())
        ]

    def predict(self, targets: Targets) -> Tensor:
        parts = zip(self.times, torch.arange(len(targets.x)).chunk(len(self.times)), strict=False)
        return torch.cat([call(self.net, t, *targets.rows(rows)[:2]) for t, rows in parts])

    @torch.no_grad()
    def errors(self, targets: Targets) -> Tensor:
        return targets.errors(self.predict(targets))

    def layers(self, targets: Targets) -> list[Layer]:
        """In the order of their last use."""
        with torch.no_grad():
            return list(layer_inputs(self.net, partial(self.predict, targets))[0])

    @torch.no_grad()
    def widen(self, targets: Targets) -> None:
        """Turn fresh weights into a better start: wider hidden layers, and a quiet last one."""
        layers, free = self.layers(targets), free_layers(self.net)
        for layer in set(layers[:-1]) & set(free):
            norm = layer.weight.norm() / len(layer.weight) ** 0.5
            layer.weight.mul_((WIDE / norm).clamp(1, 2))
        for layer in set(layers[-1:]) & set(free):
            for parameter in layer.parameters():
                parameter.mul_(0.01)  # at zero, a gate that starts shut would never open

    @torch.no_grad()
    def stop_clocks(self, hooks: ExitStack) -> None:
        """Keep at zero the free weights that read the time alone, which the field ignores."""
        if len(self.times) == 1:
            return
        x, u = self.field.sample(TIMES, torch.Generator())
        runs = [partial(call, self.net, t, x, u) for t in self.field.scales.span]
        early, late = (layer_inputs(self.net, run)[0] for run in runs)
        for layer in set(free_layers(self.net)) & set(early) & set(late):
            seen = early[layer]
            clocks = by_channel(layer, (seen[0] != late[layer][0]) & (seen == seen[0]).all(0))

            def hide(_: nn.Module, given: tuple[Tensor, ...], clocks: Tensor = clocks) -> Tensor:
                return given[0].masked_fill(clocks, 0)

            if clocks.any():
                hooks.enter_context(layer.register_forward_pre_hook(hide))
                hooks.callback(layer.weight.detach().masked_fill_, clocks, 0)

    @torch.no_grad()
    def calibrate(self, keep: bool = True) -> None:
        """Give batch normalisation the data's statistics, so that its two modes agree.

        With ``keep``, its own weights make up for the change.
        """

        def adopt(norm: Any, given: tuple[Tensor, ...]) -> None:
            variance, mean = torch.var_mean(given[0].transpose(0, 1).flatten(1), 1)
            if keep and norm.affine:
                norm.weight /= (norm.running_var + norm.eps).sqrt()
                norm.bias += norm.weight * (mean - norm.running_mean)
                norm.weight *= (variance + norm.eps).sqrt()
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(variance)

        with ExitStack() as hooks:
            for norm in self.norms:
                hooks.enter_context(norm.eval().register_forward_pre_hook(adopt))
            if self.norms:
                count = max(2**17 // self.field.dim, 8 * BATCH)  # for means to within a percent
                call(self.net, self.times[0], *self.field.sample(count, self.generator))


class Descent:
    """Adam in the eigenvectors of each layer's gradients, in rounds that each end at rest."""

    def __init__(self, student: Student, targets: Targets, readers: list[Layer]) -> None:
        self.student, self.targets = student, targets
        self.groups = groups_of(student.net)
        self.states: list[dict] = [{} for _ in self.groups]
        self.weights = targets.v.new_tensor([1, TUBE_WEIGHT])
        last = {p for layer in student.layers(targets.on_data(2))[-1:] for p in layer.parameters()}
        physical = set(physical_parameters(student.net))
        self.paces = [_pace(first, first in last, first in physical) for first, *_ in self.groups]
        guarded = {layer.weight for layer in readers if is_surface(student.field)}
        self.floors = [FLOORS[first in guarded] for first, *_ in self.groups]

    def round(self, steps: int, rate: float) -> float:
        """Descend, solve the last layer, and give the loss; it is NaN if the descent ran away."""
        student, targets = self.student, self.targets
        for norm in student.norms:
            norm.train(not norm.affine)  # else `calibrate` can settle its statistics afterwards
        for step in range(steps):
            start = step * BATCH % (len(targets.x) - BATCH + 1)
            batch = targets.rows(slice(start, start + BATCH))
            if not self._step(batch, RATE * rate * min((step + 1) / RAMP, 1 - step / steps)):
                break
        student.calibrate()
        if student.errors(targets.on_data(BATCH)).isfinite().all():
            solve_readout(student.net, student.predict, targets, self.weights)
        return self.loss()

    def loss(self) -> float:
        return float(self.weights @ self.student.errors(self.targets))

    def _step(self, batch: Targets, rate: float) -> bool:
        student = self.student
        t = (
            draw_time(student.field, student.generator)
            if len(student.times) > 1
            else student.times[0]
        )
        # A sum of norms keeps the gradients of one size while the error falls a thousandfold, and
        # lets the error on the data vanish however the tube fares.
        loss = self.weights @ batch.errors(call(student.net, t, batch.x, batch.u))
        if not loss.isfinite():
            return False
        parameters = [p for group in self.groups for p in group]
        gradients = iter(torch.autograd.grad(loss, parameters, materialize_grads=True))
        for group, state, pace, floor in zip(
            self.groups, self.states, self.paces, self.floors, strict=True
        ):
            descend(group, [next(gradients) for _ in group], state, rate * pace, floor)
        return True


def _pace(weight: Tensor, is_last: bool, is_physical: bool) -> float:
    """A parameter's share of the rate."""
    if is_physical:  # least squares has set it, and it may have any size
        return (float(weight.detach().abs().mean()) or 1.0) / NARROW
    share = NARROW / weight[0].numel() if weight.ndim > 1 else 1
    return share if is_last and share < 1 else max(share, 1) ** 0.5
