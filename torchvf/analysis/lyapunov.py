"""Lyapunov exponents, by carrying a frame along a rollout."""

from math import ceil, inf
from typing import Any

import torch
from torch import Tensor

from torchvf.analysis.support import Support
from torchvf.fields.base import Field
from torchvf.fields.queries import as_states

STEP = 0.5  # over the Jacobian's typical eigenvalue: the fourth-order steps then err by about 0.1%
LEG = 4  # steps between orthogonalisations
BLOCK_VALUES = 2**20  # of displaced states held at once
MAX_LEGS = 250_000  # several minutes' work
SETTLING = 0.1  # share of the duration in which the frame aligns, and which is not counted
MAX_TILT = 0.8  # cosine between the frame and the data's surface, below which it is laid back
MAX_OUTSIDE = 0.5  # share of the time that a rollout may spend off the data
TOLERANCE = 1e-4  # of the rollout: any orbit near the true one serves


@torch.no_grad()
def lyapunov_exponents(
    field: Field, x0: Any, duration: float, *, u: Any = None, dimension: int | None = None
) -> Tensor:
    """The exponents ``(..., d)``, largest first, along rollouts from ``x0`` ``(..., D)``.

    There is one for each direction in which the data extend, unless ``dimension`` says how many.
    The pull keeps the rollout on the data but is no part of the linearisation. The first tenth of
    ``duration`` is not counted. Many starts cost little more than one, and their mean is steadier.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.pendulum(damping=1.0).sample(40, 60, noise=0.001)
    >>> lyapunov_exponents(torchvf.KNNField().fit(y, t), [1.0, 0.0], 30).sum().round()
    tensor(-1., dtype=torch.float64)
    """
    support = Support(field, u, dimension)
    x0 = as_states(x0, field.dim)
    x = x0.reshape(-1, field.dim).to(support.centre)
    if not len(x) or not x.isfinite().all():
        raise ValueError("x0 must hold at least one state, and no NaN or infinity")
    legs, step = _schedule(support, duration)
    frame = support.surface(support.encode(x))[1]
    size = max(BLOCK_VALUES // (4 * LEG * x.numel() * support.rank), 1)
    growths, outside = [], []
    for first in range(0, legs, size):
        times = torch.arange(2 * LEG * min(size, legs - first) + 1).double() * step / 2
        path = field.rollout(x, times, u=support.u, tolerance=TOLERANCE)
        x, z = path[:, -1], support.encode(path)
        outside.append(is_held(support, path[:, 2 * LEG :: 2 * LEG]))
        if not x.isfinite().all():
            raise ValueError("the rollout blew up, so it has no exponents; start it on the data")
        frame, growth = _carry(support, frame, _propagators(support, z, step), z)
        growths.append(growth)
    counted = slice(int(SETTLING * legs), None)
    if torch.cat(outside, 1)[:, counted].double().mean(1).max() > MAX_OUTSIDE:
        raise ValueError(
            "the rollout leaves the data, so its exponents would not be the system's; choose "
            "another start or a shorter duration"
        )
    rates = torch.cat(growths, 1)[:, counted].mean(1) / (LEG * step)
    return rates.sort(descending=True).values.to(x0).reshape(*x0.shape[:-1], -1)


def is_held(support: Support, x: Tensor) -> Tensor:
    """Which states ``(..., D)`` are off the data and under the pull."""
    field, u = support.field, support.u
    pull = ((field(x, u=u) - field(x, u=u, pull=False)) / support.scale).norm(dim=-1)
    far = support.nearby(support.encode(x).flatten(0, -2), support.landmarks, 1).norm(dim=2)
    far = far.view(pull.shape) > support.spread / 2
    return ~field.in_envelope(x, u=u) & (far | (pull > 1e-3 * support.rate * support.spread))


def _schedule(support: Support, duration: float) -> tuple[int, float]:
    """The number of legs, and the length of a step."""
    if not 0 < duration < inf:
        raise ValueError(f"duration must be a positive length of time, got {duration}")
    eigenvalues = torch.linalg.eigvals(_jacobians(support, support.landmarks[::8]))
    pace = max(float(eigenvalues.abs().amax(1).mean()), support.rate)
    legs = ceil(duration * pace / (STEP * LEG))
    if legs > MAX_LEGS:
        raise ValueError(
            f"a duration of {duration:g} is too long for this field, whose limit is "
            f"{MAX_LEGS * STEP * LEG / pace:.3g}; check the unit, or average over many starts"
        )
    return legs, float(duration) / (legs * LEG)


def _jacobians(support: Support, z: Tensor) -> Tensor:
    return support.slopes(z, torch.eye(support.rank).to(z)[None])


def _propagators(support: Support, z: Tensor, step: float) -> Tensor:
    """The linearised flow ``(B, legs, r, r)`` of each leg, from places at every half step."""
    jacobians = step * _jacobians(support, z.flatten(0, 1)).unflatten(0, z.shape[:2])
    start, middle, end = jacobians[:, :-1:2], jacobians[:, 1::2], jacobians[:, 2::2]
    magnus = (start + 4 * middle + end) / 6 + (end @ start - start @ end) / 12
    product, *steps = magnus.contiguous().matrix_exp().unflatten(1, (-1, LEG)).unbind(2)
    for following in steps:
        product = following @ product
    return product


def _carry(
    support: Support, frame: Tensor, propagators: Tensor, z: Tensor
) -> tuple[Tensor, Tensor]:
    """The frame ``(B, r, d)`` after these legs, and the log growth ``(B, legs, d)`` in each.

    Off their surface the data say nothing of the field, so a frame that tilts out of it is
    projected back. Doing so in every leg would add the error of the surface to the exponents.
    """
    ends = z[:, 2 * LEG :: 2 * LEG]
    surfaces = support.surface(ends.flatten(0, 1))[1].unflatten(0, ends.shape[:2])
    growths = []
    for propagator, tangents in zip(propagators.unbind(1), surfaces.unbind(1), strict=True):
        moved = propagator @ frame
        frame, stretch = torch.linalg.qr(moved)
        tilted = torch.linalg.det(tangents.mT @ frame).abs() < MAX_TILT
        if tilted.any():
            laid = tangents @ (tangents.mT @ moved)
            frame, stretch = torch.linalg.qr(laid.where(tilted[:, None, None], moved))
        growths.append(stretch.diagonal(dim1=1, dim2=2).abs().log())
    return frame, torch.stack(growths, 1)
