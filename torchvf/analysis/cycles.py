"""The closed orbit that a rollout settles on, and its period."""

import warnings
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor

from torchvf.analysis.support import Support
from torchvf.fields.base import Field
from torchvf.fields.queries import as_states

SPANS = (30, 60, 120, 240)  # of successive rollouts, over the data's rate: 5 to 40 laps of a circle
SAMPLES = 30  # in a time of 1 / rate: a chord then misses its arc by far less than CLOSED
CLOSED = (
    2e-3  # of the loop's size: the gap in a lap. A damping ratio of 0.001 leaves three times it
)
STEPWISE_CLOSED = 0.03  # the laps of a piecewise constant field jitter by about this much
CHECKED_LAPS = 10  # more, after which it must still be closed: chaos shadows a cycle for a few
MIN_SIZE = 0.03  # of the data's spread: a smaller loop is a fixed point within the noise
MAX_ASTRAY = 0.1  # share of a lap; with more, the pull may be what closes the orbit
SAME_PERIOD = 0.1  # two loops whose periods differ by less are taken for one orbit
STATES = 200


@dataclass(frozen=True)
class LimitCycle:
    """A closed orbit: its ``period``, and ``states`` ``(200, D)`` evenly timed over one lap.

    ``in_envelope`` is the share of the lap that the data cover; the rest is extrapolated.
    """

    period: float
    states: Tensor
    in_envelope: float


@torch.no_grad()
def limit_cycle(field: Field, x0: Any = None, *, u: Any = None) -> LimitCycle | None:
    """The closed orbit that the rollout from ``x0`` ``(D,)`` settles on, under constant ``u``.

    The default start is a state on the data. The result is ``None`` if the rollout comes to rest,
    is held only by the pull, or has not closed after about 70 laps, as in chaos.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.van_der_pol().sample(20, 150, noise=0.01, duration=12)
    >>> round(limit_cycle(torchvf.KNNField().fit(y, t)).period, 1)
    6.7
    """
    support = Support(field, u)
    x = (
        support.states[len(support.states) // 4]
        if x0 is None
        else as_states(x0, field.layout.names)
    )
    if x.ndim != 1 or not x.isfinite().all():
        raise ValueError(f"x0 must be one finite state of shape ({field.dim},), got {x}")
    cycle = _settle(support, x, pull=True)
    if cycle is None or support.is_astray(cycle.states).double().mean() <= MAX_ASTRAY:
        return cycle
    free = _settle(support, cycle.states[0], pull=False)
    return free if free and abs(free.period / cycle.period - 1) < SAME_PERIOD else None


def _settle(support: Support, x: Tensor, pull: bool) -> LimitCycle | None:
    roll = partial(support.rollout, pull=pull)
    closed = STEPWISE_CLOSED if support.is_stepwise else CLOSED

    def advance(x: Tensor, duration: float) -> tuple[Tensor, Tensor, float]:
        """The end of a rollout, the offsets from it backward in time, and their time step."""
        count = max(ceil(duration * support.rate * SAMPLES), SPANS[0] * SAMPLES)
        times = duration * torch.linspace(0, 1, count, dtype=torch.float64)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            path = roll(x.to(support.centre), times)  # one that blows up has no cycle
        z = support.encode(path).flip(0)
        return path[-1], support.offsets(z, z[0]), duration / (count - 1)

    for span in SPANS if support.rate > 0 else ():
        x, behind, step = advance(x, span / support.rate)
        if not behind[: len(behind) // 2].norm(dim=1).max() > MIN_SIZE * support.spread:
            return None
        if (first := _lap(behind, closed) * step) > 0:
            x, behind, step = advance(x, CHECKED_LAPS * first)
            if abs((period := _lap(behind, closed) * step) / first - 1) < SAME_PERIOD:
                states = roll(x, torch.arange(STATES).double() * period / STATES)
                inside = support.field.in_envelope(states, u=support.u).double().mean()
                return LimitCycle(period, states.to(support.states), float(inside))
    return None


def _lap(behind: Tensor, closed: float) -> float:
    """Samples in a lap, or 0 unless offsets ``(m, r)`` back from the end return to zero twice."""
    heights = behind @ behind[1]
    before = ((heights[:-1] < 0) & (heights[1:] >= 0)).nonzero()[:, 0]
    shares = heights[before] / (heights[before] - heights[before + 1])
    gaps = behind[before].lerp(behind[before + 1], shares[:, None]).norm(dim=1)
    sizes = behind.norm(dim=1).cummax(0).values[before]
    returns = (before + shares)[gaps < closed * sizes]
    if len(returns) < 2 or abs(returns[1] / returns[0] - 2) > SAME_PERIOD:
        return 0.0
    return float(returns[0])
