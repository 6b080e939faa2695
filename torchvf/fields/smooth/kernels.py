"""Kernel ridge regression in the integral form, on k-means centres."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add

import torch
from torch import Tensor

from torchvf.fields.chart import Chart
from torchvf.fields.nodes import Nodes
from torchvf.fields.preparation import Prepared
from torchvf.fields.smooth.integral import Basis, IntegralForm
from torchvf.fields.smooth.model import Kernels
from torchvf.numerics.coordinates import leading_axes, principal_axes
from torchvf.numerics.neighbors import kmeans
from torchvf.numerics.regression import Moments, Ridge
from torchvf.numerics.windows import thin

METRIC_LOSS = 1e-5  # share of the states' variance that the metric may leave out
WEAKEST_MODE = 1e-11  # of the centres' kernel matrix, over its strongest: the rest is rounding
FIRST_CENTRES = 160
MAX_CENTRES = 1300  # in one dense solve
NODES_PER_CENTRE = 16  # that a width is chosen on
FIRST_WIDTH, WIDEST, NARROWEST = 3.0, 12.0, 0.15  # in spreads of the data
CROWDED = 0.5  # more centres are tried once this share of them is in effective use
SLOPE_DIRECTIONS = 8  # at each centre
CLEAR_GAIN = 12.0  # in twice the log likelihood


@dataclass(frozen=True)
class Placement:
    """Where kernels sit and how wide they are."""

    metric: Tensor  # (F + U, r), to coordinates of unit spread
    centres: Tensor  # (M, r)
    width: float

    @classmethod
    def among(
        cls, points: Tensor, metric: Tensor, count: int, width: float, seed: int
    ) -> "Placement":
        return cls(metric, kmeans(points @ metric, min(count, len(points)), seed, 2)[0], width)

    def kernels(self, coefficients: Tensor) -> Kernels:
        metric, centres = self.metric / self.width, self.centres.T / self.width
        return Kernels(metric=metric, centres=centres, coefficients=coefficients)

    @cached_property
    def basis(self) -> Basis:
        return self.kernels(self.metric[:0]).basis

    @cached_property
    def mix(self) -> Tensor:
        """``(M, T)``: the mixtures of kernels whose coefficients are white under the prior."""
        strengths, modes = torch.linalg.eigh(self._around(self.centres))
        kept = strengths > WEAKEST_MODE * strengths[-1]
        return modes[:, kept] * strengths[kept].rsqrt()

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
    stiffness: float = 1.0  # times the penalty that the marginal likelihood asks for
    flatness: float = 0.0  # penalises slopes as input noise of this many spreads would
    least_gain: float = 0.0  # an output with less evidence gets no kernel part

    @classmethod
    def of(cls, placement: Placement, forms: Iterable[IntegralForm]) -> "KernelFit":
        return cls(
            placement, reduce(add, (f.moments(placement.basis, placement.mix) for f in forms))
        )

    def refitted(self, placement: Placement, forms: Iterable[IntegralForm]) -> "KernelFit":
        """The same settings on other centres or data."""
        return replace(self, placement=placement, moments=self.of(placement, forms).moments)

    @cached_property
    def ridge(self) -> Ridge:
        moments = self.moments if self.outputs is None else self.moments.mixed(self.outputs)
        if self.flatness:
            penalty = self.flatness**2 * moments.gram.trace() * self.placement.slopes
            moments = replace(moments, gram=moments.gram + penalty)
        ridge = Ridge.solve(moments)
        shown = ridge.null_cost - ridge.cost >= self.least_gain
        return ridge._replace(prior=ridge.prior * shown / self.stiffness)

    @cached_property
    def unmix(self) -> Tensor:
        identity = torch.eye(len(self.moments.energy)).to(self.moments.energy)
        return identity if self.outputs is None else torch.linalg.inv(self.outputs)

    @cached_property
    def part(self) -> Kernels:
        return self.placement.kernels(self.placement.mix @ (self.ridge.coefficients @ self.unmix))

    def modes(self, arguments: Tensor) -> Tensor:
        """The basis ``(B, T)`` in which the posterior is diagonal."""
        return self.placement.basis(arguments) @ (self.placement.mix @ self.ridge.axes)

    def variance(self, arguments: Tensor) -> Tensor:
        """The posterior variance ``(B, K)``."""
        spread = self.modes(arguments).square() @ self.ridge.shrinkage
        return (spread * self.ridge.noise) @ self.unmix.square()


def states_of(nodes: Nodes, chart: Chart) -> Tensor:
    return nodes.arguments(chart)[nodes.valid]


def principal_metric(points: Tensor, weight: Tensor | None = None) -> Tensor:
    """``(F + U, r)``: to the principal coordinates of the weighted points, of unit spread."""
    weight = torch.ones_like(points[0]) if weight is None else weight
    variances, axes = leading_axes(points[thin(len(points), 4096)] * weight, METRIC_LOSS)
    return weight[:, None] * axes / variances.sum().sqrt().clamp(min=1e-9)


def fit_kernels(prepared: Prepared, metric: Tensor, seed: int) -> KernelFit:
    """Width by marginal likelihood; centres doubled for as long as held-out increments gain."""
    train, held, chart, noise = prepared.train, prepared.held, prepared.chart, prepared.noise
    points, form = states_of(train, chart), IntegralForm(train, chart)
    check = IntegralForm(held, chart) if len(held) else None

    def fitted(count: int, width: float) -> KernelFit:
        sample = IntegralForm(train.thinned(NODES_PER_CENTRE * count), chart)
        trial = _best_width(Placement.among(points, metric, count, width, seed), sample)
        return trial if sample.count == form.count else KernelFit.of(trial.placement, [form])

    fit, count = fitted(FIRST_CENTRES, FIRST_WIDTH), FIRST_CENTRES
    while check and is_crowded(fit) and 2 * count <= min(MAX_CENTRES, form.count // 2):
        count *= 2
        larger = fitted(count, fit.placement.width)
        if check.cost([larger.part]) > check.cost([fit.part]) - CLEAR_GAIN * len(noise) ** 0.5:
            break
        fit = larger
    if check and len(noise) > 2 * fit.placement.metric.shape[1]:
        axes = principal_axes(train.y[train.valid] / noise, len(noise))[1]
        mixed = replace(fit, outputs=axes / noise[:, None])
        fit = min(fit, mixed, key=lambda candidate: check.cost([candidate.part]))
    return fit


def is_crowded(fit: KernelFit) -> bool:
    return bool(fit.ridge.freedom.quantile(0.75) > CROWDED * len(fit.placement.centres))


def _best_width(placement: Placement, form: IntegralForm) -> KernelFit:
    best = KernelFit.of(placement, [form])
    for factor in (0.5, 2.0):
        while NARROWEST <= (width := factor * best.placement.width) <= WIDEST:
            trial = KernelFit.of(replace(placement, width=width), [form])
            if trial.ridge.cost.sum() >= best.ridge.cost.sum():
                break
            best = trial
        if best.placement is not placement:
            break
    return best
