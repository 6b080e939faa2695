"""Which attractor each start ends on, and the curves that divide the starts."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.analysis.cycles import SLACK, SPANS, endings, lap_states
from torchvf.analysis.floquet import floquet
from torchvf.analysis.stability import FixedPoint
from torchvf.analysis.support import RESOLUTION, Support


class Basins(NamedTuple):
    attractors: list[Tensor]  # states (1, D) of a fixed point, or (n, D) along a cycle
    labels: Tensor  # (B,) each start's attractor; -1 if it leaves the data or does not settle


def basins(support: Support, points: list[FixedPoint], x: Tensor) -> Basins:
    """Roll out from ``x`` ``(B, D)`` to the stable ones of the ``points``, and to any cycles."""
    attractors = [item.point[None].double() for item in points if item.kind.startswith("stable")]
    labels = torch.full((len(x),), -1, device=x.device)
    rows, x = torch.arange(len(x), device=x.device), x.double()
    # The first spans are short, since most starts are by then captured and cost no more.
    for span in (SPANS[0] / 4, SPANS[0] / 2, *SPANS):
        path = support.rollout(x, torch.linspace(0, span / support.rate, 5), rough=True)
        stays = ~support.is_astray(path[:, 1:]).any(1) & path[:, -1].isfinite().all(1)
        rows, x = rows[stays], path[stays, -1]
        nearest = _captors(support, attractors, x)
        if span >= SPANS[0] and (nearest < 0).any():
            attractors += _attracting_cycle(support, x[nearest < 0][0], attractors)
            nearest = _captors(support, attractors, x)
        labels[rows] = nearest
        rows, x = rows[nearest < 0], x[nearest < 0]
        if not len(rows) or (span > SPANS[0] and not attractors):  # as in chaos
            break
    return Basins(attractors, labels)


def separatrices(support: Support, points: list[FixedPoint]) -> Tensor:
    """The paths ``(2 n, m, D)`` that end on ``n`` saddles of a plane; NaN beyond the data."""
    saddles = [item for item in points if item.kind == "saddle" and len(item.eigenvalues) == 2]
    if not saddles:
        return support.centre.new_empty(0, 0, len(support.centre))
    z = support.encode(torch.stack([item.point for item in saddles]))
    tangents = support.surface(z)[1]
    values, vectors = torch.linalg.eig(tangents.mT @ support.slopes(z, tangents))
    inward = vectors.real[torch.arange(len(z)), :, values.real.argmin(1)]
    nudges = (tangents @ inward[..., None])[..., 0] * support.spread * RESOLUTION / 10
    # Leaving the saddle takes a few of its own time constants, which may be long.
    slowest = max(-1 / float(item.eigenvalues[1].real) for item in saddles)
    times = -torch.linspace(0, 5 * slowest + SPANS[1] / support.rate, 2000)
    paths = support.rollout(support.decode(torch.cat([z + nudges, z - nudges])), times)
    return paths.masked_fill(support.is_astray(paths).cummax(1).values[..., None], torch.nan)


def _captors(support: Support, attractors: list[Tensor], x: Tensor) -> Tensor:
    """The attractor that each state has reached, or -1."""
    z, captors = support.encode(x), torch.full((len(x),), -1, device=x.device)
    for i, states in enumerate(attractors if len(x) else ()):
        gaps = support.nearby(z, 1, support.encode(states)).norm(dim=2)[:, 0]
        captors[gaps < RESOLUTION * support.spread] = i
    return captors


def _attracting_cycle(support: Support, x: Tensor, known: list[Tensor]) -> list[Tensor]:
    """The new cycle that ``x`` settles on, if any. An orbit about a centre attracts nothing."""
    (ending,) = endings(support, x[None])
    if not ending.period:
        return []
    states = lap_states(support, ending)
    if (_captors(support, known, states) >= 0).all():
        return []
    multipliers = floquet(support, ending.state, ending.period)[1]
    return [states] if ((multipliers.abs() - 1).abs() < SLACK / 10).sum() == 1 else []
