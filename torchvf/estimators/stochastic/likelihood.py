"""Drift and noises that maximise the likelihood of the filter's innovations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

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

MAX_ROUNDS = 8
SETTLED = 2.0  # a round that gains less in 2 log p is the last
ROUGHLY = 0.005  # the same for each cell, before a search
SHARES = (1.0, 0.4, 0.15)  # of a step, tried in turn
SETBACK = 0.02  # in −2 log p for each cell: the rounds' fixed point is not quite its minimum
MAX_COEFFICIENTS = 300  # that one search compares; beyond, it stays near the terms in use

Move = Callable[[float], tuple["Fit", Filtered]]  # by a share of a step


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

    def step(self, linear: Filtered, search: bool) -> tuple[Move, float]:
        """A Newton step, with a ``search`` for terms, and its expected gain in ``2 log p``."""
        noise, varied = self.noise, self.noise.used
        free = self.candidates() if search else self.drift.used
        if search:
            noise, varied = noise.widened(self.drift.library.variables)
        score = Score.of(linear, self.drift, free, noise, varied)
        if not score.is_finite:
            return lambda _: (self, linear), 0.0
        moments = score.for_drift(pad(noise.used[varied], (len(noise.sensors), 0), value=True))
        drift = (self.drift.chosen if search else self.drift.solved)(moments, free)
        change = drift.coefficients[free] - score.now
        slope, cells = score.slope + change @ score.shared, float(moments.count) if search else None
        later = noise.stepped(varied, slope, score.curvature, cells)
        moved = later.values(varied) - noise.values(varied)

        def move(share: float) -> tuple[Fit, Filtered]:
            coefficients = self.drift.coefficients.lerp(drift.coefficients, share)
            sensors = noise.sensors.lerp(later.sensors, share)
            roots = noise.roots.lerp(later.roots, share) * later.used
            fit = Fit(
                self.chart,
                replace(drift, coefficients=coefficients),
                replace(later, sensors=sensors, roots=roots),
            )
            return fit, linear.with_drift(fit.drift).advanced(**fit._parts)

        return move, float(change @ moments.gram @ change + moved @ score.curvature @ moved)

    def settled(self, linear: Filtered, search: bool) -> tuple["Fit", Filtered]:
        """Steps until they gain no more. One that loses the data is shortened, or taken back."""
        fit, cells = self, float(linear.counts.sum())
        for turn in range(MAX_ROUNDS):
            move, gain = fit.step(linear, search and not turn)
            most = linear.cost().sum() + SETBACK * cells
            better = next((each for each in map(move, SHARES) if each[1].cost().sum() < most), None)
            fit, linear = better or (fit, linear)
            if not better or gain < max(SETTLED, 0 if search else ROUGHLY * cells):
                break
        return fit, linear

    def trained(self, nodes: Nodes) -> "Fit":
        fit = replace(self, drift=self.drift.with_lines())
        fit, linear = fit.settled(fit.filtered(nodes), False)
        return fit.settled(linear, True)[0]

    def completed(self, chunks: Iterator[Nodes]) -> "Fit":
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
