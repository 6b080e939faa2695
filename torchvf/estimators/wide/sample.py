"""Nodes as laws read them: columns first, and in the user's units."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchvf.estimators.smooth.discovery import CORNER
from torchvf.estimators.wide.laws import Law
from torchvf.estimators.wide.windows import Windows
from torchvf.inference.preparation import Prepared
from torchvf.inference.residuals import NOISE_REACH
from torchvf.model.chart import Chart
from torchvf.model.forms import Evaluation
from torchvf.model.nodes import Nodes
from torchvf.model.readings import Readings

WIDE_RANGE = 0.3  # a column that stays above this share of its mean needs no logarithm


@dataclass(frozen=True)
class Space:
    """The coordinates that laws are fitted in."""

    chart: Chart
    readings: Readings
    noise: Tensor  # (K,)
    grid: tuple[int, ...] | None

    @classmethod
    def of(cls, prepared: Prepared) -> "Space":
        chart, grid = prepared.chart, prepared.grid
        rows = (
            prepared.nodes.x[prepared.nodes.valid].T * chart.scale[:, None] + chart.centre[:, None]
        )
        count = grid[0] if grid else len(rows)  # on a grid, a channel is judged as a whole
        rows, noise = rows.reshape(count, -1), chart.noise.view(count, -1).amax(1)
        least, mean = rows.amin(1), rows.mean(1)
        is_positive = (-NOISE_REACH * noise < least) & (least < WIDE_RANGE * mean) & (noise < mean)
        is_positive = is_positive.repeat_interleave(len(chart.scale) // count)
        positives = is_positive.index_fill_(0, chart.angles, False).nonzero()[:, 0]
        return cls(chart, Readings.of(chart, positives), prepared.noise, grid)

    @cached_property
    def rate(self) -> float:
        return float(self.chart.rate)


@dataclass(frozen=True)
class Sample:
    nodes: Nodes
    space: Space
    windows: Windows
    is_shot: bool = False  # whether the states are on paths of some laws, and not just smoothed

    @classmethod
    def of(cls, nodes: Nodes, space: Space) -> "Sample":
        return cls(nodes, space, Windows(nodes.t, nodes.weight, CORNER * space.rate))

    def moved(self, shift: Tensor) -> "Sample":
        """The same observations, with the states moved onto paths by ``shift`` ``(K, W, L)``."""
        nodes = self.nodes.on_path((self.states + shift).permute(1, 2, 0))
        return Sample(nodes, self.space, self.windows, True)

    @cached_property
    def columns(self) -> Tensor:
        """``(K + U, W, L)``: the states and inputs. A held input is read halfway up its jump."""
        u = self.nodes.u
        u = (u + torch.cat([u[:, :1], self.nodes.end_inputs], 1)) / 2
        return torch.cat([self.nodes.x.permute(2, 0, 1), u.permute(2, 0, 1)]).contiguous()

    @property
    def states(self) -> Tensor:
        return self.columns[: len(self.space.noise)]

    @cached_property
    def readings(self) -> Tensor:
        return self.space.readings(self.columns)

    @cached_property
    def targets(self) -> Tensor:
        """``(K, rows)``."""
        return self.windows.targets(self.nodes.y.permute(2, 0, 1).contiguous())

    def velocities(self, laws: Sequence[Law]) -> Tensor:
        """``(K, W, L)`` in working coordinates; zero for the outputs that have no law."""
        total = torch.zeros_like(self.states)
        for law in laws:
            for some, at in law.pieces(self.readings):
                total[some.outputs] = at.velocity * some.gains(self.space.chart)
        return total

    def variances(self, laws: Sequence[Law]) -> Tensor:
        """``(K,)``: of the increments' residuals, which true laws leave at that of the noise."""
        residuals = self.targets - self.windows.design(self.velocities(laws))
        return residuals.square().sum(1) / self.windows.count + 1e-300

    def variances_of(self, law: Law) -> Tensor:
        """``(M,)``: the same for one law's members."""
        squares = [self._residuals(*piece).square().sum(1) for piece in law.pieces(self.readings)]
        return torch.cat(squares) / self.windows.count

    def _residuals(self, law: Law, at: Evaluation) -> Tensor:
        velocities = at.velocity * law.gains(self.space.chart)
        return self.targets[law.outputs] - self.windows.design(velocities)

    def evidence(self, law: Law) -> tuple[Tensor, Tensor]:
        """Each member's precision ``(M, P, P)`` and the slope ``(M, P)`` of its log likelihood."""
        grams, slopes, windows = [], [], self.windows
        for some, at in law.pieces(self.readings):
            gains = some.gains(self.space.chart)
            design = windows.design(at.gradient(law.form.parameters) * gains).transpose(0, 1)
            residual = self._residuals(some, at)
            variance = (residual.square().sum(1) / windows.count).view(-1, 1, 1)
            variance = variance.maximum(self.space.noise[some.outputs, None, None] ** 2)
            grams.append(design @ design.mT / variance)
            slopes.append((design @ residual[..., None] / variance)[..., 0])
        prior = law.prior(self.space.rate)
        return torch.cat(grams) + prior.diag(), torch.cat(slopes) - prior * law.values.T
