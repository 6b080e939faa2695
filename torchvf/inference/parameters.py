"""Fitting any parameters of a drift, and the noise levels, by the innovations' likelihood.

Levenberg-Marquardt steps move the parameters and the paths together. From a poor start the
likeliest kicks are large, so the paths keep to the data and the problem is nearly a regression.
As the drift improves the kicks shrink, and the fit turns into multiple shooting.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, isfinite, log
from typing import Self, cast

import torch
from torch import Tensor

from torchvf.inference.collocation import Collocation, Steps
from torchvf.inference.integral import Basis
from torchvf.inference.statespace import Flow, Linearised
from torchvf.model.posterior import normal, square_root
from torchvf.numerics.quadrature import simpson
from torchvf.numerics.regression import Moments

DAMPINGS = 1e-9, 1e-4, 1e-2  # the least, the first, and the most that a later fit inherits
STIFFEST = 1e6  # times its prior's precision: a parameter is damped as if the data said that much
SETTLED = 0.5, 1e-3  # a smaller gain in −2 log p ends a fit: in all, and for each observation
LEVEL_STEPS = -0.95, 1e4  # least and greatest growth of a variance in one step
FAITHFUL = 3.0  # times the loss in −2 log p that a draw would have if the fit were linear
MIN_NOISE = 1e-5  # in working coordinates: the filter loses its digits below it
MEMORY = 4  # a start, or a miss, is taken to matter for one part in this many of a window
STEERING = 4.0  # the extra cost of steering a free run: over twice what steering can gain


@dataclass(frozen=True)
class Parameters:
    """The values ``(P,)`` of a drift's parameters, with independent Gaussian priors.

    The ``spread`` also bounds the steps of a parameter that the data say little of.
    """

    drift: Callable[[Tensor], Basis]  # of the values
    values: Tensor
    centre: Tensor
    spread: Tensor

    def applied(self, model: Collocation) -> Collocation:
        """The model at these values."""
        return replace(model, drift=self.drift(self.values))

    def effects(self, steps: Steps, flow: Flow) -> Tensor:
        """``(W, L - 1, K, P)``: how each parameter moves the end of each step.

        A subclass may know the drift's derivatives; these are central differences.
        """
        nudges = (1e-6 * self.values.abs() + 1e-8 * self.spread).diag()
        slopes = [
            steps.read(self.drift(self.values + nudge))
            - steps.read(self.drift(self.values - nudge))
            for nudge in nudges
        ]
        first, middle, last = torch.stack(slopes, -1) / (2 * nudges.diagonal())
        lengths = steps.lengths[..., None]
        bent = flow.generator @ (first - last) * lengths / 12
        return flow.response @ (simpson(lengths, first, middle, last) + bent)


@dataclass(frozen=True)
class Fit:
    """Parameters, and the model that they make near its paths.

    With ``is_causal`` a parameter's effect is read where the earlier samples alone put the state.
    A smoothed path holds the coming kicks, which would cancel the drift's damping.

    A drift that ``runs_free`` under its inputs pays extra for what the filter still learns late in
    a window. An unstable drift could otherwise follow any data, by amplifying its slack.
    """

    parameters: Parameters
    linear: Linearised
    is_causal: bool = False
    runs_free: bool = False
    damping: float = DAMPINGS[1]

    @property
    def model(self) -> Collocation:
        return cast(Collocation, self.linear.model)

    @cached_property
    def innovations(self) -> Tensor:
        return self.linear.innovations()

    @cached_property
    def count(self) -> int:
        """The readings, less those that place the windows' starts."""
        readings = int(self.model.cells(self.linear.nodes).count_nonzero())
        return max(readings - self.linear.nodes.x[:, 0].numel(), readings // 4, 1)

    @cached_property
    def misfit(self) -> float:
        """The mean squared innovation: one under a true model."""
        return float(self.innovations.square().sum().nan_to_num(inf)) / self.count + 1e-12

    @cached_property
    def deviance(self) -> float:
        """``−2 log p`` up to a constant, with the best common factor on all noise levels."""
        model = self.model
        readings = model.cells(self.linear.nodes).count_nonzero((0, 1))
        volume = (
            self.linear.kalman.volume.sum()
            + 2 * model.noise[model.sensors].log() @ readings.double()
        )
        if self.runs_free:
            whiten = self.linear.kalman.whiten.diagonal(dim1=2, dim2=3)
            volume = volume - 2 * STEERING * whiten[:, whiten.shape[1] // MEMORY :].log().sum()
        total = self.count * log(self.misfit) + float(volume)
        return total if isfinite(total) else inf

    @cached_property
    def redundancy(self) -> float:
        """How many misses in a row say as much as one independent miss."""
        misses = self.innovations.nan_to_num(0, 0, 0)
        lags = misses.shape[1] // MEMORY
        power = torch.fft.rfft(misses, 2 * misses.shape[1], dim=1).abs().square().sum((0, 2))
        alike = torch.fft.irfft(power)[: lags + 1]
        return 1 + 2 * max(
            float((alike[1:] / (alike[0] + 1e-300)).square().sum()) - lags / self.count, 0
        )

    @cached_property
    def steps(self) -> Steps:
        """Where the parameters' effects are read."""
        linear, model = self.linear, self.model
        before = after = linear.nodes.x
        if self.is_causal:
            shifts = linear.kalman.predict(linear.observation[1], linear.forcing)
            before, after = (linear.nodes.x + shift for shift in shifts)
        return Steps.of(model.drift, model.chart, linear.nodes, after[:, :-1], before[:, 1:])

    def effects(self, parameters: Parameters) -> Tensor:
        """`Parameters.effects` on these paths."""
        return parameters.effects(self.steps, self.linear.flow)

    def moments(self, parameters: Parameters, variance: float) -> Moments:
        """The regression for a change in the values, with the prior, at a miss's ``variance``."""
        sums = self.linear.regression(self.effects(parameters), 0 * parameters.values)
        precision = variance / parameters.spread**2
        away = (parameters.centre - parameters.values)[:, None]
        cross, products = precision[:, None] * away, away.T @ (precision[:, None] * away)
        return sums + Moments(precision.diag(), cross, products, 0 * sums.count)

    def by_window(self, effects: Tensor) -> Tensor:
        """``(W, L M, 1 + P)``: the innovations, and how each of the ``effects`` changes them."""
        forcing = torch.cat([self.linear.forcing[..., None], effects], -1)
        return self.linear.kalman.innovations(self.linear.observation[1], forcing).flatten(1, 2)

    def covariance(self, damping: float = 1e-13) -> Tensor:
        """``(P, P)`` of the values. It is wider where the misses are alike from step to step."""
        precision = self._precision
        return torch.linalg.inv_ex(precision + damping * precision.diagonal().diag()).inverse

    @cached_property
    def _precision(self) -> Tensor:
        variance = self.misfit * self.redundancy
        return self.moments(self.parameters, variance).gram / variance

    def moved(self, parameters: Parameters) -> Self:
        """The fit at other parameters, on the paths that this linearisation expects of them."""
        linear, model, x = self.linear, parameters.applied(self.model), self.linear.nodes.x
        steps = Steps.of(model.drift, model.chart, linear.nodes, x[:, :-1], x[:, 1:])
        defect = simpson(steps.lengths, *steps.v) - x.diff(dim=1)
        forcing = (linear.flow.response @ defect[..., None])[..., 0]
        shift = linear.kalman.smooth(model.observe(linear.nodes)[1], forcing)
        nodes = model.moved(linear.flow.nodes, shift)
        return replace(self, parameters=parameters, linear=Linearised(model, nodes))

    def with_noise(self, **levels: Tensor) -> Self:
        """The fit with other ``noise`` or ``kicks``."""
        return replace(self, linear=self.linear.with_noise(replace(self.model, **levels)))  # type: ignore[arg-type]


def improve(fit: Fit, rounds: int) -> Fit:
    """At most ``rounds`` damped steps on the parameters and paths, at fixed noise levels."""
    redundancy, moments, refusals = fit.redundancy, None, 0
    settled = SETTLED[0] + SETTLED[1] * fit.count / redundancy

    def cost(fit: Fit) -> float:
        away = (fit.parameters.values - fit.parameters.centre) / fit.parameters.spread
        return fit.deviance / redundancy + float(away.square().sum())

    damping = min(fit.damping, DAMPINGS[2])
    for _ in range(rounds):
        now, variance = fit.parameters, fit.misfit * redundancy
        moments = moments or fit.moments(now, variance)
        change = moments.ridge(
            damping * (moments.gram.diagonal() + STIFFEST * variance / now.spread**2)
        )
        if not change.isfinite().all():
            break
        expected = float(moments.energy - moments.residual(change)) / variance
        trial = fit.moved(replace(now, values=now.values + change[:, 0]))
        if expected > settled and not cost(fit) - cost(trial) > expected / 10:
            trial = trial.moved(trial.parameters)  # its paths may only be lagging
        if (gain := cost(fit) - cost(trial)) > 0:
            damping = max(damping / (10 if gain > expected / 2 else 1), DAMPINGS[0])
            fit, moments, refusals = trial, None, 0
        else:
            refusals += 1
            damping = max(damping, DAMPINGS[1] / 100) * 10**refusals
            if refusals == 2:  # unsettled paths can flatter the present parameters
                fit, moments = fit.moved(now), None
        if max(expected, gain) < settled:
            break
    return replace(fit, damping=damping)


def faithful_damping(fit: Fit) -> float:
    """The least damping of the covariance with which its draws explain the data as draws should.

    The likely values may lie along a curved valley, which a Gaussian leaves on a tangent.
    """
    now = fit.parameters
    noise = normal((len(now.values),), torch.Generator().manual_seed(0), now.values)
    allowed = fit.deviance + FAITHFUL * fit.redundancy * (float(noise.square().sum()) + 3)
    for damping in (1e-13, *(10.0**power for power in range(-7, 0))):
        error = square_root(fit.covariance(damping)) @ noise
        draws = (fit.moved(replace(now, values=now.values + sign * error)) for sign in (1, -1))
        if all(draw.moved(draw.parameters).deviance < allowed for draw in draws):
            return damping
    return 1.0


def level(fit: Fit, kicked: Sequence[Tensor], rounds: int = 3) -> Fit:
    """Scoring steps on each sensor's noise, and on the kicks in each group of columns."""
    width, like = len(fit.model.noise), fit.model.noise
    axes = torch.eye(2 * width).to(like)  # the noises, and then the kicks
    groups = torch.stack([*axes[fit.model.sensors], *(axes[width + at].sum(0) for at in kicked)])
    for _ in range(rounds):
        if not isfinite(fit.deviance):
            break
        fit = _scaled(fit, like.new_tensor(fit.misfit))
        if len(groups) == 1:
            break
        change = _scoring_step(fit, groups) @ groups
        trials = (_scaled(fit, 1 + share * change) for share in (1, 0.3))
        earlier, fit = fit, next((each for each in trials if each.deviance < fit.deviance), fit)
        if earlier.deviance - fit.deviance < SETTLED[0] + SETTLED[1] * fit.count:
            break
    return fit


def _scaled(fit: Fit, factors: Tensor) -> Fit:
    """With ``factors`` on the variances of the noises and the kicks."""
    model = fit.model
    noise, kicks = (torch.cat([model.noise, model.kicks]) * factors.sqrt()).chunk(2)
    read = noise[model.sensors].clamp(min=MIN_NOISE)
    noise = read.mean().repeat(len(noise)).index_put((model.sensors,), read)
    return fit.with_noise(noise=noise, kicks=kicks)


def _scoring_step(fit: Fit, groups: Tensor) -> Tensor:
    """The share by which each group's variance should grow. In logarithms, zero would be a trap."""

    def parts(fit: Fit) -> Tensor:
        whiten = fit.linear.kalman.whiten.diagonal(dim1=2, dim2=3)
        sharpness = (whiten / fit.model.noise[fit.model.sensors]).log()
        return torch.stack([fit.innovations, sharpness * fit.linear.observation[0].any(3)]).flatten(
            1
        )

    now = parts(fit)
    slopes = [parts(_scaled(fit, 1 + 1e-3 * group)) - now for group in groups]
    misses, sharper = torch.stack(slopes, -1) / 1e-3
    means = misses - now[0, :, None] * sharper
    information, slope = means.T @ means + 2 * sharper.T @ sharper, sharper.sum(0) - now[0] @ misses
    penalty, bound = 1e-3 * information.diagonal() + 1e-14, torch.zeros_like(slope)
    for _ in range(3):  # a level that would turn negative is held at its bound
        pinned = 1e6 * penalty * (bound != 0)
        change = torch.linalg.solve_ex(
            information + (penalty + pinned).diag(), slope + pinned * bound
        ).result
        bound = bound.where(change > LEVEL_STEPS[0], LEVEL_STEPS[0])
    return change.nan_to_num().clamp(*LEVEL_STEPS)


def calibrate(fit: Fit, kicked: Sequence[Tensor], rounds: int = 6, steps: int = 5) -> Fit:
    """`level` and `improve` in turn, until the likelihood settles."""
    fit = level(fit, kicked)
    for _ in range(rounds):
        earlier, fit = fit, level(improve(fit, steps), kicked)
        if not earlier.deviance - fit.deviance > 10 * (SETTLED[0] + SETTLED[1] * fit.count):
            break
    return fit
