"""Fitting the sparse trend: a search in the integral form, settled by shooting where it can be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor

from torchvf.fields.chart import Chart
from torchvf.fields.nodes import Nodes
from torchvf.fields.smooth.dictionary import Dictionary, Term, closure
from torchvf.fields.smooth.integral import IntegralForm, resmoothed
from torchvf.fields.smooth.kernels import KernelFit, states_of
from torchvf.fields.smooth.model import Trend
from torchvf.fields.smooth.shooting import MAX_WIDTH, SLACK, Linearised, on_paths
from torchvf.fields.smooth.sparse import MAX_TERMS, Equation, Search
from torchvf.numerics.regression import Moments
from torchvf.numerics.subsets import best_subset
from torchvf.numerics.windows import thin

SEARCH_NODES = 5000
SCREEN_NODES = 600
RACE_NODES = 2000  # on which rival sets of equations are shot
CORNER = 3.0  # a higher one than for kernels: noise in the states then suggests fewer false terms
TOLL = 0.003  # share of the residual that a term must cut, since noise in the states feigns less
BLIND_TOLL = 0.02  # the same with no field to smooth the states along, nor shooting to follow
SHORT = 6  # terms in an equation that needs no simpler rival
LENIENCY = 0.7  # in log residual: how much worse a simpler equation may look and still be shot
MAX_RACED_TERMS = 130  # in all equations, candidates included
SPARE_TERMS = 12  # low-degree monomials that each equation may gain by shooting
ROUNDS = 5
LOST = 2.0  # a misfit beyond which the first rounds get these slacks
LOOSE_SLACKS = (8.0, 2.0, 0.5)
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

    def shot(self, moments: Moments, free: Tensor, curve_prior: float = 0.0) -> "TrendFit":
        """The best choice of the ``free`` coefficients, from their sums in `Linearised.moments`.

        Given ``curve_prior``, the variance of a step's coefficient, the choice is final, and takes
        in its `closure` and all free steps. A whole curve under a ridge is more accurate than the
        few steps that stand out from the noise.
        """
        term, output = free.nonzero().T
        terms = [self.terms[i] for i in term.tolist()]
        plain = [i for i, one in enumerate(terms) if not self.dictionary.is_step(one)]
        starts = [self.used[free].nonzero()[:, 0].tolist(), plain]
        penalties = self.dictionary.penalties(terms, float(moments.count))
        chosen, _ = best_subset(moments, 0, penalties, starts, MAX_TERMS * free.shape[1])
        is_curve = free.new_tensor(
            [len(one) == 1 and self.dictionary.is_step(one) for one in terms]
        )
        if curve_prior:
            pairs = list(zip(output.tolist(), terms, strict=True))
            implied = {(pairs[i][0], term) for i in chosen for term in closure([terms[i]])}
            chosen = [i for i, pair in enumerate(pairs) if pair in implied]
            chosen = sorted({*chosen, *is_curve.nonzero()[:, 0].tolist()})
        penalty = is_curve[chosen].to(moments.gram) / curve_prior if curve_prior else 0.0
        coefficients, output = torch.zeros_like(self.coefficients), output[chosen]
        coefficients[term[chosen], output], covariance = moments.of_columns(chosen).solve(
            0, penalty
        )
        blocks = [covariance[output == k][:, output == k] for k in range(free.shape[1])]
        return replace(self, coefficients=coefficients, covariances=blocks, is_shot=True)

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
    nodes, is_guided = nodes.thinned(SEARCH_NODES), not kernels.underfits(noise)
    nodes = resmoothed(nodes, chart, kernels.part) if is_guided else nodes
    points, narrow = states_of(nodes, chart), len(noise) <= MAX_WIDTH
    dictionary = Dictionary(points[thin(len(points), 2048)])
    form, screen = (
        IntegralForm(some, chart, corner=CORNER) for some in (nodes, nodes.thinned(SCREEN_NODES))
    )
    search = Search(form, screen, dictionary, TOLL if is_guided or narrow else BLIND_TOLL)

    def solved(equations: Sequence[Equation | None]) -> TrendFit:
        fit = TrendFit.of(
            dictionary, [equation.terms if equation else [] for equation in equations]
        )
        return fit.solved(form.moments(fit.part.basis))

    if not narrow:
        found = search.equations(KernelFit.of(kernels.placement, form).ridge.cost)
        enough = 4 * sum(bool(equation and equation.terms) for equation in found) >= len(found)
        found = [
            equation and equation._replace(terms=closure(equation.terms)) for equation in found
        ]
        return solved(found) if enough else None
    entrants = [solved(equations) for equations in _entrants(search, len(noise))]
    entrants = [fit for fit in entrants if 0 < fit.used.sum() <= MAX_RACED_TERMS]
    results = [shoot(fit, nodes.thinned(RACE_NODES), chart, noise) for fit in entrants]
    best, cost = min(results, key=lambda result: result[1], default=(None, torch.inf))
    return best if cost < torch.inf else None


def _entrants(search: Search, outputs: int) -> list[list[Equation]]:
    """The best equations and, unless those are short polynomials, simpler ones.

    Noise in the states flatters long equations in many arguments, and only shooting sees past it.
    """
    general = [search.best(output) for output in range(outputs)]
    longest = max(len(equation.terms) for equation in general)
    has_steps = any(search.dictionary.is_step(t) for equation in general for t in equation.terms)
    if not search.is_shared or (longest <= SHORT and not has_steps):
        return [general]
    entrants = [general]
    for simple, leniency in (
        (search.leanest, LENIENCY),
        (partial(search.lowest, degree=2), LENIENCY),
        (partial(search.lowest, degree=3), torch.inf),  # stiff systems flatter long ones the most
    ):
        pairs = ((simple(output), equation) for output, equation in enumerate(general))
        entrant = [a if a.cost < b.cost + leniency * search.form.count else b for a, b in pairs]
        if all(_terms(entrant) != _terms(other) for other in entrants):
            entrants.append(entrant)
    return entrants


def _terms(equations: list[Equation]) -> list[set[Term]]:
    return [set(equation.terms) for equation in equations]


def shoot(fit: TrendFit, nodes: Nodes, chart: Chart, noise: Tensor) -> tuple[TrendFit, float]:
    """Gauss-Newton steps, each choosing the terms anew, until they stay; and the final cost.

    Paths held tightly to a poor first field lose the data, so they then start loose.
    """
    fit, free = fit.candidates(MAX_RACED_TERMS)
    flow = Linearised(on_paths(nodes, chart, fit.part, noise), chart, fit.part, noise)
    slacks = [SLACK] * ROUNDS
    if flow.misfit().median() > LOST:
        slacks = [*LOOSE_SLACKS, *slacks[1:]]
        paths = on_paths(nodes.with_states(nodes.y, nodes.v), chart, fit.part, noise, slacks[0])
        flow = Linearised(paths, chart, fit.part, noise, slacks[0])
    for slack, following in pairwise([*slacks, None]):
        moments = flow.moments(fit.part.basis, free, fit.coefficients)
        if not moments.gram.isfinite().all():
            return fit.over([]), torch.inf
        earlier, fit = fit, fit.shot(moments, free)
        is_settled = slack == SLACK and earlier.is_shot and torch.equal(earlier.used, fit.used)
        if is_settled or following is None:
            break
        change = fit.dictionary.trend(fit.terms, fit.coefficients - earlier.coefficients)
        flow = Linearised(flow.smoothed(change), chart, fit.part, noise, following)
    count, terms = float(moments.count), [term for equation in fit.equations for term in equation]
    misfit = float(moments.residual(fit.coefficients[free][:, None]).log())
    return fit.over([]), count * misfit + fit.dictionary.penalties(terms, count).sum()
