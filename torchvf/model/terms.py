"""What a fitted `SmoothField` evaluates: a sparse trend, kernel layers and a surface."""

from copy import deepcopy
from typing import Self

import torch
from torch import Tensor

from torchvf.model.drift import Model
from torchvf.model.fitted import Fitted


class Term(Fitted):
    """``basis(arguments) @ coefficients``."""

    coefficients: Tensor  # (T, K)

    def basis(self, arguments: Tensor) -> Tensor:
        """``(B, F + U) -> (B, T)``."""
        raise NotImplementedError

    def forward(self, arguments: Tensor) -> Tensor:
        return self.basis(arguments).mm(self.coefficients)

    def times(self, factor: float) -> Self:
        scaled = deepcopy(self)
        scaled.coefficients = factor * self.coefficients
        return scaled


class Trend(Term, tag="trend"):
    """A few products of atoms. The atoms are 1, each argument, and smooth steps in one argument."""

    trainable = ("coefficients",)
    factors: Tensor  # (G, T) the atoms in each term, padded with atom 0
    sources: Tensor  # (S,) the argument that each step reads
    knots: Tensor  # (S,) where it rises
    slopes: Tensor  # (S,) and how steeply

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

    trainable = ("metric", "centres", "coefficients")
    metric: Tensor  # (F + U, r), with the width in it
    centres: Tensor  # (r, M)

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


class SmoothModel(Model, tag="smooth-model"):
    """The sum of its expansions. With ``pull``, plus ``contraction * (surface(x) − x)``."""

    contraction: Tensor  # (K,) rates; empty where there is no surface
    surface: Surface

    @classmethod
    def of(
        cls,
        parts: list[Term],
        surface: Surface | None = None,
        contraction: Tensor | None = None,
    ) -> "SmoothModel":
        named: dict[str, Fitted] = {f"part{i}": part for i, part in enumerate(parts)}
        if surface is None:
            return cls(contraction=parts[0].coefficients.new_empty(0), **named)
        return cls(contraction=contraction, surface=surface, **named)

    @property
    def parts(self) -> list[Term]:
        return [part for name, part in self._modules.items() if name != "surface"]  # type: ignore[misc]

    def forward(self, arguments: Tensor, pull: bool) -> Tensor:
        first, *others = self.parts
        velocity = first.forward(arguments)
        for part in others:
            velocity = velocity + part.forward(arguments)
        if pull and "surface" in self._modules:
            offset = self.surface.forward(arguments) - arguments[:, : velocity.shape[1]]
            velocity = torch.addcmul(velocity, self.contraction, offset)
        return velocity
