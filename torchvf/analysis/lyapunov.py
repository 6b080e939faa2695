"""Lyapunov exponents, by carrying a frame along a rollout."""

import warnings
from math import ceil, inf
from typing import Any

import torch
from torch import Tensor

from torchvf.analysis.derivatives import CHUNK_VALUES
from torchvf.analysis.support import Support
from torchvf.analysis.variational import product, propagators, steps_in, tangents_with_flow
from torchvf.data.layout import listed
from torchvf.fields.base import Field
from torchvf.fields.queries import as_states

LEG = 4  # steps between orthogonalisations
MAX_LEGS = 250_000  # several minutes' work
MAX_TILT = 0.9  # cosine between the frame and the data's surface, below which it is tilted
MAX_TILTED = 0.3  # share of the legs; a frame that tilts in fewer returns by itself


@torch.no_grad()
def lyapunov_exponents(
    field: Field, x0: Any, duration: float, *, u: Any = None, dimension: int | None = None
) -> Tensor:
    """The exponents ``(..., d)``, largest first, along rollouts from ``x0`` ``(..., D)``.

    There is one for each direction in which the data extend, unless ``dimension`` says how many.
    The pull keeps the rollout on the data but is no part of the linearisation. The first tenth of
    ``duration`` is not counted. Many starts cost little more than one, and their mean is steadier.
    One whose rollout leaves the data gives NaN and a ``RuntimeWarning``; if all do, it is an error.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.pendulum(damping=1.0).sample(40, 60, noise=0.001)
    >>> lyapunov_exponents(torchvf.KNNField().fit(y, t), [1.0, 0.0], 30).sum().round()
    tensor(-1., dtype=torch.float64)
    """
    support = Support(field, u, dimension)
    x0 = as_states(x0, field.layout.names)
    x = x0.reshape(-1, field.dim).to(support.centre)
    if not len(x) or not x.isfinite().all():
        raise ValueError("x0 must hold at least one state, and no NaN or infinity")
    legs, step = _schedule(support, duration)
    growths, tilted, astray = _follow(support, x, legs, step)
    counted = slice(legs // 10, None)  # the frame aligns in the first tenth
    lost = astray[:, counted].double().mean(1) > 0.5
    if lost.all():
        raise ValueError(
            "the rollout leaves the data, so its exponents would not be the system's; choose "
            "another start or a shorter duration"
        )
    if lost.any():
        rows = listed(lost.nonzero()[:, 0].tolist())
        message = f"the rollout from start {rows} leaves the data, so its exponents are NaN"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    # Off their surface the data say nothing of the field, so a frame must not grow there. But
    # guiding adds the surface's own error, so it is used only where the free frame strays.
    free, guided = growths[:, :, counted].mean(2) / (LEG * step)
    rates = guided.where(tilted.double().mean(1, keepdim=True) > MAX_TILTED, free)
    rates[lost] = torch.nan
    return rates.sort(descending=True).values.to(x0).reshape(*x0.shape[:-1], -1)


def _follow(support: Support, x: Tensor, legs: int, step: float) -> tuple[Tensor, Tensor, Tensor]:
    """The growth and tilt that `_carry` gives along whole rollouts, and where those are astray."""
    # A frame along the columns could lie in an invariant subspace, and never align.
    mix = torch.randn(2 * [support.dimension], generator=torch.Generator().manual_seed(0))
    frames = support.surface(support.encode(x))[1] @ torch.linalg.qr(mix.to(x)).Q
    frames = torch.stack([frames, frames])
    size, blocks = max(CHUNK_VALUES // (32 * LEG * x.numel() * support.rank), 1), []
    for first in range(0, legs, size):
        times = torch.arange(2 * LEG * min(size, legs - first) + 1).double() * step / 2
        path = support.rollout(x, times)
        x, z, ends = path[:, -1], support.encode(path), slice(2 * LEG, None, 2 * LEG)
        if not x.isfinite().all():
            raise ValueError("the rollout blew up, so it has no exponents; start it on the data")
        surfaces = tangents_with_flow(support, z[:, ends].flatten(0, 1)).unflatten(0, (len(x), -1))
        flows = product(propagators(support, z, step).unflatten(1, (-1, LEG)).movedim(2, 0))
        frames, growth, tilted = _carry(frames, flows, surfaces)
        blocks.append((growth, tilted, support.is_astray(path[:, ends])))
    growths, tilts, astray = zip(*blocks, strict=True)
    return torch.cat(growths, 2), torch.cat(tilts, 1), torch.cat(astray, 1)


def _schedule(support: Support, duration: float) -> tuple[int, float]:
    """The number of legs, and the length of a step."""
    if not 0 < duration < inf:
        raise ValueError(f"duration must be a positive length of time, got {duration}")
    legs = ceil(steps_in(support, duration) / LEG)
    if legs > MAX_LEGS:
        raise ValueError(
            f"a duration of {duration:g} is too long for this field, whose limit is "
            f"{duration * MAX_LEGS / legs:.3g}; check the unit, or average over many starts"
        )
    return legs, float(duration) / (legs * LEG)


def _carry(frames: Tensor, flows: Tensor, surfaces: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Carry a free and a guided frame ``(2, B, r, d)`` through some legs.

    Also gives their log growth ``(2, B, legs, d)``, and whether the free one is off the surface
    ``(B, legs)``. The guided one is projected back after each leg.
    """
    growths, tilts = [], []
    for flow, tangents in zip(flows.unbind(1), surfaces.unbind(1), strict=True):
        free, guided = flow @ frames
        frames, stretch = torch.linalg.qr(torch.stack([free, tangents @ (tangents.mT @ guided)]))
        growths.append(stretch.diagonal(dim1=2, dim2=3).abs().log())
        tilts.append(torch.linalg.det(tangents.mT @ frames[0]).abs() < MAX_TILT)
    return frames, torch.stack(growths, 2), torch.stack(tilts, 1)
