"""Drift and noises that maximise the likelihood of the filter's innovations."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvf.estimators.stochastic.drift import Drift
from torchvf.estimators.stochastic.filtering import Filtered, Stochastic
from torchvf.estimators.stochastic.noise import Noise
from torchvf.estimators.stochastic.result import Tracks
from torchvf.estimators.stochastic.score import Score
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.kalman import Gaussian
from torchvf.numerics.regression import Moments

FIRST_ROUNDS, MAX_ROUNDS = 3, 8
SETTLED = 2.0  # a round that gains less in 2 log p is the last
SETBACK = 0.1  # in −2 log p for each cell: the rounds' fixed point is not quite its minimum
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

    def sums(self, linear: Filtered, free: Tensor) -> Moments | None:
        """For the drift's ``free`` coefficients; ``None`` where the filter has overflowed."""
        score = Score.of(linear, self.drift, free, self.noise, self.noise.used)
        return score.for_drift(torch.ones_like(score.slope).bool()) if score.is_finite else None

    def candidates(self) -> Tensor:
        """``(T, K)``: the coefficients of the drift that a search may use."""
        used, degrees = self.drift.used, self.drift.library.degrees[:, None]
        wider = (used | (degrees <= top) for top in (torch.inf, 3, 2, 1))
        return next((free for free in wider if free.sum() <= MAX_COEFFICIENTS), used)

    def step(self, linear: Filtered, search: bool) -> tuple[Self, Filtered, float]:
        """One round: the new fit, its filter, and the gain in ``2 log p``."""
        noise, varied = self.noise, self.noise.used
        free = self.candidates() if search else self.drift.used
        if search:
            noise, varied = noise.widened(self.drift.library.variables)
        score = Score.of(linear, self.drift, free, noise, varied)
        if not score.is_finite:
            return self, linear, 0.0
        moments = score.for_drift(pad(noise.used[varied], (len(noise.sensors), 0), value=True))
        drift = (self.drift.chosen if search else self.drift.solved)(moments, free)
        change = drift.coefficients[free] - score.now
        slope, cells = score.slope + change @ score.shared, float(moments.count) if search else None
        fit = replace(self, drift=drift, noise=noise.stepped(varied, slope, score.curvature, cells))
        moved = fit.noise.values(varied) - noise.values(varied)
        gain = float(change @ moments.gram @ change + moved @ score.curvature @ moved)
        return fit, linear.with_drift(drift).advanced(**fit._parts), gain

    def settled(self, linear: Filtered, search: bool) -> tuple[Self, Filtered]:
        """Rounds until they gain no more, the first with a ``search`` for terms.

        A round that loses the data is taken back.
        """
        fit, sound, least = self, (self, linear), torch.inf
        for turn in range(MAX_ROUNDS if search else FIRST_ROUNDS):
            later, ahead, gain = fit.step(linear, search and not turn)
            cost, allowed = float(linear.cost().sum()), SETBACK * float(linear.counts.sum())
            if not cost < least + allowed:
                return sound
            sound, least, fit, linear = (fit, linear), min(cost, least), later, ahead
            if gain < SETTLED:
                break
        return (fit, linear) if linear.cost().sum() < least + allowed else sound

    def trained(self, nodes: Nodes) -> Self:
        fit, linear = self.settled(self.filtered(nodes), False)
        return fit.settled(linear, True)[0]

    def completed(self, chunks: Iterator[Nodes]) -> Self:
        """The fit to all data, with its terms chosen again. The noises use the first chunk."""
        fit, linear = self.settled(self.filtered(next(chunks), 2), True)
        free = fit.candidates()
        sums = [fit.sums(fit.filtered(nodes, 2), free) for nodes in chunks]
        if not any(sums):
            return fit
        total = reduce(add, filter(None, [*sums, fit.sums(linear, free)]))
        return replace(fit, drift=fit.drift.chosen(total, free))

    def tracks(self, nodes: Nodes) -> Tracks:
        linear = self.filtered(nodes, 2)
        variance = torch.stack(linear.kalman.predicted, 1).diagonal(dim1=2, dim2=3)
        return Tracks(linear.states[0], variance, linear.states[1], linear.smoothed().x)
