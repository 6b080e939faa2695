"""Kalman filtering and smoothing of many linear chains at once.

Observations ``y = C z + noise`` with precision ``W`` enter in information form, as ``CᵀWC`` and
``CᵀWy``. A step then costs the same however wide ``y`` is, and a missing value is a zero in ``W``.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Gaussian(NamedTuple):
    mean: Tensor  # (..., r)
    covariance: Tensor  # (..., r, r)


class Chain(NamedTuple):
    """``z[j + 1] = transition[j] z[j] + offset[j] + noise``, for ``W`` chains of ``L`` states."""

    start: Gaussian  # (W, r) and (W, r, r)
    transition: Tensor  # (W, L - 1, r, r)
    offset: Tensor  # (W, L - 1, r)
    diffusion: Tensor  # (r, r) covariance of a step's noise ...
    level: Tensor  # (..., W, L - 1) ... times this; leading axes hold alternatives
    precision: Tensor  # (W, L, r, r) CᵀWC
    information: Tensor  # (W, L, r) CᵀWy


class Update(NamedTuple):
    """One observation's effect. Its ``−2 log p`` is ``yᵀWy + misfit + volume`` plus a constant."""

    state: Gaussian
    surprise: Tensor  # (..., r) CᵀW times the innovation
    misfit: Tensor  # (...,) the innovation's squared Mahalanobis length, less yᵀWy
    volume: Tensor  # (...,) log determinant of its covariance over the noise's


def update(prior: Gaussian, precision: Tensor, information: Tensor) -> Update:
    """Condition on one observation. The prior's covariance may be singular."""
    mean, covariance = prior
    system = covariance @ precision
    system.diagonal(dim1=-2, dim2=-1).add_(1)
    lu, pivots, _ = torch.linalg.lu_factor_ex(system)
    covariance = torch.linalg.lu_solve(lu, pivots, covariance)
    covariance = (covariance + covariance.mT) / 2
    surprise = information - _times(precision, mean)
    change = _times(covariance, surprise)
    misfit = -(mean * (information + surprise) + surprise * change).sum(-1)
    volume = lu.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1)
    return Update(Gaussian(mean + change, covariance), surprise, misfit, volume)


def filter_chain(chain: Chain) -> Iterator[Update]:
    """Each state given the observations up to it."""
    step = update(chain.start, chain.precision[:, 0], chain.information[:, 0])
    yield step
    for j, transition in enumerate(chain.transition.unbind(1)):
        mean = _times(transition, step.state.mean) + chain.offset[:, j]
        covariance = transition @ step.state.covariance @ transition.mT
        covariance = torch.addcmul(covariance, chain.level[..., j, None, None], chain.diffusion)
        prior = Gaussian(mean, covariance)
        step = update(prior, chain.precision[:, j + 1], chain.information[:, j + 1])
        yield step


def smooth_chain(chain: Chain) -> tuple[Tensor, Tensor]:
    """The means ``(W, L, r)`` given all observations, and the last state's covariance.

    The backward pass is Bryson and Frazier's, which inverts nothing.
    """
    steps = list(filter_chain(chain))
    means, adjoint = [], torch.zeros_like(steps[-1].surprise)
    for j, ((mean, covariance), surprise, *_) in reversed(list(enumerate(steps))):
        means.append(mean + _times(covariance, adjoint))
        if j:
            adjoint = adjoint + surprise
            adjoint = adjoint - _times(chain.precision[:, j], _times(covariance, adjoint))
            adjoint = _times(chain.transition[:, j - 1].mT, adjoint)
    return torch.stack(means[::-1], 1), steps[-1].state.covariance


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector[..., None])[..., 0]
