"""Condensing nodes into k-means cells, which stand in for the samples as neighbours."""

from dataclasses import dataclass
from itertools import chain
from math import ceil
from typing import Any

import torch
from torch import Tensor

from torchvf.inference.preparation import Denoiser, Prepared
from torchvf.model.chart import Chart
from torchvf.model.envelope import Envelope
from torchvf.model.nodes import Nodes
from torchvf.numerics.coordinates import leading_axes
from torchvf.numerics.differences import filtered
from torchvf.numerics.dimension import intrinsic_dimension
from torchvf.numerics.neighbors import kmeans, nearest
from torchvf.numerics.quadrature import hermite, hermite_slope
from torchvf.numerics.smoothing import Smoother, resolved_share
from torchvf.numerics.windows import thin

FOLDS = 5  # independent shares of the windows: the last is held out, and their scatter gives std
SHARPENING = 0.0015  # for each node: neighbours average the noise away, but not a filter's bias
MAX_RATIO = 1e12  # of signal to noise, beyond which float64 cannot tell filters apart
FINER = 1e3  # a filter sharper by this shows the rare, fast transients that the first one blunts
SIGNIFICANT = 5.0  # times the folds' scatter: a cell takes on only the detail beyond this
STRONG = 0.1  # of the largest squared speed: weaker components have no say in the filter
MIX = 0.55  # share in a place of the filtered state (unbiased, noisy) beside the denoised one
GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over the unit interval
END_WEIGHT = 0.6  # of a window's first and last step, whose one-sided differences are noisy
METRIC_LOSS = 1e-3  # share of the variance that distances may ignore in wide data; less in narrow
METRIC_RANK = 32  # coordinates that distances are taken in, at most
WHITENING = 0.15  # power of its variance that divides a component: thin directions count more
NOISE_FLOOR = 0.1  # of a column's spread: columns cleaner than this count alike
CELLS_SCALE, CELLS_POWER = 10.0, 0.4  # N nodes get scale * N ** power cells, ...
CLEAN = 0.02  # ... up to twice that as the noise falls below this, and twice that in a volume
MAX_CELLS = 8192
CURVE_PATCHES, MIN_PATCH = 32, 12  # a curve is judged on pieces of this share, and of this size
CURVE_BEND = 0.01  # of a piece's variance, that its bending may put across it
LARGER, SLENDER = 3, 0.15  # pieces this much larger have at most this share across them
MIN_GAP = 1.75  # between centres on a curve, over a node's noise; twice that on a surface
MIN_SHARE = 0.25  # of the cells, that even the noisiest data keep
SAMPLE = 4096  # places that are enough to know the cells' shapes on average


@dataclass(frozen=True)
class Cells:
    """The means of the nodes in each cell, for one fold or along a first axis of folds."""

    weight: Tensor  # (..., A) samples
    place: Tensor  # (..., A, r + U) metric coordinates, then inputs
    motion: Tensor  # (..., A, 2, K) the velocity, and the state times the data's rate

    def __getitem__(self, index: Any) -> "Cells":
        return Cells(self.weight[index], self.place[index], self.motion[index])

    def merged(self) -> "Cells":
        """All folds as one, without the cells that they leave empty."""
        total = self.weight.sum(0)
        shares = (self.weight / total)[..., None]
        motion = (shares[..., None] * self.motion).sum(0)
        return Cells(total, (shares * self.place).sum(0), motion)[total > 0]


def clarity(prepared: Prepared) -> Tensor:
    """``(K,)``: the factor that evens out the noise between working coordinates."""
    factor = (prepared.noise**2 + NOISE_FLOOR**2).rsqrt()
    return factor / factor.max()


def find_metric(prepared: Prepared, envelope: Envelope) -> Tensor:
    """The map ``(F + U, r + U)`` from a model's arguments to coordinates for distances."""
    chart, weight = prepared.chart, clarity(prepared)
    weight = weight[chart.sources] * envelope.weight
    loss = METRIC_LOSS * min(len(weight) / METRIC_RANK, 1) ** 2
    values, axes = leading_axes(chart.lift(envelope.points) * weight, loss)
    values, axes = values[:METRIC_RANK].clamp(min=1e-12), axes[:, :METRIC_RANK]
    stretch = values**-WHITENING
    stretch *= (min(len(values), 2) / (values * stretch**2).sum()).sqrt()  # as wide as an input
    inputs = torch.eye(envelope.inputs.shape[1]).to(axes)
    return torch.block_diag(weight[:, None] * axes * stretch, inputs)


def _blur(prepared: Prepared, metric: Tensor) -> float:
    """The noise of a node, as a standard deviation in one metric coordinate."""
    nodes, noise = prepared.nodes, prepared.noise
    states = metric[: len(noise), : metric.shape[1] - nodes.u.shape[2]]
    variance = (noise**2 @ states**2).mean() / nodes.weight[nodes.valid].mean()
    return float(variance.sqrt())


def is_curve(prepared: Prepared, envelope: Envelope, metric: Tensor) -> bool:
    """Whether the data are no thicker than their noise around a curve, such as a limit cycle."""
    if envelope.inputs.shape[1]:
        return False
    places = envelope.arguments(prepared.chart) @ metric
    patch = max(len(places) // CURVE_PATCHES, MIN_PATCH)
    thickness = intrinsic_dimension(places, patch, CURVE_BEND, _blur(prepared, metric))
    # Heavy noise can hide a surface in small pieces, so larger ones must be slender as well.
    return thickness == intrinsic_dimension(places, LARGER * patch, SLENDER) == 1


def common_filter(prepared: Prepared, denoiser: Denoiser) -> Smoother:
    """The finest smoother among the fast components, sharpened.

    A weak component's own smoother would flatten it, though many trajectories resolve it well.
    """
    nodes = prepared.nodes
    some = nodes[thin(len(nodes), 64)]
    smoother, sizes = denoiser.smoother, (denoiser.synthesis * clarity(prepared)).square().sum(1)
    speeds = (some.v[some.valid] @ denoiser.analysis).square().sum(0) * sizes
    shares = resolved_share(smoother, nodes.step, smoother.ratio)
    best = shares.masked_fill(speeds < STRONG * speeds.max(), 0).argmax()
    ratio = ((1 + SHARPENING * _node_count(prepared)) * smoother.ratio[best]).clamp(max=MAX_RATIO)
    return Smoother(smoother.length[best], ratio, smoother.noise[best])


def collect_cells(
    prepared: Prepared, metric: Tensor, dimension: int, seed: int
) -> tuple[Cells, Tensor]:
    """The cells ``(FOLDS, A)`` of all the data, and a sample of places. Large data stream in."""
    chart, train = prepared.chart, prepared.train
    smoother = common_filter(prepared, prepared.denoiser) if prepared.denoiser else None
    shared = FOLDS - (prepared.nodes is train)  # the user's validation data keep their fold
    parts = [(train, range(FOLDS - 1)), (prepared.held, range(FOLDS - 1, FOLDS))]
    first = [_read(nodes, folds, chart, metric, smoother) for nodes, folds in parts if len(nodes)]
    places = torch.cat([part[2] for part in first[: 1 + (shared == FOLDS)]])
    gap = MIN_GAP * min(dimension, 2) * _blur(prepared, metric)
    centres = _centres(places, _cell_count(prepared, dimension), gap, seed)
    sums = [metric.new_zeros(FOLDS * len(centres), part.shape[1]) for part in first[0][1:]]
    rest = (_read(nodes, range(shared), chart, metric, smoother) for nodes in prepared.more())
    for fold, weight, *values in chain(first, rest):
        rows = fold * len(centres) + nearest(values[0], centres, 1, centred=True)[:, 0]
        for total, part in zip(sums, [torch.ones_like(weight), *values], strict=True):
            total.index_add_(0, rows, part.mul_(weight))
    weight, *totals = (total.unflatten(0, (FOLDS, -1)) for total in sums)
    place, v, x, detail = (total / weight.clamp(min=1e-30) for total in totals)
    v += _significance(weight[:shared], detail[:shared] * clarity(prepared)) * detail
    motion = torch.stack([v, chart.rate * x.index_fill(-1, chart.angles, 0)], 2)
    order = torch.randperm(len(places), generator=torch.Generator().manual_seed(0))
    return Cells(weight[..., 0], place, motion), places[order[:SAMPLE]]


def _read(
    nodes: Nodes, folds: range, chart: Chart, metric: Tensor, smoother: Smoother | None
) -> tuple[Tensor, ...]:
    """Fold, weight, place, velocity, state and velocity detail of one point in each step.

    Each window is read at its own phase between the nodes. On a shared grid the nodes lie on
    separate ribs, and held-out nodes on the same ribs would not show the error between them.
    """
    windows = torch.arange(len(nodes), device=nodes.t.device)
    fold = windows % len(folds) + folds.start
    if smoother is None:  # the velocities were measured
        places, v = nodes.arguments(chart).mean(1) @ metric, nodes.v[:, 0].clone()
        return fold, nodes.weight[:, :1].clone(), places, v, nodes.x.mean(1), 0 * v
    phase, width = (GOLDEN * (windows + 1).to(nodes.t) % 1)[:, None, None], nodes.y.shape[2]
    inputs = (nodes.u + torch.cat([nodes.u[:, :1], nodes.end_inputs], 1)) / 2  # halfway up a jump
    columns = torch.cat([nodes.y, inputs], 2) if nodes.u.numel() else nodes.y

    values, slopes = filtered(nodes.t, nodes.weight, columns, smoother)
    x, u = hermite(values, slopes, nodes.steps, phase).tensor_split([width], 2)
    v = hermite_slope(values, slopes, nodes.steps, phase)[..., :width]
    # The pull's target is this same state: any other would give the pull a part along the data.
    mixed = hermite(nodes.x, nodes.v, nodes.steps, phase).lerp_(x, MIX)
    places = torch.cat([chart.lift(mixed), u], 2) @ metric
    fine = smoother._replace(ratio=(FINER * smoother.ratio).clamp(max=MAX_RATIO))
    detail = hermite_slope(*filtered(nodes.t, nodes.weight, nodes.y, fine), nodes.steps, phase) - v
    weight = nodes.weight[:, 1:].minimum(nodes.weight[:, :-1])
    ends = ~nodes.valid[:, 1:].roll(-1, 1)
    ends[:, 0] = ends[:, -1] = True
    weight = torch.where(ends, END_WEIGHT * weight, weight)
    parts = fold[:, None].expand_as(weight), weight[..., None], places, v, mixed, detail
    return tuple(part.flatten(0, 1) for part in parts)


def _significance(weight: Tensor, values: Tensor) -> Tensor:
    """``(A, 1)``: the share of each cell's mean that stands above the scatter between folds."""
    total = weight.sum(0)
    mean = (weight * values).sum(0) / total.clamp(min=1e-30)
    freedom = ((weight > 0).sum(0) - 1).clamp(min=0).sum().clamp(min=1)
    scatter = (weight * (values - mean) ** 2).sum() / freedom
    power = total * mean.square().sum(1, keepdim=True)
    return (1 - SIGNIFICANT * scatter / power.clamp(min=1e-300)).clamp(min=0)


def _centres(places: Tensor, count: int, least_gap: float, seed: int) -> Tensor:
    """At most ``count`` centres, and fewer where cells that small would only split up the noise."""
    centres = kmeans(places, count, seed)[0]
    gap = (centres[nearest(centres, centres, 2)[:, -1]] - centres).norm(dim=1).median()
    if gap >= least_gap:
        return centres
    share = max(float(gap / least_gap) ** 2, MIN_SHARE)
    return kmeans(places, ceil(share * len(centres)), seed)[0]


def _node_count(prepared: Prepared) -> float:
    """About how many nodes all the data make, those yet to stream in included."""
    nodes, rest = prepared.nodes, prepared.rest
    return float(nodes.valid.sum() * (1 + (rest.stops - rest.starts).sum() / nodes.weight.sum()))


def _cell_count(prepared: Prepared, dimension: int) -> int:
    clean = float((CLEAN / prepared.noise.median()).sqrt().clamp(1, 2))
    volume = 2 if dimension + prepared.nodes.u.shape[2] > 2 else 1
    return int(min(CELLS_SCALE * _node_count(prepared) ** CELLS_POWER * clean * volume, MAX_CELLS))
