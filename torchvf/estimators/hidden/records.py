"""The measured data as long windows, under any timing of the inputs."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.inference.condensing import Condenser
from torchvf.inference.preparation import TUNING_NODES, Prepared, hold_out, prepare
from torchvf.inference.scaling import Blocks, Samples
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.model.timing import Timing
from torchvf.numerics.coordinates import principal_axes
from torchvf.numerics.windows import owners

MAX_MEASURED = 8  # more columns are reduced to principal components ...
FAINT = 1e-3  # ... that stand above the noise, and leave at most this share of the variance
SPAN = 32.0  # of a window, over the data's rate: long enough for slow errors to build up ...
LENGTHS = 100, 256  # ... within these numbers of nodes
WHOLE = 320  # nodes: a run of no more is one window, so that it has one set of constants
PIECES, MIN_PIECE = 4, 16  # too few windows to hold one out are cut anew, into this many and long
MAX_STEP = 0.15  # over the data's rate: hidden variables may move faster than the readings show
MAX_GAP = 1.5  # over the data's rate: a run is cut at a longer step
MIN_CLIPPED = 0.005  # share of a column's readings at its extreme, for a sensor that saturates ...
PILE = 5  # ... and how many times those at any of the values next to it


@dataclass(frozen=True)
class Records:
    data: Trajectories
    validation: Trajectories | None
    prepared: Prepared
    condenser: Condenser
    axes: Tensor | None  # (K, M) principal components, where the columns are too many
    seed: int

    @classmethod
    def of(cls, data: Trajectories, validation: Trajectories | None, seed: int) -> "Records":
        prepared = prepare(data, None, seed)
        chart, condenser = prepared.chart, prepared.condenser
        longest = float(chart.step * data.lengths.median()) / LENGTHS[0]
        width = min(condenser.width, MAX_STEP / float(chart.rate), longest)
        gap = max(condenser.gap, MAX_GAP / float(chart.rate))
        condenser = replace(condenser, width=width if width > 2 * chart.step else 0.0, gap=gap)
        states, axes = prepared.nodes.x[prepared.nodes.valid], None
        if states.shape[1] > MAX_MEASURED and not len(chart.angles):
            variances, axes = principal_axes(states, MAX_MEASURED + 1)
            left = 1 - variances.cumsum(0) / states.square().mean(0).sum()
            signal = prepared.denoiser.analysis.shape[1] if prepared.denoiser else len(left)
            axes = axes[:, : max(min(int((left > FAINT).sum()) + 1, signal), 1)]
        return cls(data, validation, prepared, condenser, axes, seed)

    @property
    def chart(self) -> Chart:
        return self.prepared.chart

    @property
    def is_wide(self) -> bool:
        """Whether even the principal components are too many for a filter."""
        return len(self.noise) > MAX_MEASURED

    @property
    def noise(self) -> Tensor:
        """``(M,)``: what a smoother takes for noise."""
        noise = self.prepared.noise
        return noise if self.axes is None else (noise**2 @ self.axes**2).sqrt()

    @cached_property
    def limits(self) -> Tensor | None:
        """The `saturation` in working coordinates; ``None`` if there is none."""
        if self.axes is not None or self.chart.frame.numel():
            return None
        limits = saturation(self.data)
        return self.chart.encode(limits) if limits.isfinite().any() else None

    def windows(self, timing: Timing | None) -> tuple[Nodes, Nodes, Nodes]:
        """All windows that are fitted, those of them that are not held out, and the held-out."""
        nodes = self._read(self.data, timing)
        if self.validation is not None:
            return nodes, nodes, self._read(self.validation, timing)
        pieces = nodes
        if not hold_out(nodes).any() and nodes.count >= PIECES * MIN_PIECE:
            pieces = self._read(self.data, timing, nodes.count // PIECES + 2)
        out = hold_out(pieces)
        return nodes, pieces[~out] if out.any() else nodes, pieces[out]

    def _read(self, data: Trajectories, timing: Timing | None, piece: int = 0) -> Nodes:
        chart, condenser = self.chart, self.condenser
        step = max(condenser.width, float(chart.step))
        blocks = Blocks.of(timing.shifted(data) if timing else data, self.seed)
        data = blocks.split(TUNING_NODES * step / float(chart.step))[0].read()
        u = data.y[:, :0] if data.u is None else data.u
        u, held = chart.encode_inputs(u), timing.held if timing and timing.held.any() else None
        if condenser.width and held is not None:  # to a wide node, a hold is half a step's delay
            u, held = torch.where(held, (u + torch.cat([u[:1], u[:-1]])) / 2, u), None
        y = data.y.to(u)
        w = chart.encode(y.where(y.isfinite(), chart.centre) if chart.frame.numel() else y)
        flat = condenser.condense(Samples(data.t, w, u, owners(data.offsets)))
        length = min(max(round(SPAN / step / float(chart.rate)), LENGTHS[0]), LENGTHS[1])
        run = int(condenser.runs(flat).diff().median())
        nodes = condenser.windows(flat, piece or (run if length < run <= WHOLE else length))
        nodes = replace(nodes, v=torch.zeros_like(nodes.v), held=held)
        if self.axes is None:
            return nodes
        y, seen = nodes.y @ self.axes, nodes.seen.mean(2, keepdim=True)
        return replace(nodes, y=y, x=y, v=0 * y, seen=seen)


def saturation(data: Trajectories) -> Tensor:
    """``(2, D)``: the least and greatest readings where they pile up, and else infinities."""
    limits = data.t.new_tensor([[-torch.inf], [torch.inf]]).repeat(1, data.dim)
    for column, readings in enumerate(data.y.T if data.dim <= MAX_MEASURED else ()):
        values, counts = readings[readings.isfinite()].unique(return_counts=True)
        if len(values) > 2 * PILE and column not in data.periods:
            beside = torch.stack([counts[1:PILE].max(), counts[-PILE:-1].max()])
            piled = counts[[0, -1]] > (PILE * beside).clamp(min=MIN_CLIPPED * len(readings))
            limits[:, column] = values[[0, -1]].to(limits).where(piled, limits[:, column])
    return limits
