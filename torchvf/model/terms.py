"""The terms that a field is a sum of: a sparse trend, kernels, and the data's surface."""

from copy import deepcopy
from typing import Self

import torch
from torch import Generator, Tensor

from torchvf.model.fitted import Fitted
from torchvf.model.posterior import Posterior
from torchvf.numerics.neighbors import kmeans


class Term(Fitted):
    """``basis(arguments) @ coefficients``, with the posterior of those once a fit is final.

    A term that is not linear in what was fitted gives its own `variance` and `draw`.
    """

    coefficients: Tensor  # (T, K)
    posterior: Posterior

    def basis(self, arguments: Tensor) -> Tensor:
        """``(B, F + U) -> (B, T)``."""
        raise NotImplementedError

    def forward(self, arguments: Tensor) -> Tensor:
        return self.basis(arguments).mm(self.coefficients)

    @property
    def extrapolates(self) -> bool:
        """Whether its form is a law, and no mere way to draw a curve through the data."""
        return False

    def variance(self, arguments: Tensor) -> Tensor:
        """``(B, F + U) -> (B, K)``."""
        return self.posterior.variance(self.basis(arguments))

    def draw(self, count: int, generator: Generator) -> dict[str, Tensor]:
        """By name, ``count`` values of each tensor that is in doubt, along a new first axis."""
        return {"coefficients": self.posterior.draw(self.coefficients, count, generator)}

    def with_posterior(self, posterior: Posterior) -> Self:
        term = deepcopy(self)
        term.posterior = posterior
        return term

    def without_posterior(self) -> Self:
        self._modules.pop("posterior", None)
        return self


class Trend(Term, tag="trend"):
    """A few products of atoms. The atoms are 1, each argument, and smooth steps in one argument."""

    factors: Tensor  # (G, T) the atoms in each term, padded with atom 0
    sources: Tensor  # (S,) the argument that each step reads
    knots: Tensor  # (S,) where it rises
    slopes: Tensor  # (S,) and how steeply

    @property
    def extrapolates(self) -> bool:
        return not self.sources.shape[0]

    def basis(self, arguments: Tensor) -> Tensor:
        columns = arguments.T
        if self.sources.shape[0]:
            steps = (columns[self.sources] - self.knots[:, None]) * self.slopes[:, None]
            columns = torch.cat([columns, steps.tanh()])
        atoms, factors = torch.constant_pad_nd(columns, (0, 0, 1, 0), 1.0), self.factors
        return atoms.index_select(0, factors.view(-1)).view(*factors.shape, -1).prod(0).T


class Kernels(Term, tag="kernels"):
    """Rational quadratic kernels ``(1 + |z − c|²)⁻²``, at ``z = arguments @ metric``.

    Their heavy tails make the fit far less sensitive to the width than a Gaussian's, and they cost
    no exponential.
    """

    metric: Tensor  # (F + U, r), with the width in it
    centres: Tensor  # (r, M)

    @classmethod
    def among(cls, points: Tensor, count: int, width: float) -> "Kernels":
        """A basis on k-means centres of ``points``, ``width`` spreads wide."""
        spread = points.var(0, correction=0).sum().sqrt().clamp(min=1e-9)
        metric = torch.eye(points.shape[1]).to(points) / (width * spread)
        centres = kmeans(points @ metric, min(count, len(points)), 0)[0]
        return cls(metric=metric, centres=centres.T, coefficients=centres[:0])

    @property
    def size(self) -> int:
        return self.centres.shape[1]

    def basis(self, arguments: Tensor) -> Tensor:
        z, centres = arguments @ self.metric, self.centres
        squared = torch.addmm(centres.square().sum(0) + 1, z, centres, alpha=-2)
        return squared.add_(z.square().sum(1, keepdim=True)).pow(-2)


class Surface(Term, tag="surface"):
    """The state on the data that is nearest to a query, from normalised Gaussian kernels.

    Normalising makes them blind to a step straight off the surface that their centres lie on.
    """

    metric: Tensor  # (F + U, r), with the width in it
    centres: Tensor  # (r, M)
    biases: Tensor  # (M,) minus half the centres' squared norms

    def basis(self, arguments: Tensor) -> Tensor:
        return torch.addmm(self.biases, arguments @ self.metric, self.centres).softmax(1)
