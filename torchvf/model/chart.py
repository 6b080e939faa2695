"""The map between the user's units and the coordinates that estimators work in."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.model.fitted import Fitted
from torchvf.model.noise import NoiseLaw
from torchvf.model.warp import Levels, Warp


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


class Repeats(Fitted, tag="repeats"):
    """The readings that say nothing new."""

    held: Tensor  # (H,) columns that repeat their last reading until the next update
    spare: Tensor  # (C,) columns that are constant, or copies of others


class Chart(Fitted, tag="chart"):
    """Three sets of coordinates, and the data's scales.

    *States* ``x`` ``(..., D)`` are the user's. *Working* coordinates ``w`` ``(..., K)`` are
    centred and scaled, with angles in radians, after any ``warp``. A frame projects very wide
    data, and leaves out columns that are constant or repeat others. *Features* ``(..., F)`` are
    ``w`` with each angle replaced by its sine, followed by the cosines and any ``levels``.

    Under a warp a change depends on where it is, so the methods for changes take the states ``x``.
    They may be left out during a fit, whose data come warped and whose chart has no warp yet.
    """

    centre: Tensor  # (D,)
    scale: Tensor  # (D,)
    noise: Tensor  # (D,) standard deviation of one sample, in the user's units
    frame: Tensor  # (D, K) orthonormal, or empty where K = D
    angles: Tensor  # (P,) periodic working coordinates
    angle_scale: Tensor  # (P,) spread of each angle's point on the unit circle
    input_centre: Tensor  # (U,)
    input_scale: Tensor  # (U,)
    step: Tensor  # () typical time between samples
    rate: Tensor  # () typical speed over spread, in 1/time
    span: Tensor  # (2,) first and last time
    warp: Warp  # this and the next three only where the data call for them
    levels: Levels
    noise_law: NoiseLaw
    repeats: Repeats

    def with_parts(self, **changes: Tensor | Fitted | None) -> "Chart":
        """A copy with other tensors or parts; ``None`` takes a part away."""
        parts = dict(self.named_buffers(recurse=False)) | dict(self.named_children()) | changes
        return Chart(**{name: part for name, part in parts.items() if part is not None})

    @property
    def is_warped(self) -> bool:
        return "warp" in self._modules

    @property
    def angle_columns(self) -> Tensor:
        """``(P,)``: the user's columns that the ``angles`` are."""
        return self.frame[:, self.angles].argmax(0) if self.frame.numel() else self.angles

    @property
    def sources(self) -> Tensor:
        """``(F,)``: the working coordinate that each feature is a function of."""
        width = self.frame.shape[1] if self.frame.numel() else len(self.centre)
        levels = [self.levels.columns] if "levels" in self._modules else []
        own = torch.arange(width, device=self.centre.device)
        return torch.cat([own, self.angles.long(), *levels])

    @property
    def extent(self) -> Tensor:
        """``(D,)``: how far each column varies, in the user's units."""
        if not self.angles.numel():
            return self.scale
        columns = self.angle_columns
        return self.scale.index_copy(0, columns, self.scale[columns] * self.angle_scale)

    def warped(self, x: Tensor) -> Tensor:
        """States on the axes that ``centre``, ``scale`` and ``noise`` refer to."""
        return self.warp.forward(x) if self.is_warped else x

    def unwarped(self, z: Tensor) -> Tensor:
        return self.warp.inverse(z) if self.is_warped else z

    def encode(self, x: Tensor) -> Tensor:
        """States to working coordinates."""
        return self.encode_change(self.warped(x) - self.centre)

    def encode_change(self, dx: Tensor, x: Tensor | None = None) -> Tensor:
        """A velocity or small displacement in the user's units, in working coordinates."""
        dw = dx / self.unit(x)
        return dw @ self.frame if self.frame.numel() else dw

    def decode_change(self, dw: Tensor, x: Tensor | None = None) -> Tensor:
        """A velocity or small displacement in working coordinates, in the user's units."""
        return (dw @ self.frame.T if self.frame.numel() else dw) * self.unit(x)

    def decode_variance(self, variance: Tensor, x: Tensor | None = None) -> Tensor:
        """Variances of independent working coordinates, as those of the user's columns."""
        variance = variance @ self.frame.square().T if self.frame.numel() else variance
        return variance * self.unit(x) ** 2

    def decode(self, w: Tensor) -> Tensor:
        """Working coordinates to states."""
        return self.unwarped(self.decode_change(w) + self.centre)

    def unit(self, x: Tensor | None) -> Tensor:
        """The change in each column that counts as one, at these states."""
        return self.scale * self.warp.stretch(x) if self.is_warped and x is not None else self.scale

    def noise_factor(self, x: Tensor) -> Tensor:
        """``(..., D)``: the variance of a sample at these states, over ``noise²``."""
        if "noise_law" not in self._modules:
            return torch.ones_like(x)
        factor = self.noise_law.forward(self.encode(x))
        if not self.frame.numel():
            return factor
        return 1 + (factor - 1) @ (self.frame != 0).T.to(factor)

    def encode_inputs(self, u: Tensor) -> Tensor:
        """Inputs ``(..., U)``, centred and scaled."""
        return (u - self.input_centre) / self.input_scale

    def lift(self, w: Tensor) -> Tensor:
        """Working coordinates to features."""
        more = [self.levels.forward(w)] if "levels" in self._modules else []
        if self.angles.numel():
            angle = w[..., self.angles]
            w = w.index_copy(-1, self.angles, angle.sin() / self.angle_scale)
            more.insert(0, (angle.cos() - 1) / self.angle_scale)
        return torch.cat([w, *more], -1) if more else w

    def lower(self, w: Tensor, change: Tensor) -> Tensor:
        """The change in ``w`` that comes nearest to a change in its features, levels aside."""
        width = w.shape[-1]
        if not self.angles.numel():
            return change[..., :width]
        angle, cosines = w[..., self.angles], change[..., width : width + self.angles.shape[0]]
        turn = angle.cos() * change[..., self.angles] - angle.sin() * cosines
        return change[..., :width].index_copy(-1, self.angles, turn * self.angle_scale)
