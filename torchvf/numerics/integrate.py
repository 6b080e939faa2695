"""An adaptive Runge-Kutta solver in which each row has its own times, steps and fate.

The states stay in torch, so gradients pass. Step control is in NumPy, where the many small
operations of a step cost a fifth as much.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchvf.numerics.stiff import REVIEW_EVERY, is_hopeless, solve_stiff

# Dormand and Prince's 5(4) pair. The last stage is the next step's first.
STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
QUARTIC = (  # what the pair's dense output adds to the cubic through a step's ends
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
)
CURVE = slice(7, 12)  # among a step's sums
FIRST_MOVE = 0.2  # in scales, of the first step: about what a smooth field allows
SAFETY = 0.85  # aim below the tolerance, as a rejected step is wasted
SHRINK, GROW = 0.2, 5.0  # the most that one step's length may differ from the last
SMALLEST_STEP = 1e-13  # of the time elapsed: near the resolution of float64 times
STABLE = 2.5  # a step times the fastest rate: near 3.3 it is held back by stability, not by error
STIFF_STEPS = 250  # cost about as much as the whole of one row does under LSODA

Velocity = Callable[[Tensor, Tensor | None], Tensor]  # states (B, D), inputs (B, U) -> (B, D)


class Solution(NamedTuple):
    """``states`` (B, m, D), NaN from a failure on, and which rows blew up or ran out of steps."""

    states: Tensor
    failed: np.ndarray


def integrate(
    f: Velocity,
    x0: Tensor,
    times: Tensor,
    u: Tensor | None = None,
    *,
    scale: Tensor,
    tolerance: float,
    max_steps: int,
    hold: bool = False,
    lockstep: bool = False,
) -> Solution:
    """Solve ``x' = f(x, u)`` from ``x0`` (B, D) at non-decreasing float64 ``times`` (B, m).

    ``u`` is constant (B, 1, U), or (B, m, U) and linear between the times, which no step then
    crosses; with ``hold``, each input lasts until the next time. Each step's RMS error, in units of
    ``scale`` (D,), stays under ``tolerance``. A start that is not finite gives NaN, and counts as
    no failure. In ``lockstep`` all rows take the shortest step that any of them needs. Without
    gradients or varying inputs, a row that turns out stiff is finished by LSODA.

    >>> one, times = torch.ones(1, 1), torch.tensor([[0.0, 1.0]]).double()
    >>> integrate(lambda x, _: x, one, times, scale=one[0], tolerance=1e-6, max_steps=99).states
    tensor([[[1.0000],
             [2.7183]]])
    """
    clock = _Clock(times, max_steps, u is not None and u.shape[1] > 1, lockstep)
    jumps = u is not None and clock.stops and (hold or _has_jumps(times, u))
    paces = _paces(times).to(x0) if clock.stops and times.requires_grad else None
    keep, tableau = (x0.new_tensor(part)[..., None, None] for part in _tableau())
    rows = np.flatnonzero(_host(x0.isfinite().all(-1)))
    x = x0[rows]
    k = f(x, None if u is None else u[rows, 0])
    at, slots, elapsed = clock.start(rows, FIRST_MOVE / np.fmax(_size(k, scale), 1e-300))
    passed = [(slots, elapsed, keep[CURVE] * x[at])]
    may_leave = not (clock.stops or k.requires_grad or x.requires_grad or times.requires_grad)
    stiff: dict[int, Tensor] = {}  # the state at which each such row left
    while (live := clock.live(rows)).any():
        if not live.all():
            rows, x, k = rows[live], x[live], k[live]
        h = clock.propose(rows)
        weights = tableau * torch.from_numpy(h[:, None]).to(x)
        if paces is not None:
            weights = weights * paces[rows, clock.next[rows] - 1, None]
        first, *inputs = _stage_inputs(u, rows, clock, h, hold)
        sums, end, slope, rates = _step(f, keep * x, f(x, first) if jumps else k, weights, inputs)
        accepted = clock.judge(rows, h, _size(sums[len(STAGES)], scale) / tolerance)
        if not accepted.any():
            continue
        at, slots, elapsed = clock.advance(rows, h * accepted)
        if len(at):
            curves = sums[CURVE].index_select(1, torch.as_tensor(at, device=x.device))
            passed.append((slots, elapsed / h[at], curves))
        x, k = _choose(accepted, end, x), _choose(accepted, slope, k)
        if may_leave and clock.steps % 4 == 0:
            moves, changes = (_size(b - a, scale) for a, b in rates)
            leaving = clock.leave(rows, h * changes > STABLE * moves)
            stiff |= dict(zip(rows[leaving], x[leaving], strict=True))
    states = _dense_output(passed, times.numel()).unflatten(0, times.shape)
    for row, x in stiff.items():
        later, constant = slice(clock.next[row], None), None if u is None else u[row]
        states[row, later] = solve_stiff(
            partial(_under, f, constant),
            x,
            clock.times[row, later] - clock.now[row],
            tolerance * scale,
            max_steps,
        )
        clock.failed[row] = bool(states[row, -1].isnan().any())
    if times.requires_grad and not clock.stops:
        states = _moving_with(times, f, states, u)
    return Solution(states, clock.failed)


def _under(f: Velocity, u: Tensor | None, x: Tensor) -> Tensor:
    return f(x, None if u is None else u.expand(len(x), -1))


def _has_jumps(times: Tensor, u: Tensor) -> bool:
    """Whether an input takes two values at one time."""
    return bool(u.diff(dim=1)[times.diff() == 0].any())


def _paces(times: Tensor) -> Tensor:
    """Ones ``(B, m - 1)``, with the gradient by which a longer interval lengthens its steps."""
    lengths = times.diff()
    return 1 + (lengths - lengths.detach()) / lengths.detach().masked_fill(lengths == 0, 1)


def _moving_with(times: Tensor, f: Velocity, states: Tensor, u: Tensor | None) -> Tensor:
    """The same states, with a gradient in time: each moves at its own velocity."""
    elapsed = times - times[:, :1]
    rows, slots = states.isfinite().all(-1).nonzero(as_tuple=True)
    shift = (elapsed - elapsed.detach()).to(states)[rows, slots, None]
    moves = shift * f(states[rows, slots], None if u is None else u[rows, 0])
    return states.index_put((rows, slots), moves, accumulate=True)


class _Clock:
    """Each row's time, next step and next output. ``rows`` names the rows still being solved."""

    def __init__(self, times: Tensor, max_steps: int, stops: bool, lockstep: bool) -> None:
        self.times = _host((times - times[:, :1]).contiguous())
        count, self.length = times.shape
        self.span, self.stops, self.lockstep = self.times[:, -1], stops, lockstep
        self.budget, self.steps = max_steps + stops * self.length, 0
        self.now, self.step, self.first, self.reviewed, self.held_back = np.zeros((5, count))
        self.limit = np.zeros(count)  # the time that the present step must not pass
        self.next = np.zeros(count, dtype=np.int64)
        self.failed = np.zeros(count, dtype=bool)

    def start(self, rows: np.ndarray, h: np.ndarray) -> tuple[np.ndarray, ...]:
        """Set the first steps, and pass the outputs at the first time."""
        self.step[rows] = self.first[rows] = np.minimum(h, self.span[rows])
        return self.advance(rows, 0.0)

    def live(self, rows: np.ndarray) -> np.ndarray:
        """Which rows have neither arrived nor failed."""
        live = self.next[rows] < self.length
        if self.steps >= self.budget:
            self.failed[rows] = live
        elif self.steps and self.steps % REVIEW_EVERY == 0:
            hopeless = is_hopeless(self.steps, self.budget, self.now, self.reviewed, self.span)
            self.failed[rows] |= hopeless[rows] & live
            self.reviewed = self.now.copy()
        return live & ~self.failed[rows]

    def leave(self, rows: np.ndarray, held_back: np.ndarray) -> np.ndarray:
        """Stop the rows that stability keeps holding back, if their steps to come repay LSODA."""
        self.held_back[rows] = (self.held_back[rows] + held_back) / 2
        stiff = (self.held_back[rows] > 0.7) & ~self.failed[rows]
        remaining = (self.span - self.now)[rows] / (self.step[rows] + 1e-300)
        leaving = stiff & (remaining > STIFF_STEPS * stiff.sum())
        self.failed[rows] |= leaving
        return leaving

    def propose(self, rows: np.ndarray) -> np.ndarray:
        self.limit[rows] = self.times[rows, self.next[rows] if self.stops else -1]
        if self.lockstep:
            self.step[rows] = self.step[rows].min()
        return np.minimum(self.step, self.limit - self.now)[rows]

    def judge(self, rows: np.ndarray, h: np.ndarray, error: np.ndarray) -> np.ndarray:
        """Which steps stand, given their errors over the tolerance; sets the next steps."""
        self.steps += 1
        factor = np.fmax(np.minimum(SAFETY * (error + 1e-30) ** -0.2, GROW), SHRINK)
        accepted, finite = error <= 1, np.isfinite(error)
        cut_short = accepted & (h < self.step[rows])  # by a stop: no reason to slow down
        self.step[rows] = np.where(cut_short, self.step[rows], h * factor)
        self.failed[rows] = (self.step <= SMALLEST_STEP * (self.now + self.first))[rows]
        if not finite.all():  # all redo the step, as a NaN in its graph would reach all gradients
            self.step[rows[accepted]] = h[accepted]
        return accepted & (accepted if self.lockstep else finite).all()

    def advance(self, rows: np.ndarray, h: np.ndarray | float) -> tuple[np.ndarray, ...]:
        """Move on. Of each output passed: its place in ``rows``, flat slot and time in the step."""
        before, first, limit = self.now[rows], self.next[rows], self.limit[rows]
        self.now[rows] = np.where(h >= limit - before, limit, before + h)
        times, now = torch.from_numpy(self.times), torch.from_numpy(self.now[:, None])
        self.next[rows] = _host(torch.searchsorted(times, now, right=True))[rows, 0]
        counts = self.next[rows] - first
        at = np.repeat(np.arange(len(rows)), counts)
        slots = np.arange(len(at)) + (rows * self.length + first + counts - counts.cumsum())[at]
        return at, slots, self.times.ravel()[slots] - before[at]


@cache
def _tableau() -> tuple[np.ndarray, np.ndarray]:
    """The weights of a step's start ``(12,)`` and seven slopes ``(7, 12)`` in each of its sums.

    The sums are its six stages, its error, and the five coefficients of its curve.
    """
    stages = np.array([[*row, *[0] * (7 - len(row))] for row in STAGES])
    chord, (first, *_, last) = stages[-1], np.eye(7)
    curve = [0 * chord, chord, first - chord, 2 * chord - first - last, QUARTIC]
    return np.array([1] * len(STAGES) + [0, 1, 0, 0, 0, 0]), np.array([*stages, ERROR, *curve]).T


def _step(
    f: Velocity, sums: Tensor, slope: Tensor, weights: Tensor, inputs: list[Any]
) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Add each slope to all sums ``(12, B, D)`` at once; also gives the last stage and slope.

    The last two stages share a time, so they and their slopes show the fastest rate.
    """
    *early, last = weights.unbind()
    for i, (weight, u) in enumerate(zip(early, inputs, strict=True)):
        sums = torch.addcmul(sums, weight, slope)
        before, slope = slope, f(stage := sums[i], u)
    pairs = (sums[i - 1], stage), (before, slope)
    return torch.addcmul(sums, last, slope), stage, slope, pairs


def _stage_inputs(
    u: Tensor | None, rows: np.ndarray, clock: _Clock, h: np.ndarray, hold: bool
) -> list[Any]:
    """The inputs (B, U) at each of a step's seven stages."""
    after = clock.next[rows]
    if u is None or hold or not clock.stops:
        return [None if u is None else u[rows, (after - 1) * clock.stops]] * len(ERROR)
    start, stop = clock.times[rows, after - 1], clock.times[rows, after]
    shares = (clock.now[rows] - start + np.outer([0, *map(sum, STAGES)], h)) / (stop - start)
    return list(u[rows, after - 1].lerp(u[rows, after], u.new_tensor(shares)[..., None]))


def _dense_output(passed: list[tuple[np.ndarray, np.ndarray, Tensor]], count: int) -> Tensor:
    """States ``(count, D)`` from their slots, shares of their steps and curves ``(5, K, D)``."""
    slots, shares, curves = zip(*passed, strict=True)
    start, *terms = torch.cat(curves, 1)
    share = start.new_tensor(np.concatenate(shares))[:, None]
    rest = 1 - share
    change = share * (terms[0] + rest * (terms[1] + share * (terms[2] + rest * terms[3])))
    states = start.new_full((count, start.shape[1]), torch.nan)
    states[np.concatenate(slots)] = start + change
    return states


def _choose(accepted: np.ndarray, new: Tensor, old: Tensor) -> Tensor:
    if accepted.all():
        return new
    return torch.where(torch.as_tensor(accepted[:, None], device=new.device), new, old)


def _size(values: Tensor, scale: Tensor) -> np.ndarray:
    """Each row's RMS in units of ``scale``."""
    norms = _host(torch.linalg.vector_norm(values / scale, dim=-1))
    return norms.astype(np.float64) / len(scale) ** 0.5


def _host(values: Tensor) -> np.ndarray:
    return values.numpy(force=True)
