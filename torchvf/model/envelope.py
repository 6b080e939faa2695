"""The region that the data support."""

import torch
from torch import Tensor

from torchvf.model.chart import Chart
from torchvf.model.drift import Model
from torchvf.model.fence import Fence
from torchvf.model.fitted import Fitted
from torchvf.model.inputs import InputRange
from torchvf.model.nodes import Nodes
from torchvf.numerics.coordinates import squared_distances
from torchvf.numerics.dimension import intrinsic_dimension
from torchvf.numerics.neighbors import nearest
from torchvf.numerics.windows import thin

# Distances below are shares of the data's spread: their RMS distance from their mean.
POINTS = 2048  # states kept to describe the region
BALL_NEIGHBORS = 6  # a point's ball reaches this many others ...
MIN_GROWTH = 1.2  # ... times at least this factor, and more if other windows fall outside it,
MAX_GROWN_RADIUS = 0.25  # though growth stops here, so that holes stay holes
COVERAGE = 0.98  # share of other windows' states that the balls grow to cover
MIN_RADIUS = 0.06  # smoothing leaves states about this far from the true ones at worst
MIN_SPREAD = 0.1  # in working coordinates: that of data which show nothing but noise
INPUT_MARGIN = 0.1  # of an input's range
INPUT_EFFECT = 2.0  # of an input's scale on the velocity, over the data's speed, where none is seen
PATCH = 40  # neighbours whose principal axes give the tangent directions
MIN_EXTENT = 0.06  # of a patch's largest variance: thinner directions are noise or curvature


class Envelope(Fitted, tag="envelope"):
    """Denoised states with a ball around each.

    Distances are taken between features times ``weight``, which mutes columns of pure noise.
    """

    points: Tensor  # (S, K) working coordinates
    inputs: Tensor  # (S, U) scaled inputs at the points
    radii: Tensor  # (S,)
    errors: Tensor  # (S, K) standard error of the velocity in format 1; else empty
    weight: Tensor  # (F,)
    fence: Fence
    input_range: InputRange  # where there are inputs
    spread: float
    dimension: int
    ball: int  # neighbours that a query reads
    patch: int
    input_margin: float

    @classmethod
    def around(cls, nodes: Nodes, chart: Chart) -> "Envelope":
        """The envelope of smoothed nodes."""
        window, node, share = _representatives(nodes)
        points, weight = nodes.between(window, node, share), _signal_share(nodes, chart)
        places = chart.lift(points) * weight
        spread = max(float(places.var(0).sum().sqrt()), MIN_SPREAD)
        dimension = intrinsic_dimension(places, PATCH, MIN_EXTENT)
        inputs, parts = nodes.u[window, node + share.round().long()], {}
        if inputs.shape[1]:
            some = nodes.thinned(POINTS)
            parts["input_range"] = InputRange.of(chart.lift(some.x[some.valid]), some.u[some.valid])
        return cls(
            **parts,
            points=points,
            inputs=inputs,
            radii=_radii(places, window, spread),
            errors=points[:0],
            weight=weight,
            fence=Fence.around(
                nodes, chart, weight, places, nodes.group[window], spread, dimension
            ),
            spread=spread,
            dimension=dimension,
            ball=BALL_NEIGHBORS,
            patch=PATCH,
            input_margin=INPUT_MARGIN,
        )

    def arguments(self, chart: Chart) -> Tensor:
        """``(S, F + U)``: what a model takes, at the points."""
        return torch.cat([chart.lift(self.points), self.inputs], 1)

    def sample(
        self, chart: Chart, n: int, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor | None]:
        rows = torch.randint(len(self.points), (n,), generator=generator)
        inputs = self.inputs[rows] * chart.input_scale + chart.input_centre
        return chart.decode(self.points[rows]), inputs if inputs.shape[1] else None

    def contains(self, chart: Chart, x: Tensor, u: Tensor | None) -> Tensor:
        rows, distances = self._neighbors(chart, x, self.ball)
        inside = (distances <= self.radii[rows]).any(1)
        if u is None:
            return inside
        u, (low, high) = chart.encode_inputs(u), self.inputs.aminmax(dim=0)
        margin = self.input_margin * (high - low) + 1e-6
        inside = inside & (self._input_gap(chart.lift(chart.encode(x)), u) == 0)
        return inside & ((u >= low - margin) & (u <= high + margin)).all(1)

    def tangent(self, chart: Chart, x: Tensor) -> Tensor:
        w = chart.encode(x).nan_to_num()
        rows, _ = self._neighbors(chart, x, max(self.patch, 4 * self.dimension))
        patches = chart.lift(self.points)[rows]
        patches = patches - patches.mean(1, keepdim=True)
        mixes = torch.linalg.svd(patches * self.weight, full_matrices=False).U
        directions = chart.lower(w[:, None], mixes[..., : self.dimension].mT @ patches)
        return torch.linalg.qr(chart.decode_change(directions, x.nan_to_num()[:, None]).mT).Q

    def std(self, chart: Chart, x: Tensor, u: Tensor | None, model: Model) -> Tensor:
        """The model's standard error, which grows to the field's own size away from the data.

        Without ``u``, the inputs are those of the nearest data.
        """
        rows, distances = self._neighbors(chart, x, self.ball)
        if model.has_posterior:
            features = chart.lift(chart.encode(x))
            outside = self.fence.outside(features)
            features = features if outside is None else features + outside.shift
            inputs = self.inputs[rows[:, 0]] if u is None else chart.encode_inputs(u)
            variance = model.variance(torch.cat([features, inputs], 1))
        else:
            shares = (-2 * distances / self.radii[rows].mean(1, keepdim=True)).softmax(1)
            variance = (shares[..., None] * self.errors[rows].square()).sum(1)
        beyond = (distances - self.radii[rows]).amin(1).clamp(min=0) / self.spread
        if u is not None:
            gap = self._input_gap(chart.lift(chart.encode(x)), chart.encode_inputs(u))
            beyond = beyond + INPUT_EFFECT * gap
        return chart.decode_variance(variance + (chart.rate * beyond[:, None]) ** 2, x).sqrt()

    def _input_gap(self, features: Tensor, inputs: Tensor) -> Tensor:
        known = "input_range" in self._modules
        return self.input_range.beyond(features, inputs) if known else 0 * features[:, 0]

    def _neighbors(self, chart: Chart, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Rows of and distances to the nearest points, each ``(B, k)``."""
        w = chart.encode(x)
        places, known = chart.lift(w) * self.weight, chart.lift(self.points) * self.weight
        rows = nearest(places, known, k, centred=True)
        squared = (known[rows] - places[:, None]).square().sum(2)
        if chart.frame.numel():
            squared = squared + ((x - chart.decode(w)) / chart.scale).square().sum(1, keepdim=True)
        return rows, squared.clamp(min=1e-30).sqrt()


def _representatives(nodes: Nodes) -> tuple[Tensor, Tensor, Tensor]:
    """Window, interval and share of it for each point: an even sample, and many windows' ends.

    Points fall between the nodes, whose shared times would leave gaps along the flow.
    """
    real = nodes.valid[:, 1:]
    draws = torch.rand(2, *real.shape, generator=torch.Generator().manual_seed(0))
    order, share = draws.to(nodes.t)
    ends = thin(len(nodes), POINTS // 8)  # the rim, where motion is often fastest
    overhang = (1 - 1 / nodes.weight[ends, 0]) / 2  # of a bin's first sample, at most
    order[ends, 0], share[ends, 0] = 1, -overhang / 2
    last = real[ends].sum(1) - 1
    order[ends[::2], last[::2]], share[ends[::2], last[::2]] = 1, 1 + overhang[::2] / 2
    count = min(POINTS, int(real.sum()))
    flat = order.masked_fill(~real, -1).flatten().topk(count, sorted=False).indices.sort().values
    return flat // real.shape[1], flat % real.shape[1], share.flatten()[flat]


def _signal_share(nodes: Nodes, chart: Chart) -> Tensor:
    """The share of each feature's standard deviation that survives smoothing."""
    some = nodes[thin(len(nodes), 128)]
    smoothed, raw = (chart.lift(values[some.valid]).std(0) for values in (some.x, some.y))
    share = torch.where(raw > 1e-6, smoothed / raw, 1)
    return (share / share.max()).nan_to_num(1).clamp(1e-3, 1)


def _radii(places: Tensor, window: Tensor, spread: float) -> Tensor:
    last = nearest(places, places, BALL_NEIGHBORS + 1, centred=True)[:, -1]
    radii = (places[last] - places).norm(dim=1).clamp(min=MIN_RADIUS * spread)
    tests = thin(len(places), 256)
    ratios = squared_distances(places[tests], places) / radii**2
    ratios = ratios.masked_fill_(window[tests, None] == window, 1e12).amin(1)
    grown = (radii * ratios.quantile(COVERAGE).clamp(min=0).sqrt()).clamp(
        max=MAX_GROWN_RADIUS * spread
    )
    return grown.maximum(MIN_GROWTH * radii)
