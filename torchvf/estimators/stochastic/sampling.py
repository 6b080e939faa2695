"""Samples as nodes for a filter: never smoothed, since that would mix the kicks of two steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torchvf.estimators.stochastic.evidence import variogram
from torchvf.inference.condensing import GAP_STEPS, Condensed, Condenser
from torchvf.inference.preparation import MIN_WINDOW, MIN_WINDOWS
from torchvf.inference.scaling import Blocks, encode
from torchvf.model.nodes import Nodes
from torchvf.numerics.windows import parts_of, subdivided

WINDOW = 96  # nodes: a window's start loses about one step's information
CHUNK_NODES = 24_000
LOOK = 2048  # samples in the stretches that show the data's time scales
MEMORY_NODES = 25  # in the time that the data take to forget: more tell nothing more of the drift
MAX_PARTS = 8  # of one step; a longer one ends a run


@dataclass(frozen=True)
class Sampler:
    """Of each ``stride`` samples, the mean of the first ``count`` is a node."""

    condenser: Condenser
    stride: int = 1
    count: int = 1
    longest: float = torch.inf  # step: longer ones get unobserved nodes

    @classmethod
    def of(cls, condenser: Condenser, blocks: Blocks, analysis: Tensor) -> Self:
        """Average while the sensors' noise swamps the kicks; skip where large data are dense."""
        gap = 2 * GAP_STEPS * float(condenser.chart.step)
        sampler = cls(replace(condenser, width=0.0, gap=gap))
        nodes = sampler.condenser.windows(sampler.read(blocks.split(CHUNK_NODES)[0]), LOOK)
        y = nodes.y.where(nodes.seen > 0, torch.nan)
        y = y if analysis.shape[0] == analysis.shape[1] else nodes.y @ analysis
        lags = [2**i for i in range(10) if 2 ** (i + 1) < y.shape[1]] or [1]
        growth = variogram(y, nodes.valid, lags).nan_to_num()
        rise = growth - growth[0]

        def first_lag(reached: Tensor) -> int:
            return 2 ** int((~reached.any(1)).cumprod(0).sum())

        memory = first_lag(rise > rise.amax(0) / 2)
        count = min(int((first_lag(rise > growth[0]) / 2) ** 0.5), memory // 8)
        count = count if count > 2 else 1
        excess = int((blocks.stops - blocks.starts).sum()) // (2 * CHUNK_NODES)
        return replace(sampler, count=count, stride=max(count, min(excess, memory // MEMORY_NODES)))

    def read(self, blocks: Blocks) -> Condensed:
        flat = self.condenser.condense(encode(blocks.read(), self.condenser.chart))
        if self.stride == 1:
            return flat
        sizes = self.condenser.runs(flat).diff()
        run, rank = parts_of(sizes)
        kept = (rank % self.stride < self.count) & (
            rank - rank % self.stride + self.count <= sizes[run]
        )
        *parts, owner = (part[kept].unflatten(0, (-1, self.count)) for part in flat)
        t, y, u, weight, seen = (part.mean(1) for part in parts)
        return Condensed(t, y, u, weight * self.count, seen, owner[:, 0])

    def windows(self, flat: Condensed) -> Nodes:
        condenser = replace(self.condenser, gap=self.condenser.gap * self.stride)
        if self.longest < torch.inf:
            flat = self._refined(flat)
            condenser = replace(condenser, gap=1.001 * self.longest)
        return condenser.windows(flat, min(WINDOW, max(MIN_WINDOW, len(flat.t) // MIN_WINDOWS)))

    def _refined(self, flat: Condensed) -> Condensed:
        steps = flat.t.diff(append=flat.t[-1:]) * (flat.owner.diff(append=flat.owner[-1:]) == 0)
        counts = (steps / self.longest).ceil().clamp(min=1).long()
        before, after, share = subdivided(counts.masked_fill(counts > MAX_PARTS, 1))
        ramps = 1 if self.condenser.held is None else ~self.condenser.held
        return Condensed(
            flat.t[before].lerp(flat.t[after], share),
            flat.y[before].lerp(flat.y[after], share[:, None]),
            flat.u[before].lerp(flat.u[after], share[:, None] * ramps),
            flat.weight[before],
            flat.seen[before] * (share == 0)[:, None],
            flat.owner[before],
        )

    def chunks(self, blocks: Blocks) -> Iterator[Condensed]:
        """All samples that have a neighbour, in parts of bounded size."""
        for chunk in blocks.chunks(CHUNK_NODES * self.stride):
            flat = self.read(chunk)
            near = flat.t.diff() <= min(self.condenser.gap * self.stride, MAX_PARTS * self.longest)
            if (near & (flat.owner.diff() == 0)).any():
                yield flat

    def sensor_variances(self, fitted: Tensor, diffusion: Tensor) -> Tensor:
        """A mean of samples is smoother than the state, which a fit takes for less noise."""
        return fitted + diffusion * self.condenser.chart.step * (self.count**2 - 1) / 6
