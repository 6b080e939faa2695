"""Finding the sparse trend: a search in the integral form, settled by shooting where it can be."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchvf.estimators.smooth.dictionary import Dictionary, Product
from torchvf.estimators.smooth.kernels import KernelFit, states_of
from torchvf.estimators.smooth.sparse import MAX_ARGUMENTS, Search
from torchvf.estimators.smooth.trend import TrendFit
from torchvf.inference.integral import IntegralForm, resmoothed
from torchvf.inference.statespace import SLACK, Linearised, StateSpace, gauss_newton
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.windows import thin

MIN_NODES = 20
SEARCH_NODES = 5000
KNOT_POINTS = 2048
RACE_NODES = 2000  # on which rival sets of equations are shot
CORNER = 3.0  # a higher one than for kernels: noise in the states then suggests fewer false terms
TOLL = 0.003  # share of the residual that a term must cut, since noise in the states feigns less
SHORT = 6  # terms in an equation that needs no simpler rival
MAX_RACED_TERMS = 130  # in all equations, candidates included
ROUNDS = 5
HOPELESS = 200.0  # an entrant whose cost is this far behind after two rounds drops out
LOST = 2.0  # a misfit beyond which the first rounds get these slacks
LOOSE_SLACKS = (8.0, 2.0, 0.5)


def fit_trend(nodes: Nodes, chart: Chart, noise: Tensor, kernels: KernelFit) -> TrendFit | None:
    """The equations that explain ``nodes`` as well as ``kernels`` do, if there are any."""
    if nodes.count < MIN_NODES or nodes[:0].arguments(chart).shape[2] > MAX_ARGUMENTS:
        return None
    nodes, is_guided = nodes.thinned(SEARCH_NODES), not kernels.underfits(noise)
    nodes = resmoothed(nodes, chart, kernels.part) if is_guided else nodes
    points = states_of(nodes, chart)
    dictionary = Dictionary(points[thin(len(points), KNOT_POINTS)])
    form = IntegralForm(nodes, chart, corner=CORNER)
    search = Search(form, dictionary, TOLL)

    def solved(equations: Sequence[Sequence[Product]]) -> TrendFit:
        fit = TrendFit.of(dictionary, equations)
        return fit.solved(form.moments(fit.part.basis))

    entrants = [solved(equations) for equations in _entrants(search, len(noise))]
    entrants = [fit for fit in entrants if 0 < fit.used.sum() <= MAX_RACED_TERMS]
    best, least, sample = None, torch.inf, nodes.thinned(RACE_NODES)
    for entrant in sorted(entrants, key=lambda fit: int(fit.used.sum())):
        fit, cost = shoot(entrant, sample, chart, noise, least)
        best, least = (fit, cost) if cost < least else (best, least)
    return best


def _entrants(search: Search, outputs: int) -> list[list[list[Product]]]:
    """The best equations and, unless those are short polynomials, the best in two arguments.

    Noise in the states flatters long equations in many arguments, and only shooting sees past it.
    """
    general = [search.best(output).terms for output in range(outputs)]
    has_steps = any(search.dictionary.is_step(term) for terms in general for term in terms)
    if max(map(len, general)) <= SHORT and not has_steps:
        return [general]
    lean = [search.leanest(output).terms for output in range(outputs)]
    return [general] if lean == general else [general, lean]


def shoot(
    fit: TrendFit, nodes: Nodes, chart: Chart, noise: Tensor, to_beat: float
) -> tuple[TrendFit, float]:
    """Gauss-Newton steps, each choosing the terms anew, until they stay; and the final cost.

    Paths held tightly to a poor first field lose the data, so they then start loose.
    """
    fit, free = fit.candidates(MAX_RACED_TERMS)
    model, slacks, cost = StateSpace(chart, fit.part, noise), [], torch.inf
    linear = Linearised(model, model.on_paths(nodes))
    if linear.misfit().median() > LOST:
        slacks = list(LOOSE_SLACKS)
        model = replace(model, slack=slacks.pop(0))
        linear = Linearised(model, model.on_paths(nodes.with_states(nodes.y, nodes.v)))

    def update(linear: Linearised) -> Linearised | None:
        nonlocal fit, cost
        moments = linear.moments(fit.part.basis, free, fit.coefficients)
        if not moments.gram.isfinite().all():
            cost = torch.inf
            return None
        earlier, fit = fit, fit.shot(moments, free)
        cost = fit.cost(moments, free)
        is_over = torch.equal(earlier.used, fit.used) or cost > to_beat + HOPELESS
        if is_over and earlier.is_shot and linear.model.slack == SLACK:
            return None
        return linear.with_drift(fit.part, slack=slacks.pop(0) if slacks else SLACK)

    gauss_newton(linear, update, ROUNDS + len(slacks))
    return fit.over([]), cost
