"""The paper's three steps to the letter: raw coordinates, uniform weights, ends left out."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from torchvf.model.drift import Model
from torchvf.model.posterior import LocalErrors
from torchvf.numerics.differences import symmetric_differences
from torchvf.numerics.neighbors import BLOCK, nearest

# The search ranks in float32. It returns these many candidates more, and float64 decides.
SPARE_STARTS, SPARE_TIMES = 8, 1


class Settings(NamedTuple):
    """The paper's ``k1``, ``k2``, ``k`` and ``r``."""

    flow_neighbors: int
    flow_window: int
    lags: int
    neighbors: int


class Grid(NamedTuple):
    """Trajectories on one even grid of times."""

    y: Tensor  # (n, m, D)
    x0: Tensor  # (n, D)
    step: float

    def select(self, trajectories: Tensor | slice) -> "Grid":
        return Grid(self.y[trajectories], self.x0[trajectories], self.step)

    def halves(self, split: bool) -> tuple["Grid", "Grid"]:
        """The trajectories for step 1, and those for steps 2 and 3."""
        half = len(self.y) // 2
        return (self.select(slice(half)), self.select(slice(half, None))) if split else (self, self)

    def limits(self, split: bool) -> Settings:
        """The largest settings that these data hold."""
        first, second = self.halves(split)
        m = self.y.shape[1]
        return Settings(len(first.y), m, (m - 1) // 2, len(second.y))


class PaperModel(Model, tag="paper-model"):
    """Step 3: each trajectory offers its nearest state, and the nearest offers are averaged."""

    centre: Tensor  # (D,)
    scale: Tensor  # () one number for all columns, which leaves the order of distances as it is
    states: Tensor  # (n, J, D) the estimated flow, centred and scaled
    velocities: Tensor  # (n, J, D)
    neighbors: int
    posterior: LocalErrors

    def forward(self, x: Tensor, pull: bool = False) -> Tensor:
        """Velocities ``(B, D)`` at states ``(B, D)``, in the data's units. There is no pull."""
        places = ((x - self.centre) / self.scale).detach()
        times = nearest(places, self.states, 1 + SPARE_TIMES, centred=True).sort(2).values
        rows = max(BLOCK // 4 // self.states[:, 0].numel(), 1)
        if torch.compiler.is_compiling():
            velocity = self._average(places, times)
        else:
            velocity = torch.cat(list(map(self._average, places.split(rows), times.split(rows, 1))))
        # The field is piecewise constant. Adding 0 x gives it that gradient, and NaN for NaN.
        return velocity + 0 * x.sum(1, keepdim=True)

    @property
    def has_posterior(self) -> bool:
        return "posterior" in self._modules

    def variance(self, arguments: Tensor) -> Tensor:
        return self.posterior.errors.square().expand(len(arguments), -1)

    def draw(self, count: int, generator: Generator) -> dict[str, Tensor]:
        errors = self.posterior.draw(self.states.flatten(0, 1), count, generator)
        return {"velocities": self.velocities + errors.view(count, *self.velocities.shape)}

    def _average(self, places: Tensor, times: Tensor) -> Tensor:
        """The mean of the nearest offers, given each trajectory's candidate ``times`` (n, B, c)."""
        count, length, _ = self.states.shape
        rows = times + length * torch.arange(count, device=times.device)[:, None, None]
        gaps = torch.embedding(self.states.flatten(0, 1), rows) - places[:, None]
        distances, best = torch.linalg.vector_norm(gaps, dim=3).min(2)
        kept = distances.argsort(dim=0, stable=True)[: self.neighbors]
        offered = rows.gather(2, best[..., None])[..., 0].gather(0, kept)
        return torch.embedding(self.velocities.flatten(0, 1), offered).mean(0)


def fit_paper_model(grid: Grid, settings: Settings, split: bool) -> PaperModel:
    """Steps 1 and 2, which do not depend on the query."""
    first, second = grid.halves(split)
    m, lags, window = grid.y.shape[1], settings.lags, settings.flow_window
    begins = (torch.arange(lags, m - lags, device=grid.y.device) - window // 2).clamp(0, m - window)
    # Times that share a window share an estimated state, and only the earliest can win the tie.
    fresh = begins.diff(prepend=begins[:1] - 1) > 0
    centre = first.y.mean((0, 1))
    means = _mean_of_nearest(first.y - centre, first.x0, second.x0, settings.flow_neighbors)
    sums = torch.nn.functional.pad(means, (0, 0, 1, 0)).cumsum(1)
    states = (sums[:, begins[fresh] + window] - sums[:, begins[fresh]]) / window
    scale = states.abs().max()
    scale = torch.where(scale > 0, scale, 1)
    return PaperModel(
        centre=centre,
        scale=scale,
        states=states / scale,
        velocities=symmetric_differences(second.y, grid.step, lags)[:, fresh],
        neighbors=settings.neighbors,
    )


def _mean_of_nearest(y: Tensor, starts: Tensor, queries: Tensor, k: int) -> Tensor:
    """For each query, the mean of the ``k`` trajectories whose starts are nearest."""
    chosen = []
    for chunk in queries.split(max(BLOCK // (k + SPARE_STARTS) // starts.shape[1], 1)):
        rows = nearest(chunk, starts, k + SPARE_STARTS).sort(1).values
        order = (starts[rows] - chunk[:, None]).square().sum(2).argsort(dim=1, stable=True)
        chosen.append(rows.gather(1, order[:, :k]))
    rows = torch.cat(chosen).sort(1).values  # equal sets then give equal bits, so ties stay ties
    means = torch.nn.functional.embedding_bag(rows, y.flatten(1), mode="sum") / k
    return means.unflatten(1, y.shape[1:])
