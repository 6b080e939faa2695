"""The background of data assimilation: where a field's states lie, and how it errs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchvf.fields.pointwise import Pointwise
from torchvf.fields.simulation import has_kicks
from torchvf.numerics.coordinates import principal_axes
from torchvf.numerics.kalman import Gaussian, Kalman, reduced_sensor
from torchvf.numerics.windows import thin

MIN_NOISE = 1e-3  # of a column's scale: clean data must not make the filter singular
MIN_RANK, MAX_RANK = 8, 48  # of the subspace; a filter's step costs its cube
MIN_VARIANCE = 0.02  # over the noise's: no history is long enough to resolve a weaker direction
PATCH = 16  # anchors that show the data's local shape ...
MIN_BANDWIDTH = 3.0  # ... or all within this many noise deviations, if those are more
PATCH_INFLATION = 2.0  # a patch is found with the very observation that it is a prior for
THICKNESSES = (1e2, 1.0, 1e-1, 1e-2, 1e-3, 1e-4)  # added to it, over a column's variance
PROBES = 256  # anchors at which the field's standard error is read
START_GROWTH = 3.0  # noise variances of a good fit's rollout error that noisy starts can explain
ERROR_MEMORY = 2.0  # over the data's rate: how long an error of the field keeps its sign


@dataclass(frozen=True)
class Background:
    """In float64 *whitened* coordinates: states less their centre, over the noise's deviation.

    *Components* are those along ``basis``, the principal axes of the envelope.
    """

    field: Pointwise
    centre: Tensor  # (D,)
    unit: Tensor  # (D,)
    anchors: Tensor  # (S, D) whitened states on the data
    basis: Tensor  # (D, r)
    variances: Tensor  # (r,) of the anchors' components

    @classmethod
    def of(cls, field: Pointwise) -> "Background":
        chart = field.chart
        states = chart.decode(field.envelope.points).double()
        centre, unit = states.mean(0), chart.noise.maximum(MIN_NOISE * chart.scale).double()
        anchors = (states - centre) / unit
        variances, axes = principal_axes(anchors, min(MAX_RANK, field.envelope.points.shape[1]))
        rank = max(int((variances > MIN_VARIANCE).sum()), MIN_RANK)
        variances = variances[:rank].clamp(min=MIN_VARIANCE)
        return cls(field, centre, unit, anchors, axes[:, :rank], variances)

    def whiten(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.unit

    def states(self, whitened: Tensor) -> Tensor:
        """In the user's units and the field's dtype."""
        return (whitened * self.unit + self.centre).to(self.field.chart.centre)

    @cached_property
    def spread(self) -> Tensor:
        """``(D,)``: each column's standard deviation without noise, in the user's units."""
        return self.anchors.std(0, correction=0) * self.unit

    @cached_property
    def lengths(self) -> Tensor:
        """``(r,)``: a move along each axis that is as long as one column's scale."""
        return ((self.field.chart.scale / self.unit) ** -2 @ self.basis.square()).rsqrt()

    @cached_property
    def error_shapes(self) -> Tensor:
        """``(r, D)``: turns unit noise into errors of unit size, correlated as the columns are."""
        shapes = self.basis.T * self.variances[:, None] ** 0.25
        return torch.nn.functional.normalize(shapes, dim=0)

    @cached_property
    def largest_std(self) -> Tensor:
        """``(D,)``: the most that the field's standard error comes to on the data."""
        return self.field.std(self.states(self.anchors[thin(len(self.anchors), PROBES)])).amax(0)

    @cached_property
    def has_kicks(self) -> bool:
        return has_kicks(self.field)

    def diffusion(self, whitened: Tensor, u: Tensor) -> Tensor:
        """``(N, r, r)`` in components, at states ``(N, D)`` under inputs ``(N, U)``."""
        x = self.states(whitened)
        root: Any = self.field._kicks(x, u.to(x) if u.shape[1] else None)
        root = (self.basis.T / self.unit) @ root.double()
        return root @ root.mT

    @cached_property
    def model_error(self) -> Tensor:
        """``(D,)``: variance per unit time of what held-out rollouts missed beyond the noise."""
        report = self.field.report
        if self.has_kicks:  # which were fitted to all that the drift misses
            return 0 * self.spread
        grown = START_GROWTH * report.noise**2 if report.finding == "good" else 0.0
        missed = max(report.excess_error**2 - grown, 0.0)
        return 2 * missed / (report.horizon or 1.0) * self.spread**2

    @cached_property
    def walk(self) -> Tensor:
        """``(r, r)``: covariance per unit time of the components' departure from the field."""
        root = (self.error_shapes * self._typical_growth.sqrt()) @ self.basis
        return root.T @ root

    def doubt(self, whitened: Tensor) -> Tensor:
        """``(...,)``: the factor on `walk` at these states."""
        return (self._growth(whitened) / self._typical_growth).mean(-1)

    @cached_property
    def _typical_growth(self) -> Tensor:
        return self._growth(self.anchors[thin(len(self.anchors), PROBES)]).mean(0)

    def _growth(self, whitened: Tensor) -> Tensor:
        """The variance per unit time that builds up from errors of the velocity."""
        chart = self.field.chart
        std = self.field.std(self.states(whitened)).double().hypot(1e-6 * chart.rate * chart.scale)
        return (std**2 * ERROR_MEMORY / chart.rate + self.model_error) / self.unit**2

    def precision(self, weight: Tensor) -> Tensor:
        """``(..., r, r)``: what cells of these weights ``(..., D)`` tell about the components."""
        return _outer_sums(weight, self.basis)

    def prior(self, y: Tensor, weight: Tensor) -> Gaussian:
        """The components near observations ``(W, D)``: the data's local shape, thickened to fit."""
        laps = self._laps(y) * (weight > 0)
        y = y - laps
        distances = weight @ self.anchors.square().T - 2 * (weight * y) @ self.anchors.T
        distances = distances - distances.amin(1, keepdim=True)
        reach = distances.kthvalue(min(PATCH, len(self.anchors)), keepdim=True).values
        shares = (-distances / reach.clamp(min=2 * MIN_BANDWIDTH**2)).softmax(1)
        components = self.anchors @ self.basis
        mean = shares @ components
        shape = _outer_sums(shares, components) - mean[:, :, None] * mean[:, None]
        sphere = self.lengths.square().diag()
        options = PATCH_INFLATION * shape + mean.new_tensor(THICKNESSES).view(-1, 1, 1, 1) * sphere
        seen = reduced_sensor(self.precision(weight), (weight * y) @ self.basis)
        sensor, reading, means = (torch.cat([part] * len(options)) for part in (*seen, mean))
        none = sensor[:, None][:, :0]  # steps
        kalman = Kalman(Gaussian(means, options.flatten(0, 1)), none, none, sensor[:, None])
        squares = kalman.innovations(reading[:, None], none[..., :1]).square().sum((1, 2, 3))
        best = (squares + kalman.volume).view(len(options), -1).argmin(0)
        return Gaussian(mean + laps @ self.basis, options[best, range(len(y))])

    def _laps(self, y: Tensor) -> Tensor:
        """The whole periods by which the angles in ``y`` (W, D) are away from the anchors."""
        laps = torch.zeros_like(y)
        for column, period in self.field.layout.periods.items():
            lap = period / self.unit[column]
            laps[:, column] = (y[:, column] / lap).round() * lap
        return laps


def _outer_sums(weights: Tensor, vectors: Tensor) -> Tensor:
    """``Σ_k weights[..., k] vectors[k] vectors[k]ᵀ``, as one matrix product."""
    return torch.tensordot(weights, vectors[:, :, None] * vectors[:, None], dims=1)
