"""The likelihood near a fit, to second order in the drift and the noises together.

For the noises the curvature is the average of the observed and the expected information, as in
AI-REML. Each of their parameters then acts like a further column of the drift's regression.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torchvf.estimators.stochastic.drift import Drift
from torchvf.estimators.stochastic.filtering import Filtered
from torchvf.estimators.stochastic.noise import Noise
from torchvf.inference.integral import at
from torchvf.numerics.regression import Moments

RIDGE = 1e-9  # of a curvature's own size: keeps parameters without any effect where they are


@dataclass(frozen=True)
class Score:
    """Slopes and curvatures are half those of ``−2 log p``."""

    moments: Moments  # for the drift's free coefficients, under the noises as they are
    now: Tensor  # (P,) those coefficients
    slope: Tensor  # (N,) in the noises' parameters
    curvature: Tensor  # (N, N)
    shared: Tensor  # (P, N) the curvature between the two

    @classmethod
    def of(cls, linear: Filtered, drift: Drift, free: Tensor, noise: Noise, varied: Tensor) -> Self:
        """For the drift's ``free`` coefficients, the sensors, and the ``varied`` ones of ``g``."""
        slope, bend, columns = _noise_derivatives(linear, noise, varied)
        rows, now = free.any(1), drift.coefficients[free]
        term, output = free[rows].nonzero().T
        integrals = linear.integrals(drift.library.basis(rows))[..., None, term]
        effects = torch.cat([linear.flow.response[..., output].mul_(integrals), columns], -1)
        both, size = linear.regression(effects, torch.cat([now, 0 * slope])), len(now)
        moments, shared = both.of_columns(range(size)), both.gram[:size, size:]
        aliased = shared.T @ replace(moments, cross=shared).ridge(RIDGE * moments.gram.diagonal())
        curvature = (both.gram[size:, size:] + aliased) / 2 + bend
        curvature += RIDGE * curvature.diagonal().max() * torch.eye(len(slope)).to(slope)
        return cls(moments, now, slope, curvature, shared)

    @property
    def is_finite(self) -> bool:
        return bool(self.moments.gram.isfinite().all() and self.curvature.isfinite().all())

    def for_drift(self, adapting: Tensor) -> Moments:
        """The sums for the drift, where these parameters of the noises follow its changes."""
        shared, moments = self.shared[:, adapting], self.moments
        follow = torch.linalg.solve(self.curvature[adapting][:, adapting], shared.T)
        gram = moments.gram - shared @ follow
        downhill = moments.cross[:, 0] - moments.gram @ self.now + self.slope[adapting] @ follow
        cross = gram @ self.now + downhill
        energy = moments.residual(self.now[:, None]) + self.now @ (cross + downhill)
        return Moments(gram, cross[:, None], energy[None], moments.count)


def _noise_derivatives(linear: Filtered, noise: Noise, free: Tensor) -> tuple[Tensor, ...]:
    """The slope, the curvature from squaring, and each parameter's forcing ``(W, L - 1, K, N)``.

    That forcing is the parameter's part of the covariance, times the adjoint.
    """
    nodes, flow, features = linear.nodes, linear.flow, at(noise.features, linear.middles)
    root, (term, place) = (features @ noise.roots)[..., noise.entry], free.nonzero().T
    on_kicks, on_variances, on_forcing, on_readings = _slopes(linear, root @ root, noise.deviations)
    units = (noise.entry == torch.arange(free.shape[1]).to(place)[:, None, None]).to(root)

    def each_unit(vectors: Tensor) -> Tensor:
        return torch.einsum("eij,wlj->wlie", units, vectors[..., 0])

    adjoint = -(flow.response.mT @ on_forcing[..., None])
    moves = flow.response @ (each_unit(root @ adjoint) + root @ each_unit(adjoint))
    moves = moves[..., place] * (nodes.steps * features)[..., None, term]
    errors = (2 * noise.sensors * on_readings).diag_embed()
    errors[:, 0] = 0  # no forcing moves a start
    columns = torch.cat([errors[:, 1:] - flow.transition @ errors[:, :-1], moves], -1)

    features, on_kicks = features.flatten(0, 1), on_kicks.flatten(0, 1)
    on_root = 2 * torch.einsum("nij,eij->ne", on_kicks @ root.flatten(0, 1), units)
    slope = torch.cat([2 * noise.sensors * on_variances, (features.T @ on_root)[free]])
    sums = (features[:, :, None] * on_kicks.flatten(1)[:, None]).permute(1, 2, 0) @ features
    sums = sums.permute(0, 2, 1).unflatten(2, root.shape[2:])
    second = 2 * torch.einsum("aij,stjk,bki->satb", units, sums, units)[free][:, free]
    metric = (features.T @ features)[term][:, term] * (place == place[:, None])
    return (
        slope,
        torch.block_diag(_positive(2 * on_variances).diag(), _bend(second, metric)),
        columns,
    )


def _slopes(linear: Filtered, kicks: Tensor, deviations: Tensor) -> tuple[Tensor, ...]:
    """In the kicks, the sensors' variances, the forcing, and readings of unit weight.

    The filter that this takes is left on ``linear``.
    """
    nodes = linear.nodes
    weight, miss = (nodes.weight[..., None] * nodes.seen).expand_as(nodes.y), nodes.y - nodes.x
    with torch.enable_grad():
        leaves = [a.detach().requires_grad_() for a in (kicks, deviations**2, linear.forcing, miss)]
        kicks, variances, forcing, miss = leaves
        whiten = weight.sqrt() / variances.sqrt()
        linear.kalman = kalman = linear.kalman_under(kicks, whiten.diag_embed())
        squares = kalman.innovations(whiten * miss, forcing[..., None]).square().sum()
        cost = squares + kalman.volume.sum() + (variances.log() * (weight > 0)).sum()
        on_kicks, *others, on_miss = torch.autograd.grad(cost / 2, leaves)
    return (on_kicks + on_kicks.mT) / 2, *others, (on_miss / weight).nan_to_num(0, 0, 0)


def _positive(curvature: Tensor) -> Tensor:
    """So that a step at most triples a root, and never takes it through zero."""
    return curvature.abs() + curvature / 2


def _bend(second: Tensor, metric: Tensor) -> Tensor:
    """`_positive` for the curvature from squaring ``g``, which is all there is where that is 0."""
    factor = torch.linalg.cholesky(
        metric + RIDGE * metric.max() * torch.eye(len(metric)).to(metric)
    )
    inverse = torch.linalg.inv(factor)
    values, axes = torch.linalg.eigh((inverse @ second @ inverse.T).nan_to_num(0, 0, 0))
    return factor @ (axes * _positive(values)) @ (factor @ axes).T
