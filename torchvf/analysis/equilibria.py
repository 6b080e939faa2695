"""The search for fixed points."""

import warnings
from collections.abc import Iterable
from copy import copy
from typing import Any

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from torchvf.analysis.errors import brief
from torchvf.analysis.stability import FixedPoint, describe, limited, newton_matrix
from torchvf.analysis.support import NEAR, PATCH, RESOLUTION, SURE, Support
from torchvf.fields.base import Field
from torchvf.numerics.neighbors import nearest

ITERATIONS = 20  # enough to cross the data in limited moves


class FixedPoints(list[FixedPoint]):
    """A list of fixed points. If it is empty, ``reason`` says why."""

    def __init__(self, items: Iterable[FixedPoint] = (), reason: str = "") -> None:
        super().__init__(items)
        self.reason = reason


@torch.no_grad()
def fixed_points(field: Field, *, u: Any = None, dimension: int | None = None) -> FixedPoints:
    """The fixed points that the data vouch for, with their errors, under constant inputs ``u``.

    The pull toward the data plays no part. ``dimension`` sets the number of eigenvalues; by
    default it is that of the data. An empty list comes with a warning that gives its ``reason``.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.lotka_volterra().sample(40, 80, noise=0.01)
    >>> [found.kind for found in fixed_points(torchvf.KNNField().fit(y, t))]
    ['centre']
    """
    found = described_zeros(Support(field, u, dimension))
    if not found:
        warnings.warn(f"no fixed point: {found.reason}", stacklevel=3)
    return found


def described_zeros(support: Support) -> FixedPoints:
    """`fixed_points`, without the warning."""
    z, reason = zeros(support)
    found = describe(support, z) if len(z) else []
    return FixedPoints(sorted(found, key=lambda item: item.point.tolist()), reason)


def zeros(support: Support) -> tuple[Tensor, str]:
    """The distinct places ``(B, r)`` of rest that the data vouch for, or why there are none."""
    if support.field.report.finding in ("noise", "at rest") or not support.spread:
        return support.places[:0], "the data show no dynamics; see the field's report"
    z = _newton(support, _seeds(support))
    if not len(z) and support.dimension == 1:  # an orbit never leads to the point that it circles
        space = copy(support)
        space.dimension = support.rank
        z = _newton(space, support.landmarks.mean(0, keepdim=True))
    z = _polished(support, z)
    kept = z[[support.vouches_for(place) for place in z]] if len(z) else z
    if len(kept):
        return _merged(support, kept), ""
    if len(z):
        gaps = support.nearby(z, 1, support.places).norm(dim=2)[:, 0] / support.spread
        return kept, (
            f"the field is zero at {brief(support.state(z[gaps.argmin()]))}, but that is "
            f"{gaps.min():.2g} of the data's spread from them, where the fit is only a guess; "
            "record trajectories that pass nearer"
        )
    speeds = support.velocity(support.landmarks).norm(dim=1) / (support.rate * support.spread)
    return kept, (
        "no zero was found near the data; the flow is slowest at "
        f"{brief(support.state(support.landmarks[speeds.argmin()]))}, at {speeds.min():.0%} of its "
        "typical speed"
    )


def _seeds(support: Support) -> Tensor:
    """The quarter of the landmarks that are slowest for their neighbourhoods."""
    landmarks = support.landmarks
    speeds = support.velocity(landmarks).norm(dim=1)
    relative = speeds / speeds[nearest(landmarks, landmarks, PATCH)].mean(1)
    return landmarks[relative.argsort()[: len(landmarks) // 4 + 1]]


def _newton(support: Support, z: Tensor) -> Tensor:
    """The zeros that Newton's method finds along the surface. Seeds that meet go on as one."""
    for _ in range(ITERATIONS):
        z, tangents = support.surface(z)
        slopes = (tangents.mT @ support.slopes(z, tangents)).nan_to_num()
        velocity = (tangents.mT @ support.velocity(z)[..., None]).nan_to_num()
        move = (tangents @ torch.linalg.pinv(slopes, rtol=1e-9) @ velocity)[..., 0]
        z, lengths = z - limited(support, move), move.norm(dim=1)
        repeats = (support.distances(z[:, None], z) < support.step).tril(-1).any(1)
        z, lengths = z[~repeats], lengths[~repeats]
        if lengths.max() < support.step:
            break
    return z[lengths < support.step]


def _polished(support: Support, z: Tensor) -> Tensor:
    """Zeros moved off the surface, if the field vanishes there; less those where it does not."""
    if not len(z):
        return z
    inverse = newton_matrix(support, support.slopes(z), support.surface(z)[1])
    for _ in range(3):
        z = z - limited(support, (inverse @ support.velocity(z)[..., None])[..., 0])
    field, scales = support.field, support.field.scales
    speeds = (field(support.decode(z), u=support.u, pull=False) / scales.scale).norm(dim=1)
    return z[speeds < NEAR * support.rate * (scales.extent / scales.scale).norm()]


def _merged(support: Support, z: Tensor) -> Tensor:
    """The middle one of each group of zeros between which the field is zero within its error."""
    chords = support.offsets(z, z[:, None])
    between = z[:, None] + torch.linspace(0, 1, 9).to(z)[1:-1, None, None, None] * chords
    # A wide error does not make a line of rest where the field plainly moves.
    level = (SURE * support.error(between)).clamp(max=RESOLUTION * support.rate * support.spread)
    is_flat = (support.velocity(between).norm(dim=3) <= level).all(0)
    linked = is_flat | (chords.norm(dim=2) < max(RESOLUTION * support.spread, 2 * support.step))
    groups = connected_components(linked.cpu().numpy(), directed=False)[1]
    together = torch.from_numpy(groups[:, None] == groups).to(z.device)
    spreads = (chords.square().sum(2) * together).sum(1)
    return z[spreads.where(together, torch.inf).argmin(1).unique()]
