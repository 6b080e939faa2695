"""Steps and hinges along learnt directions, and a drift whose parts are in doubt together."""

import torch
from torch import Generator, Tensor
from torch.nn.functional import softplus

from torchvf.model.posterior import normal
from torchvf.model.smooth import SmoothModel
from torchvf.model.terms import Term, Trend


class Ridges(Term, tag="ridges"):
    """``tanh(z)``, or the hinge ``softplus(z) / |w|``, of ``z = b + w · arguments``.

    A step stands for friction or a saturation, and a hinge for a stop or an overflow. The hinge
    keeps its slope as ``w`` grows, and only gets sharper.
    """

    weights: Tensor  # (1 + F + U, R): b, then w
    hinges: Tensor  # (R,) which are hinges

    def basis(self, arguments: Tensor) -> Tensor:
        z = torch.addmm(self.weights[0], arguments, self.weights[1:])
        return torch.where(self.hinges, softplus(z) / self._norms, z.tanh())

    def slopes(self, arguments: Tensor) -> Tensor:
        """``(B, 1 + F + U, R)``: the derivative of each ridge in its own weights."""
        atoms, norms = torch.constant_pad_nd(arguments, (1, 0), 1.0), self._norms
        z = atoms @ self.weights
        rising = torch.where(self.hinges, z.sigmoid() / norms, 1 - z.tanh().square())
        growing = torch.constant_pad_nd(self.weights[1:], (0, 0, 1, 0)) * self.hinges / norms**3
        return atoms[:, :, None] * rising[:, None] - softplus(z)[:, None] * growing

    @property
    def _norms(self) -> Tensor:
        return (self.weights[1:].square().sum(0) + 1e-12).sqrt()


class JointModel(SmoothModel, tag="joint-model"):
    """A trend and ridges with one posterior, since an error in one is made up for by the other.

    Each part's own posterior is the marginal of its coefficients.
    """

    part0: Trend
    part1: Ridges
    coefficient_errors: Tensor  # (P, T + R, K) from unit noise
    weight_errors: Tensor  # (P, 1 + F + U, R)

    @property
    def extrapolates(self) -> bool:
        return True

    def variance(self, arguments: Tensor) -> Tensor:
        basis = torch.cat([part.basis(arguments) for part in self.parts], 1)
        turned = torch.einsum("bar,par->pbr", self.part1.slopes(arguments), self.weight_errors)
        errors = basis @ self.coefficient_errors + turned @ self.part1.coefficients
        return errors.square().sum(0)

    def draw(self, count: int, generator: Generator) -> dict[str, Tensor]:
        noise = normal((count, len(self.weight_errors)), generator, self.weight_errors)
        errors = torch.tensordot(noise, self.coefficient_errors, 1)
        trend, ridges = errors.tensor_split([len(self.part0.coefficients)], 1)
        return {
            "part0.coefficients": self.part0.coefficients + trend,
            "part1.coefficients": self.part1.coefficients + ridges,
            "part1.weights": self.part1.weights + torch.tensordot(noise, self.weight_errors, 1),
        }
