"""Drift and noises that maximise the likelihood of the filter's innovations."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torchvf.estimators.stochastic.drift import Drift
from torchvf.estimators.stochastic.filtering import Filtered, Stochastic
from torchvf.estimators.stochastic.noise import Noise, improved, score
from torchvf.estimators.stochastic.result import Tracks
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.kalman import Gaussian
from torchvf.numerics.regression import Moments

FIRST_ROUNDS, MAX_ROUNDS = 3, 8
SETTLED = 2.0  # a round that gains less in 2 log p is the last
MAX_COEFFICIENTS = 300  # that one search compares; beyond, it stays near the terms in use


@dataclass(frozen=True)
class Fit:
    chart: Chart
    drift: Drift
    noise: Noise

    def filtered(self, nodes: Nodes, rounds: int = 1) -> Filtered:
        y = nodes.y[nodes.valid]
        covariance = y.T.cov(correction=0).view(y.shape[1], -1) + self.noise.deviations.diag() ** 2
        linear = Filtered.through(
            Stochastic(self.chart, prior=Gaussian(y.mean(0), covariance), **self._parts), nodes
        )
        for _ in range(rounds):
            linear = linear.advanced()
        return linear

    @property
    def _parts(self) -> dict:
        noise = self.noise
        return {"drift": self.drift, "noise": noise.deviations, "diffusion": noise.diffusion}

    def sums(self, linear: Filtered, free: Tensor) -> Moments:
        rows = free.any(1)
        basis = self.drift.library.basis(rows)
        return linear.moments(basis, free[rows], self.drift.coefficients[rows])

    def candidates(self) -> Tensor:
        """``(T, K)``: the coefficients of the drift that a search may use."""
        used, terms = self.drift.used, self.drift.library.terms
        if used.numel() <= MAX_COEFFICIENTS:
            return torch.ones_like(used)
        degrees = [len(term) for term in terms] + [99] * (len(used) - len(terms))
        wider = (used | (torch.tensor(degrees).to(used.device) <= d)[:, None] for d in (3, 2, 1))
        return next((free for free in wider if free.sum() <= MAX_COEFFICIENTS), used)

    def step(self, linear: Filtered, search: bool) -> tuple[Self, Filtered, float]:
        """One round: the new fit, its filter, and the gain in ``2 log p``."""
        noise, varied = self.noise, self.noise.used
        free = self.candidates() if search else self.drift.used
        if search:
            noise, varied = noise.widened(self.drift.library.variables)
        slopes = score(linear, noise, varied)
        moments = self.sums(linear, free)
        if not (moments.gram.isfinite().all() and slopes.curvature.isfinite().all()):
            return self, linear, 0.0
        drift = (self.drift.chosen if search else self.drift.solved)(moments, free)
        noise, gain = improved(noise, varied, slopes, search)
        change = (drift.coefficients - self.drift.coefficients)[free]
        fit = replace(self, drift=drift, noise=noise)
        gain += float(change @ moments.gram @ change)
        return fit, linear.with_drift(drift).advanced(**fit._parts), gain

    def settled(self, linear: Filtered, rounds: int = MAX_ROUNDS) -> tuple[Self, Filtered]:
        fit = self
        for _ in range(rounds):
            fit, linear, gain = fit.step(linear, False)
            if gain < SETTLED:
                break
        return fit, linear

    def trained(self, nodes: Nodes) -> Self:
        """The terms are chosen twice, since the best for each part depend on those of the other."""
        fit, linear = self.settled(self.filtered(nodes), FIRST_ROUNDS)
        fit, linear, _ = fit.step(linear, True)
        return fit.settled(linear)[0]

    def completed(self, chunks: Iterator[Nodes]) -> Self:
        """The fit to all data. The noises need no more than the first chunk."""
        fit, linear, _ = self.step(self.filtered(next(chunks), 2), True)
        fit, linear = fit.settled(linear)
        free = fit.candidates()
        sums = [fit.sums(fit.filtered(nodes, 2), free) for nodes in chunks]
        if not (sums := [each for each in sums if each.gram.isfinite().all()]):
            return fit
        return replace(fit, drift=fit.drift.chosen(sum(sums, fit.sums(linear, free)), free))

    def tracks(self, nodes: Nodes) -> Tracks:
        linear = self.filtered(nodes, 2)
        variance = torch.stack(linear.kalman.predicted, 1).diagonal(dim1=2, dim2=3)
        return Tracks(linear.states[0], variance, linear.states[1], linear.smoothed().x)
