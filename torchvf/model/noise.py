"""Noise that grows with the value, as that of counts and of relative errors does."""

import torch
from torch import Tensor

from torchvf.model.fitted import Fitted

KNEES = (0.15, 0.4, 1.0)  # of a column's RMS value: smoothed states cannot place a sharper dip
POWERS = (0.0, 0.5, 1.0)  # even noise, counts, and relative errors
LEAST_GAIN = 20.0, 0.04  # in twice the log likelihood, and for each value: smoothing errs too


class NoiseLaw(Fitted, tag="noise-law"):
    """A variance in proportion to ``(knee² + (w − zero)²) ** power``, in working coordinates."""

    zero: Tensor  # (K,)
    knee: Tensor  # (K,)
    power: Tensor  # (K,)
    mean: Tensor  # (K,) of that expression on the data

    @classmethod
    def of(cls, w: Tensor, misses: Tensor, zero: Tensor) -> "NoiseLaw | None":
        """The likeliest for the ``misses`` ``(N, K)`` of states ``w``; ``None`` if all are even.

        NaN marks a miss that does not count. The likelihood is Laplace's, which outliers sway less.
        """
        squares = (w - zero).square().masked_fill(misses.isnan(), torch.nan)
        powers, knees = torch.cartesian_prod(*map(w.new_tensor, (POWERS, KNEES))).T[..., None]
        knees, count = knees * squares.nanmean(0).sqrt(), misses.isfinite().sum(0)
        shapes = (knees[:, None] ** 2 + squares).pow(powers[:, None]) + 0 * squares  # NaN⁰ is 1
        costs = 2 * (misses.abs() / shapes.sqrt()).nanmean(1).log() + shapes.log().nanmean(1)
        gain, best = (costs[0] - costs).nan_to_num(0, 0, 0).max(0)
        best = best * (gain > (LEAST_GAIN[0] / count).clamp(min=LEAST_GAIN[1]))
        if not best.any():
            return None
        knee, mean = (a.gather(0, best[None])[0].nan_to_num(1) for a in (knees, shapes.nanmean(1)))
        return cls(zero=zero.nan_to_num(), knee=knee, power=powers[best, 0], mean=mean)

    def forward(self, w: Tensor) -> Tensor:
        """The variance at ``w`` ``(..., K)``, over its mean on the data."""
        return (self.knee**2 + (w - self.zero) ** 2).pow(self.power) / self.mean
