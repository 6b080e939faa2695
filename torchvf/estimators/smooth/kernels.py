"""Kernel ridge regression in the integral form, on k-means centres."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchvf.inference.integral import Basis, IntegralForm
from torchvf.inference.preparation import Prepared
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.model.posterior import RidgePosterior
from torchvf.model.terms import Kernels
from torchvf.numerics.coordinates import leading_axes, principal_axes
from torchvf.numerics.neighbors import kmeans
from torchvf.numerics.regression import Moments, Ridge
from torchvf.numerics.windows import thin

METRIC_LOSS = 1e-5  # share of the states' variance that the metric may leave out
JITTER = 1e-6  # times the noise's variance: keeps coefficients small enough for float32
MIN_JITTER = 1e-12  # rounding
FIRST_CENTRES = 150
MAX_CENTRES = 1200  # in one dense solve
NODES_PER_CENTRE = 10  # that a width is chosen on
FIRST_WIDTH, WIDEST, NARROWEST = 3.0, 12.0, 0.15  # in spreads of the data
CROWDED = 0.6  # more centres are tried once this share of them is in effective use
UNDERFIT = 4.0  # ... or once the residuals have this many times the variance of the noise
SLOPE_DIRECTIONS = 4  # at each centre
MINOR_MODE = 0.01  # of an even share of the posterior variance: less is not worth saving
CLEAR_GAIN = 12.0  # in twice the log likelihood


@dataclass(frozen=True)
class Placement:
    """Where kernels sit and how wide they are."""

    metric: Tensor  # (F + U, r), to coordinates of unit spread
    centres: Tensor  # (M, r)
    width: float
    jitter: float  # of the strongest mode of the centres' kernel matrix: weaker ones are damped

    def among(self, points: Tensor, count: int, seed: int) -> "Placement":
        """The same kernels on k-means centres of some arguments."""
        return replace(
            self, centres=kmeans(points @ self.metric, min(count, len(points)), seed, 2)[0]
        )

    def kernels(self, coefficients: Tensor) -> Kernels:
        metric, centres = self.metric / self.width, self.centres.T / self.width
        return Kernels(metric=metric, centres=centres, coefficients=coefficients)

    def moments(self, form: IntegralForm) -> Moments:
        return form.moments(self.basis, self.mix)

    @cached_property
    def basis(self) -> Basis:
        return self.kernels(self.metric[:0]).basis

    @cached_property
    def at_centres(self) -> Tensor:
        return self._around(self.centres)

    @cached_property
    def mix(self) -> Tensor:
        """``(M, T)``: the mixtures of kernels whose coefficients are white under the prior."""
        prior = self.at_centres.clone()
        prior.diagonal().add_(self.jitter * prior.sum(1).max())
        identity = torch.eye(len(prior)).to(prior)
        return torch.linalg.solve_triangular(torch.linalg.cholesky(prior).T, identity, upper=True)

    @cached_property
    def slopes(self) -> Tensor:
        """``(T, T)``: the mixtures' mean squared slope in a random direction, near the centres."""
        places = self.centres.repeat(SLOPE_DIRECTIONS, 1)
        seed = torch.Generator().manual_seed(0)
        nudge = 1e-4 * torch.randn(places.shape, generator=seed).to(places)
        slopes = (self._around(places + nudge) - self._around(places - nudge)) @ self.mix / 2e-4
        return slopes.T @ slopes / len(places)

    def _around(self, places: Tensor) -> Tensor:
        """The basis at places in the metric's own coordinates."""
        return replace(self, metric=torch.eye(places.shape[1]).to(places)).basis(places)


@dataclass(frozen=True)
class KernelFit:
    """A ridge regression on a placement, of the outputs or of mixtures of them."""

    placement: Placement
    moments: Moments
    outputs: Tensor | None = None  # (K, K): targets times this get a ridge for each column
    flatness: float = 0.0  # penalises slopes as input noise of this many spreads would
    least_gain: float = 0.0  # an output with less evidence gets no kernel part
    correction: Tensor | None = None  # (T, K) from shooting, to the coefficients of the `modes`

    @classmethod
    def of(cls, placement: Placement, form: IntegralForm) -> "KernelFit":
        return cls(placement, placement.moments(form))

    @cached_property
    def ridge(self) -> Ridge:
        moments = self.moments if self.outputs is None else self.moments.mixed(self.outputs)
        if self.flatness:
            penalty = self.flatness**2 * moments.gram.trace() * self.placement.slopes
            moments = replace(moments, gram=moments.gram + penalty)
        ridge = Ridge.solve(moments)
        shown = ridge.null_cost - ridge.cost >= self.least_gain
        return ridge._replace(prior=ridge.prior * shown)

    @cached_property
    def unmix(self) -> Tensor:
        identity = torch.eye(len(self.moments.energy)).to(self.moments.energy)
        return identity if self.outputs is None else torch.linalg.inv(self.outputs)

    @cached_property
    def part(self) -> Kernels:
        amounts = self.amounts @ self.unmix
        return self.placement.kernels(self.placement.mix @ (self.ridge.axes @ amounts))

    @property
    def amounts(self) -> Tensor:
        """``(T, K)``: the coefficients of the `modes`."""
        amounts = self.ridge.shrinkage * self.ridge.cross
        return amounts if self.correction is None else amounts + self.correction

    def underfits(self, noise: Tensor) -> bool:
        """Whether the residuals stand well above the ``noise`` ``(K,)``."""
        return bool((self.ridge.noise @ self.unmix.square() / noise**2).median() > UNDERFIT)

    def is_cramped(self, noise: Tensor) -> bool:
        """Whether more centres might help."""
        crowded = self.ridge.freedom.quantile(0.75) > CROWDED * len(self.placement.centres)
        return bool(crowded) or self.underfits(noise)

    def modes(self, arguments: Tensor) -> Tensor:
        """The basis ``(B, T)`` in which the posterior is diagonal."""
        return self.placement.basis(arguments) @ self._to_modes

    @cached_property
    def _to_modes(self) -> Tensor:
        return self.placement.mix @ self.ridge.axes

    @property
    def posterior(self) -> RidgePosterior:
        """Without the modes that add next to nothing to the variance near the centres."""
        variances = self.ridge.shrinkage * self.ridge.noise
        reach = (self.placement.at_centres @ self._to_modes).square().mean(0)
        shares = (reach[:, None] * variances / (reach @ variances).clamp(min=1e-300)).amax(1)
        kept = shares > MINOR_MODE / len(shares)
        sizes = variances[kept].sqrt()
        return RidgePosterior(modes=self._to_modes[:, kept], sizes=sizes, outputs=self.unmix)


def states_of(nodes: Nodes, chart: Chart) -> Tensor:
    return nodes.arguments(chart)[nodes.valid]


def principal_metric(points: Tensor, weight: Tensor | None = None) -> Tensor:
    """``(F + U, r)``: to the principal coordinates of the weighted points, of unit spread."""
    weight = torch.ones_like(points[0]) if weight is None else weight
    variances, axes = leading_axes(points[thin(len(points), 4096)] * weight, METRIC_LOSS)
    return weight[:, None] * axes / variances.sum().sqrt().clamp(min=1e-9)


def fit_kernels(
    prepared: Prepared,
    metric: Tensor,
    seed: int,
    count: int = FIRST_CENTRES,
    width: float = FIRST_WIDTH,
) -> KernelFit:
    """``count`` kernels on a sample of the training nodes, with the most likely width."""
    chart, train = prepared.chart, prepared.train
    jitter = max(JITTER * float(prepared.noise.median()) ** 2, MIN_JITTER)
    placement = Placement(metric, metric[:0], width, jitter).among(
        states_of(train, chart), count, seed
    )
    form = IntegralForm(train.thinned(NODES_PER_CENTRE * count), chart)
    return _best_width(placement, form, (0.5, 2.0) if count == FIRST_CENTRES else (0.5,))


def grown(fit: KernelFit, prepared: Prepared, seed: int) -> KernelFit:
    """The fit on all training nodes, its centres doubled for as long as held-out ones gain."""
    train, chart, noise = prepared.train, prepared.chart, prepared.noise
    form = IntegralForm(train, chart)

    def completed(fit: KernelFit) -> KernelFit:
        return fit if fit.moments.count == form.count else KernelFit.of(fit.placement, form)

    fit, count, metric = completed(fit), FIRST_CENTRES, fit.placement.metric
    if not len(prepared.held):
        return fit
    check = IntegralForm(prepared.held, chart)
    while fit.is_cramped(noise) and (count := 2 * count) <= min(MAX_CENTRES, form.count // 2):
        larger = completed(fit_kernels(prepared, metric, seed, count, fit.placement.width))
        if not check.prefers([larger.part], [fit.part]):
            break
        fit = larger
    if len(noise) > 2 * metric.shape[1]:
        axes = principal_axes(train.y[train.valid] / noise, len(noise))[1]
        mixed = replace(fit, outputs=axes / noise[:, None])
        return mixed if check.prefers([mixed.part], [fit.part]) else fit
    return fit


def _best_width(placement: Placement, form: IntegralForm, factors: Sequence[float]) -> KernelFit:
    best = KernelFit.of(placement, form)
    for factor in factors:
        while NARROWEST <= (width := factor * best.placement.width) <= WIDEST:
            trial = KernelFit.of(replace(placement, width=width), form)
            if trial.ridge.cost.sum() >= best.ridge.cost.sum():
                break
            best = trial
        if best.placement is not placement:
            break
    return best
