"""The integral form ``y(t) − y(s) = ∫ f dt`` as a linear regression with white residuals."""

import torch
from torch import Tensor

from torchvf.numerics.quadrature import over_steps
from torchvf.numerics.windows import distinct_windows


class Increments:
    """Linear maps for windows with times ``t`` and sample counts ``weight``, both ``(W, L)``.

    Neighbouring increments share their noise, and the integral drifts because ``f`` is read at
    estimated states. Whitening both effects is a high-pass filter along time, with its corner at
    ``rate``. A residual then has the variance of one sample. ``points`` counts a window's
    quadrature points, if they are more than its nodes and midpoints.
    """

    def __init__(self, t: Tensor, weight: Tensor, rate: float, points: int = 0) -> None:
        first, self.pattern = distinct_windows(t, weight)
        step, valid = t[first].diff(dim=1), weight[first] > 0
        variance = torch.where(valid, weight[first], 1).reciprocal()
        nodes = torch.eye(t.shape[1]).to(t)
        difference = nodes.diff(dim=0)
        drift = (rate * step) ** 2 * (variance[:, 1:] + variance[:, :-1]) / 2
        covariance = (difference * variance[:, None]) @ difference.T + drift.diag_embed()
        factor = torch.linalg.cholesky(covariance)
        whiten = torch.linalg.solve_triangular(factor, nodes[1:, 1:], upper=False)
        self.whiten = whiten * valid[:, 1:, None]
        units = torch.eye(points or 2 * t.shape[1] - 1).to(t)
        self.integrate = self.whiten @ over_steps(step[..., None], units[None])
        self.blame = variance[..., None] * (self.whiten @ difference).mT

    def targets(self, y: Tensor) -> Tensor:
        """Observations ``(W, L, C)`` to the left-hand side ``(W (L − 1), C)``."""
        return (self.whiten[self.pattern] @ y.diff(dim=1)).flatten(0, 1)

    def design(self, values: Tensor, windows: slice = slice(None)) -> Tensor:
        """Functions at the nodes and midpoints ``(W, 2 L − 1, C)`` to the right-hand side."""
        return (self.integrate[self.pattern[windows]] @ values).flatten(0, 1)

    def adjoint(self, rows: Tensor) -> Tensor:
        """The weights ``(W, 2 L − 1)`` on a function's values that give ``rows @ design``."""
        return (rows.view(len(self.pattern), 1, -1) @ self.integrate[self.pattern])[:, 0]

    def noise(self, residuals: Tensor) -> Tensor:
        """The part ``(W, L, C)`` of the observations that the residuals put down to noise."""
        return self.blame[self.pattern] @ residuals.unflatten(0, (len(self.pattern), -1))
