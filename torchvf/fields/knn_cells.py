"""Condensing nodes into k-means cells, which stand in for the samples as neighbours."""

from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.fields.envelope import Envelope
from torchvf.fields.nodes import Nodes
from torchvf.fields.preparation import Prepared
from torchvf.numerics.coordinates import leading_axes
from torchvf.numerics.differences import filtered
from torchvf.numerics.neighbors import kmeans, nearest
from torchvf.numerics.smoothing import Smoother, resolved_share
from torchvf.numerics.windows import thin

FOLDS = 5  # independent shares of the windows: the last is held out, and their scatter gives std
SHARPENING = 100.0  # neighbours average the noise away, but not the bias: so smooth far less
MAX_RATIO = 1e12
STRONG = 0.1  # of the largest squared speed: weaker components have no say in the filter
END_WEIGHT = 0.3  # of a window's first and last node, whose one-sided differences are noisy
METRIC_LOSS = 1e-3  # share of the variance that distances may ignore
METRIC_RANK = 32
WHITENING = 0.15  # power of its variance that divides a component: thin directions count more
NOISE_FLOOR = 0.1  # of a column's spread: columns cleaner than this count alike
CELLS_SCALE, CELLS_POWER = 10.0, 0.4  # the number of cells for N nodes is scale * N ** power
MAX_CELLS = 8192
SAMPLE = 4096  # nodes that are enough to find the metric
XMODE = 0


class Cells(NamedTuple):
    """The means of the nodes in each cell, with any leading shape."""

    weight: Tensor  # (..., A) samples
    place: Tensor  # (..., A, r + U) metric coordinates, then inputs
    velocity: Tensor  # (..., A, K)

    def merged(self, folds: slice) -> "Cells":
        """These folds as one, without the cells that they leave empty."""
        weight = self.weight[folds]
        total = weight.sum(0)
        means = ((weight[..., None] * part[folds]).sum(0) / total[:, None] for part in self[1:])
        return Cells(*(part[total > 0] for part in (total, *means)))


def clarity(prepared: Prepared) -> Tensor:
    """``(K,)``: the factor that evens out the noise between working coordinates."""
    factor = (prepared.noise**2 + NOISE_FLOOR**2).rsqrt()
    return factor / factor.max()


def find_metric(prepared: Prepared, envelope: Envelope) -> Tensor:
    """The map ``(F + U, r + U)`` from a model's arguments to coordinates for distances."""
    chart = prepared.chart
    weight = clarity(prepared)
    weight = torch.cat([weight, weight[chart.angles]]) * envelope.weight
    values, axes = leading_axes(chart.lift(envelope.points) * weight, METRIC_LOSS)
    values, axes = values[:METRIC_RANK].clamp(min=1e-12), axes[:, :METRIC_RANK]
    stretch = values**-WHITENING
    stretch *= (len(values[:2]) / (values * stretch**2).sum()).sqrt()
    inputs = torch.eye(envelope.inputs.shape[1]).to(axes)
    return torch.block_diag(weight[:, None] * axes * stretch, inputs)


def collect_cells(prepared: Prepared, metric: Tensor, seed: int, density: float = 1) -> Cells:
    """The cells ``(FOLDS, A)`` of all the data. Large data stream through in chunks."""
    smoother = _common_filter(prepared)

    def read(nodes: Nodes, folds: Tensor) -> tuple[Tensor, ...]:
        x, v = filtered(nodes.t, nodes.weight, nodes.y, smoother)
        x = [nodes.x, x, (x + nodes.x) / 2][XMODE]
        places = nodes.with_states(x, v).arguments(prepared.chart) @ metric
        ends = ~nodes.valid.roll(-1, 1)
        ends[:, 0] = ends[:, -1] = True
        weight = torch.where(ends, END_WEIGHT * nodes.weight, nodes.weight)
        parts = folds[:, None].expand_as(weight), weight, places, v
        return tuple(part[nodes.valid] for part in parts)

    train, held = prepared.train, prepared.held
    first = read(train, _folds(train, FOLDS - 1))
    if len(held):
        first = tuple(
            map(torch.cat, zip(first, read(held, _folds(held, 1) + FOLDS - 1), strict=True))
        )
    centres = kmeans(first[2], int(density * _cell_count(prepared)), seed)[0]
    shared = FOLDS - (prepared.nodes is train)  # the user's validation data keep their fold
    sums = metric.new_zeros(FOLDS * len(centres), 1 + metric.shape[1] + train.y.shape[2])
    rest = (read(nodes, _folds(nodes, shared)) for nodes in prepared.more())
    for fold, weight, places, v in chain([first], rest):
        rows = fold * len(centres) + nearest(places, centres, 1)[:, 0]
        values = torch.cat([torch.ones_like(v[:, :1]), places, v], 1)
        sums.index_add_(0, rows, values.mul_(weight[:, None]))
    sums = sums.unflatten(0, (FOLDS, -1))
    means = sums[..., 1:] / sums[..., :1].clamp(min=1e-30)
    return Cells(sums[..., 0], *means.tensor_split([metric.shape[1]], -1))


def _folds(nodes: Nodes, count: int) -> Tensor:
    return torch.arange(len(nodes), device=nodes.t.device) % count


def _cell_count(prepared: Prepared) -> int:
    nodes, rest = prepared.nodes, prepared.rest
    count = int(nodes.valid.sum())
    total = count * float(1 + (rest.stops - rest.starts).sum() / nodes.weight.sum())
    return int(min(CELLS_SCALE * total**CELLS_POWER, MAX_CELLS, count))


def _common_filter(prepared: Prepared) -> Smoother:
    """The finest smoother among the fast components, sharpened.

    A weak component's own smoother would flatten it, though many trajectories resolve it well.
    """
    denoiser, nodes = prepared.denoiser, prepared.nodes
    some = nodes[thin(len(nodes), 64)]
    smoother, sizes = denoiser.smoother, (denoiser.synthesis * clarity(prepared)).square().sum(1)
    speeds = (some.v[some.valid] @ denoiser.analysis).square().sum(0) * sizes
    shares = resolved_share(smoother, nodes.step, smoother.ratio)
    best = shares.masked_fill(speeds < STRONG * speeds.max(), 0).argmax()
    ratio = (SHARPENING * smoother.ratio[best]).clamp(max=MAX_RATIO)
    return Smoother(smoother.length[best], ratio, smoother.noise[best])
