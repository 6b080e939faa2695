"""Linear regression from sums of products: ridge by marginal likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LOG_PRIORS = (-4.0, 14.0, 55)  # of a prior's variance times the design's largest eigenvalue
SWEEPS = 4  # of filling, since the cells filled in one row depend on each other
FILL_RIDGE = 1e-3  # for each row: steadies a filling among columns that are nearly alike
EXACT = 1e-13  # a smaller share of a target's energy is rounding


@dataclass(frozen=True)
class Moments:
    """All that least squares needs of a design ``(N, T)`` and targets ``(N, K)``."""

    gram: Tensor  # (T, T)
    cross: Tensor  # (T, K)
    products: Tensor  # (K, K) of the targets
    count: Tensor  # ()

    @classmethod
    def of(cls, design: Tensor, targets: Tensor, count: float) -> "Moments":
        return cls(
            design.T @ design, design.T @ targets, targets.T @ targets, design.new_tensor(count)
        )

    @property
    def energy(self) -> Tensor:
        return self.products.diagonal()

    def of_columns(self, columns: Sequence[int] | Tensor) -> "Moments":
        """The sums for some columns of the design."""
        return Moments(
            self.gram[columns][:, columns], self.cross[columns], self.products, self.count
        )

    def mixed(self, outputs: Tensor) -> "Moments":
        """The sums for the targets times ``outputs``."""
        return Moments(
            self.gram, self.cross @ outputs, outputs.T @ self.products @ outputs, self.count
        )

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def ridge(self, penalty: Tensor | float = 0.0) -> Tensor:
        """Coefficients ``(T, K)``, with ``penalty`` on the Gram's diagonal."""
        return torch.linalg.solve_ex(self._penalised(penalty), self.cross).result.contiguous()

    def solve(self, target: int = 0, penalty: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Coefficients ``(T,)`` and their covariance, with ``penalty`` on the Gram's diagonal."""
        inverse = torch.linalg.inv_ex(self._penalised(penalty)).inverse
        solution = self.ridge(penalty)[:, target]
        return solution, inverse * (self.residual(solution[:, None])[target] / self.count)

    def residual(self, coefficients: Tensor) -> Tensor:
        """Each target's sum of squared residuals ``(K,)``."""
        saved = (coefficients * (2 * self.cross - self.gram @ coefficients)).sum(0)
        return (self.energy - saved).maximum(EXACT * self.energy + 1e-300)

    def _penalised(self, penalty: Tensor | float) -> Tensor:
        return self.gram + (penalty + EXACT * self.gram.diagonal() + 1e-200).diag_embed()


class Ridge(NamedTuple):
    """A regression in the eigenvectors of its Gram matrix, each target with its own prior."""

    axes: Tensor  # (T, T)
    strengths: Tensor  # (T, 1) eigenvalues
    cross: Tensor  # (T, K) along the axes
    prior: Tensor  # (K,) variance of a coefficient over that of the noise
    noise: Tensor  # (K,) variance
    cost: Tensor  # (K,) minus twice the log marginal likelihood
    null_cost: Tensor  # (K,) the same for coefficients of zero

    @classmethod
    def solve(cls, moments: Moments) -> "Ridge":
        strengths, axes = torch.linalg.eigh(moments.gram)
        strengths, cross = strengths.clamp(min=0)[:, None], axes.T @ moments.cross
        priors = torch.logspace(*LOG_PRIORS).to(cross) / strengths[-1].clamp(min=1e-200)
        residual = moments.energy - (priors / (1 + strengths * priors)).T @ cross.square()
        residual = residual.maximum(EXACT * moments.energy + 1e-300)
        costs = moments.count * residual.log() + (strengths * priors).log1p().sum(0)[:, None]
        cost, best = costs.min(0)
        noise = residual.gather(0, best[None])[0] / moments.count
        return cls(axes, strengths, cross, priors[best], noise, cost, costs[0])

    @property
    def shrinkage(self) -> Tensor:
        """``(T, K)``: the posterior variance along each axis, over the noise variance."""
        return self.prior / (1 + self.strengths * self.prior)

    @property
    def freedom(self) -> Tensor:
        """Each target's effective number of coefficients ``(K,)``."""
        return (self.strengths * self.shrinkage).sum(0)


def from_other_columns(values: Tensor, lost: Tensor) -> Tensor:
    """Standardised ``values`` ``(N, K)``, each ``lost`` cell regressed on the rest of its row."""
    if not lost.any():
        return values
    table = torch.nn.functional.pad(values, (0, 1), value=1.0)
    identity = torch.eye(table.shape[1]).to(table)
    gram = table.T @ table + FILL_RIDGE * len(table) * identity
    for _ in range(SWEEPS):
        for column in lost.any(0).nonzero()[:, 0].tolist():
            rows = table[lost[:, column]]
            weights = torch.linalg.solve(gram - rows.T @ rows, identity[column])
            filled = rows - (rows @ weights / weights[column])[:, None] * identity[column]
            table[lost[:, column]] = filled
            gram += filled.T @ filled - rows.T @ rows
    return table[:, :-1]
