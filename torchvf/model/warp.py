"""Nearly logarithmic axes, for columns whose values and noise span decades."""

import torch
from torch import Tensor

from torchvf.model.fitted import Fitted


class Warp(Fitted, tag="warp"):
    """``z = offset + gain * asinh((x − origin) / knee)`` in the columns whose gain is not zero.

    That is a logarithm above the knee and a line below it, so it takes any real number. Gain and
    offset give ``z`` about the centre and spread of ``x``. States may lack the last columns.
    """

    origin: Tensor  # (D,)
    knee: Tensor  # (D,)
    gain: Tensor  # (D,)
    offset: Tensor  # (D,)
    side: (
        Tensor  # (D,) ±1 where all data lie on one side, so far out that this is a logarithm; or 0
    )

    def forward(self, x: Tensor) -> Tensor:
        origin, knee, gain, offset = self._for(x)
        return torch.where(gain > 0, offset + gain * ((x - origin) / knee).asinh(), x)

    def inverse(self, z: Tensor) -> Tensor:
        origin, knee, gain, offset = self._for(z)
        angle = (z - offset) / gain.where(gain > 0, torch.inf)
        return torch.where(gain > 0, origin + knee * angle.sinh(), z)

    def stretch(self, x: Tensor) -> Tensor:
        """``dx/dz`` at the states."""
        origin, knee, gain, _ = self._for(x)
        return torch.where(gain > 0, (x - origin).hypot(knee) / gain.where(gain > 0, 1), 1)

    def bend(self, x: Tensor) -> Tensor:
        """``d²x/dz²`` at the states."""
        origin, _, gain, _ = self._for(x)
        return (x - origin) / gain.where(gain > 0, torch.inf) ** 2

    def of_columns(self, columns: Tensor) -> "Warp":
        return Warp(**{name: part[columns] for name, part in self.named_buffers()})

    def _for(self, x: Tensor) -> list[Tensor]:
        parts = self.origin, self.knee, self.gain, self.offset
        return [part[: x.shape[-1]].to(x) for part in parts]


class Levels(Fitted, tag="levels"):
    """The values of warped columns, as further features ``sinh(slope * w + shift) / size``.

    On a logarithmic axis the velocity is a rate per head, which mass action makes a polynomial in
    the values and not in their logarithms.
    """

    columns: Tensor  # (V,) working coordinates
    slope: Tensor  # (V,)
    shift: Tensor  # (V,)
    size: Tensor  # (V,)

    @classmethod
    def of(cls, warp: Warp, centre: Tensor, scale: Tensor, z: Tensor) -> "Levels":
        """For ``w = (z − centre) / scale``, and of about unit size on the sample ``z``."""
        columns = warp.gain.nonzero()[:, 0]
        gain, offset = warp.gain[columns], warp.offset[columns]
        size = ((z[:, columns] - offset) / gain).sinh().pow(8).nanmean(0) ** 0.125
        slope, shift = scale[columns] / gain, (centre[columns] - offset) / gain
        return cls(columns=columns, slope=slope, shift=shift, size=size)

    def forward(self, w: Tensor) -> Tensor:
        return (self.slope * w[..., self.columns] + self.shift).sinh() / self.size
