"""Kernels for what the equations leave, kept from doing what a parameter could do.

They are held orthogonal, over the data, to the velocity's derivative in each parameter. The
parameters are then those with which the equations come nearest to the whole field.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchvf.estimators.parametric.final import each_column, settled
from torchvf.estimators.smooth.kernels import CLEAR_GAIN, Placement, principal_metric
from torchvf.inference.collocation import Steps
from torchvf.inference.integral import Basis
from torchvf.inference.parameters import Fit, Parameters, calibrate
from torchvf.inference.statespace import Flow
from torchvf.model.terms import Kernels
from torchvf.numerics.quadrature import simpson
from torchvf.numerics.regression import Moments
from torchvf.numerics.windows import thin

CENTRES, COEFFICIENTS = 80, 320  # at most: a step costs the square of the second
WIDTHS = (3.0, 1.5, 0.75)  # in spreads of the data
JITTER = 1e-9  # keeps the kernels' coefficients small enough for float32
POINTS = 2000  # over which the rest is orthogonal
ROUNDS = 3  # of choosing the prior anew, as the paths and the noise improve
SWEEPS = 12  # of MacKay's update


@dataclass(frozen=True)
class WithRest(Parameters):
    """The law's values, and then the amounts of some mixtures of kernels."""

    law: Parameters
    placement: Placement
    mixtures: Tensor  # (M, K, R) coefficients of the kernels

    @classmethod
    def of(cls, law: Parameters, placement: Placement, mixtures: Tensor) -> "WithRest":
        """Each amount is zero, under a prior of unit spread."""
        count, zeros = len(law.values), mixtures.new_zeros(mixtures.shape[2])

        def drift(values: Tensor) -> Basis:
            known, coefficients = law.drift(values[:count]), mixtures @ values[count:]
            return lambda arguments: known(arguments) + placement.basis(arguments) @ coefficients

        values = torch.cat([law.values, zeros])
        spread = torch.cat([law.spread, zeros + 1])
        return cls(drift, values, values, spread, law, placement, mixtures)

    @property
    def known(self) -> Parameters:
        return replace(self.law, values=self.values[: len(self.law.values)])

    @property
    def kernels(self) -> Kernels:
        return self.placement.kernels(self.mixtures @ self.values[len(self.law.values) :])

    def effects(self, steps: Steps, flow: Flow) -> Tensor:
        integrals = simpson(steps.lengths, *steps.read(self.placement.basis))
        own = flow.response @ torch.tensordot(integrals, self.mixtures, 1)
        return torch.cat([self.known.effects(steps, flow), own], -1)


def with_rest(fit: Fit, seed: int) -> Fit:
    """The fit with a rest; itself where the data show none."""
    plain, law = fit, fit.parameters
    points = _points(fit)
    rows = _open_rows(fit, points)
    count = max(min(CENTRES, COEFFICIENTS // len(rows), fit.count // (2 * len(rows))), 2)
    metric = principal_metric(points)
    placement = Placement(metric, metric[:0], 1.0, JITTER).among(points, count, seed)
    placements = [replace(placement, width=width) for width in WIDTHS]
    for _ in range(ROUNDS):
        tried = [(*_prior(fit, law, each, rows), each) for each in placements]
        gain, sizes, placement = max(tried, key=lambda each: each[0])
        if not gain > CLEAR_GAIN:
            return plain
        mixtures = _orthogonal(law, placement, _mixtures(placement, sizes), _points(fit))
        parameters = WithRest.of(law, placement, mixtures)
        change = _moments(fit, parameters, prior=True).ridge()[:, 0]
        fit = fit.moved(replace(parameters, values=parameters.values + change))
        fit = calibrate(replace(fit, is_causal=False), each_column(fit) * _is_kicked(fit), 2, 4)
        law = fit.parameters.known  # type: ignore[attr-defined]
    fit = settled(fit) if _is_kicked(fit) else fit
    return fit if fit.deviance < plain.deviance - CLEAR_GAIN else plain


def described(fit: Fit) -> dict[str, Any]:
    """For the report's settings."""
    rest = fit.parameters
    return {"rest_kernels": len(rest.mixtures) if isinstance(rest, WithRest) else 0}


def _is_kicked(fit: Fit) -> bool:
    return bool(fit.model.kicks.any())


def _points(fit: Fit) -> Tensor:
    nodes = fit.linear.nodes
    return nodes.arguments(fit.model.chart)[nodes.valid][thin(nodes.count, POINTS)]


def _open_rows(fit: Fit, points: Tensor) -> Tensor:
    """The equations that may lack something. One like ``x' = v`` only defines a state."""
    chart = fit.model.chart
    velocity, x = fit.model.drift(points) * chart.scale, chart.decode(points[:, : len(chart.scale)])
    return (~velocity[:, :, None].isclose(x[:, None], atol=0).all(0).any(1)).nonzero()[:, 0]


def _mixtures(placement: Placement, sizes: Tensor) -> Tensor:
    """``(M, K, R)``: a Gaussian process in each equation, of these ``sizes`` ``(K,)``."""
    return torch.einsum("mt,kj->mkjt", placement.mix, sizes.diag()[:, sizes > 0]).flatten(2)


def _moments(fit: Fit, parameters: WithRest, prior: bool = False) -> Moments:
    """The regression for a change from these parameters, on the fit's paths, at unit noise."""
    linear = fit.linear.with_drift(parameters.drift(parameters.values))
    bare = replace(fit, linear=linear, is_causal=False)
    return bare.moments(parameters, fit.misfit if prior else 0.0)


def _prior(fit: Fit, law: Parameters, placement: Placement, rows: Tensor) -> tuple[float, Tensor]:
    """The gain in ``−2 log p`` by a rest, and its likeliest size in each equation."""
    unit = torch.zeros_like(fit.model.kicks).index_fill(0, rows, 1) * fit.model.chart.rate
    sums, count = (
        _moments(fit, WithRest.of(law, placement, _mixtures(placement, unit))),
        len(law.values),
    )
    gram, cross = sums.gram / fit.misfit, sums.cross[:, 0] / fit.misfit
    spreads = partial(_spreads, law.spread, len(placement.centres))

    def posterior(sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gain, and in units of the prior the means and what the data decide of each."""
        spread = spreads(sizes)
        precision = gram * spread * spread[:, None] + torch.eye(len(spread)).to(gram)
        inverse = torch.linalg.inv_ex(precision).inverse
        mean = inverse @ (spread * cross)
        return mean @ (spread * cross) - precision.slogdet()[1], mean, 1 - inverse.diagonal()

    sizes = unit.new_ones(len(rows))
    for _ in range(SWEEPS):
        mean, decided = (part[count:].view(len(rows), -1) for part in posterior(sizes)[1:])
        sizes = sizes * (mean.square().sum(1) / decided.sum(1).clamp(min=1e-12)).sqrt()
        sizes = sizes.nan_to_num().clamp(max=1e3)
    for others in 1 - torch.eye(len(rows)).to(sizes):
        if posterior(sizes)[0] - posterior(sizes * others)[0] < CLEAR_GAIN / 2:
            sizes = sizes * others
    gain = posterior(sizes)[0] - posterior(0 * sizes)[0]
    return float(gain.nan_to_num()), unit.index_put((rows,), unit[rows] * sizes)


def _spreads(own: Tensor, centres: int, sizes: Tensor) -> Tensor:
    return torch.cat([own, sizes.repeat_interleave(centres)])


def _orthogonal(law: Parameters, placement: Placement, mixtures: Tensor, points: Tensor) -> Tensor:
    """The combinations of ``mixtures`` that no change of the law's parameters could mimic."""
    nudges = (1e-6 * law.spread).diag()
    moves = [law.drift(law.values + n)(points) - law.drift(law.values - n)(points) for n in nudges]
    slopes = torch.stack(moves) * mixtures.any(2).any(0)
    slopes = torch.nn.functional.normalize(slopes.flatten(1), eps=1e-300).view_as(slopes)
    overlaps = torch.einsum("pbk,bm->pmk", slopes, placement.basis(points)).flatten(1)
    _, strengths, axes = torch.linalg.svd(overlaps @ mixtures.flatten(0, 1))
    return mixtures @ axes[int((strengths > 1e-7 * strengths[0]).sum()) :].T
