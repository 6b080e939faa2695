"""A state-space model linearised along paths that know only the past.

A smoothed state holds part of the next kick, which cancels the dissipative part of the drift. Here
each step starts from the filtered state of the round before, so that the rounds settle on a
second-order extended Kalman filter, though all steps of a round are taken at once.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from torchvf.inference.integral import Basis, at
from torchvf.inference.statespace import Flow, Linearised, StateSpace, spread_over
from torchvf.model.nodes import Nodes
from torchvf.numerics.kalman import Gaussian, Kalman

REACH = 3**0.5  # of sigma points, in deviations: they then have a normal's fourth moment too
JITTER = 1e-10  # keeps the covariance of a column without noise invertible
MAX_STRAY = 3.0  # of a state from its observation, in spreads: further off, a path is lost


@dataclass(frozen=True, kw_only=True)
class Stochastic(StateSpace):
    """Windows start as the data's own do: a flat prior would take noise for a pull inward."""

    prior: Gaussian  # (K,) and (K, K)
    diffusion: Basis

    def start(self, nodes: Nodes) -> Gaussian:
        mean, covariance = self.prior
        return Gaussian(mean - nodes.x[:, 0], covariance.expand(len(nodes), -1, -1))


class Filtered(Linearised):
    """``nodes.x`` are filtered states, and ``doubt`` is their covariance halfway to the next."""

    model: Stochastic

    def __init__(self, model: Stochastic, nodes: Nodes, doubt: Tensor) -> None:
        super().__init__(model, nodes)
        self.root = torch.linalg.cholesky_ex(doubt + JITTER * self._identity).L

    @classmethod
    def through(cls, model: Stochastic, nodes: Nodes) -> Self:
        """A first guess, which takes the observations for the states."""
        doubt = model.noise.square().diag().expand(*nodes.steps.shape[:2], -1, -1)
        return cls(model, nodes.with_states(nodes.y, nodes.v), doubt)

    @property
    def _identity(self) -> Tensor:
        return torch.eye(len(self.model.noise)).to(self.model.noise)

    def _arguments(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.cat([self.model.chart.lift(x), u.expand(*x.shape[:-1], -1)], -1)

    def _at(self, function: Basis, x: Tensor, u: Tensor) -> Tensor:
        return at(function, self._arguments(x, u))

    @cached_property
    def _ahead(self) -> tuple[Tensor, Tensor]:
        """Where the drift takes each state in half a step and in a whole one, by Runge-Kutta."""
        nodes, drift = self.nodes, self.model.drift
        x, step = nodes.x[:, :-1], nodes.steps
        a = self._at(drift, x, nodes.u[:, :-1])
        b = self._at(drift, x + step / 2 * a, nodes.middle_inputs)
        c = self._at(drift, x + step / 2 * b, nodes.middle_inputs)
        d = self._at(drift, x + step * c, nodes.end_inputs)
        return x + step / 24 * (5 * a + 4 * (b + c) - d), x + step / 6 * (a + 2 * (b + c) + d)

    @cached_property
    def middles(self) -> Tensor:
        """``(W, L - 1, F + U)``: the arguments halfway through each step, as the past has them."""
        return self._arguments(self._ahead[0], self.nodes.middle_inputs)

    def _around(self, function: Basis) -> tuple[Tensor, Tensor, Tensor]:
        """A function at the middles, what their doubt adds to its mean, and its slopes."""
        middle, u, centre = self._ahead[0], self.nodes.middle_inputs, at(function, self.middles)
        bend, slopes = torch.zeros_like(centre), []
        for shift in (REACH * self.root).unbind(-1):
            ahead, back = (self._at(function, x, u) for x in (middle + shift, middle - shift))
            bend += (ahead + back - 2 * centre) / (2 * REACH**2)
            slopes.append((ahead - back) / (2 * REACH))
        return centre, bend, torch.stack(slopes, -1)

    @cached_property
    def flow(self) -> Flow:
        nodes, (_, bend, slopes) = self.nodes, self._around(self.model.drift)
        jacobian = torch.linalg.solve_triangular(self.root, slopes, upper=False, left=False)
        generator = jacobian * nodes.steps[..., None]
        even = generator @ generator / 12 + self._identity
        response = torch.linalg.inv_ex(even - generator / 2).inverse
        short = (even - generator / 2) @ (self._ahead[1] - nodes.x[:, 1:])[..., None]
        defect = short[..., 0] + nodes.steps * bend
        return Flow(nodes, generator, response @ (even + generator / 2), response, defect)

    def integrals(self, function: Basis) -> Tensor:
        centre, bend, _ = self._around(function)
        return self.nodes.steps * (centre + bend)

    def kalman_under(self, diffusion: Tensor, sensor: Tensor) -> Kalman:
        """The filter for a ``diffusion`` ``(W, L - 1, K, K)`` at the middles."""
        process = spread_over(self.flow, diffusion)
        return Kalman(self.model.start(self.nodes), self.flow.transition, process, sensor)

    @cached_property
    def kalman(self) -> Kalman:
        return self.kalman_under(at(self.model.diffusion, self.middles), self.observation[0])

    def with_drift(self, drift: Basis, **changes: object) -> Self:
        other, before = copy(self), self.model.drift
        change = at(drift, self.middles) - at(before, self.middles)
        other.flow = self.flow._replace(defect=self.flow.defect + self.nodes.steps * change)
        other.model = replace(self.model, drift=drift, **changes)  # type: ignore[arg-type]
        return other

    @cached_property
    def states(self) -> tuple[Tensor, Tensor]:
        """``(W, L, K)``: each state given the earlier observations, and given its own too."""
        before, after = self.kalman.predict(self.observation[1], self.forcing)
        return self.nodes.x + before, self.nodes.x + after

    @property
    def sensor_volume(self) -> Tensor:
        """``(W,)``: what whitening the sensors took out of the filter's volume."""
        return 2 * (self.observation[0].any(3) * self.model.noise.log()).sum((1, 2))

    def cost(self) -> Tensor:
        """``(W,)``: minus twice the log likelihood, up to a constant."""
        cost = self.innovations().square().sum((1, 2)) + self.kalman.volume + self.sensor_volume
        return cost.nan_to_num(nan=torch.inf)

    def advanced(self, **changes: object) -> Self:
        """The next round: linearised along this filter's states, with changes to the model."""
        nodes, x = self.nodes, self.states[1]
        before, gain = (torch.stack(part, 1) for part in (self.kalman.predicted, self.kalman.gain))
        doubt = ((before - gain @ gain.mT)[:, :-1] + before[:, 1:]) / 2
        x = x.where((x - nodes.y).abs() < MAX_STRAY, nodes.y)
        model = replace(self.model, **changes)  # type: ignore[arg-type]
        return type(self)(model, nodes.with_states(x, nodes.v), doubt.nan_to_num(0, 0, 0))
