"""The Kalman filter and smoother for a batch of linear systems.

The model is ``x[j + 1] = transition[j] @ x[j] + forcing[j] + process noise``, with every
coordinate observed directly. There are ``W`` windows of ``L`` times in ``D`` dimensions.
"""

import torch
from torch import Tensor


class Kalman:
    """The gains of the filter, which do not depend on what is observed.

    Args:
        transition: ``(W, L - 1, D, D)``.
        precision: ``(W, L, D)``, one over each observation's variance; zero where it is missing.
        process: ``(W, L - 1, D)``, the variance that each step adds.
        prior: ``(D,)``, the variance of the first state about zero. Keep it within a factor of
            about 1e8 of the observations' variance, or the update loses its digits.
    """

    def __init__(self, transition: Tensor, precision: Tensor, process: Tensor, prior: Tensor):
        self.transition = transition.unbind(1)
        self.predicted: list[Tensor] = []  # covariance before each observation
        self.whiten: list[Tensor] = []  # from a prediction's miss to an innovation of unit variance
        self.gain: list[Tensor] = []  # from an innovation to the state's correction
        covariance = prior.diag_embed().expand(len(precision), -1, -1)
        identity = torch.eye(len(prior)).to(prior)
        for j, root in enumerate(precision.sqrt().unbind(1)):
            if j:
                step = self.transition[j - 1]
                covariance = step @ covariance @ step.mT + process[:, j - 1].diag_embed()
            total = torch.addcmul(identity, covariance, root[:, :, None] * root[:, None])
            factor = torch.linalg.cholesky_ex(total).L
            whiten = torch.linalg.solve_triangular(factor, root.diag_embed(), upper=False)
            gain = covariance @ whiten.mT
            self.predicted.append(covariance)
            self.whiten.append(whiten)
            self.gain.append(gain)
            covariance = covariance.baddbmm(gain, gain.mT, alpha=-1)
        self.last_covariance = covariance  # (W, D, D), after the last observation

    def innovations(self, observed: Tensor, forcing: Tensor) -> Tensor:
        """Whitened misses ``(W, L, D, C)`` under ``C`` forcings ``(W, L - 1, D, C)``.

        The first forcing is compared with ``observed`` ``(W, L, D)``, and the others with zero, so
        that ``innovations @ (1, θ)`` belongs to the forcing ``forcing @ (1, θ)``.
        """
        result = forcing.new_empty(*observed.shape, forcing.shape[-1])
        mean = torch.zeros_like(result[:, 0])
        for j, (whiten, gain) in enumerate(zip(self.whiten, self.gain, strict=True)):
            if j:
                mean = forcing[:, j - 1].baddbmm(self.transition[j - 1], mean)
            miss = -mean
            miss[..., 0] += observed[:, j]
            result[:, j] = innovation = whiten @ miss
            mean = mean.baddbmm(gain, innovation)
        return result

    def smooth(self, observed: Tensor, forcing: Tensor) -> Tensor:
        """The states ``(W, L, D)`` given all observations, under a forcing ``(W, L - 1, D)``."""
        innovations = self.innovations(observed, forcing[..., None]).unbind(1)
        means = [torch.zeros_like(innovations[0])]
        for j, step in enumerate(self.transition):
            corrected = means[-1].baddbmm(self.gain[j], innovations[j])
            means.append(forcing[:, j, :, None].baddbmm(step, corrected))
        adjoint = torch.zeros_like(means[0])
        for j in reversed(range(len(means))):
            if j < len(self.transition):
                adjoint = self.transition[j].mT @ adjoint
            adjoint = adjoint + self.whiten[j].mT @ (innovations[j] - self.gain[j].mT @ adjoint)
            means[j] = means[j].baddbmm(self.predicted[j], adjoint)
        return torch.stack(means, 1)[..., 0]
