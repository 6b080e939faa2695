"""Trajectories as estimators see them: condensed, smoothed and cut into windows."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from torchvf.fields.chart import Chart


@dataclass(frozen=True)
class Nodes:
    """``W`` windows of ``L`` nodes, in float64 working coordinates and the user's time unit.

    A node stands for one sample or for several dense ones; the noise in ``y`` is independent from
    node to node. Padding repeats a window's last node, with weight zero.
    """

    t: Tensor  # (W, L) time since the window's first node
    weight: Tensor  # (W, L) samples behind each node
    seen: Tensor  # (W, L, K) or (W, L, 1): the share of those in which a column was not missing
    y: Tensor  # (W, L, K) observations, with missing cells filled
    x: Tensor  # (W, L, K) smoothed states
    v: Tensor  # (W, L, K) their time derivatives: steady, but biased toward zero
    u: Tensor  # (W, L, U) scaled inputs; U may be 0
    group: Tensor  # (W,) equal for windows of one stretch of one trajectory

    def __len__(self) -> int:
        return len(self.t)

    def __getitem__(self, windows: Tensor | slice) -> "Nodes":
        return Nodes(*(getattr(self, part.name)[windows] for part in fields(self)))

    @cached_property
    def valid(self) -> Tensor:
        """``(W, L)``: which nodes are not padding."""
        return self.weight > 0

    @cached_property
    def steps(self) -> Tensor:
        """``(W, L - 1, 1)``: the time from each node to the next; zero in padding."""
        return self.t.diff(dim=1)[..., None]

    @cached_property
    def step(self) -> float:
        """The typical time between nodes."""
        return float(self.steps[self.valid[:, 1:]].median())

    @cached_property
    def middle_inputs(self) -> Tensor:
        """``(W, L - 1, U)``: the inputs halfway between nodes."""
        before, after = (torch.cat([self.u[:, :1], self.u, self.u[:, -1:]], 1), self.t)
        after = torch.cat([after[:, :1], after, after[:, -1:]], 1)[..., None]
        slopes = (before[:, 2:] - before[:, :-2]) / (after[:, 2:] - after[:, :-2])
        return _hermite_middles(self.u, slopes.nan_to_num(), self.steps)

    def arguments(self, chart: Chart) -> Tensor:
        """``(W, L, F + U)``: what a model is a function of, at the nodes."""
        return torch.cat([chart.lift(self.x), self.u], -1)

    def quadrature(self, chart: Chart) -> Tensor:
        """``(W, 2 L - 1, F + U)``: the `arguments` at the nodes, with the midpoints in between."""
        middles = chart.lift(_hermite_middles(self.x, self.v, self.steps))
        nodes = self.arguments(chart)
        points = nodes.new_empty(len(self), 2 * nodes.shape[1] - 1, nodes.shape[2])
        points[:, ::2], points[:, 1::2] = nodes, torch.cat([middles, self.middle_inputs], -1)
        return points

    def with_states(self, x: Tensor, v: Tensor) -> "Nodes":
        """The same observations, with better states and velocities."""
        return replace(self, x=x, v=v)


def _hermite_middles(values: Tensor, slopes: Tensor, steps: Tensor) -> Tensor:
    return (values[:, 1:] + values[:, :-1]) / 2 - steps / 8 * slopes.diff(dim=1)
