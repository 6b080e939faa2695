"""From trajectories to nodes: noise levels, missing cells, condensing and smoothing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.inference.condensing import (
    GAP_STEPS,
    MIN_NOISE,
    WINDOW,
    Condensed,
    Condenser,
    require_steps,
    tune_condenser,
)
from torchvf.inference.progress import progress
from torchvf.inference.scaling import CHUNK_CELLS, Blocks, Samples, encode, find_chart
from torchvf.inference.sensors import Sensors
from torchvf.inference.statespace import MAX_WIDTH
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.model.noise import NoiseLaw
from torchvf.model.warp import Levels, Warp
from torchvf.numerics.coordinates import signal_axes
from torchvf.numerics.smoothing import (
    Smoother,
    smooth,
    tune_smoother,
)
from torchvf.numerics.windows import MIN_UNITS, is_held_out, thin

MIN_WINDOWS = 10  # small data get shorter windows, so that some can be held out
MIN_WINDOW = 6
TUNING_NODES = 24_000  # settings are tuned on about this many; the rest streams through the fit
SLOW_STEPS = 8  # this many gaps in a row are no gaps, but a stretch that is sampled more slowly
MAX_SLOW_STEP = 1.0  # over the data's rate: slower sampling would blur what the rest resolves
CLEAN = 3e-3  # of the spread: less noise may be no more than the smoother's own error
LAW_NODES = 4000  # enough to see how noise grows with the value


@dataclass(frozen=True)
class Denoiser:
    """Projection on the directions that stand above the noise, then smoothing along time."""

    analysis: Tensor  # (K, r) to components, in which one sample has unit noise; (0, K) for none
    synthesis: Tensor  # (r, K) and back
    smoother: Smoother
    law: NoiseLaw | None = None  # which then weighs the cells

    @classmethod
    def tuned(cls, nodes: Nodes, noise: Tensor) -> "Denoiser":
        axes = signal_axes((nodes.y * nodes.weight.sqrt()[..., None])[nodes.valid] / noise)
        analysis = axes / noise[:, None]
        smoother = tune_smoother(nodes.t, nodes.weight, nodes.y @ analysis, nodes.step)
        return cls(analysis, axes.T * noise, smoother)

    @classmethod
    def by_column(cls, nodes: Nodes) -> "Denoiser":
        """For motion that fills its columns: each is smoothed by itself."""
        none = nodes.y[0, :0]
        return cls(none, none.T, tune_smoother(nodes.t, nodes.weight, nodes.y, nodes.step))

    def __call__(self, nodes: Nodes) -> Nodes:
        y = nodes.y @ self.analysis if len(self.analysis) else nodes.y
        x, v, _ = smooth(nodes.t, nodes.weight, y, self.smoother)
        x, v = (x @ self.synthesis, v @ self.synthesis) if len(self.analysis) else (x, v)
        return self.weighed(nodes.with_states(x, v))

    def weighed(self, nodes: Nodes) -> Nodes:
        return replace(nodes, seen=nodes.seen / self.law.forward(nodes.x)) if self.law else nodes


@dataclass(frozen=True)
class Prepared:
    """All that an estimator needs. Tune on ``train`` against ``held``; then fit ``nodes``."""

    condenser: Condenser
    denoiser: Denoiser | None  # none where velocities were measured
    nodes: Nodes  # train and held together, unless held is the user's validation data
    train: Nodes
    held: Nodes  # empty where the data are too few
    rest: Blocks  # data beyond what tuning needs
    sensors: Sensors | None = None  # that read the data
    glitches: float = 0.0  # share of the cells that were taken for such, and then filled
    dropped: float = 0.0  # share of the samples in which too little was known to fill them

    @property
    def chart(self) -> Chart:
        return self.condenser.chart

    @property
    def grid(self) -> tuple[int, ...] | None:
        return self.rest.data.layout.grid

    @property
    def user_chart(self) -> Chart:
        """The chart to the values that the user measured, where those were warped."""
        return self.chart.with_parts(warp=self.sensors.kept_warp if self.sensors else None)

    @property
    def noise(self) -> Tensor:
        """``(K,)``: the standard deviation of ``y`` at a node of weight one."""
        return self.condenser.noise

    def more(self) -> Iterator[Nodes]:
        """The nodes of large data that ``nodes`` leaves out, in chunks of bounded size."""
        chunks = list(self.rest.chunks(_tuning_rows(self.condenser)))
        for chunk in progress(chunks, "fitting"):
            if self.condenser.has_steps(flat := _read(chunk, self.condenser)):
                nodes = self.condenser.windows(flat, WINDOW)
                yield self.denoiser(nodes) if self.denoiser else nodes


def prepare(
    data: Trajectories,
    validation: Trajectories | None,
    seed: int,
    held_inputs: Tensor | None = None,
    sensors: Sensors | None = None,
    project: bool = True,
) -> Prepared:
    """Find the coordinates and noise levels of ``data``, and turn them into smoothed nodes.

    Unless it may ``project``, it mixes no columns, and its cost is linear in their number.
    """
    require_steps(len(data.t) - len(data))
    blocks = Blocks.of(data, seed)
    first = next(blocks.chunks())
    sample = first.read()
    chart = find_chart(sample, blocks, project)
    if warp := sensors.kept_warp if sensors else None:
        chart.levels = Levels.of(warp, chart.centre, chart.scale, sample.y)
    samples = encode(sample, chart)
    condenser = replace(tune_condenser(samples, chart), held=held_inputs)
    chart.noise = _column_noise(sample, condenser)

    tuning, rest = blocks.split(_tuning_rows(condenser))
    while True:
        flat = (
            condenser.condense(samples) if len(tuning) == len(first) else _read(tuning, condenser)
        )
        if not condenser.has_steps(flat):
            raise _too_empty(sample)
        length = min(WINDOW, max(MIN_WINDOW, len(flat.t) // MIN_WINDOWS))
        nodes = condenser.windows(flat, length)
        denoiser = Denoiser.tuned(nodes, condenser.noise) if project else Denoiser.by_column(nodes)
        nodes = denoiser(nodes)
        chart.rate = _rate(nodes, chart)
        if (slowest := _slowest_step(samples, float(chart.rate))) <= condenser.gap:
            break
        condenser = replace(condenser, gap=GAP_STEPS * slowest)

    if law := _noise_law(nodes.thinned(LAW_NODES), chart, condenser.noise, warp):
        chart.noise_law, denoiser = law, replace(denoiser, law=law)
        nodes = denoiser.weighed(nodes)
    lost = sample.y.isnan().sum() - data.pieces(first.starts, first.stops).y.isnan().sum()
    glitches, rows = float(lost) / sample.y.numel(), int((tuning.stops - tuning.starts).sum())
    losses = glitches, 1 - float(flat.weight.sum()) / rows
    if validation is None:
        out = hold_out(nodes)
        return Prepared(condenser, denoiser, nodes, nodes[~out], nodes[out], rest, sensors, *losses)
    held = Blocks.of(validation, seed).split(_tuning_rows(condenser))[0]
    if not (len(held) and condenser.has_steps(flat := _read(held, condenser))):
        raise ValueError(
            "validation needs a trajectory with all columns at two samples or more, at most "
            f"{condenser.gap:.3g} apart; is it sampled like the data, and in their unit of time?"
        )
    judged = denoiser(condenser.windows(flat, length))
    return Prepared(condenser, denoiser, nodes, nodes, judged, rest, sensors, *losses)


def _noise_law(nodes: Nodes, chart: Chart, noise: Tensor, warp: Warp | None) -> NoiseLaw | None:
    """How noise grows with the value, for states narrow enough for a filter, which heeds that."""
    if len(chart.centre) > MAX_WIDTH:
        return None
    zero = (-chart.centre / chart.scale).index_fill(0, chart.angles, torch.nan)
    zero = zero.masked_fill((noise < CLEAN) | (warp.gain > 0 if warp else False), torch.nan)
    misses = (nodes.y - nodes.x) * (nodes.weight[..., None] * nodes.seen).sqrt()
    misses = misses.masked_fill(nodes.seen == 0, torch.nan)
    return NoiseLaw.of(nodes.x[nodes.valid], misses[nodes.valid], zero)


def _too_empty(data: Trajectories) -> ValueError:
    share, column = data.y.isnan().double().mean(0).max(0)
    return ValueError(
        f"too few samples show the whole state: column {data.names[int(column)]!r} is missing "
        f"in {float(share):.1%} of them; leave out the columns that were seldom measured"
    )


def _tuning_rows(condenser: Condenser) -> float:
    nodes = min(TUNING_NODES, max(CHUNK_CELLS / len(condenser.noise), MIN_WINDOWS * WINDOW))
    return nodes * max(condenser.width / float(condenser.chart.step), 1)


def _read(blocks: Blocks, condenser: Condenser) -> Condensed:
    parts, done = [], 0
    for chunk in blocks.chunks():
        part = condenser.condense(encode(chunk.read(), condenser.chart))
        parts.append(part._replace(owner=part.owner + done))
        done += len(chunk)
    width = max(part.seen.shape[1] for part in parts)
    parts = [part._replace(seen=part.seen.expand(-1, width)) for part in parts]
    return Condensed(*map(torch.cat, zip(*parts, strict=True)))


def _slowest_step(samples: Samples, rate: float) -> float:
    """The longest step that a whole stretch of samples keeps up and that still shows the motion."""
    steps = samples.t.diff()[samples.owner.diff() == 0]
    kept_up = steps.unfold(0, min(SLOW_STEPS, len(steps)), 1).amin(1)
    return float(kept_up.masked_fill(kept_up * rate > MAX_SLOW_STEP, 0).max())


def _column_noise(sample: Trajectories, condenser: Condenser) -> Tensor:
    """The noise in each of the user's columns, in their units."""
    chart = condenser.chart
    if not chart.frame.numel():
        return condenser.noise * chart.scale
    y = sample.y[thin(len(sample.y), 1024)]
    outside = y - chart.decode(chart.encode(torch.where(y.isnan(), chart.centre, y)))
    inside = chart.decode_variance(condenser.noise**2)
    return (outside.square().nanmean(0).nan_to_num() + inside).sqrt()


def _rate(nodes: Nodes, chart: Chart) -> Tensor:
    """Typical speed over spread; for data at rest, one over the length of a window."""
    x, v = nodes.x[nodes.valid], nodes.v[nodes.valid]
    v[:, chart.angles] /= chart.angle_scale
    spread = chart.lift(x).var(0).sum().clamp(min=MIN_NOISE**2)
    return (
        (v.square().sum(1).mean() / spread).sqrt().clamp(1 / float(nodes.t.max()), 2 / nodes.step)
    )


def hold_out(nodes: Nodes) -> Tensor:
    """Which windows to hold out. Blocks come in random order, so a stride picks at random."""
    groups = nodes.group.unique(return_inverse=True)[1]
    if groups.max() + 1 < MIN_UNITS:
        groups = torch.arange(len(nodes), device=groups.device)
    return is_held_out(groups)
