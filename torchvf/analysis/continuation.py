"""Following a fixed point while one input changes, by pseudo-arclength continuation."""

import torch
from torch import Tensor

from torchvf.analysis.derivatives import secants
from torchvf.analysis.stability import tethered
from torchvf.analysis.support import NEAR, RESOLUTION, Support

MAX_POINTS = 400  # each way along a branch: several times across the data


class Sweep:
    """A support with one free input.

    *Nodes* ``(..., r + 1)`` are places followed by that input, which runs from 0 to ``length``.
    """

    def __init__(self, support: Support, u: Tensor, index: int, span: tuple[float, float]) -> None:
        self.support, self.u, self.index, self.span = support, u.double(), index, span
        self.length = 3 * support.spread  # about as far as the data reach in any direction
        self.stride = RESOLUTION * support.spread

    def values(self, nodes: Tensor) -> Tensor:
        """The free input in its own units."""
        return self.span[0] + (self.span[1] - self.span[0]) * nodes[..., -1] / self.length

    def at(self, nodes: Tensor) -> Support:
        """The support under the inputs of these nodes."""
        u = self.u.expand(*nodes.shape[:-1], -1).clone()
        u[..., self.index] = self.values(nodes)
        return self.support.under(u)

    def velocity(self, nodes: Tensor) -> Tensor:
        return self.at(nodes).velocity(nodes[..., :-1])

    def slopes(self, node: Tensor) -> Tensor:
        """``(r, r + 1)``."""
        directions = torch.eye(len(node)).to(node)[None]
        return secants(self.velocity, node[None], directions, self.support.step)[0]

    def distances(self, nodes: Tensor, node: Tensor) -> Tensor:
        across = self.support.offsets(nodes[..., :-1], node[:-1]).norm(dim=-1)
        return across.hypot(nodes[..., -1] - node[-1])

    def branch(self, node: Tensor) -> Tensor:
        """The nodes ``(n, r + 1)`` of the branch through ``node``, as far as the data go."""
        up = torch.eye(len(node)).to(node)[-1]
        heading = self._linearised(node, up)[1]
        ahead, is_loop = self._follow(node, heading)
        behind = [] if is_loop else self._follow(node, -heading)[0]
        return torch.stack([*behind[::-1], node, *ahead])

    def corrected(self, node: Tensor, heading: Tensor) -> tuple[Tensor, Tensor] | None:
        """The node of the branch beside ``node`` and its heading, if Newton's method finds one."""
        for _ in range(8):
            inverse, heading = self._linearised(node, heading)
            velocity = self.velocity(node)
            move = inverse @ velocity
            node = node - move
            if move.norm() < self.support.step / 10:
                left = velocity.norm() / (self.support.rate * self.support.spread)
                return (node, heading) if left < NEAR else None
        return None

    def _linearised(self, node: Tensor, heading: Tensor) -> tuple[Tensor, Tensor]:
        """The matrix of a Newton step across the branch, and its direction nearest ``heading``."""
        support, slopes = self.support, self.slopes(node).nan_to_num()
        system = tethered(support, slopes[None], support.surface(node[None, :-1])[1])[0]
        left, sizes, right = torch.linalg.svd(system)
        rank = support.rank  # the last direction, in which the least changes, is the branch's
        inverse = right[:rank].T @ (left[:rank, :rank] / sizes[:rank].clamp(min=1e-300)).T
        return inverse, right[-1] if right[-1] @ heading >= 0 else -right[-1]

    def _follow(self, start: Tensor, heading: Tensor) -> tuple[list[Tensor], bool]:
        """The nodes one way from ``start``, and whether they come back to it."""
        nodes, stride = [start], self.stride
        while len(nodes) < MAX_POINTS and stride > self.stride / 100:
            found = self.corrected(nodes[-1] + stride * heading, heading)
            if not (found and self._continues(nodes[-1], heading, *found, stride)):
                stride /= 2
                continue
            node, heading = found
            if (edge := node[-1].clamp(0, self.length)) != node[-1]:
                share = (edge - nodes[-1][-1]) / (node[-1] - nodes[-1][-1])
                return nodes[1:] + [nodes[-1].lerp(node, share)] * bool(share > 1e-6), False
            if not self.at(node).vouches_for(node[:-1]):
                break
            if len(nodes) > 8 and self.distances(start, node) < stride:
                return [*nodes[1:], node], True
            nodes.append(node)
            stride = min(2 * stride, self.stride)
        return nodes[1:], False

    def _continues(
        self, last: Tensor, heading: Tensor, node: Tensor, onward: Tensor, stride: float
    ) -> bool:
        """A sharp turn is a jump to another branch or, if short strides keep it, a kink."""
        move = node - last
        if stride < self.stride / 10:
            return bool(move @ heading > 0 and move.norm() < self.stride)
        return bool(onward @ heading > 0.98 and move.norm() < 1.2 * stride)
