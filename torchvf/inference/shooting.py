"""Gauss-Newton on whole windows, which counts the noise in the states as the integral form cannot.

The flow is linearised along each window's current path. A Kalman filter then removes the unknown
start, keeps chaotic windows well conditioned, and leaves a linear regression for the coefficients.
"""

import torch
from torch import Tensor

from torchvf.inference.integral import Basis, at
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.kalman import Kalman
from torchvf.numerics.regression import Moments

MAX_WIDTH = 12  # the filter costs the cube of the state's width at every node
SLACK = 0.05  # model error allowed for, as a share of the noise per unit of the data's own time
START_DOUBT = 1e3  # a window's start is this much less certain than one sample
MAX_PACE = 0.7  # beyond this, the collocation's error passes 3e-4 and steps are halved
PACE_QUANTILE = 0.95
HALVINGS = 2
NUDGE = 1e-6  # for Jacobians by differences, in working coordinates


def on_paths(
    nodes: Nodes, chart: Chart, velocity: Basis, noise: Tensor, slack: float = SLACK
) -> Nodes:
    """The nodes on the most likely paths of a field, with further nodes where it moves fast."""
    flow = Linearised(nodes, chart, velocity, noise, slack)
    for _ in range(HALVINGS):
        if flow.pace < MAX_PACE:
            break
        flow = Linearised(flow.smoothed().halved(), chart, velocity, noise, slack)
    return flow.smoothed()


class Linearised:
    """The flow of ``velocity`` near the states of ``nodes``, whose noise is ``noise`` ``(K,)``."""

    def __init__(
        self,
        nodes: Nodes,
        chart: Chart,
        velocity: Basis,
        noise: Tensor,
        slack: Tensor | float = SLACK,
    ) -> None:
        self.chart, self.velocity = chart, velocity
        self.nodes = nodes = nodes.with_states(nodes.x, at(velocity, nodes.arguments(chart)))
        self.points, step = nodes.quadrature(chart), nodes.steps
        middle = at(velocity, self.points[:, 1::2])
        self.defect = step / 6 * (nodes.v[:, 1:] + 4 * middle + nodes.v[:, :-1]) - nodes.x.diff(
            dim=1
        )

        # Hermite-Simpson collocation, linearised, is the (2, 2) Padé form of the exponential.
        half = self._jacobian(middle) * (step[..., None] / 2)
        self.square = half @ half
        even = self.square / 3 + torch.eye(len(noise)).to(noise)
        self.implicit = torch.linalg.inv_ex(even - half).inverse
        self.precision = nodes.weight[..., None] * nodes.seen / noise**2
        process = (slack * chart.rate * step * noise) ** 2 / nodes.weight.mean()
        prior = (START_DOUBT * noise).clamp(max=1) ** 2
        self.kalman = Kalman(self.implicit @ (even + half), self.precision, process, prior)

    @property
    def pace(self) -> float:
        """A high quantile of the step times the Jacobian's size, in a norm free of units."""
        squares = (self.square * self.square.mT).sum((2, 3)).abs()[self.nodes.valid[:, 1:]]
        return 2 * float((squares / 2).nan_to_num().quantile(PACE_QUANTILE)) ** 0.25

    def _jacobian(self, value: Tensor) -> Tensor:
        """``(W, L - 1, K, K)`` at the midpoints, where the velocity is ``value``."""
        nodes, columns = self.nodes, []
        for nudge in NUDGE * torch.eye(nodes.x.shape[-1]).to(value):
            features = self.chart.lift(nodes.middle_states + nudge)
            columns.append(at(self.velocity, torch.cat([features, nodes.middle_inputs], -1)))
        return (torch.stack(columns, -1) - value[..., None]) / NUDGE

    def misfit(self) -> Tensor:
        """Each window's mean squared innovation ``(W,)``: about one under the true field."""
        forcing = self.implicit @ self.defect[..., None]
        errors = self.kalman.innovations(self.nodes.y - self.nodes.x, forcing)
        count = (self.precision[:, 1:] > 0).sum((1, 2)).clamp(min=1)
        return (errors.square().sum((1, 2, 3)) / count).nan_to_num(nan=torch.inf)

    def moments(self, basis: Basis, free: Tensor, coefficients: Tensor) -> Moments:
        """The regression for the entries ``free`` ``(T, K)`` of the coefficients of ``basis``.

        ``coefficients`` are their values in the velocity now.
        """
        term, output = free.nonzero().T
        integrals = self._integrals(basis)
        forcing = self.implicit[..., output].mul_(integrals[..., None, term]).neg_()
        known = self.defect - integrals @ coefficients
        forcing = torch.cat([self.implicit @ known[..., None], forcing], -1)
        errors = self.kalman.innovations(self.nodes.y - self.nodes.x, forcing).flatten(0, 2)
        count = (self.precision[:, 1:] > 0).sum()
        return Moments.of(errors[:, 1:], errors[:, :1], float(count))

    def smoothed(self, change: Basis | None = None) -> Nodes:
        """The nodes on the most likely paths, once ``change`` is added to the velocity."""
        defect = self.defect if change is None else self.defect + self._integrals(change)
        forcing = (self.implicit @ defect[..., None])[..., 0]
        shift = self.kalman.smooth(self.nodes.y - self.nodes.x, forcing)
        trusted = (shift.abs().amax((1, 2), keepdim=True) < 1).expand_as(shift)
        return self.nodes.on_path(self.nodes.x + shift.where(trusted, 0))

    def _integrals(self, basis: Basis) -> Tensor:
        values = at(basis, self.points)
        return self.nodes.steps / 6 * (values[:, :-1:2] + 4 * values[:, 1::2] + values[:, 2::2])
