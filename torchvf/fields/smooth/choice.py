"""Choosing among candidates: likelihood proposes, and held-out rollouts have the last word."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from torchvf.fields.preparation import Prepared
from torchvf.fields.smooth.candidate import Candidate, fit_surface
from torchvf.fields.smooth.integral import IntegralForm, resmoothed
from torchvf.fields.smooth.kernels import (
    CLEAR_GAIN,
    KernelFit,
    fit_kernels,
    principal_metric,
    states_of,
)
from torchvf.fields.smooth.shooting import MAX_WIDTH, Linearised
from torchvf.fields.smooth.trend import SEARCH_NODES, TrendFit, fit_trend
from torchvf.fields.tuning import Rehearsal

CONTRACTIONS = (0.3, 1.0, 3.0)  # times the data's rate
STIFFER = 30.0
FLATTER = 3.0
FIRST_FLATNESS = 0.02  # times the share of the spread that a node's noise has
ROUGH = 3.0  # rollouts with this many times the noise's squared error earn a wider search
UNLIKE_UNITS = 4.0  # columns whose scales differ less make the user's units no other metric


def choose(prepared: Prepared, rehearsal: Rehearsal, seed: int) -> Candidate:
    """The best candidate, fitted to the training nodes alone."""
    points = states_of(prepared.train, prepared.chart)
    kernels = fit_kernels(prepared, principal_metric(points), seed)
    best = plain = Candidate(None, (kernels,))
    if trend := fit_trend(prepared.train, prepared.chart, prepared.noise, kernels):
        hybrid = _with_remainder(trend, kernels, prepared)
        best = (
            hybrid if _misfit(hybrid, prepared) < _misfit(plain, prepared) + CLEAR_GAIN else plain
        )
    if not len(rehearsal):
        return best
    if not best.layers and not _is_rough(best, rehearsal):
        return best

    rivals = [best] if best is plain or not _is_rough(best, rehearsal) else [best, plain]
    finalists = [_tuned(rival, kernels, prepared, rehearsal) for rival in rivals]
    scale = prepared.chart.scale
    if (
        _is_rough(_winner(finalists, rehearsal), rehearsal)
        and len(scale) == points.shape[1]
        and scale.max() > UNLIKE_UNITS * scale.min()
    ):
        own = fit_kernels(prepared, principal_metric(points, scale / scale.max()), seed)
        finalists.append(_tuned(Candidate(None, (own,)), own, prepared, rehearsal))
    return _winner(finalists, rehearsal)


def _with_remainder(trend: TrendFit, kernels: KernelFit, prepared: Prepared) -> Candidate:
    """The trend, with kernels for the outputs in which it clearly leaves something."""
    nodes, chart = prepared.train, prepared.chart
    if trend.is_shot:
        nodes = on_paths(nodes.thinned(SEARCH_NODES), Candidate(trend, ()), prepared)
    else:
        nodes = resmoothed(nodes, chart, kernels.part)
    form = IntegralForm(nodes, chart, [trend.part])
    rest = replace(KernelFit.of(kernels.placement, [form]), least_gain=CLEAR_GAIN)
    return Candidate(trend, (rest,) if rest.ridge.prior.any() else ())


def on_paths(nodes, candidate: Candidate, prepared: Prepared):
    """The nodes with their states on the candidate's most likely paths."""
    return Linearised(nodes, prepared.chart, candidate.velocity, prepared.noise).smoothed()


def _misfit(candidate: Candidate, prepared: Prepared) -> float:
    """Minus twice the log likelihood of the held-out nodes, up to a constant."""
    held = prepared.held.thinned(SEARCH_NODES // 2)
    if not len(held):
        return 0.0
    if len(prepared.noise) > MAX_WIDTH:
        return IntegralForm(held, prepared.chart).cost(candidate.parts)
    flow = Linearised(
        on_paths(held, candidate, prepared), prepared.chart, candidate.velocity, prepared.noise
    )
    return held.count * len(prepared.noise) * float(flow.misfit().sum().log())


def _is_rough(candidate: Candidate, rehearsal: Rehearsal) -> bool:
    return bool(
        rehearsal.errors(candidate.model).mean() > ROUGH * rehearsal.noise / rehearsal.variance
    )


def _winner(candidates: list[Candidate], rehearsal: Rehearsal) -> Candidate:
    return candidates[rehearsal.choose([candidate.model for candidate in candidates])]


def _tuned(
    best: Candidate, kernels: KernelFit, prepared: Prepared, rehearsal: Rehearsal
) -> Candidate:
    """Ever flatter, more contracting and stiffer, each for as long as rollouts gain."""
    patience = 2 if _is_rough(best, rehearsal) else 1

    def climb(best: Candidate, ladder: Iterable[Candidate]) -> Candidate:
        misses = 0
        for rung in ladder:
            better = rehearsal.beats(rung.model, best.model)
            best, misses = (rung, 0) if better else (best, misses + 1)
            if misses == patience:
                break
        return best

    is_thin = rehearsal.envelope.dimension < len(prepared.noise)
    if best.layers and is_thin:
        first = FIRST_FLATNESS * max(float(rehearsal.noise / rehearsal.variance) ** 0.5, 1e-3)
        best = climb(best, (best.with_kernels(flatness=first * FLATTER**i) for i in range(7)))
    if is_thin:
        surface = fit_surface(prepared.train, prepared.chart, kernels.placement)
        rates = prepared.chart.rate * torch.ones_like(prepared.noise).index_fill(
            0, prepared.chart.angles, 0
        )
        best = climb(
            best, (replace(best, surface=surface, contraction=c * rates) for c in CONTRACTIONS)
        )
    if best.layers and patience > 1:
        best = climb(best, (best.with_kernels(stiffness=STIFFER**i) for i in range(1, 6)))
    return best
