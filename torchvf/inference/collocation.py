"""A state-space model with unobserved columns, kicks and clipping sensors, linearised exactly.

A damped fit takes a step only if the cost falls, so it needs the true derivatives of the
collocation, where `StateSpace` makes do with the Jacobian at the midpoints.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.inference.integral import Basis, at
from torchvf.inference.statespace import Flow, StateSpace, spread_over
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.kalman import Gaussian
from torchvf.numerics.quadrature import simpson

NUDGE = 1e-7  # of a working coordinate, in a difference


class Steps(NamedTuple):
    """The start, middle and end of each step, on the first axis, with inputs as rollouts ramp."""

    x: Tensor  # (3, W, L - 1, K)
    u: Tensor  # (3, W, L - 1, U)
    v: Tensor  # (3, W, L - 1, K) the drift
    lengths: Tensor  # (W, L - 1, 1)
    chart: Chart

    @classmethod
    def of(cls, drift: Basis, chart: Chart, nodes: Nodes, first: Tensor, last: Tensor) -> "Steps":
        """For steps from the states ``first`` to ``last``, both ``(W, L - 1, K)``."""
        before, after = nodes.u[:, :-1], nodes.end_inputs
        u = torch.stack([before, (before + after) / 2, after])
        start, end = _read(drift, chart, torch.stack([first, last]), u[::2])
        middle = (first + last) / 2 + nodes.steps / 8 * (start - end)
        v = torch.stack([start, _read(drift, chart, middle[None], u[1:2])[0], end])
        return cls(torch.stack([first, middle, last]), u, v, nodes.steps, chart)

    def read(self, function: Basis, shift: Tensor | float = 0.0) -> Tensor:
        """``(3, W, L - 1, ...)``: a function of the arguments."""
        return _read(function, self.chart, self.x + shift, self.u)


@dataclass(frozen=True, kw_only=True)
class Collocation(StateSpace):
    """Only the columns ``sensors`` are read. The others start near zero, within about one.

    The ``noise`` of an unread column only sets the unit of its ``slack``.
    """

    sensors: Tensor  # (M,) columns
    kicks: Tensor  # (K,) standard deviation of independent noise in the dynamics, per root time
    limits: Tensor | None = None  # (2, M) a reading at one says only that the state is beyond it
    feedthrough: Tensor | None = None  # (U, M) what the inputs add to the readings at once

    def flow(self, nodes: Nodes) -> Flow:
        steps = Steps.of(self.drift, self.chart, nodes, nodes.x[:, :-1], nodes.x[:, 1:])
        identity = torch.eye(len(self.noise)).to(nodes.x)
        slopes = torch.stack([steps.read(self.drift, NUDGE * axis) for axis in identity], -1)
        first, middle, last = slopes.sub_(steps.v[..., None]).mul_(nodes.steps[..., None] / NUDGE)
        leaving = identity + first / 6 + middle / 3 + middle @ first / 12
        response = torch.linalg.inv_ex(
            identity - last / 6 - middle / 3 + middle @ last / 12
        ).inverse
        defect = simpson(nodes.steps, *steps.v) - nodes.x.diff(dim=1)
        v = torch.cat([steps.v[0], steps.v[2, :, -1:]], 1)
        nodes = replace(nodes, v=v, arrivals=steps.v[2])
        return Flow(nodes, middle, response @ leaving, response, defect)

    def process(self, flow: Flow) -> Tensor:
        allowed = super().process(flow)
        return (
            allowed + spread_over(flow, self.kicks.square().diag()) if self.kicks.any() else allowed
        )

    def observe(self, nodes: Nodes) -> tuple[Tensor, Tensor]:
        read = self.sensors
        y, x = nodes.y[..., read], nodes.x[..., read]
        x = x if self.feedthrough is None else x + nodes.u @ self.feedthrough
        root = self.cells(nodes).sqrt() / self.noise[read]
        if self.limits is not None:
            low, high = self.limits
            root = root * ~((torch.maximum(x, y) <= low) | (torch.minimum(x, y) >= high))
        return root[..., None] * torch.eye(len(self.noise)).to(x)[read], root * (y - x)

    def start(self, nodes: Nodes) -> Gaussian:
        mean = (-nodes.x[:, 0]).index_fill(1, self.sensors, 0)
        return Gaussian(mean, torch.eye(len(self.noise)).to(mean).expand(len(nodes), -1, -1))

    def cells(self, nodes: Nodes) -> Tensor:
        """``(W, L, M)``: the samples behind each reading."""
        return (nodes.weight[..., None] * nodes.seen).expand_as(nodes.x)[..., self.sensors]


def halved(nodes: Nodes) -> Nodes:
    """`Nodes.halved`, with the inputs ramped as in a rollout."""
    finer = nodes.halved()
    finer.u[:, 1::2] = (nodes.u[:, :-1] + nodes.end_inputs) / 2
    return finer


def _read(function: Basis, chart: Chart, x: Tensor, u: Tensor) -> Tensor:
    arguments = torch.cat([chart.lift(x), u], -1)
    return at(function, arguments.flatten(0, 1)).unflatten(0, x.shape[:2])
