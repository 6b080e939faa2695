"""A fence around the data, beyond which a pull keeps rollouts near. Inside, there is none."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.model.chart import Chart
from torchvf.model.drift import Forward
from torchvf.model.fitted import Fitted
from torchvf.model.nodes import Nodes
from torchvf.numerics.coordinates import squared_distances
from torchvf.numerics.tracing import may_branch
from torchvf.numerics.windows import thin

# Distances are shares of the data's spread.
MAX_POSTS = 256
SPACING = 0.15  # between posts, where that many allow it
RIM = 512  # the outermost nodes, which may become posts beside an even sample
MARGIN = 0.2  # room for the states of fresh trajectories, where any pull would be an error
LONELY = 1.4  # a post reaches this many times as far as the nearest other trajectory ...
FEW = 4.0  # ... plus the largest such gap times this over the number of trajectories ...
MAX_REACH = 2.5  # ... up to this
UNEXPLORED = 3  # directions across the data's surface; in more, too many terms can hide


class Fence(Fitted, tag="fence"):
    """The edge of a union of balls around posts. Balls are larger where trajectories are scarce."""

    posts: Tensor  # (A, F) features
    weight: Tensor  # (F,) squared weights of the features in a distance
    terms: Tensor  # (F + 1, A) so that squared distances over squared reaches take one product
    biases: Tensor  # (A,)
    barrier: float  # reaches beyond the fence, over which outward motion is brought to a stop
    read_within: float  # reaches beyond which a model is not read, so that it stays bounded
    pull: float  # times the data's own rate
    sharpness: float  # of the blend of posts that the pull aims at
    sure_error: float  # in working coordinates: an equation is in doubt from this, times the rate,
    sure_within: float  # or from this far beyond the posts, so that rollouts stay bounded

    @classmethod
    def around(
        cls,
        nodes: Nodes,
        chart: Chart,
        weight: Tensor,
        sample: Tensor,
        groups: Tensor,
        spread: float,
        dimension: int,
    ) -> "Fence":
        """``sample`` ``(S, F)`` are features times ``weight``, from the trajectories ``groups``."""
        real = nodes.valid[:, 1:]
        passed = chart.lift(torch.cat([nodes.x[:, :-1][real], nodes.middle_states[real]])) * weight
        rim = _outermost(passed, sample)
        places = torch.cat([sample, passed[rim]])
        owners = torch.cat([groups, nodes.group[real.nonzero()[:, 0]].repeat(2)[rim]])
        chosen, cover = _farthest_points(places, SPACING * spread)
        posts, least = places[chosen], cover + max(MARGIN * spread, cover / 3)
        gaps = squared_distances(posts, places).masked_fill_(
            owners[chosen, None] == owners, torch.inf
        )
        gaps = gaps.amin(1).nan_to_num(posinf=0).clamp(min=0).sqrt()
        reaches = LONELY * gaps + FEW / len(groups.unique()) * gaps.max()
        scales = reaches.clamp(max=MAX_REACH * spread).clamp(min=least) ** -2
        return cls(
            posts=posts / weight,
            weight=weight**2,
            terms=torch.cat([-2 * (posts * weight).T, torch.ones_like(scales)[None]]) * scales,
            biases=posts.square().sum(1) * scales,
            barrier=0.3,
            read_within=2.5,
            pull=0.7,
            sharpness=4.0,
            sure_error=0.15 * spread,
            sure_within=4.0 * spread * min(UNEXPLORED / max(len(weight) - dimension, 1), 1) ** 2,
        )

    def drift(
        self,
        chart: Chart,
        model: Forward,
        w: Tensor,
        u: Tensor | None,
        pull: bool,
        variance: Callable[[Tensor], Tensor | None] = lambda _: None,
    ) -> Tensor:
        """A model's velocity at ``w`` under scaled inputs; with ``pull``, kept near the data.

        A model that is an equation gives its ``variance``, and is left alone while that is small.
        """

        def arguments(features: Tensor) -> Tensor:
            return features if u is None else torch.cat([features, u], 1)

        features = chart.lift(w)
        if not pull or (outside := self.outside(features)) is None:
            return model(arguments(features), pull)
        if (doubt := variance(arguments(features))) is not None:
            outside = outside.where_doubted(doubt / chart.rate**2)
        velocity = model(arguments(features + outside.shift), pull)
        return velocity + outside.pull(chart, w, velocity)

    def outside(self, features: Tensor) -> "Outside | None":
        """How the ``features`` ``(B, F)`` lie to the fence; ``None`` if all are seen inside."""
        lifted = torch.cat([features, (features * features).mm(self.weight[:, None])], 1)
        squared = torch.addmm(self.biases, lifted, self.terms)
        least = squared.amin(1, keepdim=True)
        if may_branch(features) and (not least.numel() or least.max().item() <= 1):
            return None
        target = (-self.sharpness * squared).softmax(1) @ self.posts
        return Outside(target - features, least.clamp(min=1).sqrt(), self)


class Outside(NamedTuple):
    """Where points lie beyond a fence.

    A fresh trajectory may well pass there, so the field is changed as little as will keep a
    rollout near: its outward part is taken off, and a mild pull is added.
    """

    inward: Tensor  # (B, F) from each point to the nearest posts
    distance: Tensor  # (B, 1) in reaches of those posts, and at least 1
    fence: Fence

    def where_doubted(self, variance: Tensor) -> "Outside":
        """As if the fence stood where an equation with this ``variance`` comes into doubt."""
        fence, far = self.fence, self.inward.square() @ self.fence.weight[:, None]
        doubt = variance.sum(1, keepdim=True) / fence.sure_error**2 + far / fence.sure_within**2
        share = (doubt - 1).nan_to_num(1).clamp(0, 1).square()
        return self._replace(distance=1 + share * (self.distance - 1))

    @property
    def shift(self) -> Tensor:
        """The step ``(B, F)`` to where a model is read, so that it stays bounded."""
        return (1 - self.fence.read_within / self.distance).clamp(min=0) * self.inward

    def pull(self, chart: Chart, w: Tensor, velocity: Tensor) -> Tensor:
        """What to add to the ``velocity`` at ``w``, both ``(B, K)`` in working coordinates."""
        fence, inward = self.fence, chart.lower(w, self.inward)
        normal = inward * fence.weight[: w.shape[1]]
        lengths = (normal * inward).sum(1, keepdim=True) + 1e-6
        escape = (-(normal * velocity).sum(1, keepdim=True) / lengths).clamp(min=0)
        blocked = ((self.distance - 1) / fence.barrier).clamp(max=1)
        return (blocked * escape + fence.pull * chart.rate * (1 - 1 / self.distance)) * inward


def _outermost(places: Tensor, known: Tensor) -> Tensor:
    """The rows of the places that lie farthest from some of the known ones."""
    known = known[thin(len(known), MAX_POSTS)].float()
    gaps = torch.cat(
        [squared_distances(part.float(), known).amin(1) for part in places.split(1024)]
    )
    return gaps.topk(min(len(gaps), RIM), sorted=False).indices


def _farthest_points(places: Tensor, spacing: float) -> tuple[list[int], float]:
    """Rows that cover all places within ``spacing`` if the budget allows, and the true cover."""
    norms = places.square().sum(1)
    gaps, row = torch.full_like(norms, torch.inf), 0
    chosen: list[int] = []
    while len(chosen) < MAX_POSTS and float(gaps[row]) > spacing**2:
        chosen.append(row)
        gaps = gaps.minimum(torch.addmv(norms + norms[row], places, places[row], alpha=-2))
        row = int(gaps.argmax())
    return chosen, max(float(gaps[row]), 0) ** 0.5
