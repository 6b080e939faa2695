"""Sensors as they are: the data that a fit should see, and the way back to the user's columns."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchvf.data.layout import listed
from torchvf.data.trajectories import Trajectories
from torchvf.inference.scaling import Blocks
from torchvf.model.chart import Chart, Repeats
from torchvf.model.fitted import Fitted
from torchvf.model.warp import Warp
from torchvf.numerics.readings import (
    held_columns,
    is_one_sided,
    knee_of,
    stale_cells,
    twins,
    wrapped_columns,
)
from torchvf.numerics.windows import owners

SAMPLE_ROWS, SAMPLE_CELLS = 2**13, 2**18  # that sensors are judged on
TWIN_ROWS = 512  # that suggest a copy, which all the data must then bear out
MAX_WIDTH = 64  # among more columns no single one matters, and each test costs a pass
ROUNDING = 4  # a column that varies by fewer units in its last place is constant
FAR_OUT = 5.0  # from here on asinh is a logarithm, to 1e-4 in its slope
STRAY = 8.0  # times a copy's usual distance from its source: it is no copy if it strays further


@dataclass(frozen=True)
class Sensors:
    """Column ``i`` reads ``gain[i] * x[source[i]] + offset[i]``; a constant has a gain of zero."""

    source: Tensor  # (D,)
    gain: Tensor  # (D,)
    offset: Tensor  # (D,)
    held: Tensor  # (H,) the columns that repeat a reading until the next update
    warp: Warp | None
    wrapped: dict[int, float]  # columns that look like angles and are not declared, with periods

    @classmethod
    def of(cls, data: Trajectories, may_change_columns: bool = True) -> "Sensors":
        """Unless a fit ``may_change_columns``, only holds are looked for."""
        blocks = Blocks.of(data, 0).split(min(SAMPLE_ROWS, SAMPLE_CELLS // data.dim))[0]
        sample = data.pieces(blocks.starts, blocks.stops)
        y, owner = sample.y.double(), owners(sample.offsets)
        source, ones = torch.arange(data.dim, device=y.device), y.new_ones(data.dim)
        wrapped = wrapped_columns(y, owner) if len(y) else {}  # declared ones come unwrapped
        plain = cls(source, ones, 0 * ones, held_columns(y, owner), None, wrapped)
        if data.dim > MAX_WIDTH or data.layout.grid or not (may_change_columns and len(y)):
            return plain
        found = cls(*_copies(data, y), plain.held, None, wrapped)
        found = found if len(found.kept) else plain
        one_sided = is_one_sided(y).tolist()
        straight = [c for c in found.kept.tolist() if one_sided[c] and c not in data.periods]
        knees = {c: knee for c in straight if (knee := knee_of(y[:, c], sample.t, owner))}
        return replace(found, warp=found._warp(y, knees)) if knees else found

    @property
    def kept(self) -> Tensor:
        """The columns that a fit sees."""
        return self._is_kept.nonzero()[:, 0]

    @property
    def spare(self) -> Tensor:
        return (~self._is_kept).nonzero()[:, 0]

    @property
    def _is_kept(self) -> Tensor:
        own = torch.arange(len(self.source), device=self.source.device)
        return (self.source == own) & (self.gain != 0)

    def read(self, data: Trajectories) -> Trajectories:
        """The kept columns, warped, and missing where they were held."""
        data, kept = as_updates(data, self.held), self.kept.tolist()
        if self.warp:
            data = data.with_values(self.warp.forward(data.y))
        if len(kept) == data.dim:
            return data
        names = tuple(data.names[column] for column in kept)
        periods = {kept.index(c): period for c, period in data.periods.items() if c in kept}
        return data.with_values(data.y[:, kept], replace(data.layout, names=names, periods=periods))

    @property
    def kept_warp(self) -> Warp | None:
        return self.warp and self.warp.of_columns(self.kept)

    def widened(self, chart: Chart) -> Chart:
        """The ``chart`` of what `read` gave, as that of the user's columns and any after them."""
        parts: dict[str, Tensor | Fitted] = {}
        if len(self.held) or len(self.spare):
            parts["repeats"] = Repeats(held=self.held, spare=self.spare)
        if self.warp:
            more = len(chart.centre) - len(self.kept)
            named = dict(self.warp.named_buffers())
            padded = {k: torch.cat([v, v.new_full((more,), k == "knee")]) for k, v in named.items()}
            parts["warp"] = Warp(**padded)
        if len(self.spare):
            parts |= self._frame(chart)
        return chart.with_parts(**parts)

    def notes(self, names: tuple[str, ...]) -> list[str]:
        """What was done to which columns, for the report."""
        own = torch.arange(len(names), device=self.source.device)
        groups = {
            "Left out as constant": own[self.gain == 0],
            "Left out as copies of other columns": own[~self._is_kept & (self.gain != 0)],
            "Held between updates, so repeats count as missing": self.held,
            "Fitted on a logarithmic axis": own[self.warp.gain > 0] if self.warp else own[:0],
        }
        named = {text: [names[i] for i in group.tolist()] for text, group in groups.items()}
        return [f"{text}: {listed(group)}." for text, group in named.items() if group]

    def _frame(self, chart: Chart) -> dict[str, Tensor]:
        """Copies share a coordinate. Each one's scale grows, so that all count as one."""
        kept, is_constant = self.kept, self.gain == 0
        mix = (self.source[:, None] == kept) * self.gain[:, None]
        mix = torch.block_diag(mix, torch.eye(len(chart.centre) - len(kept)).to(mix))
        offset = torch.cat([self.offset, mix.new_zeros(len(mix) - len(is_constant))])
        copies = (mix != 0).sum(0).to(mix).sqrt()
        scale, frame = mix.abs() @ (chart.scale * copies), mix.sign() / copies
        return {
            "centre": mix @ chart.centre + offset,
            "scale": scale.where(scale > 0, offset.abs().where(offset != 0, 1)),
            "noise": mix.abs() @ chart.noise,
            "frame": frame @ chart.frame if chart.frame.numel() else frame,
        }

    def _warp(self, y: Tensor, knees: dict[int, float]) -> Warp:
        knee, gain, offset, side = y.new_ones(y.shape[1]), *y.new_zeros(3, y.shape[1])
        for column, knee[column] in knees.items():
            values = y[:, column][y[:, column].isfinite()]
            angles = (values / knee[column]).asinh()
            gain[column] = values.std() / angles.std()
            offset[column] = values.mean() - gain[column] * angles.mean()
            side[column] = float(angles.min() > FAR_OUT) - float(angles.max() < -FAR_OUT)
        size = self.gain.abs()
        return Warp(
            origin=self.offset,
            knee=knee[self.source] * size.where(size > 0, 1),
            gain=gain[self.source] * size,
            offset=offset[self.source] * self.gain + self.offset,
            side=side[self.source] * self.gain.sign(),
        )


def as_updates(data: Trajectories, held: Tensor) -> Trajectories:
    """The data with the ``held`` columns missing between their updates."""
    if not len(held):
        return data
    y, held = data.y.clone(), held.to(data.y.device)
    y[:, held] = y[:, held].masked_fill(stale_cells(y[:, held], owners(data.offsets)), torch.nan)
    return data.with_values(y)


def _copies(data: Trajectories, sample: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Source, gain and offset of each column: suggested by the sample, and true of all the data."""
    source, gain, offset = twins(sample[:TWIN_ROWS])
    level, rounding = (
        sample.nan_to_num(-torch.inf).amax(0),
        ROUNDING * torch.finfo(data.y.dtype).eps,
    )
    is_constant = (sample - level).abs().nan_to_num().amax(0) <= rounding * level.abs()
    is_constant &= level.isfinite()
    gain, offset = gain.where(~is_constant, 0), offset.where(~is_constant, level)
    own = torch.arange(len(source), device=source.device)
    for column in own[(source != own) | is_constant].tolist():
        original, line = int(source[column]), (gain[column], offset[column])
        if column == original:
            is_copy = (
                is_constant[column]
                and not ((data.y[:, column] - line[1]).abs() > rounding * line[1].abs()).any()
            )
        else:
            gaps = (data.y[:, column] - (line[0] * data.y[:, original].double() + line[1])).abs()
            usual = (sample[:, column] - (line[0] * sample[:, original] + line[1])).abs().nanmean()
            adds = data.y[:, original].isnan() & ~data.y[:, column].isnan()
            limit = STRAY * usual + rounding * sample[:, column].abs().nan_to_num().max()
            is_copy = not ((gaps > limit) | adds).any() and column not in data.periods
        if not is_copy or original in data.periods:
            source[column], gain[column], offset[column] = column, 1, 0
    return source, gain, offset
