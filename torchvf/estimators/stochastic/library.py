"""The functions that a drift may be a sum of: monomials, and the modes of some kernels."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import comb, prod
from typing import Self

import torch
from torch import Tensor

from torchvf.estimators.smooth.dictionary import Dictionary, Product
from torchvf.estimators.smooth.kernels import Placement, principal_metric
from torchvf.inference.integral import Basis
from torchvf.numerics.regression import Moments

MONOMIALS = 36  # the degree is the highest that stays within this, from 3 to 5
CENTRES, WIDTH = 64, 1.5  # of the kernels; the width is in spreads
WEAKEST = 1e-6  # of the kernels' modes that are kept, over the strongest
MARGIN = 0.25  # of the data's range: a stray path reads the drift no further out than this
MAX_ORIGIN = 10.0  # spreads from the data: powers about a farther zero cannot be told apart


@dataclass(frozen=True)
class Library:
    """Its rows are the monomials, and then the modes."""

    dictionary: Dictionary
    variables: list[int]  # the arguments that vary
    points: Tensor  # (S, F + U) on the data
    origin: Tensor  # (F + U,) where the user's columns are zero
    bounds: Tensor  # (2, F + U)
    terms: list[Product]
    placement: Placement
    modes: Tensor  # (M, m) mixtures of kernels, whose coefficients are white under their prior
    spectrum: Tensor  # (m,) the modes' strengths

    @classmethod
    def of(cls, points: Tensor, origin: Tensor, most: int, seed: int) -> Self:
        """At most about ``most`` monomials, for data at the arguments ``points``."""
        dictionary, bounds = Dictionary(points), torch.stack(points.aminmax(dim=0))
        variables = (bounds.diff(dim=0)[0] > 1e-6).nonzero()[:, 0].tolist()
        limits = ((5, min(most, MONOMIALS)), (4, min(most, MONOMIALS)), (3, most), (2, most))
        degree = next((d for d, size in limits if comb(len(variables) + d, d) <= size), 1)
        powers = [(v + 1,) * d for d in (2, 3) if d > degree for v in variables]
        terms = dictionary.monomials(variables, degree) + powers * (3 * len(variables) < most)
        placement = Placement(principal_metric(points), points[:0], WIDTH, 0.0)
        placement = placement.among(points, min(16 * len(variables), most, CENTRES), seed)
        values, axes = torch.linalg.eigh(placement.at_centres)
        kept = values > WEAKEST * values[-1]
        modes, spectrum = (axes / values.sqrt())[:, kept], values[kept] / values[-1]
        origin = origin.where(origin.abs() < MAX_ORIGIN, 0)
        return cls(dictionary, variables, points, origin, bounds, terms, placement, modes, spectrum)

    def __len__(self) -> int:
        return len(self.terms) + len(self.spectrum)

    @cached_property
    def degrees(self) -> Tensor:
        """Of each row; infinite for the modes."""
        return self.origin.new_tensor([*map(len, self.terms), *[torch.inf] * len(self.spectrum)])

    @cached_property
    def about_origin(self) -> Tensor:
        """``(T, T)``: in each column, a row's function with its factors measured from zero."""
        place, origin = {term: i for i, term in enumerate(self.terms)}, self.origin.tolist()
        expansion = torch.eye(len(self), dtype=torch.float64).numpy()
        for column, term in enumerate(self.terms):
            for kept in list(product((True, False), repeat=len(term)))[1:]:
                pairs = list(zip(term, kept, strict=True))
                row = place[tuple(atom for atom, stays in pairs if stays)]
                expansion[row, column] += prod(-origin[a - 1] for a, stays in pairs if not stays)
        return self.origin.new_tensor(expansion)

    def as_kernels(self, rows: Tensor) -> Tensor:
        """``(M, len(rows))``: the kernels' nearest likeness of these monomials, on the data."""
        trend = self.dictionary.trend([self.terms[row] for row in rows.tolist()])
        modes = self.placement.basis(self.points) @ self.modes
        return self.modes @ Moments.of(modes, trend.basis(self.points), 0).ridge(WEAKEST)

    def clamped(self, arguments: Tensor) -> Tensor:
        low, high = self.bounds
        return arguments.clamp(low - MARGIN * (high - low), high + MARGIN * (high - low))

    def basis(self, rows: Tensor) -> Basis:
        """The functions that the booleans ``rows`` mark."""
        plain, curved = rows.tensor_split([len(self.terms)])
        trend = self.dictionary.trend([self.terms[i] for i in plain.nonzero()[:, 0]] or [()])
        modes = self.modes[:, curved]

        def basis(arguments: Tensor) -> Tensor:
            arguments = self.clamped(arguments)
            values = trend.basis(arguments)[:, : int(plain.sum())]
            if not modes.shape[1]:
                return values
            return torch.cat([values, self.placement.basis(arguments) @ modes], 1)

        return basis
