"""Trajectories of a field from users' starts, times and inputs."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvf.data.layout import listed
from torchvf.data.times import as_times
from torchvf.fields.pointwise import Pointwise
from torchvf.fields.queries import as_inputs, as_states, input_rows
from torchvf.model.chart import Chart
from torchvf.model.timing import with_jumps
from torchvf.numerics.integrate import Solution, Velocity, integrate
from torchvf.numerics.parallel import side_by_side
from torchvf.numerics.tracing import full_precision

TOLERANCE = 1e-5  # a step's error over the data's spread: well below the error of a good fit
CHUNK_VALUES = 2**21  # of outputs solved for at once, each of which briefly takes ten numbers
MIN_ROWS = 16  # in a chunk: fewer would save little, and each chunk repeats the steps' overhead
MAX_STEPS = 100_000  # about a minute's work, and thousands of periods of an oscillator


def rollout(
    field: Pointwise, x0: Any, t: Any, u: Any, pull: bool, tolerance: float, max_steps: int
) -> Tensor:
    """See `Field.rollout`."""
    if not (0 < tolerance < inf and max_steps >= 1):
        raise ValueError(
            f"expected tolerance > 0 and max_steps >= 1, got {tolerance} and {max_steps}"
        )
    if torch.jit.is_tracing():
        raise TypeError(
            "a rollout chooses its steps as it goes, so torch.jit.trace would record it for these "
            "starts alone; trace the field, and give that to a solver with fixed steps"
        )
    x0, like = as_states(x0, field.layout.names), field.chart.centre
    batch, starts = x0.shape[:-1], x0.reshape(-1, field.dim).to(like)
    times, backward = time_rows(t, batch)
    f = oriented(field, pull, backward)
    timing = field.timing if u is not None else None
    if callable(u):
        if timing and timing.delay.any():
            raise ValueError(
                f"the inputs of this field act after delays of {timing.delay.tolist()}, which "
                "u(t, x) cannot follow; roll out one sample at a time, with u as an array"
            )
        f, tags = _closed_loop(field, f, u, x0, -times if backward else times)
        options: dict[str, Any] = {"tolerance": tolerance, "max_steps": max_steps, "lockstep": True}
        with full_precision(like.device):
            solution = _integrate(field.chart, f, starts, times, tags, **options)
    else:
        u = as_inputs(u, field.layout.input_names)
        u = None if u is None else input_paths(u, batch, times.shape[1]).to(like)
        sources = [starts, times, *field.parameters(), *field.buffers(), like if u is None else u]
        tracked = torch.is_grad_enabled() and any(source.requires_grad for source in sources)
        with nullcontext() if tracked else torch.inference_mode():
            if u is None or u.shape[1] == 1 or not timing:
                solution = solve(field, f, starts, times, u, tolerance, max_steps)
            else:
                turns, u, given = timing.schedule(times, u, backward)
                states, failed = solve(field, f, starts, turns, u, tolerance, max_steps)
                solution = Solution(
                    states.take_along_dim(given[..., None].to(like.device), 1), failed
                )
    name_failures(solution.failed.reshape(batch), max_steps)
    return solution.states.to(x0, copy=True).reshape(*batch, times.shape[1], field.dim)


def _closed_loop(
    field: Pointwise, f: Velocity, law: Callable[[Tensor, Tensor], Any], x0: Tensor, times: Tensor
) -> tuple[Velocity, Tensor]:
    """``f`` under the inputs ``law(t, x)``, and what the solver is to hand it in their place.

    That is each row's time and number, so that the law sees the whole batch, shaped like ``x0``,
    even after some rows have failed. Its time is one number, unless the rows have their own.
    """
    batch, starts = x0.shape[:-1], x0.reshape(-1, field.dim).nan_to_num()
    times = times.to(x0.device)
    shared = bool((times == times[:1]).all())

    def velocity(x: Tensor, tags: Any) -> Tensor:
        if not len(x):
            return x
        now, rows = tags[:, 0], tags[:, 1].round().long()
        now = now[0] if shared else times[:, 0].index_copy(0, rows, now).view(batch)
        u = law(now, starts.index_copy(0, rows, x.to(starts)).view(x0.shape))
        if (u := as_inputs(u, field.layout.input_names)) is None:
            raise TypeError("expected u(t, x) to return the inputs, got None")
        return f(x, input_rows(u.to(x), batch)[rows])

    numbers = torch.arange(len(times)).to(times)[:, None].expand_as(times)
    return velocity, torch.stack([times, numbers], -1)


def solve(
    field: Pointwise,
    f: Velocity,
    x0: Tensor,
    times: Tensor,
    u: Tensor | None,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
) -> Solution:
    """`integrate` on the scales of a field, in chunks of rows.

    The last columns of ``u`` are the inputs that act at the times, held as the field holds them.
    """
    scale, hold, given = field.chart.scale, False, slice(None)
    if u is not None and u.shape[1] > 1 and (timing := field.timing):
        hold = bool(timing.held.all())
        if timing.held.any() and not hold:
            held = torch.constant_pad_nd(timing.held, (u.shape[2] - len(timing.held), 0))
            (times, u), given = with_jumps(times, u, held), slice(1, None, 2)
    size = min(max(CHUNK_VALUES // (times.shape[1] * len(scale)), MIN_ROWS), field.chunk_rows)
    chunks = [slice(start, start + size) for start in range(0, max(len(x0), 1), size)]
    run = partial(_integrate, field.chart, f, tolerance=tolerance, max_steps=max_steps, hold=hold)
    with full_precision(scale.device):
        parts = [run(x0[at], times[at], u if u is None else u[at]) for at in chunks]
    states, failed = zip(*parts, strict=True)
    return Solution(torch.cat(states)[:, given], np.concatenate(failed))


def _integrate(chart: Chart, f: Velocity, x0: Tensor, *given: Any, **options: Any) -> Solution:
    """`integrate` on the chart's axes, so that values which span decades keep their digits."""
    if not chart.is_warped:
        return _quickly(f, x0, *given, scale=chart.scale, **options)

    def warped(z: Tensor, u: Tensor | None) -> Tensor:
        x = chart.unwarped(z)
        return f(x, u) / chart.warp.stretch(x)

    states, failed = _quickly(warped, chart.warped(x0), *given, scale=chart.scale, **options)
    return Solution(chart.unwarped(states), failed)


def _quickly(f: Velocity, x0: Tensor, times: Tensor, u: Tensor | None, **options: Any) -> Solution:
    """`integrate`; a varying input allows no long steps, so windows of time go side by side."""
    if u is None or u.shape[1] == 1 or torch.is_grad_enabled():
        return integrate(f, x0, times, u, **options)
    return side_by_side(f, x0, times, u, **options)


def oriented(field: Pointwise, pull: bool = True, backward: bool = False) -> Velocity:
    """The field as the solver calls it, along its arrows or against them."""
    velocity = field._velocity
    if not backward:
        return lambda x, u: velocity(x, u, pull)
    if not pull:
        return lambda x, u: -velocity(x, u, False)
    # Only the system runs backward: a reversed pull would push away from the data.
    return lambda x, u: velocity(x, u, True) - 2 * velocity(x, u, False)


def time_rows(t: Any, batch: tuple[int, ...]) -> tuple[Tensor, bool]:
    """Rising float64 times (B, m), and whether they fell as given."""
    tracked = isinstance(t, Tensor) and t.requires_grad
    t = t.cpu().double() if tracked else torch.from_numpy(as_times(t).copy())
    if t.ndim == 0 or t.shape[-1] == 0 or not _fits(t.shape[:-1], batch):
        raise ValueError(
            f"expected times of shape (m,), or {(*batch, 'm')} with one row for each start, got "
            f"{tuple(t.shape)}: give every time at which to report, beginning with the start's"
        )
    steps = t.diff()
    backward = bool((steps < 0).any())
    if not t.isfinite().all() or (backward and (steps > 0).any()):
        raise ValueError("the times must be finite and in order, all rising or all falling")
    return (-t if backward else t).expand(*batch, -1).reshape(-1, t.shape[-1]), backward


def input_paths(u: Tensor, batch: tuple[int, ...], length: int) -> Tensor:
    """Inputs as (B, 1, U) if they are constant, and (B, m, U) if they vary."""
    given, width = u.shape[:-1], u.shape[-1]
    constant, varying = _fits(given, batch), _fits(given, (*batch, length))
    if constant and varying and given.numel() > 1 and length > 1:
        raise ValueError(
            f"u of shape {tuple(u.shape)} could hold one input for each start or one for each "
            "time: pass u[..., None, :] for the first, or u[None] for the second"
        )
    if not (constant or varying):
        raise ValueError(
            f"expected u of shape {(*batch, width)} if constant or {(*batch, length, width)} if "
            f"it varies in time, with leading axes optional; got {tuple(u.shape)}"
        )
    if not u.isfinite().all():
        raise ValueError("u holds NaN or infinities: the inputs must be known at every time")
    u = u[..., None, :] if constant else u
    return u.expand(*batch, -1, -1).reshape(-1, *u.shape[-2:])


def _fits(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether ``shape`` broadcasts to ``target``."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def name_failures(failed: np.ndarray, max_steps: int = MAX_STEPS) -> None:
    """Warn of the rows that are marked in ``failed``, which has the batch's shape."""
    if places := np.argwhere(np.atleast_1d(failed)).tolist():
        rows = listed(at[0] if len(at) == 1 else tuple(at) for at in places)
        warnings.warn(
            f"row {rows} blew up or would need over {max_steps} steps, and is NaN from there on; "
            "check the unit of the times and that pull is on, or raise max_steps",
            RuntimeWarning,
            stacklevel=4,
        )
