"""The map between the user's units and the coordinates that estimators work in."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.model.fitted import Fitted


class Scales(NamedTuple):
    """The sizes of the data that a field was fitted on, in the user's units."""

    centre: Tensor  # (D,)
    scale: Tensor  # (D,) how far a column varies; for an angle, one radian
    extent: Tensor  # (D,) the same, but for an angle too it is how far it varies
    noise: Tensor  # (D,) standard deviation of one sample
    input_centre: Tensor  # (U,)
    input_scale: Tensor  # (U,)
    step: Tensor  # () typical time between samples
    rate: Tensor  # () typical speed over spread, in 1/time
    span: Tensor  # (2,) first and last time
    dimension: int  # of the surface that the data lie on


class Chart(Fitted, tag="chart"):
    """Three sets of coordinates, and the data's scales.

    *States* ``x`` ``(..., D)`` are the user's. *Working* coordinates ``w`` ``(..., K)`` are
    centred and scaled, with angles in radians; very wide data are also projected on a frame.
    *Features* ``(..., F)`` are ``w`` with each angle replaced by its sine, followed by the cosines.
    """

    centre: Tensor  # (D,)
    scale: Tensor  # (D,)
    noise: Tensor  # (D,) standard deviation of one sample, in the user's units
    frame: Tensor  # (D, K) orthonormal, or empty where K = D
    angles: Tensor  # (P,) periodic columns
    angle_scale: Tensor  # (P,) spread of each angle's point on the unit circle
    input_centre: Tensor  # (U,)
    input_scale: Tensor  # (U,)
    step: Tensor  # () typical time between samples
    rate: Tensor  # () typical speed over spread, in 1/time
    span: Tensor  # (2,) first and last time

    @property
    def extent(self) -> Tensor:
        """``(D,)``: how far each column varies, in the user's units."""
        if not self.angles.numel():
            return self.scale
        return self.scale.index_copy(0, self.angles, self.scale[self.angles] * self.angle_scale)

    def encode(self, x: Tensor) -> Tensor:
        """States to working coordinates."""
        return self.encode_change(x - self.centre)

    def encode_change(self, dx: Tensor) -> Tensor:
        """A velocity or displacement in the user's units, in working coordinates."""
        dw = dx / self.scale
        return dw @ self.frame if self.frame.numel() else dw

    def decode_change(self, dw: Tensor) -> Tensor:
        """A velocity or displacement in working coordinates, in the user's units."""
        return (dw @ self.frame.T if self.frame.numel() else dw) * self.scale

    def decode_variance(self, variance: Tensor) -> Tensor:
        """Variances of independent working coordinates, as those of the user's columns."""
        return (
            variance @ self.frame.square().T if self.frame.numel() else variance
        ) * self.scale**2

    def decode(self, w: Tensor) -> Tensor:
        """Working coordinates to states."""
        return self.decode_change(w) + self.centre

    def encode_inputs(self, u: Tensor) -> Tensor:
        """Inputs ``(..., U)``, centred and scaled."""
        return (u - self.input_centre) / self.input_scale

    def lift(self, w: Tensor) -> Tensor:
        """Working coordinates to features."""
        if not self.angles.numel():
            return w
        angle = w[..., self.angles]
        w = w.index_copy(-1, self.angles, angle.sin() / self.angle_scale)
        return torch.cat([w, (angle.cos() - 1) / self.angle_scale], -1)

    def lower(self, w: Tensor, change: Tensor) -> Tensor:
        """The change in ``w`` that comes nearest to a change in its features."""
        if not self.angles.numel():
            return change
        angle, width = w[..., self.angles], w.shape[-1]
        turn = angle.cos() * change[..., self.angles] - angle.sin() * change[..., width:]
        return change[..., :width].index_copy(-1, self.angles, turn * self.angle_scale)
