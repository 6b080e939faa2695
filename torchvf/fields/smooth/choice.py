"""Choosing among candidates: likelihood proposes, and held-out rollouts have the last word."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from torchvf.fields.preparation import Prepared
from torchvf.fields.smooth.candidate import Candidate, fit_surface
from torchvf.fields.smooth.integral import IntegralForm, resmoothed
from torchvf.fields.smooth.kernels import (
    CLEAR_GAIN,
    KernelFit,
    fit_kernels,
    grown,
    principal_metric,
    states_of,
)
from torchvf.fields.smooth.shooting import MAX_WIDTH, Linearised
from torchvf.fields.smooth.trend import CORNER, SEARCH_NODES, TrendFit, fit_trend
from torchvf.fields.tuning import Rehearsal

GENTLE, FIRM, HARD = 0.3, 1.0, 3.0  # rates of contraction, over the data's own rate
STIFFNESSES = (30.0, 1e3, 3e4, 1e6)
FLATNESSES = (0.02, 0.06, 0.2, 0.6, 2.0, 6.0)  # times the noise's share of the spread
JUDGING_NODES = 1500
ROUGH = 3.0  # rollouts with this many times the noise's squared error earn a wider search
FINE = 0.01  # ... unless they are within this share of the spread
ROUGH_SLACK = 1.05  # their errors are erratic, so a climb goes on past a rung this much worse
UNLIKE_UNITS = 4.0  # columns whose scales differ less make the user's units no other metric


class Contest:
    """The search for the best candidate. All of them are fitted to the training nodes alone."""

    def __init__(self, prepared: Prepared, rehearsal: Rehearsal, seed: int) -> None:
        self.prepared, self.rehearsal, self.seed = prepared, rehearsal, seed
        self.chart, self.noise = prepared.chart, prepared.noise
        self.points = states_of(prepared.train, self.chart)

    def winner(self) -> Candidate:
        kernels = fit_kernels(self.prepared, principal_metric(self.points), self.seed)
        trend = fit_trend(self.prepared.train, self.chart, self.noise, kernels)
        hybrid = trend and self._with_remainder(trend, kernels)
        if hybrid and not self._holds_against(hybrid, Candidate(None, (kernels,))):
            hybrid = None
        if hybrid and hybrid.is_sparse and not self._is_rough(hybrid):
            return hybrid

        kernels = grown(kernels, self.prepared, self.seed)
        finalists = [Candidate(None, (kernels,))]
        if trend and hybrid:
            hybrid = self._with_remainder(trend, kernels) if hybrid.layers else hybrid
            if self._holds_against(hybrid, finalists[0]):
                finalists = [hybrid, *finalists[: self._is_rough(hybrid)]]
        best = self._best([self._tuned(candidate, kernels) for candidate in finalists])
        if self._is_rough(best) and (metric := self._metric_of_units()) is not None:
            kernels = grown(fit_kernels(self.prepared, metric, self.seed), self.prepared, self.seed)
            best = self._best([best, self._tuned(Candidate(None, (kernels,)), kernels)])
        return best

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
        rest = replace(KernelFit.of(kernels.placement, form), least_gain=2 * CLEAR_GAIN)
        return Candidate(trend, (rest,) if rest.ridge.prior.any() else ())

    def _holds_against(self, hybrid: Candidate, plain: Candidate) -> bool:
        """Whether held-out nodes do not clearly prefer the plain kernels.

        Their increments would: kernels read many columns, and so average the noise in the states.
        """
        held = self.prepared.held.thinned(JUDGING_NODES)
        if len(self.noise) > MAX_WIDTH or not len(held):
            return self._best([hybrid, plain]) is hybrid

        def cost(candidate: Candidate) -> float:
            nodes = candidate.paths(held, self.prepared)
            misfit = Linearised(nodes, self.chart, candidate.velocity, self.noise).misfit()
            return held.count * len(self.noise) * float(misfit.sum().log())

        return cost(hybrid) < cost(plain) + CLEAR_GAIN

    def _tuned(self, best: Candidate, kernels: KernelFit) -> Candidate:
        """Flatter, more contracting and stiffer, each for as long as rollouts gain."""
        if not len(self.rehearsal):
            return best
        if self.rehearsal.envelope.dimension >= len(self.noise):
            return self._stiffened(best)
        surface = fit_surface(self.prepared.train, self.chart, kernels.placement)
        rates = torch.full_like(self.noise, self.chart.rate).index_fill(0, self.chart.angles, 0)

        def pulled(candidate: Candidate, share: float) -> Candidate:
            return replace(candidate, surface=surface, contraction=share * rates)

        if not self._is_rough(best):
            # Contraction comes first, or flatness would get the credit for damping noisy starts.
            return self._flattened(self._best([best, pulled(best, GENTLE)]))
        free = self._flattened(best)
        if not self._is_rough(free):
            return self._best([free, pulled(free, GENTLE)])
        held = self._stiffened(self._flattened(pulled(best, FIRM)))
        return self._best([free, held, pulled(held, GENTLE), pulled(held, HARD)])

    def _flattened(self, best: Candidate) -> Candidate:
        noise = max(float(self.rehearsal.noise / self.rehearsal.variance) ** 0.5, 1e-3)
        ladder = (best.with_kernels(flatness=share * noise) for share in FLATNESSES)
        return self._climb(best, ladder) if best.layers else best

    def _stiffened(self, best: Candidate) -> Candidate:
        ladder = (best.with_kernels(stiffness=stiffness) for stiffness in STIFFNESSES)
        return self._climb(best, ladder) if best.layers and self._is_rough(best) else best

    def _climb(self, best: Candidate, ladder: Iterable[Candidate]) -> Candidate:
        """The best rung. The climb ends at one that is no better than the one below it."""
        errors, below = self.rehearsal.errors, best
        slack = ROUGH_SLACK if self._is_rough(best) else 1
        for rung in ladder:
            best = self._best([best, rung])
            if errors(rung.model).sqrt().mean() >= slack * errors(below.model).sqrt().mean():
                break
            below = rung
        return best

    def _best(self, candidates: list[Candidate]) -> Candidate:
        return candidates[self.rehearsal.choose([candidate.model for candidate in candidates])]

    def _is_rough(self, candidate: Candidate) -> bool:
        if not len(self.rehearsal):
            return False
        error = self.rehearsal.errors(candidate.model).sqrt().mean() ** 2
        return bool(error > ROUGH * self.rehearsal.noise / self.rehearsal.variance + FINE**2)

    def _metric_of_units(self) -> Tensor | None:
        """The user's own units as a metric. They matter where columns share one, as modes do."""
        scale = self.chart.scale
        if len(scale) != self.points.shape[1] or scale.max() < UNLIKE_UNITS * scale.min():
            return None
        return principal_metric(self.points, scale / scale.max())
