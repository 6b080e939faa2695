"""The closed orbit that a rollout settles on, and its period."""

from dataclasses import dataclass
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
MIN_SIZE = 0.03  # of the data's spread: a smaller loop is a fixed point within the noise
MIN_INSIDE = 0.8  # share of a cycle in the envelope; the pull alone can close an orbit outside it
STATES = 200


@dataclass(frozen=True)
class LimitCycle:
    """A closed orbit: its ``period``, and ``states`` ``(200, D)`` evenly timed over one lap."""

    period: float
    states: Tensor


@torch.no_grad()
def limit_cycle(field: Field, x0: Any = None, *, u: Any = None) -> LimitCycle | None:
    """The closed orbit that the rollout from ``x0`` ``(D,)`` settles on, under constant ``u``.

    The default start is a state on the data. The result is ``None`` if the rollout comes to rest,
    leaves the envelope, or has not closed after about 70 laps, as in chaos.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.van_der_pol().sample(20, 150, noise=0.01, duration=12)
    >>> round(limit_cycle(torchvf.KNNField().fit(y, t)).period, 1)
    6.7
    """
    support = Support(field, u)
    x = support.states[len(support.states) // 4] if x0 is None else as_states(x0, field.dim)
    if x.ndim != 1 or not x.isfinite().all():
        raise ValueError(f"x0 must be one finite state of shape ({field.dim},), got {x}")
    for span in SPANS if support.rate > 0 else ():
        times = torch.linspace(0, span / support.rate, span * SAMPLES, dtype=torch.float64)
        path = field.rollout(x.to(support.centre), times, u=support.u)
        x, z = path[-1], support.encode(path).flip(0)
        behind = support.offsets(z, z[0])
        if not behind[: len(z) // 2].norm(dim=1).max() > MIN_SIZE * support.spread:
            return None
        if (lap := _lap(behind)) is not None:
            period = lap * float(times[1])
            states = field.rollout(x, torch.arange(STATES).double() * period / STATES, u=support.u)
            inside = field.in_envelope(states, u=support.u).double().mean() >= MIN_INSIDE
            return LimitCycle(period, states.to(support.states)) if inside else None
    return None


def _lap(behind: Tensor) -> float | None:
    """Samples in a lap, if offsets ``(m, r)`` that run back from the end return to zero twice."""
    heights = behind @ behind[1]
    before = ((heights[:-1] < 0) & (heights[1:] >= 0)).nonzero()[:, 0]
    shares = heights[before] / (heights[before] - heights[before + 1])
    gaps = behind[before].lerp(behind[before + 1], shares[:, None]).norm(dim=1)
    sizes = behind.norm(dim=1).cummax(0).values[before]
    returns = (before + shares)[gaps < CLOSED * sizes]
    if len(returns) < 2 or abs(returns[1] / returns[0] - 2) > 10 * CLOSED:
        return None
    return float(returns[0])
