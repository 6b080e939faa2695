"""A forecast's band: the spread of rollouts from drawn starts under drawn fields."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchvf.fields.forecasting.assimilation import Paths
from torchvf.fields.forecasting.background import Background
from torchvf.fields.rollout import solve
from torchvf.fields.simulation import sample_paths
from torchvf.model.posterior import normal

PAIRS = 24  # of members that mirror each other: their spread is then known within 15%
QUANTILE = 2.06  # Student's t at 97.5%, for a spread known that well
PATHS, TAIL = 5, 6  # of each member under kicks; 2.5% of futures lie beyond the 6th of those 240
OVERSHOOT = 1.25  # of the farthest member: where they fill a bounded set, the band stops near it
TOLERANCE = 1e-3  # members are compared with one that shares their solver's error
WAVENUMBER = 1.5  # radians over the data's spread: how quickly an error without a posterior varies
CHUNK_VALUES = 2**22  # of members' states held at once


class Ensemble:
    """The fit, `PAIRS` draws and their mirror images; the same in every call."""

    def __init__(self, background: Background) -> None:
        self.background, generator = background, torch.Generator().manual_seed(0)
        noise = normal((PAIRS, 4 * len(background.variances)), generator, background.basis)
        left, _, right = torch.linalg.svd(noise, full_matrices=False)  # as uncorrelated as can be
        noise = torch.nn.functional.normalize(left @ right, dim=0) * PAIRS**0.5
        self.offsets, *waves = torch.cat([0 * noise[:1], noise, -noise]).chunk(4, 1)
        self.velocity = background.field._ensemble(PAIRS, generator) or self._disturbed(*waves)

    def margins(self, now: Paths, times: Tensor, u: Tensor | None) -> Tensor:
        """``(2, n, 1 + k, D)``: how far the band reaches below and above the fit's rollout."""
        sides, field = [], self.background.field
        for rows in self._rows(now, times, u, torch.arange(len(self.offsets))):
            members = solve(field, self._tagged, *rows, TOLERANCE).states
            members = members.unflatten(0, (-1, len(self.offsets)))
            misses = members[:, 1:] - members[:, :1]
            misses = torch.stack([-misses, misses]).clamp(min=0)
            spread = QUANTILE * (2 * misses.square().nanmean(2)).sqrt()
            sides.append(spread.minimum(OVERSHOOT * misses.nan_to_num().amax(2)))
        return torch.cat(sides, 1)

    def under_kicks(self, now: Paths, times: Tensor, u: Tensor | None) -> tuple[Tensor, Tensor]:
        """The mean ``(n, 1 + k, D)`` of sample paths, and the `margins` to their quantiles.

        Mirrored members get mirrored kicks, so that a linear drift's mean has no sampling error.
        """
        field, parts = self.background.field, []
        members = torch.arange(1, len(self.offsets)).repeat_interleave(PATHS)
        held = field.timing.held if field.timing else None

        def kicks(x: Tensor, tags: Any) -> Tensor | None:
            return field._kicks(x, tags[:, 1:] if tags.shape[1] > 1 else None)

        def noise(generator: torch.Generator, root: Tensor) -> Tensor:
            half = normal((PAIRS * PATHS, root.shape[2], 1), generator, root)
            half = half / half.square().mean(0).sqrt()
            return torch.cat([half, -half]).repeat(len(root) // len(members), 1, 1)

        for rows in self._rows(now, times, u, members):
            drawn = partial(noise, torch.Generator().manual_seed(0))
            paths = sample_paths(field, self._tagged, kicks, drawn, *rows, held)
            paths = paths.unflatten(0, (-1, len(members)))
            tails = (paths.topk(TAIL, 1, largest).values[:, -1] for largest in (False, True))
            parts.append(torch.stack([paths.nanmean(1), *tails]))
        mean, lower, upper = torch.cat(parts, 1)
        return mean, torch.stack([mean - lower, upper - mean]).clamp(min=0)

    def _tagged(self, x: Tensor, tags: Any) -> Tensor:
        u = tags[:, 1:] if tags.shape[1] > 1 else None
        return self.velocity(x, u, tags[:, 0].round().long())

    def _rows(
        self, now: Paths, times: Tensor, u: Tensor | None, members: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Starts, times and inputs of these members for each history, in chunks of histories.

        The solver hands each row its own inputs, so the member's number rides along before them.
        """
        background, count = self.background, len(members)
        values, axes = torch.linalg.eigh(now.covariance.nan_to_num())
        roots = axes * values.clamp(min=0).sqrt()[:, None] @ axes.mT
        size = count * max(times.shape[1], roots.shape[1]) * now.states.shape[1]
        for rows in torch.arange(len(times)).split(max(CHUNK_VALUES // size, 1)):
            shifts = self.offsets[members] @ roots[rows] @ background.basis.T
            starts = background.states(now.states[rows, None] + shifts)
            inputs = starts.new_empty(len(rows), 1, 0) if u is None else u[rows]
            tags = starts.new_empty(len(rows), count, inputs.shape[1], 1 + inputs.shape[2])
            tags[..., 0], tags[..., 1:] = members[:, None], inputs[:, None]
            yield starts.flatten(0, 1), times[rows].repeat_interleave(count, 0), tags.flatten(0, 1)

    def _disturbed(self, waves: Tensor, *shapes: Tensor) -> Any:
        """For a field without a posterior: a plane wave as large as its ``std``, added to it.

        That error stays with the place, so it adds up over the laps of an orbit. It does not grow
        off the data as ``std`` does, which would drive a stray member ever farther.
        """
        background = self.background
        field, centre = background.field, background.field.chart.centre
        waves = waves @ background.basis.T / background.unit / background.variances.sum().sqrt()
        table = torch.stack([WAVENUMBER * waves, *(s @ background.error_shapes for s in shapes)])
        table, ceiling = table.to(centre), background.largest_std.to(centre)

        def velocity(x: Tensor, u: Tensor | None, member: Tensor) -> Tensor:
            wave, cosine, sine = table[:, member]
            phase = ((x - centre) * wave).sum(1, keepdim=True)
            error = field.std(x).minimum(ceiling) * (cosine * phase.cos() + sine * phase.sin())
            return field._velocity(x, u, True) + error

        return velocity
