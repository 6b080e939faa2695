"""A sparse trend as it is being fitted: its equations, coefficients and their covariance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchvf.estimators.smooth.dictionary import Dictionary, Product, closure
from torchvf.estimators.smooth.sparse import MAX_TERMS, NODES_PER_TERM
from torchvf.model.posterior import SparsePosterior
from torchvf.model.terms import Trend
from torchvf.numerics.regression import Moments
from torchvf.numerics.subsets import best_subset

SPARE_TERMS = 12  # low-degree monomials that each equation may gain by shooting


@dataclass(frozen=True)
class TrendFit:
    """One equation for each output, some of them empty, over a pool of terms."""

    dictionary: Dictionary
    terms: list[Product]
    coefficients: Tensor  # (T, K), zero where a term is not in an equation
    covariances: Sequence[Tensor] = ()  # of the non-zero coefficients: all, or each output's
    is_shot: bool = False

    @classmethod
    def of(cls, dictionary: Dictionary, equations: Sequence[Sequence[Product]]) -> "TrendFit":
        """The equations with coefficients of one."""
        terms = sorted({(), *(term for equation in equations for term in equation)})
        return cls(dictionary, terms, _membership(terms, equations).to(dictionary.knots))

    @cached_property
    def part(self) -> Trend:
        return self.dictionary.trend(self.terms, self.coefficients)

    @property
    def used(self) -> Tensor:
        return self.coefficients != 0

    @property
    def equations(self) -> list[list[Product]]:
        return [[self.terms[i] for i in rows.nonzero()[:, 0].tolist()] for rows in self.used.T]

    def over(self, candidates: Sequence[Sequence[Product]]) -> "TrendFit":
        """The same field, in a pool of the terms in use and of ``candidates``."""
        terms = self.of(self.dictionary, [*self.equations, *candidates]).terms
        rows = dict(zip(self.terms, self.coefficients, strict=True))
        zero = torch.zeros_like(self.coefficients[0])
        coefficients = torch.stack([rows.get(term, zero) for term in terms])
        return replace(self, terms=terms, coefficients=coefficients)

    def solved(self, moments: Moments) -> "TrendFit":
        """Least squares for each equation, from the pool's sums in the integral form."""
        coefficients, covariances = torch.zeros_like(self.coefficients), []
        for output, rows in enumerate(self.used.T):
            coefficients[rows, output], covariance = moments.of_columns(rows).solve(output)
            covariances.append(covariance)
        return replace(self, coefficients=coefficients, covariances=covariances)

    def shot(self, moments: Moments, free: Tensor) -> "TrendFit":
        """The best choice of the ``free`` coefficients, from their sums in `Linearised.moments`."""
        return self._with_chosen(moments, free, self._choose(moments, free), 0.0)

    def completed(self, moments: Moments, free: Tensor, step_variance: float) -> "TrendFit":
        """As `shot`, with the choice's `closure` and with all free steps, under this prior.

        A whole curve under a ridge is more accurate than the few steps that stand out.
        """
        entries = self._entries(free)
        chosen = [entries[i] for i in self._choose(moments, free)]
        implied = {(part, output) for term, output in chosen for part in closure([term])}
        is_curve = [len(term) == 1 and self.dictionary.is_step(term) for term, _ in entries]
        rows = [i for i, entry in enumerate(entries) if entry in implied or is_curve[i]]
        penalty = moments.gram.new_tensor(is_curve)[rows] / step_variance
        return self._with_chosen(moments, free, rows, penalty).over([])

    def cost(self, moments: Moments, free: Tensor) -> float:
        """What `shot` minimises."""
        count, terms = float(moments.count), [term for term, _ in self._entries(self.used)]
        misfit = float(moments.residual(self.coefficients[free][:, None]).log())
        return count * misfit + self.dictionary.penalties(terms, count).sum()

    def _entries(self, free: Tensor) -> list[tuple[Product, int]]:
        """The term and the output of each free coefficient."""
        return [(self.terms[row], output) for row, output in free.nonzero().tolist()]

    def _choose(self, moments: Moments, free: Tensor) -> list[int]:
        terms = [term for term, _ in self._entries(free)]
        plain = [i for i, term in enumerate(terms) if not self.dictionary.is_step(term)]
        starts = [self.used[free].nonzero()[:, 0].tolist(), plain]
        penalties = self.dictionary.penalties(terms, float(moments.count))
        most = min(MAX_TERMS * free.shape[1], int(moments.count) // NODES_PER_TERM)
        return best_subset(moments, 0, penalties, starts, most)[0]

    def _with_chosen(
        self, moments: Moments, free: Tensor, chosen: list[int], penalty: Tensor | float
    ) -> "TrendFit":
        solution, covariance = moments.of_columns(chosen).solve(0, penalty)
        term, output = free.nonzero()[chosen].T
        coefficients = torch.zeros_like(self.coefficients).index_put((term, output), solution)
        return replace(self, coefficients=coefficients, covariances=[covariance], is_shot=True)

    def candidates(self, most: float) -> tuple["TrendFit", Tensor]:
        """The same field in a wider pool, and the coefficients ``(T, K)`` that shooting may use."""
        dictionary, equations = self.dictionary, self.equations
        wider = [
            [*closure(equation), *dictionary.relatives(equation, SPARE_TERMS)]
            for equation in equations
        ]
        if sum(len(set(equation)) for equation in wider) > most:
            wider = [closure(equation) for equation in equations]
        fit = self.over(wider)
        return fit, _membership(fit.terms, wider).to(fit.used)

    @property
    def posterior(self) -> SparsePosterior:
        return SparsePosterior.of(self.used, self.covariances)


def _membership(terms: list[Product], equations: Sequence[Sequence[Product]]) -> Tensor:
    place = {term: i for i, term in enumerate(terms)}
    member = torch.zeros(len(terms), len(equations), dtype=torch.bool)
    for output, equation in enumerate(equations):
        member[[place[term] for term in equation], output] = True
    return member
