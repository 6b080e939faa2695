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
