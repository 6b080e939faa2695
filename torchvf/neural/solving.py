"""Rollouts along a batch of windows with torchdiffeq, which wants one set of times for all rows.

Each interval between samples is mapped to ``s`` in [0, 1], with a row's velocity multiplied by the
length of its own interval. The solver's state is the distance from the start, over the extents.
"""

from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torchdiffeq import odeint, odeint_adjoint

from torchvf.neural.fields import NetworkField
from torchvf.neural.windows import Batch

FIXED_METHODS = ("rk4", "midpoint", "euler")
METHODS = (*FIXED_METHODS, "dopri5", "bosh3", "dopri8", "adaptive_heun")
MAX_TURN = 0.35  # of a fixed step, over the data's rate: rk4 then errs less than a good fit does
TOLERANCE = 1e-4  # of an adaptive step, over the extents
MAX_STEPS = 1000  # adaptive steps in one interval; torchdiffeq's own limit is in effect none
BOUND = 100.0  # extents: a row that has run this far stops, so that it cannot spoil its batch


@dataclass(frozen=True)
class Solver:
    method: str
    adjoint: bool

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}; got {self.method!r}")

    def misses(self, model: NetworkField, batch: Batch) -> Tensor:
        """``(B, L - 1, D)``: rollouts less observations, over the extents; NaN where missing."""
        scale = model.scales.extent.to(batch.start)
        moved, path = torch.zeros_like(batch.start), []
        turns = (batch.t.diff().amax(0) * model.scales.rate / MAX_TURN).tolist()
        solve = odeint
        if self.adjoint and torch.is_grad_enabled():
            free = tuple(p for p in model.parameters() if p.requires_grad)
            solve = partial(odeint_adjoint, adjoint_params=free)
        for j, turn in enumerate(turns):
            steps = ceil(turn) if self.method in FIXED_METHODS else 1
            grid = torch.linspace(0, 1, max(steps, 1) + 1).to(moved)
            moved = solve(_interval(model, batch, j, scale), moved, grid, **self._options())[-1]
            path.append(moved)
        return torch.stack(path, 1) - (batch.y[:, 1:] - batch.start[:, None]) / scale

    def _options(self) -> dict[str, Any]:
        if self.method in FIXED_METHODS:
            return {"method": self.method}
        options = {"norm": _worst_row, "max_num_steps": MAX_STEPS, "first_step": 1.0}
        return {"method": self.method, "rtol": TOLERANCE, "atol": TOLERANCE, "options": options}


def _interval(model: NetworkField, batch: Batch, j: int, scale: Tensor) -> Any:
    t, u = batch.t[:, j], batch.u
    length = batch.t[:, j + 1] - t
    gain = (length[:, None] / scale).to(scale)

    def velocity(s: Tensor, moved: Tensor) -> Tensor:
        x = torch.addcmul(batch.start, moved.clamp(-BOUND, BOUND), scale)
        inputs = None if u is None else u[:, j].lerp(u[:, j + 1], s.to(u))
        return model.drive(t + s * length, x, inputs) * gain

    return velocity


def _worst_row(errors: Tensor) -> Tensor:
    """torchdiffeq's own norm averages over the batch, where idle rows hide a fast one's error."""
    return errors.square().mean(-1).max().sqrt()
