"""The linearised flow along a rollout."""

from math import ceil

import torch
from torch import Tensor

from torchvf.analysis.support import NEAR, Support

STEP = 0.3  # over the Jacobian's typical norm: shorter steps no longer change the results


def steps_in(support: Support, duration: float) -> int:
    """How many steps the linearised flow needs for this much time."""
    norms = torch.linalg.matrix_norm(support.slopes(support.landmarks[::8]), 2)
    return ceil(duration * max(float(norms.mean()), support.rate) / STEP)


def propagators(support: Support, z: Tensor, step: float | Tensor) -> Tensor:
    """The linearised flow ``(B, n, r, r)`` of each step, from ``z`` ``(B, 2n + 1, r)``.

    The places are half a step apart, as the fourth-order Magnus expansion needs them.
    """
    jacobians = support.slopes(z.flatten(0, 1)).unflatten(0, z.shape[:2])
    start, middle, end = step * jacobians.unfold(1, 3, 2).movedim(-1, 0)
    magnus = (start + 4 * middle + end) / 6 + (end @ start - start @ end) / 12
    return magnus.contiguous().matrix_exp()


def tangents_with_flow(support: Support, z: Tensor) -> Tensor:
    """The surface's tangents ``(B, r, d)``, turned to hold the flow, which is known far better.

    The direction of a very slow flow is mostly error, and turns them little.
    """
    tangents = support.surface(z)[1]
    if support.dimension == support.rank:
        return tangents
    flow = support.velocity(z)[..., None] / (NEAR * support.rate * support.spread)
    axes = torch.linalg.svd(torch.cat([tangents, flow], 2), full_matrices=False).U
    return axes[..., : support.dimension]


def product(flows: Tensor) -> Tensor:
    """``flows[-1] @ ... @ flows[0]``, by pairs."""
    while len(flows) > 1:
        even = len(flows) // 2 * 2
        flows = torch.cat([flows[1:even:2] @ flows[:even:2], flows[even:]])
    return flows[0]
