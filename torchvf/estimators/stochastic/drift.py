"""The drift as it is being fitted: a few monomials, and kernels for what those leave."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import comb
from typing import Self

import torch
from torch import Tensor

from torchvf.estimators.smooth.dictionary import Dictionary, Product, closure
from torchvf.estimators.smooth.kernels import Placement, principal_metric
from torchvf.inference.integral import Basis
from torchvf.model.posterior import SparsePosterior
from torchvf.model.terms import Term
from torchvf.numerics.regression import Moments, Ridge
from torchvf.numerics.subsets import best_subset

MONOMIALS = 36  # the degree is the highest that stays within this, from 3 to 5
CENTRES, WIDTH = 64, 1.5  # of the kernels; the width is in spreads
DECAYS = (0.5, 1.0, 2.0)  # powers of the kernels' spectrum that are tried as priors
WEAKEST = 1e-6  # of the kernels' modes that are kept, over the strongest
TOLL = 4.0  # in −2 log p, for the kernels' size and smoothness
MARGIN = 0.25  # of the data's range: a stray path reads the drift no further out than this
STEPS_PER_TERM = 12


@dataclass(frozen=True)
class Library:
    """The functions that a drift may be a sum of: monomials, and then modes of the kernels."""

    dictionary: Dictionary
    variables: list[int]  # the arguments that vary
    bounds: Tensor  # (2, F + U)
    terms: list[Product]
    placement: Placement
    modes: Tensor  # (M, m) mixtures of kernels, whose coefficients are white under their prior
    spectrum: Tensor  # (m,) the modes' strengths

    @classmethod
    def of(cls, points: Tensor, most: int, seed: int) -> Self:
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
        return cls(dictionary, variables, bounds, terms, placement, modes, spectrum)

    def __len__(self) -> int:
        return len(self.terms) + len(self.spectrum)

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


@dataclass(frozen=True)
class Drift:
    """Coefficients ``(T, K)`` for a library, and the ridge on each: infinite where not in use."""

    library: Library
    coefficients: Tensor
    ridges: Tensor
    covariances: Sequence[Tensor] = ()  # of those in use: of all, or of each output's

    @property
    def used(self) -> Tensor:
        return self.ridges.isfinite()

    def __call__(self, arguments: Tensor) -> Tensor:
        arguments = self.library.clamped(arguments)
        return sum((part.forward(arguments) for part in self.parts), arguments.new_zeros(()))

    @cached_property
    def parts(self) -> list[Term]:
        library, rows = self.library, self._trend_rows
        terms = [library.terms[i] for i in rows.tolist()]
        parts: list[Term] = [library.dictionary.trend(terms, self.coefficients[rows])]
        if self.used[len(library.terms) :].any():
            amounts = self.coefficients[len(library.terms) :]
            parts.append(library.placement.kernels(library.modes @ amounts))
        return parts

    @property
    def _trend_rows(self) -> Tensor:
        rows = self.used[: len(self.library.terms)].any(1)
        rows[0] = True
        return rows.nonzero()[:, 0]

    def with_posterior(self) -> list[Term]:
        """The parts. The kernels' errors are those given the monomials, and the reverse."""
        count, used = len(self.library.terms), self.used
        is_plain = (torch.arange(len(used), device=used.device) < count)[:, None].expand_as(used)
        masks = [is_plain[used]]
        if len(self.covariances) > 1:
            masks = [is_plain[rows, 0] for rows in used.T]

        def given_others(plain: bool) -> list[Tensor]:
            pairs = zip(self.covariances, masks, strict=True)
            return [_conditional(covariance, mask == plain) for covariance, mask in pairs]

        trend, *kernels = self.parts
        posterior = SparsePosterior.of(used[self._trend_rows], given_others(True))
        parts = [trend.with_posterior(posterior)]
        for part in kernels:
            posterior = SparsePosterior.of(used[count:], given_others(False))
            posterior.roots = self.library.modes.T[posterior.rows].mT @ posterior.roots
            posterior.rows = (
                torch.arange(len(part.coefficients)).to(posterior.rows).repeat(used.shape[1], 1)
            )
            parts.append(part.with_posterior(posterior))
        return parts

    def settings(self) -> dict[str, int]:
        chosen = {"trend_terms": int(self.used[: len(self.library.terms)].sum())}
        return chosen | ({"centres": len(self.library.modes)} if self.parts[1:] else {})

    def solved(self, moments: Moments, free: Tensor) -> Self:
        """From one regression for the ``free`` coefficients of all outputs."""
        used = self.used
        solution, covariance = moments.of_columns(used[free]).solve(0, self.ridges[used])
        coefficients = torch.zeros_like(self.coefficients).masked_scatter(used, solution)
        return replace(self, coefficients=coefficients, covariances=[covariance])

    def chosen(self, moments: Moments, free: Tensor) -> Self:
        """As `solved`, after a new choice among those coefficients."""
        ridges = _ridges(self.library, moments, free.nonzero(), self.used[free])
        ridges = torch.full_like(self.ridges, torch.inf).masked_scatter(free, ridges)
        return replace(self, ridges=ridges).solved(moments, free)

    @classmethod
    def of(cls, library: Library, moments: Moments) -> Self:
        """From a regression of all outputs on the whole library, each with a choice of its own."""
        rows = torch.arange(len(library), device=moments.gram.device)
        entries, identity = torch.stack([rows, 0 * rows], 1), torch.eye(len(moments.energy))
        coefficients, ridges, covariances = torch.zeros_like(moments.cross), [], []
        for k, output in enumerate(identity.to(moments.gram)):
            own = moments.mixed(output[:, None])
            ridges.append(_ridges(library, own, entries, rows == 0))
            used = ridges[-1].isfinite()
            coefficients[used, k], covariance = own.of_columns(used).solve(0, ridges[-1][used])
            covariances.append(covariance)
        return cls(library, coefficients, torch.stack(ridges, 1), covariances)


def _conditional(covariance: Tensor, kept: Tensor) -> Tensor:
    """The covariance of the ``kept`` variables, given the others."""
    shared = covariance[~kept][:, kept]
    known = shared.T @ torch.linalg.solve_ex(covariance[~kept][:, ~kept], shared).result
    return covariance[kept][:, kept] - known


def _ridges(library: Library, moments: Moments, entries: Tensor, start: Tensor) -> Tensor:
    """The most likely ridge on each coefficient; ``entries`` ``(P, 2)`` are its row and output."""
    rows, outputs = entries.T
    plain = rows < len(library.terms)
    terms = [library.terms[row] for row in rows[plain].tolist()]
    penalties = library.dictionary.penalties(terms, float(moments.count))
    degrees = rows.new_tensor([len(term) for term in terms] + [99] * int((~plain).sum()))
    most = max(int(moments.count) // STEPS_PER_TERM, 1)
    starts = [(mask & plain).nonzero()[:, 0].tolist() for mask in (start, degrees <= 3)]
    starts = [start for start in starts if len(start) <= 64]
    picked = best_subset(moments.of_columns(plain), 0, penalties, starts, most)[0]
    names = list(zip(terms, outputs.tolist(), strict=False))
    implied = {(part, names[i][1]) for i in picked for part in closure([terms[i]])}
    sparse = degrees == 0
    sparse[[i for i, name in enumerate(names) if name in implied]] = True
    prices = torch.zeros_like(moments.gram[0])
    prices[plain] = torch.as_tensor(penalties).to(prices)

    ridges = torch.full_like(prices, torch.inf)
    for own in outputs == outputs.unique()[:, None]:
        curved = own & ~plain
        spectrum = library.spectrum[rows[curved] - len(library.terms)]
        bases = [sparse, (sparse & ~own) | (own & (degrees <= 1)), sparse & (~own | (degrees <= 1))]
        options = [
            option for base in bases for option in _options(moments, base, curved, spectrum, prices)
        ]
        ridges[own] = min(options, key=lambda option: option[0])[1][own]
    return ridges


def _options(
    moments: Moments, base: Tensor, curved: Tensor, spectrum: Tensor, prices: Tensor
) -> list[tuple[float, Tensor]]:
    """Costs and ridges for the columns ``base``, alone and with kernels of each smoothness."""
    if base.sum() * STEPS_PER_TERM > moments.count and base.sum() > 1:
        return [(torch.inf, torch.full_like(prices, torch.inf).masked_fill(base, 0))]
    known = moments.of_columns(base)
    shared = moments.gram[base][:, curved]
    fits = replace(known, cross=torch.cat([known.cross, shared], 1)).ridge()
    gram = moments.gram[curved][:, curved] - shared.T @ fits[:, 1:]
    cross, left = moments.cross[curved] - shared.T @ fits[:, :1], known.residual(fits[:, :1])
    alone = torch.full_like(prices, torch.inf).masked_fill(base, 0)
    paid = float(prices[base].sum())
    options = [(paid + float(moments.count * left.log()), alone)]
    for decay in DECAYS if curved.any() else ():
        sizes = spectrum[:, None] ** ((decay - 1) / 2)
        ridge = Ridge.solve(
            Moments(sizes * gram * sizes.T, sizes * cross, left[None], moments.count)
        )
        ridges = alone.masked_scatter(curved, 1 / (ridge.prior * sizes**2))
        options.append((paid + TOLL + float(ridge.cost), ridges))
    return options
