"""Fitting the sparse trend: a search in the integral form, settled by shooting where it can be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchvf.fields.chart import Chart
from torchvf.fields.nodes import Nodes
from torchvf.fields.smooth.dictionary import Dictionary, Term
from torchvf.fields.smooth.integral import IntegralForm, resmoothed
from torchvf.fields.smooth.kernels import KernelFit, states_of
from torchvf.fields.smooth.model import Trend
from torchvf.fields.smooth.shooting import MAX_WIDTH, Linearised
from torchvf.fields.smooth.sparse import MAX_TERMS, Search
from torchvf.numerics.regression import Moments
from torchvf.numerics.subsets import best_subset
from torchvf.numerics.windows import thin

SEARCH_NODES = 5000
SCREEN_NODES = 600
RACE_NODES = 2000  # on which rival sets of equations are shot
CORNER = 3.0  # a higher one than for kernels: noise in the states then suggests fewer false terms
TOLL = 0.003  # share of the residual that a term must cut, where shooting can add it back later
LENIENCY = 0.15  # in log residual: equations this much worse than kernels still get to be shot
LEAN_LENIENCY = 0.7  # the same for two arguments against all, which also average each other's noise
MAX_SHOT_TERMS = 130  # in all equations, candidates included
SPARE_TERMS = 12  # low-degree monomials that each equation may gain by shooting
ROUNDS = 5
MAX_NOISE = 0.3  # of a column: beyond it and without shooting, terms mostly average out noise


@dataclass(frozen=True)
class TrendFit:
    """One equation for each output, some of them empty, over a pool of terms."""

    dictionary: Dictionary
    terms: list[Term]
    coefficients: Tensor  # (T, K), zero where a term is not in an equation
    covariances: Sequence[Tensor] = ()  # of each output's non-zero coefficients
    is_shot: bool = False

    @classmethod
    def of(cls, dictionary: Dictionary, equations: Sequence[Sequence[Term]]) -> "TrendFit":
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
    def equations(self) -> list[list[Term]]:
        return [[self.terms[i] for i in rows.nonzero()[:, 0].tolist()] for rows in self.used.T]

    def over(self, candidates: Sequence[Sequence[Term]]) -> "TrendFit":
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
        term, output = free.nonzero().T
        terms = [self.terms[i] for i in term.tolist()]
        plain = [i for i, one in enumerate(terms) if not self.dictionary.is_step(one)]
        starts = [self.used[free].nonzero()[:, 0].tolist(), plain]
        penalties = self.dictionary.penalties(terms, float(moments.count))
        chosen, _ = best_subset(moments, 0, penalties, starts, MAX_TERMS * free.shape[1])
        coefficients, output = torch.zeros_like(self.coefficients), output[chosen]
        coefficients[term[chosen], output], covariance = moments.of_columns(chosen).solve()
        blocks = [covariance[output == k][:, output == k] for k in range(free.shape[1])]
        return replace(self, coefficients=coefficients, covariances=blocks, is_shot=True)

    def candidates(self) -> tuple["TrendFit", Tensor]:
        """The same field in a wider pool, and the coefficients ``(T, K)`` that shooting may use."""
        dictionary, equations = self.dictionary, self.equations
        wider = [
            [*equation, *dictionary.relatives(equation, SPARE_TERMS)] for equation in equations
        ]
        if sum(len(set(equation)) for equation in wider) > MAX_SHOT_TERMS:
            wider = equations
        fit = self.over(wider)
        return fit, _membership(fit.terms, wider).to(fit.used)

    def variance(self, arguments: Tensor) -> Tensor:
        """The variance ``(B, K)`` of the trend, given its terms."""
        values = self.part.basis(arguments)
        pairs = zip(self.used.T, self.covariances, strict=True)
        return torch.stack([((values[:, r] @ c) * values[:, r]).sum(1) for r, c in pairs], 1)


def _membership(terms: list[Term], equations: Sequence[Sequence[Term]]) -> Tensor:
    place = {term: i for i, term in enumerate(terms)}
    member = torch.zeros(len(terms), len(equations), dtype=torch.bool)
    for output, equation in enumerate(equations):
        member[[place[term] for term in equation], output] = True
    return member


def fit_trend(nodes: Nodes, chart: Chart, noise: Tensor, kernels: KernelFit) -> TrendFit | None:
    """The equations that explain ``nodes`` as well as ``kernels`` do, if there are any."""
    if len(noise) > MAX_WIDTH and (noise / nodes.y[nodes.valid].std(0)).nanmedian() > MAX_NOISE:
        return None
    nodes = resmoothed(nodes.thinned(SEARCH_NODES), chart, kernels.part)
    points, narrow = states_of(nodes, chart), len(noise) <= MAX_WIDTH
    dictionary = Dictionary(points[thin(len(points), 2048)])
    form, screen = (
        IntegralForm(some, chart, corner=CORNER) for some in (nodes, nodes.thinned(SCREEN_NODES))
    )
    search = Search(form, screen, dictionary, TOLL if narrow else 0.0)
    rivals = KernelFit.of(kernels.placement, form).ridge.cost
    found = search.equations(rivals + (LENIENCY * form.count if narrow else 0.0))
    if 4 * sum(bool(equation and equation.terms) for equation in found) < len(found):
        return None

    def solved(equations: Sequence[Sequence[Term]]) -> TrendFit:
        fit = TrendFit.of(dictionary, equations)
        return fit.solved(form.moments(fit.part.basis))

    general = solved([equation.terms if equation else [] for equation in found])
    complete = [equation for equation in found if equation]
    if not narrow or len(complete) < len(found):
        return general
    entrants = [general]
    if search.is_shared and max(len(equation.terms) for equation in complete) > SPARE_TERMS / 2:
        pairs = ((search.leanest(k), equation) for k, equation in enumerate(complete))
        lean = [a if a.cost < b.cost + LEAN_LENIENCY * form.count else b for a, b in pairs]
        entrants += [solved([equation.terms for equation in lean])] * (lean != complete)
    entrants = [fit for fit in entrants if fit.used.sum() <= MAX_SHOT_TERMS] or [general]
    sample = nodes.thinned(RACE_NODES)
    return min((shoot(fit, sample, chart, noise) for fit in entrants), key=lambda pair: pair[1])[0]


def shoot(fit: TrendFit, nodes: Nodes, chart: Chart, noise: Tensor) -> tuple[TrendFit, float]:
    """Gauss-Newton steps, each choosing the terms anew, until they stay; and the final cost."""
    fit, free = fit.candidates()
    nodes = Linearised(nodes, chart, fit.part, noise).smoothed()
    for _ in range(ROUNDS):
        flow = Linearised(nodes, chart, fit.part, noise)
        moments = flow.moments(fit.part.basis, free, fit.coefficients)
        if not moments.gram.isfinite().all():
            return fit.over([]), torch.inf
        earlier, fit = fit, fit.shot(moments, free)
        if earlier.is_shot and torch.equal(earlier.used, fit.used):
            break
        change = fit.dictionary.trend(fit.terms, fit.coefficients - earlier.coefficients)
        nodes = flow.smoothed(change)
    count, terms = float(moments.count), [term for equation in fit.equations for term in equation]
    misfit = float(moments.residual(fit.coefficients[free][:, None]).log())
    return fit.over([]), count * misfit + fit.dictionary.penalties(terms, count).sum()
