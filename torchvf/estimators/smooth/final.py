"""Fitting the chosen candidate to all the data, which stream through in chunks."""

from dataclasses import replace
from functools import partial

from torchvf.estimators.smooth.candidate import Candidate
from torchvf.estimators.smooth.kernels import (
    CLEAR_GAIN,
    MAX_CENTRES,
    KernelFit,
    Placement,
    states_of,
)
from torchvf.estimators.smooth.polish import affordable_terms, polished
from torchvf.estimators.smooth.trend import TrendFit
from torchvf.inference.integral import IntegralForm, Sums
from torchvf.inference.preparation import Prepared
from torchvf.model.nodes import Nodes
from torchvf.numerics.regression import Moments

MAX_LAYERS = 8
LAYER_BUDGET = 1e12  # nodes times squared centres, in all layers: about a minute on two cores
NODES_PER_CENTRE = 12  # with fewer, further centres would only follow the noise
CURVE_SIZE = 30.0  # of a step's coefficient under the prior, over the data's rate
WORST_SHARE = 3  # a further layer sits on the worst third of the windows


def refit(trial: Candidate, prepared: Prepared, sums: Sums, seed: int) -> Candidate:
    """The candidate with the same settings, and with further layers where the data support them."""
    trend = trial.trend and _trend(trial.trend, trial, prepared, sums)
    final = replace(trial, trend=trend, layers=())
    if not trial.layers:
        return final

    def remainder(placement: Placement, nodes: Nodes) -> Moments:
        nodes = trial.paths(nodes, prepared) if trend else nodes
        return placement.moments(IntegralForm(nodes, prepared.chart, final.parts))

    first = trial.layers[0]
    moments = sums(partial(remainder, first.placement))
    final = replace(final, layers=(replace(first, moments=moments, correction=None),))
    if first.correction is not None:
        final = polished(final, prepared, sums) or final
    for _ in range(_room(final, prepared)):
        placement = _where_worst(final, prepared, seed)
        layer = KernelFit(placement, sums(partial(remainder, placement)), least_gain=CLEAR_GAIN)
        if not layer.ridge.prior.any():
            break
        final = replace(final, layers=(*final.layers, layer))
    return final


def _trend(trend: TrendFit, trial: Candidate, prepared: Prepared, sums: Sums) -> TrendFit:
    if trial.layers:
        return trend  # the kernels take up what its coefficients miss
    wide, free = trend.candidates(affordable_terms(prepared))

    def innovations(nodes: Nodes) -> Moments:
        flow = trial.linearised(nodes, prepared)
        return flow.moments(wide.part.basis, free, wide.coefficients)

    return wide.completed(sums(innovations), free, (CURVE_SIZE * float(prepared.chart.rate)) ** 2)


def _room(candidate: Candidate, prepared: Prepared) -> int:
    """How many further layers to try: none unless the data have outgrown the first."""
    first = candidate.layers[0]
    nodes, size = float(first.moments.count), len(first.placement.centres)
    is_outgrown = size > MAX_CENTRES / 2 or nodes > 2 * prepared.nodes.count
    if candidate.is_damped or not (is_outgrown and first.is_cramped(prepared.noise)):
        return 0
    return int(min(MAX_LAYERS, LAYER_BUDGET / nodes / size**2, nodes / NODES_PER_CENTRE / size)) - 1


def _where_worst(candidate: Candidate, prepared: Prepared, seed: int) -> Placement:
    """Narrower kernels on the windows that the layers so far explain least."""
    nodes, first = prepared.nodes, candidate.layers[0].placement
    residuals = IntegralForm(nodes, prepared.chart, candidate.parts).targets
    squares = (residuals / residuals.std(0).clamp(min=1e-300)).square().view(len(nodes), -1)
    worst = nodes[squares.sum(1).topk(-(-len(nodes) // WORST_SHARE)).indices]
    points = states_of(worst, prepared.chart)
    narrower = replace(first, width=first.width / 2)
    return narrower.among(points, len(first.centres), seed + len(candidate.layers))
