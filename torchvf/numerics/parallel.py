"""Long driven rollouts, as windows of time that are solved side by side (multiple shooting).

A step for a thousand rows costs little more than a step for one. Each pass solves the windows from
guessed starts, and the guesses are corrected until every window ends where the next begins. Few
rows of few columns get Newton's corrections. Others take the ends before them as their starts,
which converges where the system forgets its start within a window.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvf.numerics.integrate import Solution, Velocity, integrate

ROWS = 1024  # in one pass: more would leave the cache
FREE_ROWS = 300  # whose arithmetic costs about as much as a step's overhead
MIN_LENGTH, MIN_WINDOWS = 8, 16  # fewer of either would not repay the passes
PASSES = 16  # that may be spent before any window is settled; Newton's method needs about ten
NUDGE = 1e-3  # in scales, for a window's Jacobian: well above the solver's error
REACH = 1.5  # in scales: a longer correction is not believed


def side_by_side(f: Velocity, x0: Tensor, times: Tensor, u: Tensor, **options: Any) -> Solution:
    """`integrate` without gradients; no jump between windows is above the tolerance.

    Where the passes do not pay, as in chaos, it goes on from the last window that is right.
    """
    (rows, width), steps = x0.shape, times.shape[1] - 1
    newton = rows * (1 + width) * 2 * MIN_WINDOWS <= ROWS
    length = max(-(-steps // max(ROWS // max(rows * (1 + width * newton), 1), 1)), MIN_LENGTH)
    if steps < MIN_WINDOWS * length or not (rows and x0.isfinite().all()):
        return integrate(f, x0, times, u, **options)
    windows = _Windows(f, x0, times, u, length, options)
    allowance = min(windows.count / 2, PASSES * (1 + ROWS / FREE_ROWS))
    while windows.settled < windows.count and windows.cost < allowance + windows.settled / 2:
        windows.solve(newton)
        windows.correct(options["tolerance"])
    done = min(windows.settled * length, steps)
    states = torch.cat([x0[:, None], windows.paths.flatten(1, 2)[:, :done]], 1)
    if done == steps:
        return Solution(states, np.zeros(rows, dtype=bool))
    rest, failed = integrate(f, states[:, -1], times[:, done:], u[:, done:], **options)
    return Solution(torch.cat([states[:, :-1], rest], 1), failed)


class _Windows:
    """The guessed starts ``(B, W, D)`` of windows of ``length`` steps, and the paths from them."""

    def __init__(
        self, f: Velocity, x0: Tensor, times: Tensor, u: Tensor, length: int, options: dict
    ) -> None:
        last = times.shape[1] - 1
        slots = (torch.arange(0, last, length)[:, None] + torch.arange(length + 1)).clamp(max=last)
        self.f, self.scale, self.count = f, options["scale"], len(slots)
        self.options: dict[str, Any] = options | {
            "max_steps": 20 * length
        }  # a wild guess must not stall a pass
        self.times, self.u = times[:, slots], u[:, slots]
        self.starts = x0[:, None].repeat(1, self.count, 1)
        self.paths = x0.new_empty(len(x0), self.count, length, x0.shape[1])
        self.jacobians: Tensor | None = None  # (B, W, D, D) of each end, in scales
        self.moved = x0.new_full(self.starts.shape[:2], torch.inf)  # starts, since their solve
        self.settled = 0  # leading windows that are right
        self.cost, self.calls = (
            0.0,
            0.0,
        )  # in windows solved alone; the calls of `f` in one of those

    def solve(self, newton: bool) -> None:
        """The windows whose starts have moved; with their Jacobians, if they have moved far."""
        row, window = (self.moved > 0).nonzero(as_tuple=True)
        far = (self.moved[row, window] > 10 * NUDGE).nonzero()[:, 0] if newton else row[:0]
        width, starts = len(self.scale), self.starts[row, window]
        nudged = starts[far, None] + NUDGE * self.scale.diag() if newton else starts[:0, None]
        which = torch.cat([torch.arange(len(row)).to(far), far.repeat_interleave(width)])
        at = row[which], window[which]
        times = self.times[at[0].cpu(), at[1].cpu()]
        starts = torch.cat([starts, nudged.flatten(0, 1)])
        found = self._run(starts, times, self.u[at])
        self.paths[row, window] = found[: len(row), 1:]
        if len(far):
            if self.jacobians is None:
                self.jacobians = starts.new_zeros(*self.starts.shape, width)
            moves = found[len(row) :, -1].unflatten(0, (-1, width)) - found[far, -1:]
            self.jacobians[row[far], window[far]] = (moves / (NUDGE * self.scale)).mT.nan_to_num()

    def _run(self, starts: Tensor, times: Tensor, u: Tensor) -> Tensor:
        sizes: list[int] = []

        def counted(x: Tensor, u: Tensor | None) -> Tensor:
            sizes.append(len(x))
            return self.f(x, u)

        states = integrate(counted, starts, times, u, **self.options).states
        self.calls = self.calls or sum(sizes) / len(starts)
        self.cost += (len(sizes) + sum(sizes) / FREE_ROWS) / self.calls
        return states

    def correct(self, tolerance: float) -> None:
        """Count the leading windows that join up, and move the starts of the others."""
        ends = self.paths[:, :, -1]
        jumps = (ends - torch.cat([self.starts[:, 1:], ends[:, -1:]], 1)) / self.scale
        joined = (_rms(jumps) <= tolerance).cumprod(1).bool()
        self.settled = int(joined.all(0).sum())
        shifts = jumps = jumps.nan_to_num(0, 0, 0).masked_fill(joined[..., None], 0)[:, :-1]
        if self.jacobians is not None:
            shifts = _carried(self.jacobians[:, :-1], jumps)
            shifts = shifts.where(_rms(shifts - jumps)[..., None] < REACH, jumps)
        shifts = shifts * (_rms(shifts) > tolerance / 8)[..., None]
        self.starts[:, 1:] += shifts * self.scale
        self.moved = torch.constant_pad_nd(_rms(shifts), (1, 0))
        if not self.moved.any():  # all is settled, or a window fails from its true start
            self.cost = torch.inf


def _carried(jacobians: Tensor, jumps: Tensor) -> Tensor:
    """``s[w] = jacobians[w] @ s[w - 1] + jumps[w]`` along axis 1, by doubling."""
    gains, sums, reach = jacobians.clone(), jumps[..., None].clone(), 1
    while reach < jumps.shape[1]:
        sums[:, reach:] += gains[:, reach:] @ sums[:, :-reach]
        gains[:, reach:] = (gains[:, reach:] @ gains[:, :-reach]).clamp(-1e15, 1e15)
        reach *= 2
    return sums[..., 0]


def _rms(values: Tensor) -> Tensor:
    return values.square().mean(-1).sqrt()
