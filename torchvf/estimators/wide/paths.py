"""What it costs states to miss the observations and the laws, and how that cost curves."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, max_pool1d

from torchvf.estimators.wide.laws import CHUNK_CELLS, Law
from torchvf.estimators.wide.sample import Sample
from torchvf.model.posterior import normal
from torchvf.numerics.windows import thin

TIGHTENING = 3.0  # an output's slack is at least its paths' present defect over this
RULE_ERROR = 3.0  # times the gap between two rules of integration: past the slack, neither holds
BURST = 100.0  # times the usual square of that gap, from which it marks a step that is too long
OUTLIER = 5.0  # deviations from its path, at which an observation counts half


class Paths:
    """Costs in units of the noise, for paths that follow ``laws`` up to a ``slack``.

    A slack is a share of the noise per unit of the data's own time. An output whose law cannot
    keep to it gets more, and so does a step that is too long for the motion in it.
    """

    def __init__(self, laws: Sequence[Law], sample: Sample, slack: float) -> None:
        nodes, self.sample, self.windows = sample.nodes, sample, sample.windows
        self.noise = sample.space.noise.view(-1, 1, 1)
        self.precision = (nodes.weight[..., None] * nodes.seen).permute(2, 0, 1).contiguous()
        if sample.is_shot:
            squares = self.precision * self.misses(sample).square()
            usual = squares.mean().clamp(min=1)
            self.precision = self.precision / (1 + squares / (OUTLIER**2 * usual))
        self.weight = float(nodes.weight[nodes.valid].mean())
        steps = nodes.steps[self.windows.first]
        per_step = torch.where(steps > 0, 1 / steps, 0)
        self.slopes = per_step * torch.eye(nodes.t.shape[1]).to(steps).diff(dim=0)
        self.means = per_step * self.windows.integrals

        velocities, unit = sample.velocities(laws), sample.space.rate / self.weight**0.5
        defects = self.defects(sample.states, velocities).div_(self.noise)
        shown = defects.square().sum((1, 2), keepdim=True) / self.windows.count * sample.is_shot
        allowed = (shown / TIGHTENING**2).clamp(min=(slack * unit) ** 2)
        rule = self.windows.apply(RULE_ERROR * per_step * self.windows.errors, velocities)
        self.typical = allowed.rsqrt()  # (K, 1, 1) of the next
        rule = rule.div_(self.noise).square_().mul_(self.typical**2)
        # Noise in the states opens a gap everywhere, and most at a window's ends.
        rule /= 1 + BURST * rule[thin(len(rule), 64)].median(0).values
        rule = max_pool1d(rule, 3, 1, 1)  # the rules can agree by chance within a burst
        self.tightness = self.typical / (1 + rule)
        self.present = defects.mul_(self.tightness)

    def defects(self, states: Tensor, velocities: Tensor) -> Tensor:
        """``(K, W, L − 1)``: by how much each step's slope misses its mean velocity."""
        apply = self.windows.apply
        return apply(self.slopes, states).sub_(apply(self.means, velocities))

    def misses(self, sample: Sample) -> Tensor:
        return (sample.nodes.y.permute(2, 0, 1) - sample.states).div_(self.noise).contiguous()

    def weighted(self, laws: Sequence[Law], sample: Sample) -> Tensor:
        """The `defects` of other laws and states, over what is allowed."""
        defects = self.defects(sample.states, sample.velocities(laws))
        return defects.mul_(self.tightness).div_(self.noise)

    def cost(self, laws: Sequence[Law], sample: Sample) -> float:
        """Minus twice the log likelihood."""
        defects = self.present if sample is self.sample else self.weighted(laws, sample)
        return float((self.precision * self.misses(sample).square()).sum() + defects.square().sum())


class Sparse:
    """A matrix ``(K, K)`` with other ``entries`` ``(E, W, L)`` at each node, in blocks of rows."""

    def __init__(self, rows: Tensor, columns: Tensor, entries: Tensor, width: int) -> None:
        counts = rows.bincount(minlength=width).split(
            max(CHUNK_CELLS // prod(entries.shape[1:]), 1)
        )
        blocks = rows.argsort(stable=True).split([int(sizes.sum()) for sizes in counts])
        self.blocks = [
            (columns[links], entries[links].flatten(1), sizes.cumsum(0) - sizes)
            for links, sizes in zip(blocks, counts, strict=True)
        ]

    def __call__(self, values: Tensor) -> Tensor:
        sums = []
        for columns, entries, offsets in self.blocks:
            products = values.flatten(1).index_select(0, columns).mul_(entries)
            links = torch.arange(len(columns), device=columns.device)
            sums.append(embedding_bag(links, products, offsets, mode="sum"))
        return torch.cat(sums).view_as(values)


def jacobians(laws: Sequence[Law], sample: Sample) -> tuple[Sparse, Sparse]:
    """The laws' Jacobian between states over their noise, in float32, and its transpose."""
    space, width = sample.space, len(sample.space.noise)
    behind, turns = space.readings.columns, space.readings.slopes(sample.columns)
    parts = [(behind[:0], behind[:0], turns[:0].float())]
    for law in laws:
        for some, at in law.pieces(sample.readings):
            gains = some.gains(space.chart) / space.noise[some.outputs, None, None]
            for slot in law.form.arguments:
                columns = behind[some.sources[slot]]
                sizes = space.noise[columns % width] * (columns < width) / law.scale[slot]
                entries = (
                    at.slope(slot) * turns[some.sources[slot]] * (gains * sizes.view(-1, 1, 1))
                )
                parts.append((some.outputs, columns % width, entries.float()))
    rows, columns, entries = map(torch.cat, zip(*parts, strict=True))
    return Sparse(rows, columns, entries, width), Sparse(columns, rows, entries, width)


class Waves:
    """The curvature of the paths' cost, were the Jacobian as large as it is but diagonal.

    It is then diagonal in waves along time and, on a grid, in space, where diffusion sets the
    waves' rates far apart.
    """

    def __init__(self, paths: Paths, jacobian: Sparse) -> None:
        self.windows, self.grid, pattern = (
            paths.windows,
            paths.sample.space.grid,
            paths.windows.pattern,
        )
        idle = paths.slopes.eq(0).all(1) * paths.slopes.square().max()  # keeps padding apart
        curvatures, self.modes = torch.linalg.eigh(
            paths.slopes.mT @ paths.slopes + idle.diag_embed()
        )
        self.slowest = curvatures[pattern, 1:2].float()
        self.passed = (paths.means @ self.modes).square().sum(1)[pattern].float()
        probes = normal(paths.sample.states.shape, torch.Generator().manual_seed(0), self.passed)
        rates = self._in_space(jacobian(probes)).abs().square().mean((-2, -1), keepdim=True)
        self.weight, self.tightness = paths.weight, paths.typical.float().square()
        if self.grid:
            means = self.tightness.view(self.grid[0], -1).mean(1)
            self.tightness = means.view(-1, *[1] * (len(self.grid) + 1))
        self.squares = curvatures[pattern].float() + self.passed * rates

    def smoothed(self, slopes: Tensor) -> Tensor:
        """The curvature's inverse times ``slopes`` ``(K, W, L)``."""
        spectrum = 1 / (self.weight + self.tightness * self.squares)
        return self.windows.apply(self.modes, self._filtered(slopes, spectrum))

    def whitened(self, velocities: Tensor) -> Tensor:
        """Errors of the velocities, over the noise, as what is left of them once paths adapt."""
        squares = self.squares.maximum(self.slowest)  # a path's start is unknown
        spectrum = self.passed / (1 / self.tightness + squares / self.weight)
        return self._filtered(velocities, spectrum.sqrt())

    def _filtered(self, values: Tensor, spectrum: Tensor) -> Tensor:
        waves = self._in_space(self.windows.apply(self.modes.mT, values)).mul_(spectrum)
        if not self.grid:
            return waves
        axes = list(range(1, len(self.grid)))
        return torch.fft.irfftn(waves, self.grid[1:], axes, "ortho").reshape(values.shape)

    def _in_space(self, values: Tensor) -> Tensor:
        if not self.grid:
            return values
        axes = list(range(1, len(self.grid)))
        return torch.fft.rfftn(values.unflatten(0, self.grid), None, axes, "ortho")
