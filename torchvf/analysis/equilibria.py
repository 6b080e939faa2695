"""Fixed points, with their eigenvalues and kinds."""

from dataclasses import dataclass
from typing import Any

import torch
from scipy.optimize import nnls
from torch import Tensor

from torchvf.analysis.support import PATCH, Support
from torchvf.fields.base import Field

# Lengths are shares of the data's spread.
SEEDS = 64  # landmarks that Newton's method starts from: the slowest of their neighbourhoods first
ITERATIONS = 20
MAX_MOVE = 0.15  # of one Newton step, so that a seed finds the fixed point that is near it
RESOLUTION = 0.06  # nearer zeros are one fixed point, split by the noise
MAX_HOLE = 0.4  # from a fixed point to the data around it: a wider hole may hide others
MAX_TRANSVERSE = 0.15  # of the typical speed: what may remain of the velocity off the surface
NEUTRAL = (1e-3, 0.05)  # bounds on the real part that counts as zero, over the largest modulus


@dataclass(frozen=True)
class FixedPoint:
    """A state ``(D,)`` at which the field is zero.

    ``eigenvalues`` ``(d,)`` are complex, largest real part first, one for each direction in which
    the data extend. ``kind`` is "stable node", "unstable node", "stable spiral", "unstable
    spiral", "saddle", "centre" or, where a real eigenvalue is zero within its error, "degenerate".
    """

    point: Tensor
    eigenvalues: Tensor
    kind: str


@torch.no_grad()
def fixed_points(field: Field, *, u: Any = None, dimension: int | None = None) -> list[FixedPoint]:
    """The fixed points in the envelope or closely surrounded by it, under constant inputs ``u``.

    The pull toward the data plays no part. ``dimension`` sets the number of eigenvalues; by
    default it is that of the data. Data without dynamics have no fixed points.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.pendulum().sample(40, 60, noise=0.01)
    >>> [found.kind for found in fixed_points(torchvf.KNNField().fit(y, t))]
    ['stable spiral']
    """
    support = Support(field, u, dimension)
    if field.report.finding in ("noise", "at rest"):
        return []
    zeros = _distinct(support, _newton(support, _seeds(support)))
    found = [_describe(support, z) for z in zeros if _is_supported(support, z)]
    return sorted(found, key=lambda item: item.point.tolist())


def _seeds(support: Support) -> Tensor:
    landmarks = support.landmarks
    speeds = support.velocity(landmarks).norm(dim=1)
    distances = support.offsets(landmarks, landmarks[:, None]).norm(dim=2)
    around = speeds[distances.topk(min(PATCH, len(speeds)), largest=False).indices].mean(1)
    return landmarks[(speeds / around).argsort()[:SEEDS]]


def _newton(support: Support, z: Tensor) -> Tensor:
    """The zeros that Newton's method finds along the data's surface, the most exact first."""
    limit = MAX_MOVE * support.spread
    for _ in range(ITERATIONS):
        z, tangents = support.surface(z)
        slopes = (tangents.mT @ support.slopes(z, tangents)).nan_to_num()
        velocity = (tangents.mT @ support.velocity(z)[..., None]).nan_to_num()
        move = (tangents @ torch.linalg.pinv(slopes) @ velocity)[..., 0]
        lengths = move.norm(dim=1)
        z = z - move * (limit / lengths).clamp(max=1)[:, None]
    left = support.velocity(z).norm(dim=1) / (support.rate * support.spread)
    order = left.argsort()
    return z[order[((lengths < support.step) & (left < MAX_TRANSVERSE))[order]]]


def _distinct(support: Support, zeros: Tensor) -> list[Tensor]:
    apart, kept = max(RESOLUTION * support.spread, 2 * support.step), []
    while len(zeros):
        kept.append(zeros[0])
        zeros = zeros[support.offsets(zeros, zeros[0]).norm(dim=1) > apart]
    return kept


def _is_supported(support: Support, z: Tensor) -> bool:
    """Whether ``z`` is in the envelope, or the data near it lie on all sides of it."""
    if support.field.in_envelope(support.decode(z), u=support.u):
        return True
    offsets = support.offsets(support.places, z) / (MAX_HOLE * support.spread)
    near = (offsets[offsets.norm(dim=1) < 1] @ support.surface(z[None])[1][0]).cpu()
    if len(near) <= support.dimension:
        return False
    # z is in their convex hull if weights that sum to one can cancel their offsets.
    system = torch.nn.functional.pad(near, (1, 0), value=1.0).T
    return bool(nnls(system.numpy(), torch.eye(len(system))[0].numpy())[1] < RESOLUTION)


def _describe(support: Support, z: Tensor) -> FixedPoint:
    tangents = support.surface(z[None])[1]
    eigenvalues = torch.linalg.eigvals((tangents.mT @ support.slopes(z[None], tangents))[0])
    eigenvalues = eigenvalues[eigenvalues.real.argsort(descending=True, stable=True)]
    size = float(eigenvalues.abs().max())
    margin = min(max(_slope_error(support, z, tangents[0]), NEUTRAL[0] * size), NEUTRAL[1] * size)
    point = support.decode(z).to(support.states)
    return FixedPoint(point, eigenvalues, kind_of(eigenvalues, margin))


def _slope_error(support: Support, z: Tensor, tangents: Tensor) -> float:
    """Twice the field's standard error around ``z``, over the distance to where it is taken."""
    offsets = support.nearby(z[None], support.landmarks, PATCH)[0]
    errors = support.field.std(support.decode(z + offsets)) / support.scale
    along = errors.square() @ (support.axes @ tangents).square()
    return 2 * float((along.mean() / offsets.square().sum(1).mean()).sqrt())


def kind_of(eigenvalues: Tensor, margin: float) -> str:
    """The name for these eigenvalues, where parts up to ``margin`` count as zero."""
    real, turns = eigenvalues.real, eigenvalues.imag.abs() > margin
    neutral = real.abs() <= margin
    if (real > margin).any() and (real < -margin).any():
        return "saddle"
    if neutral.any() and not (real > margin).any():
        return "centre" if turns[neutral].all() else "degenerate"
    # Noise splits a double eigenvalue into a pair that hardly turns, which is still a node.
    shape = "spiral" if (eigenvalues.imag.abs() > real.abs() / 5)[turns].any() else "node"
    return f"{'unstable' if (real > margin).any() else 'stable'} {shape}"
