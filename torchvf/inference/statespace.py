"""The state-space model ``dx = f dt + g dW``, ``y = x + noise``, and Gauss-Newton on its windows.

The flow is linearised along each window's current path. A Kalman filter then removes the unknown
start, keeps chaotic windows well conditioned, and leaves a linear regression for the coefficients.
That counts the noise in the states, as the integral form cannot.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchvf.inference.integral import Basis, at
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.kalman import Gaussian, Kalman
from torchvf.numerics.quadrature import over_steps, simpson
from torchvf.numerics.regression import Moments

MAX_WIDTH = 12  # the filter costs the cube of the state's width at every node
SLACK = 0.05  # model error allowed for, as a share of the noise per unit of the data's own time
START_DOUBT = 1e3  # a window's start is this much less certain than one sample
MAX_TURN = 0.7  # step times Jacobian: beyond it the collocation errs by 3e-4, and steps are halved
MAX_MOVE = 0.5  # of a path in one step, in spreads: a linearised flow holds no further


class Flow(NamedTuple):
    """The motion from each node to the next, to first order about a path."""

    nodes: Nodes  # with the drift as their velocities
    generator: Tensor  # (W, L - 1, K, K) the Jacobian times the step
    transition: Tensor  # (W, L - 1, K, K)
    response: Tensor  # (W, L - 1, K, K) of a step's end to an impulse that is spread over it
    defect: Tensor  # (W, L - 1, K) the impulse by which the path falls short of the drift


@dataclass(frozen=True)
class StateSpace:
    """A drift, a diffusion and sensors, in working coordinates.

    A subclass may read other sensors, start elsewhere, or follow the drift in another way.
    """

    chart: Chart
    drift: Basis  # arguments (B, F + U) -> (B, K)
    noise: Tensor  # (K,) standard deviation of one sample
    slack: Tensor | float = SLACK
    diffusion: Basis | None = None  # arguments -> (B, K, K): g gᵀ

    def flow(self, nodes: Nodes) -> Flow:
        """By Hermite-Simpson collocation, whose linear part is the (2, 2) Padé form of ``exp``."""
        nodes = nodes.with_states(nodes.x, at(self.drift, nodes.arguments(self.chart)))
        ends = nodes.v[:, 1:]
        if nodes.held is not None:
            ends = at(self.drift, nodes.end_arguments(self.chart))
            nodes = replace(nodes, arrivals=ends)
        middle = at(self.drift, nodes.middle_arguments(self.chart))
        defect = simpson(nodes.steps, nodes.v[:, :-1], middle, ends) - nodes.x.diff(dim=1)
        generator = self.jacobian(nodes, middle) * nodes.steps[..., None]
        even = generator @ generator / 12 + torch.eye(len(self.noise)).to(middle)
        response = torch.linalg.inv_ex(even - generator / 2).inverse
        return Flow(nodes, generator, response @ (even + generator / 2), response, defect)

    def jacobian(self, nodes: Nodes, middle: Tensor) -> Tensor:
        """``(W, L - 1, K, K)`` by differences at the midpoints, where the drift is ``middle``."""
        nudges = 1e-6 * torch.eye(len(self.noise)).to(middle)
        moved = [at(self.drift, nodes.middle_arguments(self.chart, nudge)) for nudge in nudges]
        return (torch.stack(moved, -1) - middle[..., None]) / 1e-6

    def process(self, flow: Flow) -> Tensor:
        """``(W, L - 1, K, K)``: the covariance that each step adds."""
        nodes = flow.nodes
        allowed = (self.slack * self.chart.rate * nodes.steps * self.noise) ** 2
        allowed = (allowed / nodes.weight.mean()).diag_embed()
        if self.diffusion is None:
            return allowed
        return allowed + spread_over(flow, at(self.diffusion, nodes.middle_arguments(self.chart)))

    def observe(self, nodes: Nodes) -> tuple[Tensor, Tensor]:
        """The whitened sensors ``(W, L, M, K)`` at the path, and by how much it misses them."""
        root = (nodes.weight[..., None] * nodes.seen).sqrt() / self.noise
        return root.diag_embed(), root * (nodes.y - nodes.x)

    def start(self, nodes: Nodes) -> Gaussian:
        """The prior on how far each window's first state is from the path's."""
        variance = (START_DOUBT * self.noise).clamp(max=1) ** 2
        return Gaussian(0 * nodes.x[:, 0], variance.diag().expand(len(nodes), -1, -1))

    def moved(self, nodes: Nodes, shift: Tensor) -> Nodes:
        """The nodes a bounded step along ``shift`` ``(W, L, K)``."""
        shift = shift.nan_to_num(0, 0, 0)
        excess = (shift.abs().amax((1, 2), keepdim=True) / MAX_MOVE).clamp(min=1)
        return nodes.on_path(nodes.x + shift / excess)

    def on_paths(self, nodes: Nodes) -> Nodes:
        """The nodes on the most likely paths, with further nodes where the drift turns fast."""
        linear = Linearised(self, nodes)
        for _ in range(2):
            if linear.turn < MAX_TURN:
                break
            linear = Linearised(self, linear.smoothed().halved())
        return linear.smoothed()


def spread_over(flow: Flow, diffusion: Tensor) -> Tensor:
    """The covariance that a ``diffusion`` ``(..., K, K)`` builds up in each step, to 4th order."""
    turned = flow.generator @ diffusion @ flow.generator.mT
    return (
        flow.response @ (diffusion + turned / 12) @ flow.response.mT * flow.nodes.steps[..., None]
    )


class Linearised:
    """A model near the states of ``nodes``. Each part is computed when it is first needed."""

    def __init__(self, model: StateSpace, nodes: Nodes) -> None:
        self.model, self.nodes = model, nodes

    @cached_property
    def flow(self) -> Flow:
        return self.model.flow(self.nodes)

    @cached_property
    def observation(self) -> tuple[Tensor, Tensor]:
        return self.model.observe(self.nodes)

    @cached_property
    def kalman(self) -> Kalman:
        start, process = self.model.start(self.nodes), self.model.process(self.flow)
        return Kalman(start, self.flow.transition, process, self.observation[0])

    @property
    def forcing(self) -> Tensor:
        return (self.flow.response @ self.flow.defect[..., None])[..., 0]

    @property
    def counts(self) -> Tensor:
        """``(W,)``: the observations of each window, less those that place its start."""
        return self.observation[0][:, 1:].any(3).sum((1, 2))

    @property
    def turn(self) -> float:
        """A high quantile of the step times the Jacobian's size, in a norm free of units."""
        square = self.flow.generator @ self.flow.generator
        squares = (square * square.mT).sum((2, 3)).abs()[self.nodes.valid[:, 1:]]
        return float((squares / 2).nan_to_num().quantile(0.95)) ** 0.25

    def innovations(self) -> Tensor:
        """``(W, L, M)``: unit white noise under the true model."""
        return self.kalman.innovations(self.observation[1], self.forcing[..., None])[..., 0]

    def misfit(self) -> Tensor:
        """Each window's mean squared innovation ``(W,)``."""
        squares = self.innovations().square().sum((1, 2))
        return (squares / self.counts.clamp(min=1)).nan_to_num(nan=torch.inf)

    def integrals(self, function: Basis) -> Tensor:
        """``(W, L - 1, ...)``: a function of the arguments, integrated over each step."""
        nodes = self.flow.nodes
        values = at(function, nodes.quadrature(self.model.chart))
        steps = nodes.steps.view(*nodes.steps.shape[:2], *[1] * (values.ndim - 2))
        return over_steps(steps, values)

    def regression(self, effects: Tensor, now: Tensor) -> Moments:
        """The sums for parameters ``(P,)``, whose values are ``now``.

        ``effects`` ``(W, L - 1, K, P)`` is how each moves the end of each step: the flow's
        ``response`` times the `integrals` of the drift's derivative in it.
        """
        known = self.forcing - effects @ now
        forcing = torch.cat([known[..., None], effects], -1)
        errors = self.kalman.innovations(self.observation[1], forcing).flatten(0, 2)
        return Moments.of(errors[:, 1:], -errors[:, :1], float(self.counts.sum()))

    def moments(self, basis: Basis, free: Tensor, coefficients: Tensor) -> Moments:
        """The `regression` for the entries ``free`` of a term's ``coefficients`` ``(T, K)``."""
        term, output = free.nonzero().T
        effects = self.flow.response[..., output].mul_(self.integrals(basis)[..., None, term])
        return self.regression(effects, coefficients[free])

    def with_drift(self, drift: Basis, **changes: object) -> Self:
        """The same linearisation and gains, under a nearby drift."""
        other, impulses = copy(self), self.integrals(drift)
        other.kalman, other.model = self.kalman, replace(self.model, drift=drift, **changes)  # type: ignore[arg-type]
        other.flow = self.flow._replace(defect=impulses - self.nodes.x.diff(dim=1))
        return other

    def with_noise(self, model: StateSpace) -> Self:
        """The same flow, under a model with other sensors or another diffusion."""
        other = type(self)(model, self.nodes)
        other.flow = self.flow
        return other

    def smoothed(self) -> Nodes:
        """The nodes on the most likely paths."""
        shift = self.kalman.smooth(self.observation[1], self.forcing)
        return self.model.moved(self.flow.nodes, shift)


def gauss_newton(
    linear: Linearised, update: Callable[[Linearised], Linearised | None], rounds: int
) -> Linearised:
    """Improve a model and its paths in turn, until ``update`` gives ``None``.

    ``update`` solves for the parameters, and gives its argument `with_drift` or `with_noise`.
    """
    for _ in range(rounds):
        if (updated := update(linear)) is None:
            break
        linear = Linearised(updated.model, updated.smoothed())
    return linear
