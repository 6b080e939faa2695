"""Choosing the field's form. All candidates are fitted to the training nodes alone."""

from dataclasses import replace

from torchvf.estimators.smooth.candidate import Candidate
from torchvf.estimators.smooth.discovery import CORNER, SEARCH_NODES, fit_trend
from torchvf.estimators.smooth.kernels import (
    CLEAR_GAIN,
    KernelFit,
    fit_kernels,
    grown,
    principal_metric,
    states_of,
)
from torchvf.estimators.smooth.polish import polished
from torchvf.estimators.smooth.scores import Scores
from torchvf.estimators.smooth.stability import stabilised
from torchvf.estimators.smooth.trend import TrendFit
from torchvf.inference.integral import IntegralForm
from torchvf.inference.preparation import Prepared
from torchvf.inference.validation import Validation

UNLIKE_UNITS = 4.0  # columns whose scales differ less make the user's units no other metric


def choose(prepared: Prepared, rollouts: Validation, seed: int) -> Candidate:
    """A trend, with kernels on what it leaves, unless kernels alone are clearly better."""
    chart, noise, scores = prepared.chart, prepared.noise, Scores(prepared, rollouts)
    kernels = fit_kernels(prepared, principal_metric(states_of(prepared.train, chart)), seed)
    trend = fit_trend(prepared.train, chart, noise, kernels)
    hybrid = trend and _with_remainder(trend, kernels, prepared)
    if hybrid:
        if scores.better_form(Candidate(None, (kernels,)), hybrid):
            hybrid = None
        elif hybrid.is_sparse and not scores.is_rough(hybrid):
            return hybrid

    if rollouts.is_thin:
        kernels = _in_better_metric(kernels, scores, seed)
    kernels = grown(kernels, prepared, seed)
    plain = _polished(Candidate(None, (kernels,)), scores)
    if hybrid and hybrid.trend and not hybrid.is_sparse:
        hybrid = _polished(_with_remainder(hybrid.trend, kernels, prepared), scores)
    if not hybrid or scores.better_form(plain, hybrid):
        return stabilised(plain, kernels.placement, scores)
    if not scores.is_rough(hybrid):
        return hybrid if hybrid.is_sparse else stabilised(hybrid, kernels.placement, scores)
    hybrid, plain = (stabilised(each, kernels.placement, scores) for each in (hybrid, plain))
    return plain if scores.steadier(plain, hybrid) else hybrid


def _with_remainder(trend: TrendFit, kernels: KernelFit, prepared: Prepared) -> Candidate:
    """The trend, with kernels for the outputs in which it clearly leaves something."""
    nodes = Candidate(trend, ()).paths(prepared.train.thinned(SEARCH_NODES), prepared)
    form = IntegralForm(nodes, prepared.chart, [trend.part], CORNER)
    rest = replace(KernelFit.of(kernels.placement, form), least_gain=3 * CLEAR_GAIN)
    return Candidate(trend, (rest,) if rest.ridge.prior.any() else ())


def _in_better_metric(kernels: KernelFit, scores: Scores, seed: int) -> KernelFit:
    """Kernels with distances in the user's units, where those predict increments clearly better.

    They can be far better where the columns share one unit, as modal amplitudes do.
    """
    prepared = scores.prepared
    scale, points = prepared.chart.scale, states_of(prepared.train, prepared.chart)
    is_other = len(scale) == points.shape[1] and scale.max() > UNLIKE_UNITS * scale.min()
    if not (is_other and len(prepared.held)):
        return kernels
    noise = prepared.chart.noise  # where that is unlike too, as in counts, only a rough fit tries
    if noise.max() > UNLIKE_UNITS * noise.min() and not scores.is_rough(
        Candidate(None, (kernels,))
    ):
        return kernels
    own = fit_kernels(prepared, principal_metric(points, scale / scale.max()), seed)
    check = IntegralForm(prepared.held, prepared.chart)
    return own if check.prefers([own.part], [kernels.part]) else kernels


def _polished(candidate: Candidate, scores: Scores) -> Candidate:
    better = polished(candidate, scores.prepared, lambda of: of(scores.prepared.train))
    return better if better and not scores.more_likely(candidate, better) else candidate
