"""Reading trajectories in chunks of bounded size, and finding their working coordinates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvf.data.trajectories import Trajectories
from torchvf.inference.progress import progress
from torchvf.model.chart import Chart
from torchvf.numerics.coordinates import principal_axes, squared_distances
from torchvf.numerics.neighbors import kmeans
from torchvf.numerics.windows import cut_evenly, owners, steps

CHUNK_CELLS = 2**23  # numbers read at once
CHUNK_ROWS = 2**18
BLOCK_ROWS = 2**13  # longer trajectories are cut, so that any chunk is a fair sample of them
MAX_WIDTH = 320  # wider data without sparse laws are projected, so that kernels cost no more
STATE_AXES, CHANGE_AXES = 64, 128  # in that frame
LEADING_AXES = 24  # enough to tell the states apart
LAG_MOVE = 0.3  # of the spread: changes are taken over as many samples as move the state this far
FILL_ROUNDS = 6  # of filling missing cells of wide data from the frame
ROUNDING = 4  # a column that varies by fewer units in its last place is constant


class Samples(NamedTuple):
    """Flat rows in working coordinates; NaN marks a missing cell."""

    t: Tensor  # (N,)
    w: Tensor  # (N, K)
    u: Tensor  # (N, U)
    owner: Tensor  # (N,) the block that a row is from


@dataclass(frozen=True)
class Blocks:
    """Row ranges of trajectories, in random order."""

    data: Trajectories
    starts: Tensor
    stops: Tensor

    @classmethod
    def of(cls, data: Trajectories, seed: int) -> "Blocks":
        rows = max(min(BLOCK_ROWS, CHUNK_CELLS // data.dim // 4), 64)
        first, last = cut_evenly(data.offsets, rows)
        order = torch.randperm(len(first), generator=torch.Generator().manual_seed(seed))
        return cls(data, first[order], last[order] + 1)

    def __len__(self) -> int:
        return len(self.starts)

    def split(self, rows: float) -> tuple["Blocks", "Blocks"]:
        """The first blocks, with at most ``rows`` rows unless one has more, and the rest."""
        count = max(int(((self.stops - self.starts).cumsum(0) <= rows).sum()), 1)
        parts = slice(count), slice(count, None)
        head, tail = (Blocks(self.data, self.starts[part], self.stops[part]) for part in parts)
        return head, tail

    def chunks(self, rows: float = CHUNK_ROWS) -> Iterator["Blocks"]:
        """The blocks in groups that are small enough to read at once."""
        rest = self
        while len(rest):
            chunk, rest = rest.split(min(rows, CHUNK_ROWS, CHUNK_CELLS // self.data.dim))
            yield chunk

    def read(self) -> Trajectories:
        return self.data.pieces(self.starts, self.stops).without_glitches()


def find_chart(sample: Trajectories, blocks: Blocks, project: bool = True) -> Chart:
    """Centres and scales from a sample. ``noise`` and ``rate`` are left for later steps."""
    centre, scale = _standardisation(sample.y)
    angles = torch.tensor(sorted(sample.periods), dtype=torch.int64, device=centre.device)
    scale[angles] = centre.new_tensor([sample.periods[i] for i in angles.tolist()]) / (2 * torch.pi)
    turns = torch.exp(1j * sample.y[:, angles] / scale[angles])
    mean = torch.complex(turns.real.nanmean(0), turns.imag.nanmean(0))
    # Angles that are logged from zero to a full turn keep their centre in that range.
    is_beyond = sample.y[:, angles] / scale[angles] > mean.angle() + torch.pi
    is_mostly = is_beyond.sum(0) > 0.75 * turns.isfinite().sum(0)
    centre[angles] = (mean.angle() + 2 * torch.pi * is_mostly.to(scale)) * scale[angles]
    input_centre, input_scale = _standardisation(_inputs(sample))
    chart = Chart(
        centre=centre,
        scale=scale,
        noise=torch.zeros_like(scale),
        frame=centre.new_empty(0),
        angles=angles,
        angle_scale=(1 - mean.abs() ** 2).clamp(min=1e-12).sqrt(),
        input_centre=input_centre,
        input_scale=input_scale,
        step=steps(sample.t, sample.offsets).median(),
        rate=centre.new_zeros(()),
        span=torch.stack(blocks.data.t.aminmax()),
    )
    if project and sample.dim > MAX_WIDTH and not len(angles):
        chart.frame = _frame(sample, blocks, chart)
    return chart


def encode(data: Trajectories, chart: Chart) -> Samples:
    """The rows that hold any value, in working coordinates."""
    w = _standardise(data, chart)
    missing = w.isnan()
    rows = ~missing.all(1)
    if chart.frame.numel():
        w = w.nan_to_num_()
        for _ in range(FILL_ROUNDS if missing.any() else 0):
            w = torch.where(missing, w @ chart.frame @ chart.frame.T, w)
        w = w @ chart.frame
    samples = Samples(data.t, w, chart.encode_inputs(_inputs(data)), owners(data.offsets))
    return samples if rows.all() else Samples(*(part[rows] for part in samples))


def _inputs(data: Trajectories) -> Tensor:
    return data.y[:, :0] if data.u is None else data.u


def _standardise(data: Trajectories, chart: Chart) -> Tensor:
    return (data.y - chart.centre).div_(chart.scale)


def _standardisation(y: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and extent; a constant column is scaled by its size.

    The extent is an eighth-power mean. A standard deviation would magnify the columns that are
    rarely active, as neurons are, and with them the least visited regions.
    """
    values = y.to(torch.float64, copy=True)
    count = len(y) - y.isnan().sum(0)
    centre = (values.nansum(0) / count).nan_to_num()
    largest = values.sub_(centre).abs_().nan_to_num_().amax(0)
    scale = largest * (values.div_(largest).square_().square_().square_().sum(0) / count) ** 0.125
    varies = scale > ROUNDING * torch.finfo(y.dtype).eps * centre.abs()
    return centre, torch.where(varies, scale, torch.where(centre != 0, centre.abs(), 1))


def _frame(sample: Trajectories, blocks: Blocks, chart: Chart) -> Tensor:
    """Axes for the states and for their changes, from one pass over all the data.

    Principal axes miss what is small but fast. So the changes are also summed under smooth bumps
    in the leading coordinates, which averages their noise away as a regression would.
    """
    w = _standardise(sample, chart).nan_to_num_().float()
    axes = principal_axes(w, STATE_AXES)[1].float()
    z = w @ axes[:, :LEADING_AXES]
    spread, centres = z.var(0).sum().clamp(min=1e-12), kmeans(z, CHANGE_AXES, 0)[0]
    lags = [lag for lag in (2, 4, 8, 16, 32) if 4 * lag <= sample.lengths.median()]
    moved = [(z[lag:] - z[:-lag]).square().sum(1).median() / spread for lag in lags]
    lag = max([lag for lag, move in zip(lags, moved, strict=True) if move < LAG_MOVE**2], default=1)

    total = w.new_zeros(w.shape[1], STATE_AXES + len(centres))
    for chunk in progress(list(blocks.chunks()), "reading"):
        data = chunk.data.pieces(chunk.starts, chunk.stops)
        w, owner = _standardise(data, chart).nan_to_num_().float(), owners(data.offsets)
        scores = w @ axes
        middles = (scores[lag:] + scores[:-lag])[:, :LEADING_AXES] / 2
        bumps = (1 + squared_distances(middles, centres) / spread).pow(-2)
        bumps *= (owner[lag:] == owner[:-lag])[:, None]
        tests = pad(bumps, (0, 0, lag, 0)) - pad(bumps, (0, 0, 0, lag))
        total += w.T @ torch.cat([scores, tests], 1)
    return torch.linalg.qr(total.double()).Q.contiguous()
