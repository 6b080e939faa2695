"""The Kalman filter and smoother for a batch of linear systems.

There are ``W`` windows of ``L`` times, with states of width ``K`` and observations of width ``M``::

    x[j + 1] = transition[j] x[j] + forcing[j] + process noise
    observed[j] = sensor[j] x[j] + noise of unit variance

A missing value is a row of zeros in ``sensor``, and a zero in ``observed``.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Gaussian(NamedTuple):
    mean: Tensor  # (W, K)
    covariance: Tensor  # (W, K, K)


class Kalman:
    """The gains of the filter, which do not depend on what is observed.

    Args:
        start: the first state. Keep its variance within a factor of about 1e10 of what one
            observation leaves, or the update loses its digits.
        transition, process: ``(W, L - 1, K, K)``; the second is the covariance that a step adds.
        sensor: ``(W, L, M, K)``.
    """

    def __init__(self, start: Gaussian, transition: Tensor, process: Tensor, sensor: Tensor):
        self.start, self.transition = start.mean, transition.unbind(1)
        self.predicted: list[Tensor] = []  # covariance before each observation
        self.gain: list[Tensor] = []  # from an innovation to the state's correction
        covariance, identity, whiten = start.covariance, torch.eye(sensor.shape[2]).to(sensor), []
        for j, view in enumerate(sensor.unbind(1)):
            if j:
                step = self.transition[j - 1]
                covariance = process[:, j - 1].baddbmm(step.bmm(covariance), step.mT)
            shared = covariance.bmm(view.mT)
            factor = torch.linalg.cholesky_ex(identity.baddbmm(view, shared)).L
            whiten.append(torch.linalg.solve_triangular(factor, identity, upper=False))
            self.gain.append(gain := shared.bmm(whiten[-1].mT))
            self.predicted.append(covariance)
            covariance = covariance.baddbmm(gain, gain.mT, alpha=-1)
        self.whiten = torch.stack(whiten, 1)  # from a prediction's miss to a unit innovation
        self.view = (self.whiten @ sensor).unbind(1)
        self.last_covariance = covariance  # (W, K, K), after the last observation

    @property
    def volume(self) -> Tensor:
        """``(W,)``: with the squared innovations, this is ``−2 log p`` up to a constant."""
        return -2 * self.whiten.diagonal(dim1=2, dim2=3).log().sum((1, 2))

    def innovations(self, observed: Tensor, forcing: Tensor) -> Tensor:
        """Whitened misses ``(W, L, M, C)`` under ``C`` forcings ``(W, L - 1, K, C)``.

        The first forcing is compared with ``observed`` ``(W, L, M)``, and the others with zero, so
        that ``innovations @ (1, θ)`` belongs to the forcing ``forcing @ (1, θ)``.
        """
        return self._filter(observed, forcing)[0]

    def predict(self, observed: Tensor, forcing: Tensor) -> tuple[Tensor, Tensor]:
        """The states ``(W, L, K)`` given the earlier observations, and given its own too."""
        innovations, means = self._filter(observed, forcing[..., None])
        before = torch.stack(means, 1)
        return before[..., 0], (before + torch.stack(self.gain, 1) @ innovations)[..., 0]

    def smooth(self, observed: Tensor, forcing: Tensor) -> Tensor:
        """The states ``(W, L, K)`` given all observations, under a forcing ``(W, L - 1, K)``.

        The backward pass is Bryson and Frazier's, which inverts nothing.
        """
        innovations, means = self._filter(observed, forcing[..., None])
        adjoint = torch.zeros_like(means[0])
        for j in reversed(range(len(means))):
            if j < len(self.transition):
                adjoint = self.transition[j].mT.bmm(adjoint)
            news = innovations[:, j].baddbmm(self.gain[j].mT, adjoint, alpha=-1)
            adjoint = adjoint.baddbmm(self.view[j].mT, news)
            means[j] = means[j].baddbmm(self.predicted[j], adjoint)
        return torch.stack(means, 1)[..., 0]

    def _filter(self, observed: Tensor, forcing: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The innovations, and the first forcing's predicted states ``(W, K, 1)``."""
        others = (0, forcing.shape[-1] - 1)
        result = torch.constant_pad_nd(self.whiten @ observed[..., None], others)
        mean, means = torch.constant_pad_nd(self.start[..., None], others), []
        for j, (view, gain) in enumerate(zip(self.view, self.gain, strict=True)):
            if j:
                mean = forcing[:, j - 1].baddbmm(self.transition[j - 1], mean)
            means.append(mean[..., :1])
            result[:, j] = innovation = result[:, j].baddbmm(view, mean, alpha=-1)
            mean = mean.baddbmm(gain, innovation)
        return result, means


def reduced_sensor(precision: Tensor, information: Tensor) -> tuple[Tensor, Tensor]:
    """A square sensor and its reading that say as much as a wide one, ``C``, that reads ``y``.

    ``precision`` ``(..., K, K)`` is ``CᵀC`` and ``information`` ``(..., K)`` is ``Cᵀy``. A step of
    the filter then costs the same however wide ``y`` is.
    """
    factor = torch.linalg.cholesky(precision + 1e-10 * torch.eye(precision.shape[-1]).to(precision))
    reading = torch.linalg.solve_triangular(factor, information[..., None], upper=False)
    return factor.mT, reading[..., 0]
