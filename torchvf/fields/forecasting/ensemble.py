"""A forecast's band: the spread of rollouts from drawn starts under drawn fields."""

from typing import Any

import torch
from torch import Tensor

from torchvf.fields.forecasting.assimilation import Paths
from torchvf.fields.forecasting.background import Background
from torchvf.fields.rollout import solve
from torchvf.model.posterior import normal

PAIRS = 24  # of members that mirror each other: their spread is then known within 15%
QUANTILE = 2.06  # Student's t at 97.5%, for a spread known that well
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
        size = len(self.offsets) * times.shape[1] * now.states.shape[1]
        sides = []
        for rows in torch.arange(len(times)).split(max(CHUNK_VALUES // size, 1)):
            some = Paths(*(part[rows] for part in now))
            members = self._rollouts(some, times[rows], u if u is None else u[rows])
            misses = members[:, 1:] - members[:, :1]
            misses = torch.stack([-misses, misses]).clamp(min=0)
            spread = QUANTILE * (2 * misses.square().nanmean(2)).sqrt()
            sides.append(spread.minimum(OVERSHOOT * misses.nan_to_num().amax(2)))
        return torch.cat(sides, 1)

    def _rollouts(self, now: Paths, times: Tensor, u: Tensor | None) -> Tensor:
        """``(n, members, 1 + k, D)``."""
        background, count = self.background, len(self.offsets)
        values, axes = torch.linalg.eigh(now.covariance.nan_to_num())
        roots = axes * values.clamp(min=0).sqrt()[:, None] @ axes.mT
        starts = background.states(now.states[:, None] + self.offsets @ roots @ background.basis.T)

        def velocity(x: Tensor, tags: Any) -> Tensor:
            return self.velocity(x, None if u is None else tags[:, 1:], tags[:, 0].round().long())

        # The solver hands each row its own inputs, so the member's number rides along.
        inputs = starts.new_empty(len(times), 1, 0) if u is None else u
        tags = starts.new_empty(len(times), count, inputs.shape[1], 1 + inputs.shape[2])
        tags[..., 0], tags[..., 1:] = torch.arange(count)[:, None], inputs[:, None]
        rows = starts.flatten(0, 1), times.repeat_interleave(count, 0), tags.flatten(0, 1)
        return solve(background.field, velocity, *rows, TOLERANCE).states.unflatten(0, (-1, count))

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
