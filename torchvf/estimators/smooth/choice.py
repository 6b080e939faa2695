"""Choosing among candidates: likelihood proposes, and held-out rollouts have the last word."""

from dataclasses import replace

import torch
from torch import Tensor

from torchvf.estimators.smooth.candidate import Candidate, fit_surface
from torchvf.estimators.smooth.discovery import CORNER, SEARCH_NODES, fit_trend
from torchvf.estimators.smooth.judge import Judge
from torchvf.estimators.smooth.kernels import (
    CLEAR_GAIN,
    KernelFit,
    fit_kernels,
    grown,
    principal_metric,
    states_of,
)
from torchvf.estimators.smooth.polish import polished
from torchvf.estimators.smooth.trend import TrendFit
from torchvf.inference.integral import IntegralForm, resmoothed
from torchvf.inference.preparation import Prepared
from torchvf.inference.statespace import MAX_WIDTH
from torchvf.inference.validation import Validation

FAINT, GENTLE, FIRM, HARD = 0.08, 0.3, 1.0, 3.0  # rates of contraction, over the data's own rate
SURFACE_WIDTH = 0.5  # in spreads: wide enough to follow curvature, too narrow to learn identity
ROUGH_WIDTH = 0.25  # where runs stray from one another, wider kernels keep each one's offset
STIFFNESSES = (30.0, 1e3, 3e4, 1e6)
FLATNESSES = (0.02, 0.06, 0.2, 0.6, 2.0, 6.0)  # times the noise's share of the spread ...
MIN_NOISE = 1e-3  # ... which counts as at least this
MAX_FLATNESS = 0.08  # more damps the motion itself, which wins only where every rollout fails
UNLIKE_UNITS = 4.0  # columns whose scales differ less make the user's units no other metric
PROMISING = 1.7  # a metric whose first fit is this much worse is not pursued


class Contest:
    """The search for the best candidate. All of them are fitted to the training nodes alone."""

    def __init__(self, prepared: Prepared, rollouts: Validation, seed: int) -> None:
        self.prepared, self.seed, self.judge = prepared, seed, Judge(prepared, rollouts)
        self.chart, self.noise = prepared.chart, prepared.noise
        self.points = states_of(prepared.train, self.chart)
        self.is_thin = rollouts.envelope.dimension < len(self.noise)

    def winner(self) -> Candidate:
        judge = self.judge
        kernels = fit_kernels(self.prepared, principal_metric(self.points), self.seed)
        trend = fit_trend(self.prepared.train, self.chart, self.noise, kernels)
        hybrid = self._with_remainder(trend, kernels) if trend else None
        # Among many columns, short equations can fit as well as a few kernels and still be wrong.
        is_decisive = len(self.noise) <= MAX_WIDTH or kernels.underfits(self.noise)
        if hybrid and is_decisive:
            if not judge.holds(hybrid, Candidate(None, (kernels,))):
                hybrid = None
            elif hybrid.is_sparse and not judge.is_rough(hybrid):
                return hybrid

        best = self._best_with(grown(kernels, self.prepared, self.seed), hybrid)
        if judge.is_rough(best) and (own := self._in_own_units(kernels)):
            best = judge.best(best, self._best_with(grown(own, self.prepared, self.seed), None))
        return self._narrowed(best)

    def _narrowed(self, best: Candidate) -> Candidate:
        """A rough fit with a narrower surface, unless rollouts clearly prefer the wide one."""
        if not (best.surface and best.layers and self.judge.is_rough(best)):
            return best
        placement = best.layers[0].placement
        surface = fit_surface(self.prepared.train, self.chart, placement, ROUGH_WIDTH)
        return self.judge.best(replace(best, surface=surface), best)

    def _best_with(self, kernels: KernelFit, hybrid: Candidate | None) -> Candidate:
        """These kernels alone, or on what the trend of ``hybrid`` leaves."""
        judge, plain = self.judge, self._polished(Candidate(None, (kernels,)))
        if hybrid and hybrid.trend and not hybrid.is_sparse:
            hybrid = self._polished(self._with_remainder(hybrid.trend, kernels))
        if not (hybrid and judge.holds(hybrid, plain)):
            return self._tuned(plain, kernels)
        if judge.is_rough(hybrid):
            return judge.best(self._tuned(hybrid, kernels), self._tuned(plain, kernels))
        return hybrid if hybrid.is_sparse else self._tuned(hybrid, kernels)

    def _with_remainder(self, trend: TrendFit, kernels: KernelFit) -> Candidate:
        """The trend, with kernels for the outputs in which it clearly leaves something."""
        has_equation = trend.used.any(0)

        def velocity(arguments: Tensor) -> Tensor:
            return torch.where(has_equation, trend.part(arguments), kernels.part(arguments))

        nodes = self.prepared.train.thinned(SEARCH_NODES)
        if trend.is_shot:
            nodes = Candidate(trend, ()).paths(nodes, self.prepared)
        else:
            nodes = resmoothed(nodes, self.chart, velocity)
        form = IntegralForm(nodes, self.chart, [trend.part], CORNER)
        rest = replace(KernelFit.of(kernels.placement, form), least_gain=3 * CLEAR_GAIN)
        return Candidate(trend, (rest,) if rest.ridge.prior.any() else ())

    def _in_own_units(self, kernels: KernelFit) -> KernelFit | None:
        """As many kernels with distances in the user's units, if those look promising.

        They can be far better where the columns share one unit, as modal amplitudes do.
        """
        scale = self.chart.scale
        is_other = len(scale) == self.points.shape[1] and scale.max() > UNLIKE_UNITS * scale.min()
        if not (is_other and self.is_thin):
            return None
        own = fit_kernels(
            self.prepared, principal_metric(self.points, scale / scale.max()), self.seed
        )
        errors = [self.judge.error(Candidate(None, (fit,))) for fit in (kernels, own)]
        return own if errors[1] < PROMISING * errors[0] else None

    def _polished(self, candidate: Candidate) -> Candidate:
        better = polished(candidate, self.prepared, lambda of: of(self.prepared.train))
        return better if better and self.judge.holds(better, candidate) else candidate

    def _tuned(self, best: Candidate, kernels: KernelFit) -> Candidate:
        """Flatter, more contracting and stiffer, each for as long as rollouts gain."""
        judge = self.judge
        if not (self.is_thin and len(judge.rollouts)):
            return self._stiffened(best)
        surface = fit_surface(self.prepared.train, self.chart, kernels.placement, SURFACE_WIDTH)
        rates = torch.full_like(self.noise, float(self.chart.rate))
        rates[self.chart.angles] = 0

        def pulled(candidate: Candidate, share: float) -> Candidate:
            return replace(candidate, surface=surface, contraction=share * rates)

        def lightly_pulled(candidate: Candidate) -> Candidate:
            # A tie goes to a faint pull, since an instability can be too slow to show.
            return judge.best(pulled(candidate, FAINT), candidate, pulled(candidate, GENTLE))

        if not judge.is_rough(best):
            # Contraction comes first, or flatness would get the credit for damping noisy starts.
            return self._flattened(lightly_pulled(best))
        free = self._flattened(best)
        if not judge.is_rough(free):
            return lightly_pulled(free)
        held = self._stiffened(self._flattened(pulled(best, FIRM)))
        return judge.best(free, held, pulled(held, GENTLE), pulled(held, HARD))

    def _flattened(self, best: Candidate) -> Candidate:
        noise = max(self.judge.noise, MIN_NOISE)
        shares = (share for share in FLATNESSES if share * noise <= MAX_FLATNESS)
        ladder = (best.with_kernels(flatness=share * noise) for share in shares)
        return self.judge.climb(best, ladder) if best.layers else best

    def _stiffened(self, best: Candidate) -> Candidate:
        ladder = (best.with_kernels(stiffness=stiffness) for stiffness in STIFFNESSES)
        return self.judge.climb(best, ladder) if best.layers and self.judge.is_rough(best) else best
