"""Averaging dense samples into nodes as wide as the noise allows, in windows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.inference.scaling import Samples
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.binning import bin_labels, bin_means, condense
from torchvf.numerics.regression import from_other_columns
from torchvf.numerics.smoothing import (
    Smoother,
    fill_missing,
    resolved_share,
    tune_on_runs,
)
from torchvf.numerics.windows import cut_at_gaps, owners, thin, window_rows

WINDOW = 64  # nodes: a few periods of a typical oscillation
MIN_STEPS = 4  # fewer steps between samples cannot show a field
NODES_PER_FREEDOM = 2.5  # nodes for each degree of freedom that one noisy trajectory resolves
CONDENSING_ROUND = 8  # the largest factor that one look at the data can justify
RESOLUTION = 1e-3  # of the spread: finer detail in clean data earns no further nodes
MAX_MOVE = 0.25  # of a column's scale, in one node: condensing that far costs no accuracy
MOVE_SAMPLES = 2**16
BRIEF = 5000  # a transient that is one step in this many may move twice as far in a node
SIMULATED, FINER = 1e-5, 3  # with less noise, condensing's own error shows: nodes are narrower
MIN_NOISE = 1e-7  # of the spread: what noise-free data are taken to have
GAP_STEPS = 2.5  # a run is never cut at fewer typical steps than this
MAX_DOUBT = 0.25  # of the spread: rows whose filled cells are less certain are dropped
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


def require_steps(count: int) -> None:
    if count < MIN_STEPS:
        raise ValueError(
            f"too few samples: expected at least {MIN_STEPS} steps between neighbouring samples of "
            f"a trajectory, got {count}. Is time on the axis that `axes` says, and are most cells "
            "filled?"
        )


def tune_condenser(samples: Samples, chart: Chart) -> Condenser:
    """Find how finely the noise lets one trajectory be resolved, and size the nodes to that."""
    t, w, u, owner = samples
    values, offsets, step = (
        torch.cat([w, u], 1),
        cut_at_gaps(t, owner, torch.inf),
        float(chart.step),
    )
    require_steps(len(t) - len(offsets) + 1)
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
