"""The closed orbit that a rollout settles on, its period and its stability."""

import warnings
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchvf.analysis.errors import brief, with_error
from torchvf.analysis.floquet import floquet
from torchvf.analysis.support import RESOLUTION, Support
from torchvf.fields.base import Field
from torchvf.fields.queries import as_states

SPANS = (30, 60, 120, 240)  # of successive rollouts, over the data's rate: 5 to 40 laps of a circle
SAMPLES = 30  # in a time of 1 / rate: a chord then misses its arc by far less than CLOSED
CLOSED = 2e-3  # of a loop's size: the gap in a lap. A damping ratio of 0.001 leaves three times it
SLACK = 0.1  # of a lap: how much of it may be off the data, or differ between two estimates


@dataclass(frozen=True)
class LimitCycle:
    """A closed orbit: its ``period``, and ``states`` ``(200, D)`` evenly timed over one lap.

    ``in_envelope`` is the share of the lap that the data cover; the rest is extrapolated.
    ``multipliers`` ``(d,)`` are Floquet's, complex and largest first: the factors by which a lap
    scales small displacements. The one along the orbit is 1. ``period_std`` and
    ``multipliers_std`` are standard errors, as in `FixedPoint`.
    """

    period: float
    states: Tensor
    in_envelope: float
    period_std: float
    multipliers: Tensor
    multipliers_std: Tensor

    def __repr__(self) -> str:
        moduli = zip(
            self.multipliers.abs().tolist(), self.multipliers_std.abs().tolist(), strict=True
        )
        return (
            f"<cycle of period {with_error(self.period, self.period_std)}, multipliers of modulus "
            f"{', '.join(with_error(*pair) for pair in moduli)}>"
        )


class Ending(NamedTuple):
    """Where a rollout got to, and either its period or why it has none."""

    state: Tensor
    period: float = 0.0
    reason: str = ""


@torch.no_grad()
def limit_cycle(
    field: Field, x0: Any = None, *, u: Any = None, dimension: int | None = None
) -> LimitCycle | None:
    """The closed orbit that the rollout from ``x0`` ``(D,)`` settles on, under constant ``u``.

    The default start is a state on the data. The result is ``None``, and a warning says why, if
    the rollout comes to rest, is held only by the pull, or has not closed after about 70 laps, as
    in chaos. ``dimension`` sets the number of multipliers; by default it is that of the data.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.van_der_pol().sample(20, 150, noise=0.01, duration=12)
    >>> round(limit_cycle(torchvf.KNNField().fit(y, t)).period, 1)
    6.7
    """
    support = Support(field, u, dimension)
    x = default_start(support) if x0 is None else as_states(x0, field.layout.names)
    if x.ndim != 1 or not x.isfinite().all():
        raise ValueError(f"x0 must be one finite state of shape ({field.dim},), got {x}")
    (ending,) = endings(support, x[None].to(support.centre))
    if not ending.period:
        warnings.warn(f"no limit cycle: the rollout from {brief(x)} {ending.reason}", stacklevel=3)
        return None
    states = lap_states(support, ending)
    inside = float(field.in_envelope(states, u=support.u).double().mean())
    errors = floquet(support, ending.state, ending.period)
    return LimitCycle(ending.period, states.to(support.states), inside, *errors)


def default_start(support: Support) -> Tensor:
    """A state on the data that is neither at their rim nor in their middle."""
    return support.states[len(support.states) // 4]


def lap_states(support: Support, ending: Ending) -> Tensor:
    """200 evenly timed states on the closed orbit."""
    return support.rollout(ending.state, torch.arange(200).double() * ending.period / 200)


def endings(support: Support, x: Tensor) -> list[Ending]:
    """How the rollouts from ``x`` ``(B, D)`` end. An orbit that only the pull closes is none."""
    found = _settle(support, x, pull=True)
    for row, ending in enumerate(found):
        one = support.rows(row)
        if ending.period and one.is_astray(lap_states(one, ending)).double().mean() > SLACK:
            (free,) = _settle(one, ending.state[None], pull=False)
            held = Ending(ending.state, reason="leaves the data, and only the pull closes it")
            found[row] = free if abs(free.period / ending.period - 1) < SLACK else held
    return found


def _settle(support: Support, x: Tensor, pull: bool) -> list[Ending]:
    """Roll out for longer and longer. Chaos shadows a cycle for a few laps, so ten more test it."""
    found = [
        Ending(state, reason="has not closed after about 70 laps, as in chaos or a slow decay")
        for state in x
    ]
    rows = list(range(len(x))) if support.rate > 0 else []
    for span in SPANS:
        first = _advance(support, found, rows, [span / support.rate for _ in rows], pull)
        closed = [row for row, period in first.items() if period]
        second = _advance(support, found, closed, [10 * first[row] for row in closed], pull)
        for row, period in second.items():
            if abs(period / first[row] - 1) < SLACK:
                found[row] = Ending(found[row].state, period)
        rows = [row for row in first if found[row].reason.startswith("has not")]
    return found


def _advance(
    support: Support, found: list[Ending], rows: list[int], durations: list[float], pull: bool
) -> dict[int, float]:
    """Move these endings on. Gives the period, or zero, of each row that is still moving."""
    if not rows:
        return {}
    count = ceil(max(max(durations) * support.rate, SPANS[0]) * SAMPLES)
    times = torch.tensor(durations).double()[:, None] * torch.linspace(0, 1, count).double()
    x, support = torch.stack([found[row].state for row in rows]), support.rows(rows)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        paths = support.rollout(x, times, pull=pull)
    # The laps of a piecewise constant field jitter.
    periods, closed = {}, RESOLUTION / 2 if support.is_stepwise else CLOSED
    for row, path, duration in zip(rows, paths, durations, strict=True):
        z, end = support.encode(path).flip(0), path[-1].clone()
        found[row] = found[row]._replace(state=end)
        if not end.isfinite().all():
            found[row] = Ending(end, reason="blows up")
        elif support.distances(z[: count // 2], z[0]).max() < RESOLUTION / 2:
            found[row] = Ending(end, reason=f"comes to rest at {brief(end)}")
        else:
            periods[row] = _lap(support.offsets(z, z[0]), closed) * duration / (count - 1)
    return periods


def _lap(behind: Tensor, closed: float) -> float:
    """Samples in a lap, or 0 unless offsets ``(m, r)`` back from the end return to zero twice."""
    heights = behind @ behind[1]
    before = ((heights[:-1] < 0) & (heights[1:] >= 0)).nonzero()[:, 0]
    shares = heights[before] / (heights[before] - heights[before + 1])
    gaps = behind[before].lerp(behind[before + 1], shares[:, None]).norm(dim=1)
    sizes = behind.norm(dim=1).cummax(0).values[before]
    returns = (before + shares)[gaps < closed * sizes]
    if len(returns) < 2 or abs(returns[1] / returns[0] - 2) > SLACK:
        return 0.0
    return float(returns[0])
