"""What the linearised flow around a closed orbit says: its multipliers, and its period's error."""

import torch
from torch import Tensor

from torchvf.analysis.errors import standard_error
from torchvf.analysis.stability import eigenvalues_with_errors, limited
from torchvf.analysis.support import RESOLUTION, Support
from torchvf.analysis.variational import product, propagators, steps_in, tangents_with_flow


def floquet(support: Support, x: Tensor, period: float) -> tuple[float, Tensor, Tensor]:
    """For the orbit through ``x``: the period's error, the multipliers ``(d,)`` and theirs.

    A draw's change of velocity is carried once around the lap. The shift of the start that closes
    the orbit again gives its own orbit and period, to first order.
    """
    count = 2 * steps_in(support, period)  # twice, for the trapezoid rule in `_response`
    times, step = torch.linspace(0, period, 2 * count + 1, dtype=torch.float64), period / count
    z = support.encode(support.rollout(x, times))
    velocity, frames, flows = _linearised(support, z, step)
    monodromy, draws = product(flows), support.draws()
    delays, monodromies = [], [monodromy]
    if draws:
        pushes = torch.stack([draw.velocity(z[::2]) - velocity for draw in draws], 2)
        shifts = _response(flows, frames.mT @ pushes * step, monodromy)
        delays = list(-shifts[-1, 0] / velocity[0].norm())
        moves = frames[..., 1:] @ shifts[:, 1:]
        moves = torch.nn.functional.interpolate(
            moves.permute(2, 1, 0), len(z), mode="linear", align_corners=True
        )
        # The time spent at each place changes with the speed there.
        for draw, move in zip(draws, moves.mT, strict=True):
            moved = z + limited(support, move)
            speeds = draw.velocity(moved[1::2]).norm(dim=1)
            lengths = _arc_lengths(moved) / _arc_lengths(z) * support.velocity(z[1::2]).norm(dim=1)
            steps = (step * lengths / speeds)[None, :, None, None]
            monodromies.append(product(_linearised(draw, moved, steps, frames)[2]))
    values, std = eigenvalues_with_errors(torch.stack(monodromies)[:, 1:, 1:])
    values, std = torch.cat([values.new_ones(1), values]), torch.cat([std.new_zeros(1), std])
    order = values.abs().argsort(descending=True, stable=True)
    return float(standard_error(delays, z.new_zeros(()))), values[order], std[order]


def _linearised(
    support: Support, z: Tensor, step: float | Tensor, frames: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """At whole steps, velocities and frames ``(n + 1, r, d)`` that begin with them; and the flow
    ``(n, d, d)`` from each frame to the next."""
    velocity = support.velocity(z[::2])
    tangents = tangents_with_flow(support, z[::2]) if frames is None else frames
    along = velocity / velocity.norm(dim=1, keepdim=True)
    across = tangents - along[..., None] * (along[:, None] @ tangents)
    across = torch.linalg.svd(across, full_matrices=False).U[..., :-1]
    frames = torch.cat([along[..., None], across], 2)
    frames[-1] = frames[0]
    flows = frames[1:].mT @ propagators(support, z[None], step)[0] @ frames[:-1]
    flows[:, 1:, 0] = 0  # a step along the orbit stays on it
    return velocity, frames, flows


def _response(flows: Tensor, pushes: Tensor, monodromy: Tensor) -> Tensor:
    """The shifts ``(n + 1, d, k)`` under ``pushes`` of that shape that close across the flow."""

    def lap(shift: Tensor) -> Tensor:
        shifts = [shift]
        for flow, before, after in zip(flows, pushes[:-1], pushes[1:], strict=True):
            shifts.append(flow @ (shifts[-1] + before / 2) + after / 2)
        return torch.stack(shifts)

    start = torch.zeros_like(pushes[0])
    restoring = (torch.eye(len(start)).to(start) - monodromy)[1:, 1:]
    # About a centre nothing restores a shift, and the orbit through the same start is meant.
    start[1:] = torch.linalg.pinv(restoring, atol=RESOLUTION / 10) @ lap(start)[-1, 1:]
    return lap(start)


def _arc_lengths(z: Tensor) -> Tensor:
    return z[::2].diff(dim=0).norm(dim=1)
