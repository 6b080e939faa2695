"""The region that the data support, and a fence around it that keeps rollouts near."""

import torch
from torch import Tensor

from torchvf.fields.chart import Chart
from torchvf.fields.fitted import Fitted
from torchvf.fields.nodes import Nodes
from torchvf.numerics.coordinates import squared_distances
from torchvf.numerics.dimension import intrinsic_dimension
from torchvf.numerics.neighbors import nearest
from torchvf.numerics.tracing import may_branch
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
MAX_POSTS = 256  # the fence is the edge of a union of equal balls around these
POST_SPACING = 0.15
FENCE_MARGIN = 0.25  # room for states of fresh trajectories, where any pull would be an error
NOVELTY_MARGIN = 1.5  # more room where trajectories are few: times how far they lie apart
MAX_MARGIN = 1.5
PATCH = 40  # neighbours whose principal axes give the tangent directions
MIN_EXTENT = 0.06  # of a patch's largest variance: thinner directions are noise or curvature


class Envelope(Fitted):
    """Denoised states with a ball around each, and the field's standard error there.

    Distances are taken between features times ``weight``, which mutes columns of pure noise.
    """

    points: Tensor  # (S, K) working coordinates
    inputs: Tensor  # (S, U) scaled inputs at the points
    radii: Tensor  # (S,)
    errors: Tensor  # (S, K) standard error of the velocity
    weight: Tensor  # (F,)
    posts: Tensor  # (A, F) features
    post_terms: Tensor  # (F + 1, A) so that squared distances to posts take one matrix product
    reach: float  # radius of the fence around each post
    spread: float
    dimension: int

    @classmethod
    def around(cls, nodes: Nodes, chart: Chart) -> "Envelope":
        """The envelope of smoothed nodes. Its ``errors`` are left for the estimator."""
        window, node, share = _representatives(nodes)
        points, weight = nodes.between(window, node, share), _signal_share(nodes, chart)
        places = chart.lift(points) * weight
        spread = max(float(places.var(0).sum().sqrt()), MIN_SPREAD)
        passed = torch.cat([nodes.x[nodes.valid], nodes.middle_states[nodes.valid[:, 1:]]])
        rim = _outermost(chart.lift(passed).mul_(weight), places)
        posts, cover = _farthest_points(torch.cat([places, rim]), POST_SPACING * spread)
        novelty = NOVELTY_MARGIN * _novelty(places, nodes.group[window], node == 0)
        return cls(
            points=points,
            inputs=nodes.u[window, node + share.round().long()],
            radii=_radii(places, window, spread),
            errors=torch.zeros_like(points),
            weight=weight,
            posts=posts / weight,
            post_terms=torch.cat([-2 * posts.T, posts.square().sum(1)[None]]),
            reach=cover + max(FENCE_MARGIN * spread, cover / 2, min(novelty, MAX_MARGIN * spread)),
            spread=spread,
            dimension=intrinsic_dimension(places, PATCH, MIN_EXTENT),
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

    def shift(self, features: Tensor) -> Tensor | None:
        """The step ``(B, F)`` back to the fence, or ``None`` if all are seen to be inside it."""
        places = features * self.weight
        terms = self.post_terms
        ranks = torch.addmm(terms[-1], places, terms[:-1])
        squared = ranks.amin(1) + torch.linalg.vecdot(places, places)
        if may_branch(features) and not (squared > self.reach**2).any():
            return None
        excess = 1 - self.reach * squared.clamp(min=self.reach**2).rsqrt()
        target = (ranks * (-4 / self.reach**2)).softmax(1) @ self.posts
        return excess[:, None] * (target - features)

    def contains(self, chart: Chart, x: Tensor, u: Tensor | None) -> Tensor:
        rows, distances = self._neighbors(chart, x, BALL_NEIGHBORS)
        inside = (distances <= self.radii[rows]).any(1)
        if u is None:
            return inside
        u, (low, high) = chart.encode_inputs(u), self.inputs.aminmax(dim=0)
        margin = INPUT_MARGIN * (high - low) + 1e-6
        return inside & ((u >= low - margin) & (u <= high + margin)).all(1)

    def tangent(self, chart: Chart, x: Tensor) -> Tensor:
        w = chart.encode(x).nan_to_num()
        rows, _ = self._neighbors(chart, x, max(PATCH, 4 * self.dimension))
        patches = chart.lift(self.points)[rows]
        patches = patches - patches.mean(1, keepdim=True)
        mixes = torch.linalg.svd(patches * self.weight, full_matrices=False).U
        directions = chart.lower(w[:, None], mixes[..., : self.dimension].mT @ patches)
        return torch.linalg.qr(chart.decode_change(directions).mT).Q

    def std(self, chart: Chart, x: Tensor) -> Tensor:
        """The errors at the nearest points, growing to the field's own size away from them."""
        rows, distances = self._neighbors(chart, x, BALL_NEIGHBORS)
        radii = self.radii[rows]
        shares = (-2 * distances / radii.mean(1, keepdim=True)).softmax(1)
        variance = (shares[..., None] * self.errors[rows].square()).sum(1)
        beyond = (distances - radii).amin(1, keepdim=True).clamp(min=0) / self.spread
        variance = variance + (chart.rate * beyond) ** 2
        if chart.frame.numel():
            variance = variance @ chart.frame.square().T
        return variance.sqrt() * chart.scale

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


def _outermost(places: Tensor, known: Tensor) -> Tensor:
    """The places that lie farthest from a sample of the known ones."""
    known = known[thin(len(known), MAX_POSTS)].float()
    gaps = torch.cat(
        [squared_distances(part.float(), known).amin(1) for part in places.split(1024)]
    )
    return places[gaps.topk(min(len(gaps), POINTS // 4), sorted=False).indices]


def _farthest_points(places: Tensor, spacing: float) -> tuple[Tensor, float]:
    """Places that cover all within ``spacing`` if the budget allows, and the true cover."""
    norms = places.square().sum(1)
    gaps, chosen, row = torch.full_like(norms, torch.inf), [], 0
    while len(chosen) < MAX_POSTS and float(gaps[row]) > spacing**2:
        chosen.append(row)
        gaps = gaps.minimum(torch.addmv(norms + norms[row], places, places[row], alpha=-2))
        row = int(gaps.argmax())
    return places[chosen], max(float(gaps[row]), 0) ** 0.5


def _novelty(places: Tensor, group: Tensor, is_start: Tensor) -> float:
    """How far one trajectory strays from all the others; zero where there is only one."""
    starts = is_start.nonzero()[:, 0]
    tests = torch.cat([starts[thin(len(starts), 256)], thin(len(places), 128).to(starts)])
    squared = squared_distances(places[tests], places)
    gaps = squared.masked_fill_(group[tests, None] == group, torch.inf).amin(1)
    return float(gaps.nan_to_num(posinf=0).max().clamp(min=0).sqrt())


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
