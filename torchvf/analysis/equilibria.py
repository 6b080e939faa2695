"""Fixed points, with their eigenvalues and kinds."""

from dataclasses import dataclass
from typing import Any

import torch
from scipy.optimize import nnls
from torch import Tensor

from torchvf.analysis.derivatives import COARSE_STEP, secants
from torchvf.analysis.support import PATCH, Support
from torchvf.fields.base import Field

# Lengths are shares of the data's spread.
SEEDS = 64  # landmarks that Newton's method starts from: the slowest of their neighbourhoods first
ITERATIONS = 20
MAX_MOVE = 0.15  # of one Newton step, so that a seed finds the fixed point that is near it
RESOLUTION = 0.06  # nearer zeros are one fixed point, split by the noise
MAX_GAP = 0.15  # from the data's rim; the envelope reaches further where they are sparse
MAX_HOLE = 0.4  # from a fixed point to the data around it: a wider hole may hide others
MAX_TRANSVERSE = 0.15  # of the typical speed: what may remain of the velocity off the surface
NEUTRAL = (1e-3, 0.15)  # bounds on an eigenvalue's error, over the largest one or the data's rate
SLOPE_NOISE = 0.015  # of the data's rate: the error that sets how wide a secant must be
ROUGH = 0.1  # share of a secant's change that curvature may leave unexplained
LAPS = 3  # of the orbits around a possible centre, over which their growth is measured
MIN_DAMPING = 0.004  # damping ratio below which those orbits count as closed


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
    >>> y, t, _ = torchvf.systems.lotka_volterra().sample(40, 80, noise=0.01)
    >>> [found.kind for found in fixed_points(torchvf.KNNField().fit(y, t))]
    ['centre']
    """
    support = Support(field, u, dimension)
    if field.report.finding in ("noise", "at rest"):
        return []
    zeros = _distinct(support, _newton(support, _seeds(support)))
    found = [_describe(support, z) for z in zeros if _is_supported(support, z)]
    return sorted(found, key=lambda item: item.point.tolist())


def _seeds(support: Support) -> Tensor:
    landmarks = support.landmarks
    speeds = support.velocity(landmarks[:, None] + support.nearby(landmarks, PATCH)).norm(dim=2)
    return landmarks[(speeds[:, 0] / speeds.mean(1)).argsort()[:SEEDS]]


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
    """Whether the data lie on all sides of ``z``, or come close to it within the envelope."""
    offsets = support.offsets(support.places, z) / support.spread
    gaps, inside = offsets.norm(dim=1), support.field.in_envelope(support.decode(z), u=support.u)
    if inside and gaps.min() < MAX_GAP:
        return True
    near = (offsets[inside | (gaps < MAX_HOLE)] @ support.surface(z[None])[1][0]).cpu() / MAX_HOLE
    if len(near) <= support.dimension:
        return False
    # z is in their convex hull if weights that sum to one can cancel their offsets.
    system = torch.nn.functional.pad(near, (1, 0), value=1.0).T
    return bool(nnls(system.numpy(), torch.eye(len(system))[0].numpy())[1] < RESOLUTION)


def _describe(support: Support, z: Tensor) -> FixedPoint:
    point, tangents = support.decode(z).to(support.states), support.surface(z[None])[1][0]
    around = z + support.nearby(z[None], PATCH)[0]
    std = _standard_error(support, around, tangents)
    eigenvalues, duals = torch.linalg.eig(_jacobian(support, z, tangents, std).T)
    order = eigenvalues.real.argsort(descending=True, stable=True)
    eigenvalues, leading = eigenvalues[order], tangents.to(duals) @ duals[:, order[0]]
    low, high = (share * max(float(eigenvalues.abs().max()), support.rate) for share in NEUTRAL)
    error = min(max(2 * std / float((around - z).norm(dim=1).mean()), low), high)
    error = error if support.field.in_envelope(point, u=support.u) else high
    real, turning = eigenvalues.real, eigenvalues.imag.abs()
    signs = real.sign() * (real.abs() > error)
    if signs[0] == 0 and turning[0] > error:
        signs[:2] = _growth_sign(support, z, around, leading, float(turning[0]))
    # Noise splits a double eigenvalue into a pair that hardly turns, which is still a node.
    kind = _kind(signs, turning > (real.abs() / 5).clamp(min=error))
    return FixedPoint(point, eigenvalues, kind)


def _jacobian(support: Support, z: Tensor, tangents: Tensor, std: float) -> Tensor:
    """The slope at ``z`` if the field is smooth, and else a secant that spans its wiggles."""
    step = min(max(std / support.rate / SLOPE_NOISE, support.step), COARSE_STEP)
    fine, half, wide = (
        tangents.T @ secants(support.velocity, z[None], tangents[None], width)[0]
        for width in (support.step, step / 2, step)
    )
    # Curvature moves a secant with the square of its width, and noise does not.
    is_smooth = (half - fine - (wide - fine) / 4).norm() < ROUGH * (wide - fine).norm()
    return fine if is_smooth else wide


def _standard_error(support: Support, places: Tensor, tangents: Tensor) -> float:
    """Of the velocity at these places, along a typical one of the tangents."""
    errors = support.field.std(support.decode(places)) / support.scale
    return float((errors.square() @ (support.axes @ tangents).square()).mean().sqrt())


def _growth_sign(
    support: Support, z: Tensor, around: Tensor, mode: Tensor, frequency: float
) -> int:
    """Whether an oscillation about ``z`` grows, shrinks or stays.

    Laps on the data average out the field's errors, so they show a damping that is too weak for
    its slope at one point.
    """
    angle = 2 * torch.pi * LAPS
    path = support.rollout(support.decode(around), [0, angle / frequency])
    amplitudes = (support.offsets(support.encode(path), z).to(mode) @ mode).abs()
    growth = float(amplitudes.log().diff().nanmean()) / angle
    return (growth > MIN_DAMPING) - (growth < -MIN_DAMPING)


def _kind(signs: Tensor, turns: Tensor) -> str:
    """The name for eigenvalues whose real parts have these signs, and of which these turn."""
    unstable = bool((signs > 0).any())
    if unstable and (signs < 0).any():
        return "saddle"
    if not unstable and (signs == 0).any():
        return "centre" if turns[signs == 0].all() else "degenerate"
    return f"{'unstable' if unstable else 'stable'} {'spiral' if turns.any() else 'node'}"
