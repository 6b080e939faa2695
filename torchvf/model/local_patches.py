"""Nearest neighbours among each output's own arguments, or among the patches of a grid."""

import torch
from torch import Generator, Tensor

from torchvf.model.drift import Model
from torchvf.model.posterior import normal
from torchvf.model.readings import Slots
from torchvf.numerics.local import taper

BLEND = 6  # anchors that a query reads; the last only sets the scale of the weights


class LocalPatches(Model, tag="local-patches"):
    """Each velocity as a tapered average of the planes of the anchors nearest to its slots.

    Outputs that obey one law are one group, and share their anchors.
    """

    table: Tensor  # (K, A) each output's slots, counted from one; zero pads
    groups: Tensor  # (K,)
    sizes: Tensor  # (K, 1) from a group's value to an output's velocity
    metrics: Tensor  # (G, A, r) from slots to the coordinates in which distances are taken
    anchors: Tensor  # (G, M, r)
    planes: Tensor  # (G, M, 1 + A)
    errors: Tensor  # (G, M) the standard error of each plane among its samples
    slots: Slots
    blended: int

    def forward(self, arguments: Tensor, pull: bool) -> Tensor:
        return self.slots.in_chunks(
            lambda rows: self.velocity(self.slots(rows)), arguments, self._cost
        )

    def velocity(self, slots: Tensor) -> Tensor:
        """``(S, B) -> (K, B)``."""
        _, shares, values = self._nearest(slots)
        return (shares * values).sum(2) * self.sizes

    @property
    def has_posterior(self) -> bool:
        return True

    def variance(self, arguments: Tensor) -> Tensor:
        """That of the planes, plus their disagreement, which shows what they miss of a curve."""

        def variance(some: Tensor) -> Tensor:
            rows, shares, values = self._nearest(self.slots(some))
            spread = (values - (shares * values).sum(2, keepdim=True)).square()
            return (shares * (self.errors.flatten()[rows].square() + spread)).sum(2) * self.sizes**2

        return self.slots.in_chunks(variance, arguments, self._cost)

    def draw(self, count: int, generator: Generator) -> dict[str, Tensor]:
        planes = self.planes.repeat(count, 1, 1, 1)
        planes[..., 0] += self.errors * normal((count, len(self.errors), 1), generator, planes)
        return {"planes": planes}

    @property
    def _cost(self) -> int:
        return self.table.shape[0] * self.anchors.shape[1]

    def _nearest(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The nearest anchors, their shares and their planes' values, each ``(K, B, BLEND)``."""
        z = torch.constant_pad_nd(slots, (0, 0, 1, 0))[self.table].mT
        places, anchors = z @ self.metrics[self.groups], self.anchors[self.groups]
        lengths = anchors.square().sum(2)[:, None]
        near = torch.baddbmm(lengths, places.detach(), anchors.mT, alpha=-2)
        rows = near.topk(self.blended, largest=False, sorted=False).indices
        rows = rows + self.groups.view(-1, 1, 1) * anchors.shape[1]
        weights = taper((places[:, :, None] - self.anchors.flatten(0, 1)[rows]).square().sum(3))
        planes = self.planes.flatten(0, 1)[rows]
        values = planes[..., 0] + (planes[..., 1:] * z[:, :, None]).sum(3)
        return rows, weights / weights.sum(2, keepdim=True), values
