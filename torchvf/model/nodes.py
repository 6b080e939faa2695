"""Trajectories as estimators see them: condensed, smoothed and cut into windows."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from torchvf.model.chart import Chart
from torchvf.numerics.quadrature import hermite
from torchvf.numerics.windows import thin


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
    held: Tensor | None = None  # (U,) the inputs that keep their value until the next node, if any
    arrivals: Tensor | None = None  # (W, L - 1, K) velocities at the steps' ends, before those jump

    def __len__(self) -> int:
        return len(self.t)

    def __getitem__(self, windows: Tensor | slice) -> "Nodes":
        parts = {
            part.name: getattr(self, part.name) for part in fields(self) if part.name != "held"
        }
        return replace(self, **{name: a[windows] for name, a in parts.items() if a is not None})

    def thinned(self, nodes: int) -> "Nodes":
        """Evenly spread windows that hold about this many observed nodes."""
        windows = -(-nodes * len(self) // max(int((self.valid & self.seen.any(2)).sum()), 1))
        return self if windows >= len(self) else self[thin(len(self), windows)]

    @cached_property
    def count(self) -> int:
        return int(self.valid.sum())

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
    def middle_states(self) -> Tensor:
        """``(W, L - 1, K)``: the states halfway between nodes."""
        middles = hermite(self.x, self.v, self.steps, 0.5)
        if self.arrivals is None:
            return middles
        return middles + self.steps / 8 * (self.v[:, 1:] - self.arrivals)

    @cached_property
    def middle_inputs(self) -> Tensor:
        """``(W, L - 1, U)``: the inputs halfway between nodes."""
        u, t = (torch.cat([a[:, :1], a, a[:, -1:]], 1) for a in (self.u, self.t[..., None]))
        slopes = (u[:, 2:] - u[:, :-2]) / (t[:, 2:] - t[:, :-2])
        return self._unless_held(hermite(self.u, slopes.nan_to_num(), self.steps, 0.5))

    @property
    def end_inputs(self) -> Tensor:
        """``(W, L - 1, U)``: the inputs at the end of each step, before any jump."""
        return self._unless_held(self.u[:, 1:])

    def _unless_held(self, inputs: Tensor) -> Tensor:
        return inputs if self.held is None else torch.where(self.held, self.u[:, :-1], inputs)

    def arguments(self, chart: Chart) -> Tensor:
        """``(W, L, F + U)``: what a model is a function of, at the nodes."""
        return torch.cat([chart.lift(self.x), self.u], -1)

    def middle_arguments(self, chart: Chart, shift: Tensor | float = 0.0) -> Tensor:
        """``(W, L - 1, F + U)``: the same halfway between nodes, with a ``shift`` of the states."""
        return torch.cat([chart.lift(self.middle_states + shift), self.middle_inputs], -1)

    def quadrature(self, chart: Chart) -> Tensor:
        """``(W, 2 L - 1, F + U)``: the `arguments` at the nodes, with the midpoints in between.

        Where inputs jump at the nodes, the ``L - 1`` `end_arguments` follow.
        """
        points = _weave(self.arguments(chart), self.middle_arguments(chart))
        return points if self.held is None else torch.cat([points, self.end_arguments(chart)], 1)

    def end_arguments(self, chart: Chart) -> Tensor:
        """``(W, L - 1, F + U)``: the `arguments` at the end of each step, before any jump."""
        return torch.cat([chart.lift(self.x[:, 1:]), self.end_inputs], -1)

    def between(self, window: Tensor, node: Tensor, share: Tensor) -> Tensor:
        """``(S, K)``: the states a ``share`` of the way from these nodes to the next ones."""
        ends = window[:, None], torch.stack([node, node + 1], 1)
        steps = self.steps[window, node, None]
        return hermite(self.x[ends], self.v[ends], steps, share[:, None, None])[:, 0]

    def halved(self) -> "Nodes":
        """The same observations, with an unobserved node halfway between each two."""

        def woven(nodes: Tensor, middles: Tensor) -> Tensor:
            return _weave(nodes, middles.expand_as(nodes[:, 1:]))

        slopes = (self.v[:, 1:] + self.v[:, :-1]) / 2
        return Nodes(
            t=woven(self.t, (self.t[:, 1:] + self.t[:, :-1]) / 2),
            weight=woven(self.weight, self.weight[:, 1:]),
            seen=woven(self.seen, self.seen.new_zeros(())),
            y=woven(self.y, self.middle_states),
            x=woven(self.x, self.middle_states),
            v=woven(self.v, slopes),
            u=woven(self.u, self.middle_inputs),
            group=self.group,
            held=self.held,
        )

    def on_path(self, x: Tensor) -> "Nodes":
        """The same observations with better states, which also fill the unseen cells anew."""
        return replace(self, x=x, y=self.y.where(self.seen > 0, x))

    def with_states(self, x: Tensor, v: Tensor) -> "Nodes":
        """The same observations, with better states and velocities."""
        return replace(self, x=x, v=v, arrivals=None)


def _weave(nodes: Tensor, middles: Tensor) -> Tensor:
    woven = nodes.new_empty(len(nodes), 2 * nodes.shape[1] - 1, *nodes.shape[2:])
    woven[:, ::2], woven[:, 1::2] = nodes, middles
    return woven
