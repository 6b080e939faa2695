"""From trajectories to nodes: noise levels, missing cells, condensing and smoothing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.inference.progress import progress
from torchvf.inference.scaling import CHUNK_CELLS, Blocks, Samples, encode, find_chart
from torchvf.inference.sensors import Sensors
from torchvf.inference.statespace import MAX_WIDTH
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.model.noise import NoiseLaw
from torchvf.model.warp import Levels, Warp
from torchvf.numerics.binning import bin_labels, bin_means, condense
from torchvf.numerics.coordinates import signal_axes
from torchvf.numerics.regression import from_other_columns
from torchvf.numerics.smoothing import (
    Smoother,
    fill_missing,
    resolved_share,
    smooth,
    tune_on_runs,
    tune_smoother,
)
from torchvf.numerics.windows import MIN_UNITS, cut_at_gaps, is_held_out, owners, thin, window_rows

WINDOW = 64  # nodes: a few periods of a typical oscillation
MIN_WINDOWS = 10  # small data get shorter windows, so that some can be held out
MIN_WINDOW = 6
MIN_STEPS = 4  # fewer steps between samples cannot show a field
TUNING_NODES = 24_000  # settings are tuned on about this many; the rest streams through the fit
NODES_PER_FREEDOM = 2.5  # nodes for each degree of freedom that one noisy trajectory resolves
CONDENSING_ROUND = 8  # the largest factor that one look at the data can justify
RESOLUTION = 1e-3  # of the spread: finer detail in clean data earns no further nodes
MAX_MOVE = 0.25  # of a column's scale, in one node: condensing that far costs no accuracy
MOVE_SAMPLES = 2**16
BRIEF = 5000  # a transient that is one step in this many may move twice as far in a node
SIMULATED, FINER = 1e-5, 3  # with less noise, condensing's own error shows: nodes are narrower
MIN_NOISE = 1e-7  # of the spread: what noise-free data are taken to have
GAP_STEPS = 2.5  # a run is never cut at fewer typical steps than this
SLOW_STEPS = 8  # this many gaps in a row are no gaps, but a stretch that is sampled more slowly
MAX_SLOW_STEP = 1.0  # over the data's rate: slower sampling would blur what the rest resolves
MAX_DOUBT = 0.25  # of the spread: rows whose filled cells are less certain are dropped
CLEAN = 3e-3  # of the spread: less noise may be no more than the smoother's own error
LAW_NODES = 4000  # enough to see how noise grows with the value
LOST = 0.5  # of the spread: a cell that time leaves less certain is filled from the other columns


class Condensed(NamedTuple):
    """Flat nodes, before smoothing."""

    t: Tensor
    y: Tensor
    u: Tensor
    weight: Tensor
    seen: Tensor
    owner: Tensor


@dataclass(frozen=True)
class Condenser:
    """How samples become nodes. It is tuned once, and then serves any number of chunks."""

    chart: Chart
    columns: Smoother  # of the samples
    width: float  # time that one node covers; zero keeps every sample
    gap: float  # a longer step ends a run
    held: Tensor | None = None  # (U,) the inputs that keep their value between samples, if any

    @property
    def noise(self) -> Tensor:
        """``(K,)``: the standard deviation of one sample, in working coordinates."""
        return self.columns.noise.clamp(min=MIN_NOISE)

    def condense(self, samples: Samples) -> Condensed:
        t, w, u, owner = samples
        seen = w.new_ones(len(w), 1)
        if w.isnan().any():
            seen = w.isfinite().to(w)
            w, variance = fill_missing(t, w, cut_at_gaps(t, owner, torch.inf), self.columns)
            kept = variance.mean(1) < MAX_DOUBT**2
            t, w, u, owner, seen = (part[kept] for part in (t, w, u, owner, seen))
            w = from_other_columns(w, variance[kept] > LOST**2)
        if not self.width or not len(t):
            return Condensed(t, w, u, torch.ones_like(t), seen, owner)
        offsets = cut_at_gaps(t, owner, self.gap)
        if self.held is not None:  # a sample at which an input jumps is a node by itself
            jumps = (u[:, self.held].diff(dim=0) != 0).any(1).nonzero()[:, 0] + 1
            offsets = torch.cat([offsets, jumps, jumps + 1]).unique()
        labels = bin_labels(t, offsets, self.width)
        t, values, weight, _ = condense(
            t, torch.cat([w, u], 1) if u.numel() else w, offsets, labels
        )
        y, u = values.tensor_split([w.shape[1]], 1)
        owner = owner.new_empty(len(t)).scatter_(0, labels, owner)
        return Condensed(t, y, u, weight, bin_means(seen, labels, weight), owner)

    def runs(self, flat: Condensed) -> Tensor:
        """The offsets of the stretches without a gap."""
        return cut_at_gaps(flat.t, flat.owner, self.gap + self.width)

    def has_steps(self, flat: Condensed) -> bool:
        """Whether any node has a neighbour, as `windows` needs."""
        return bool((self.runs(flat).diff() > 1).any())

    def windows(self, flat: Condensed, length: int) -> Nodes:
        """Nodes whose states are still the observations."""
        rows, valid = window_rows(self.runs(flat), length)
        t, y = flat.t[rows], flat.y[rows]
        turns = (y[..., self.chart.angles].mean(1, keepdim=True) / (2 * torch.pi)).round()
        y[..., self.chart.angles] -= 2 * torch.pi * turns
        weight, group = flat.weight[rows] * valid, flat.owner[rows[:, 0]]
        return Nodes(t - t[:, :1], weight, flat.seen[rows], y, y, y, flat.u[rows], group, self.held)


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
    _require_steps(len(data.t) - len(data))
    blocks = Blocks.of(data, seed)
    first = next(blocks.chunks())
    sample = first.read()
    chart = find_chart(sample, blocks, project)
    if warp := sensors.kept_warp if sensors else None:
        chart.levels = Levels.of(warp, chart.centre, chart.scale, sample.y)
    samples = encode(sample, chart)
    condenser = replace(_tune_condenser(samples, chart), held=held_inputs)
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


def _require_steps(count: int) -> None:
    if count < MIN_STEPS:
        raise ValueError(
            f"too few samples: expected at least {MIN_STEPS} steps between neighbouring samples of "
            f"a trajectory, got {count}. Is time on the axis that `axes` says, and are most cells "
            "filled?"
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


def _tune_condenser(samples: Samples, chart: Chart) -> Condenser:
    """Find how finely the noise lets one trajectory be resolved, and size the nodes to that."""
    t, w, u, owner = samples
    values, offsets, step = (
        torch.cat([w, u], 1),
        cut_at_gaps(t, owner, torch.inf),
        float(chart.step),
    )
    _require_steps(len(t) - len(offsets) + 1)
    least = _harmless_width(values, offsets, step)
    smoother = first = tune_on_runs(t, values, offsets, step)
    while True:
        most = smoother.ratio * (smoother.noise / RESOLUTION) ** 2
        share = float(resolved_share(smoother, step, most).max().clamp(min=1e-3))
        factor = min(1 / (NODES_PER_FREEDOM * share), CONDENSING_ROUND**2)
        if factor < CONDENSING_ROUND or len(t) < WINDOW * CONDENSING_ROUND * len(offsets) / 2:
            break
        step *= CONDENSING_ROUND
        labels = bin_labels(t, offsets, step)
        t, values, _, offsets = condense(t, values, offsets, labels)
        smoother = tune_on_runs(t, values, offsets, step)
    width = max(step * min(factor, 2 * CONDENSING_ROUND), least)
    width /= FINER if first.noise.max() < SIMULATED else 1
    columns = Smoother(*(part[: w.shape[1]] for part in first))
    gap = max(GAP_STEPS * float(chart.step), width * NODES_PER_FREEDOM)
    return Condenser(chart, columns, width if width > 1.5 * chart.step else 0.0, gap)


def _harmless_width(values: Tensor, offsets: Tensor, step: float) -> float:
    """A width in which even fast motion stays short, whatever the noise seems to be.

    Filtered noise looks like fine signal, and would keep every sample of a dense recording.
    """
    rows = (owners(offsets).diff() == 0).nonzero()[:, 0]
    rows = rows[thin(len(rows), MOVE_SAMPLES // values.shape[1])]
    moves = (values[rows + 1] - values[rows]).abs().nan_to_num()
    largest = moves.topk(len(moves) // 200 + 1, dim=0).values
    move = largest[-1].max().maximum(largest[len(moves) // BRIEF].max() / 2)
    return step * min(MAX_MOVE / float(move.clamp(min=1e-9)), CONDENSING_ROUND**2)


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
