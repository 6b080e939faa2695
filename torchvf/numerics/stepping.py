"""Fixed steps of an ODE, for batches in which every row has its own step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def rk4_step(
    velocity: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    step: Tensor,
    inputs: Sequence[Tensor],
) -> Tensor:
    """One Runge-Kutta step ``(B, 1)`` from ``(B, D)``, with inputs at its start, middle and end."""
    a = velocity(x, inputs[0])
    b = velocity(torch.addcmul(x, step, a, value=0.5), inputs[1])
    c = velocity(torch.addcmul(x, step, b, value=0.5), inputs[1])
    d = velocity(torch.addcmul(x, step, c), inputs[2])
    return torch.addcmul(x, step, (a + d).add(b + c, alpha=2), value=1 / 6)


def stiffness(velocity: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """Roughly the largest eigenvalue of the Jacobian at most of the rows of ``x``, of order one."""
    value, direction, sizes = velocity(x), torch.ones_like(x).cumsum(1).cos(), []
    for _ in range(4):  # power iteration; oscillations show in the mean of two rounds
        direction = direction / direction.norm(dim=1, keepdim=True).clamp(min=1e-300)
        direction = (velocity(x + 1e-5 * direction) - value) / 1e-5
        sizes.append(direction.norm(dim=1))
    return float((sizes[-1] * sizes[-2]).sqrt().nan_to_num(posinf=0).quantile(0.9))
