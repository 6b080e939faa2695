"""The two noises as they are being fitted: that of the sensors, and the kicks."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from torchvf.estimators.smooth.dictionary import Dictionary, Product
from torchvf.model.diffusion import Diffusion
from torchvf.numerics.regression import Moments
from torchvf.numerics.subsets import best_subset

MIN_NOISE = 1e-4  # of a column's spread: what exact sensors are taken to have
TAILS = 2.0  # times the usual price of a term: squares have heavier tails than a normal
MAX_CANDIDATES = 150  # coefficients of the diffusion that one search compares


@dataclass(frozen=True)
class Noise:
    """The sensors' deviations, and the kicks ``g``: a symmetric matrix of polynomials."""

    dictionary: Dictionary
    bounds: Tensor  # (2, F + U) of the arguments
    sensors: Tensor  # (K,) of either sign
    terms: list[Product]  # the constant comes first
    roots: Tensor  # (T, E) for the upper triangle; zero where not in use

    @classmethod
    def constant(
        cls, dictionary: Dictionary, bounds: Tensor, variances: Tensor, diffusion: Tensor
    ) -> Self:
        values, axes = torch.linalg.eigh(diffusion)
        root = axes * values.clamp(min=0).sqrt() @ axes.T
        rows, columns = torch.triu_indices(*root.shape)
        return cls(
            dictionary, bounds, variances.clamp(min=0).sqrt(), [()], root[None, rows, columns]
        )

    @property
    def deviations(self) -> Tensor:
        return (self.sensors**2 + MIN_NOISE**2).sqrt()

    @cached_property
    def entry(self) -> Tensor:
        """``(K, K)``: each entry's place in the triangle."""
        width, device = len(self.sensors), self.sensors.device
        rows, columns = torch.triu_indices(width, width, device=device)
        entry = rows.new_zeros(width, width)
        entry[rows, columns] = entry[columns, rows] = torch.arange(len(rows), device=device)
        return entry

    @property
    def used(self) -> Tensor:
        return (self.roots != 0).index_fill_(0, self.entry.new_zeros(1), True)

    @cached_property
    def diffusion(self) -> Diffusion:
        roots = self.roots[:, self.entry]
        varying = roots[1:].flatten(1)
        entries, rows = varying.any(0).nonzero()[:, 0], varying.any(1)
        terms = [term for term, kept in zip(self.terms[1:], rows, strict=True) if kept]
        part = {"varying": self.dictionary.trend(terms, varying[rows][:, entries])} if terms else {}
        axes = torch.eye(len(self.sensors)).to(roots)
        return Diffusion(axes=axes, constant=roots[0], entries=entries, bounds=self.bounds, **part)

    def features(self, arguments: Tensor) -> Tensor:
        return self.dictionary.trend(self.terms).basis(arguments.clamp(*self.bounds))

    def widened(self, variables: list[int]) -> tuple[Self, Tensor]:
        """The same among quadratic terms, and the coefficients ``(T, E)`` that a search may use."""
        terms = self.dictionary.monomials(variables, 2)
        roots = self.roots.new_zeros(len(terms), self.roots.shape[1])
        roots[[terms.index(term) for term in self.terms]] = self.roots
        wide, free = replace(self, terms=terms, roots=roots), torch.ones_like(roots).bool()
        if free.numel() > MAX_CANDIDATES:  # each column's own kicks, by its own value or an input
            free, width = wide.used, len(self.sensors)
            for k, place in enumerate(self.entry.diagonal()):
                own = [all(atom == k + 1 or atom > width for atom in term) for term in terms]
                free[:, place] |= free.new_tensor(own)
        return wide, free

    def stepped(self, free: Tensor, slope: Tensor, curvature: Tensor, cells: float | None) -> Self:
        """After a Newton step. Given the count of ``cells``, terms must also earn their place."""
        width, now = len(self.sensors), self.values(free)
        cross, count = curvature @ now - slope, now.new_tensor(cells or 1.0)
        energy = cross @ torch.linalg.solve(curvature, cross) + count
        moments = Moments(curvature, cross[:, None], energy.view(1, 1), count)
        kept = list(range(len(now)))
        if cells:
            terms = [()] * width + [self.terms[row] for row in free.nonzero()[:, 0].tolist()]
            fixed = [i for i, term in enumerate(terms) if not term]
            penalties = TAILS * self.dictionary.penalties(terms, cells)
            penalties[fixed] = -1.0
            starts = [sorted({*fixed, *now.nonzero()[:, 0].tolist()})]
            kept = best_subset(moments, 0, penalties, starts, len(now))[0]
        new = torch.zeros_like(now)
        new[kept] = moments.of_columns(kept).ridge()[:, 0]
        roots = torch.zeros_like(self.roots).masked_scatter(free, new[width:])
        return replace(self, sensors=new[:width], roots=roots)

    def values(self, free: Tensor) -> Tensor:
        """The parameters: the sensors, and then the ``free`` coefficients."""
        return torch.cat([self.sensors, self.roots[free]])
