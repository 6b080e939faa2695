"""Rollouts along a batch of windows with torchdiffeq, which wants one set of times for all rows.

Each interval between samples is mapped to ``s`` in [0, 1], with a row's velocity multiplied by the
length of its own interval. The solver's state is the distance from the start, over the extents.
"""

from dataclasses import dataclass
from functools import partial
from math import ceil, inf
from typing import Any

import torch
from torch import Tensor
from torchdiffeq import odeint, odeint_adjoint

from torchvf.neural.batches import Batch
from torchvf.neural.fields import NetworkField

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
    rtol: float = TOLERANCE
    atol: float = TOLERANCE

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}; got {self.method!r}")
        if not (0 <= self.rtol < inf and 0 < self.atol < inf):
            raise ValueError(f"expected rtol >= 0 and atol > 0, got {self.rtol} and {self.atol}")

    def misses(self, model: NetworkField, batch: Batch) -> Tensor:
        """``(B, L - 1, D)``: rollouts less observations, over the extents; NaN where missing."""
        moves = (batch.y[:, 1:] - batch.start[:, None]) / model.scales.extent.to(batch.start)
        level = batch.y[:, 1:].where(batch.y[:, 1:].isfinite(), batch.start[:, None].nan_to_num())
        return (self.moves(model, batch) - moves) / model.stretch(level)

    def moves(self, model: NetworkField, batch: Batch) -> Tensor:
        """``(B, L - 1, D)``: rollouts less their starts, over the extents; NaN in a row that fails.

        The other rows are solved again without it, or its NaN would reach every gradient.
        """
        result = torch.full_like(batch.y[:, 1:], torch.nan, dtype=batch.start.dtype)
        rows = (batch.start.isfinite().all(1) & batch.t.isfinite().all(1)).nonzero()[:, 0]
        while len(rows):
            moves, failed = self._solve(model, batch.rows(rows))
            if not failed.any():
                return result.index_copy(0, rows, moves)
            rows = rows[~failed]
        return result

    def _solve(self, model: NetworkField, batch: Batch) -> tuple[Tensor, Tensor]:
        flow, moved, path = _Flow(model, batch), torch.zeros_like(batch.start), []
        turns = (batch.t.diff().abs().amax(0) * model.scales.rate / MAX_TURN).tolist()
        solve = odeint
        if self.adjoint and torch.is_grad_enabled():
            free = tuple(p for p in model.parameters() if p.requires_grad)
            solve = partial(odeint_adjoint, adjoint_params=free)
        for j, turn in enumerate(turns):
            fixed = self.method in FIXED_METHODS
            grid = torch.linspace(0, 1, max(ceil(turn) * fixed, 1) + 1).to(moved)
            try:
                moved = solve(flow.interval(j, not fixed), moved, grid, **self._options(flow))[-1]
            except AssertionError as error:  # torchdiffeq's way to say that it ran out of steps
                if not str(error).startswith(("max_num_steps", "underflow")):
                    raise
                return moved, flow.culprits()
            path.append(moved)
        return torch.stack(path, 1), flow.failed | ~moved.isfinite().all(1)

    def _options(self, flow: "_Flow") -> dict[str, Any]:
        if self.method in FIXED_METHODS:
            return {"method": self.method}
        options = {"norm": flow.worst_row, "max_num_steps": MAX_STEPS, "first_step": 1.0}
        return {"method": self.method, "rtol": self.rtol, "atol": self.atol, "options": options}


class _Flow:
    """A model's velocity as torchdiffeq calls it, which notes the rows that give trouble."""

    def __init__(self, model: NetworkField, batch: Batch) -> None:
        self.model, self.batch, self.scale = model, batch, model.scales.extent.to(batch.start)
        self.ramps = ~timing.held if (timing := model.timing) else 1
        self.errors = torch.zeros_like(batch.start[:, 0])  # of the last adaptive step
        self.failed = self.errors.bool()

    def interval(self, j: int, guarded: bool) -> Any:
        """A ``guarded`` row stands still from its first NaN on, which would end the whole solve."""
        (start, times, _, u), scale = self.batch, self.scale
        length = times[:, j + 1] - times[:, j]
        gain = (length[:, None] / scale).to(scale)

        def velocity(s: Tensor, moved: Tensor) -> Tensor:
            x = torch.addcmul(start, moved.clamp(-BOUND, BOUND), scale)
            inputs = None if u is None else u[:, j].lerp(u[:, j + 1], s.to(u) * self.ramps)
            v = self.model.drive(times[:, j] + s * length, x, inputs) * gain
            if not guarded:
                return v
            self.failed = self.failed | ~v.isfinite().all(1)
            return v.masked_fill(self.failed[:, None], 0)

        return velocity

    def worst_row(self, errors: Tensor) -> Tensor:
        """torchdiffeq's own norm averages over the batch, where idle rows hide a fast one."""
        squares = errors.square().mean(-1)
        self.errors = squares.detach()
        return squares.max().sqrt()

    def culprits(self) -> Tensor:
        """The rows that met NaN, or else the one that held the steps back most."""
        errors = self.errors.nan_to_num(inf)
        return self.failed if self.failed.any() else errors == errors.max()
