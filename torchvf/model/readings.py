"""What the laws of a network or grid read, and which of it each output does."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from torchvf.model.chart import Chart
from torchvf.model.fitted import Fitted
from torchvf.numerics.tracing import is_recording

PLAIN, SINE, COSINE, LOGARITHM = range(4)
CHUNK_CELLS, MIN_ROWS = 2**18, 16  # of the work arrays of a query
LOG_FLOOR = 0.01  # of a column's scale: smaller values, and noisy negative ones, read about alike


def user_columns(chart: Chart) -> Tensor:
    """``(K,)``: the user's column behind each working coordinate, of a chart that mixes none."""
    if chart.frame.numel():
        return chart.frame.abs().argmax(0)
    return torch.arange(len(chart.scale), device=chart.scale.device)


class Readings(Fitted, tag="readings"):
    """What laws read: the columns and inputs in the user's units, in which a law can be shared.

    An angle is read as its sine, and once more as its cosine. A column that is never negative is
    also read as its logarithm, of which a saturating curve is a Hill function. Columns come first
    here: ``(K + U, ...)`` working coordinates and scaled inputs give ``(R, ...)`` readings.
    """

    centre: Tensor  # (K + U, 1); for an angle, in radians
    scale: Tensor  # (K + U, 1)
    angles: Tensor  # (P,)
    angle_scale: Tensor  # (P, 1)
    positives: Tensor  # (Q,)
    floors: Tensor  # (Q, 1)
    width: int  # K

    @classmethod
    def of(cls, chart: Chart, positives: Tensor) -> Self:
        unit = torch.ones_like(chart.scale).index_copy(0, chart.angles, chart.scale[chart.angles])
        scale = torch.cat([chart.scale / unit, chart.input_scale])[:, None]
        return cls(
            centre=torch.cat([chart.centre / unit, chart.input_centre])[:, None],
            scale=scale,
            angles=chart.angles,
            angle_scale=chart.angle_scale[:, None],
            positives=positives,
            floors=LOG_FLOOR * scale[positives],
            width=len(unit),
        )

    @property
    def columns(self) -> Tensor:
        """``(R,)``: the column or input behind each reading."""
        return torch.cat(
            [torch.arange(len(self.scale)).to(self.angles), self.angles, self.positives]
        )

    @property
    def kinds(self) -> Tensor:
        sizes = self.angles.new_tensor([len(self.scale), len(self.angles), len(self.positives)])
        kinds = sizes.new_tensor([PLAIN, COSINE, LOGARITHM]).repeat_interleave(sizes)
        return kinds.index_fill(0, self.angles, SINE)

    def lowered(self, arguments: Tensor) -> Tensor:
        """A model's arguments ``(B, F + U)`` as working coordinates and inputs ``(K + U, B)``."""
        rows, count, inputs = arguments.T, self.angles.shape[0], self.scale.shape[0] - self.width
        if rows.shape[0] == self.scale.shape[0]:
            return rows
        sines, cosines = rows[self.angles], rows[self.width : self.width + count]
        angles = torch.atan2(sines * self.angle_scale, cosines * self.angle_scale + 1)
        rows = torch.cat([rows[: self.width], rows[rows.shape[0] - inputs :]])
        return rows.index_copy(0, self.angles, angles)

    def forward(self, w: Tensor) -> Tensor:
        x = torch.addcmul(self.centre, w.flatten(1), self.scale)
        if self.angles.shape[0] or self.positives.shape[0]:
            angles, logs = x[self.angles], x[self.positives].hypot(self.floors).log()
            x = torch.cat([x.index_copy(0, self.angles, angles.sin()), angles.cos(), logs])
        return x.unflatten(1, w.shape[1:])

    def slopes(self, w: Tensor) -> Tensor:
        """Each reading's derivative in the working coordinate of its column."""
        x = torch.addcmul(self.centre, w.flatten(1), self.scale)
        angles, positives = x[self.angles], x[self.positives]
        plain = torch.ones_like(x).index_copy(0, self.angles, angles.cos())
        slopes = torch.cat([plain, -angles.sin(), positives / (positives**2 + self.floors**2)])
        return (slopes * self.scale[self.columns]).unflatten(1, w.shape[1:])


class Slots(Fitted, tag="slots"):
    """The few readings that each output depends on, centred and scaled as its law takes them."""

    readings: Readings
    outputs: Tensor  # (S,) the output that each slot belongs to
    sources: Tensor  # (S,) its reading
    centres: Tensor  # (S, 1)
    gains: Tensor  # (S, 1)

    @property
    def columns(self) -> Tensor:
        """``(S,)``: the column or input behind each slot."""
        return self.readings.columns[self.sources]

    def forward(self, arguments: Tensor) -> Tensor:
        """``(B, F + U) -> (S, B)``."""
        readings = self.readings(self.readings.lowered(arguments).contiguous())
        return (readings.index_select(0, self.sources) - self.centres) * self.gains

    @staticmethod
    def in_chunks(function: Callable[[Tensor], Tensor], arguments: Tensor, cost: int) -> Tensor:
        """The transpose of ``function``, on as many rows at once as keep it in cache."""
        rows = max(CHUNK_CELLS // max(cost, 1), MIN_ROWS)
        if is_recording() or arguments.shape[0] <= rows:
            return function(arguments).T
        return torch.cat([function(part).T for part in arguments.split(rows)])
