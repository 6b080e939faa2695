"""Conjugate gradients, for a matrix that is only multiplied with."""

from collections.abc import Callable

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]


def conjugate_gradients(
    matrix: Map, target: Tensor, preconditioner: Map, steps: int, tolerance: float
) -> Tensor:
    """The ``x`` with ``matrix(x) = target``, or the best that this many steps reach.

    It stops at a step that lowers ``xᵀ matrix(x) − 2 xᵀ target`` by less than ``tolerance``.
    """
    solution, residual = torch.zeros_like(target), target.clone()
    direction, earlier = torch.zeros_like(target), 1.0
    for _ in range(steps):
        downhill = preconditioner(residual)
        size = float(residual.flatten() @ downhill.flatten())
        direction = downhill.add_(direction, alpha=size / earlier)
        image = matrix(direction)
        curvature = float(direction.flatten() @ image.flatten())
        if not (size > 0 and 0 < curvature < torch.inf):
            break
        solution.add_(direction, alpha=size / curvature)
        if size**2 / curvature < tolerance:
            break
        residual.sub_(image, alpha=size / curvature)
        earlier = size
    return solution
