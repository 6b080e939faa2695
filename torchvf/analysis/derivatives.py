"""Slopes of a field without its pull: divergence and curl."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchvf.fields.base import Field
from torchvf.fields.queries import as_inputs, as_states, map_rows

# Half-widths of central differences, in the columns' scales. Unlike `Field.jacobian`, they take
# only the directions that are wanted, and see the slope of a piecewise constant field.
FINE_STEP = 3e-3  # truncation and a float32 network's rounding both stay near 1e-5
COARSE_STEP = 0.2  # spans several pieces of the paper's estimator
CHUNK_VALUES = 2**21  # of displaced states held at once


def divergence(field: Field, x: Any, *, u: Any = None) -> Tensor:
    """The rate ``(...,)`` at which volumes grow at ``x`` ``(..., D)``, without the pull.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.pendulum(damping=1.0).sample(40, 60, noise=0.001)
    >>> divergence(torchvf.KNNField().fit(y, t), [0.5, 0.0]).round()
    tensor(-1., dtype=torch.float64)
    """
    return _of_jacobian(lambda jacobian: jacobian.diagonal(dim1=1, dim2=2).sum(1), field, x, u)


def curl(field: Field, x: Any, *, u: Any = None) -> Tensor:
    """The rotation at ``x`` ``(..., D)``, without the pull.

    It is a number ``(...,)`` for ``D = 2``, a vector ``(..., 3)`` for ``D = 3``, and otherwise the
    matrix ``(..., D, D)`` of ``∂f_i/∂x_j − ∂f_j/∂x_i``.
    """
    entries = {2: (1, 0), 3: ([2, 0, 1], [1, 2, 0])}.get(field.dim, (slice(None),))
    return _of_jacobian(lambda jacobian: (jacobian - jacobian.mT)[:, *entries], field, x, u)


def secants(f: Callable[[Tensor], Tensor], x: Tensor, directions: Tensor, step: Any) -> Tensor:
    """The slopes ``(B, D, k)`` of ``f`` at ``x`` ``(B, D)`` along ``directions`` ``(B, D, k)``.

    ``step`` is a number, or ``(B, 1, 1)``.
    """
    moves = (step * directions).permute(2, 0, 1)
    ahead, behind = f(torch.stack([x + moves, x - moves]))
    return (ahead - behind).permute(1, 2, 0) / (2 * step)


@torch.no_grad()
def secant_step(field: Field, u: Tensor | None = None) -> float:
    """The step that shows the field's slope: a wide one if it is piecewise constant."""
    x, inputs = field.sample(16, torch.Generator().manual_seed(0))
    pairs = torch.stack([x, x + FINE_STEP / 10 * field.scales.scale])
    here, beside = field(pairs, u=inputs if u is None else u, pull=False)
    return COARSE_STEP if (here == beside).all(1).sum() > len(x) / 2 else FINE_STEP


def _of_jacobian(reduce: Callable[[Tensor], Tensor], field: Field, x: Any, u: Any) -> Tensor:
    x, u = as_states(x, field.layout.names), as_inputs(u, field.layout.input_names)
    scale, step = field.scales.scale.double(), secant_step(field)

    def of_rows(x: Tensor, u: Tensor | None) -> Tensor:
        slopes = secants(lambda x: field(x, u=u, pull=False), x, scale.diag()[None], step)
        return reduce(slopes / scale)

    return map_rows(of_rows, x, u, scale, max(CHUNK_VALUES // field.dim**2, 1))
