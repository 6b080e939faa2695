"""Weighted least-squares polynomials around each cell, over its nearest cells."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.estimators.knn.cells import Cells
from torchvf.estimators.knn.patches import blend
from torchvf.numerics.local import (
    TINY,
    local_axes,
    monomials,
    neighbor_sums,
    polynomial_terms,
    taper,
)
from torchvf.numerics.neighbors import BLOCK, nearest

FRAME_NEIGHBORS = 24  # cells whose principal axes are an anchor's frame
CURVE_DIVISOR = 2  # along a curve, this many times fewer cells reach as far as on a surface
MAX_LINEAR, MAX_CURVED = 6, 4  # directions with linear terms, and with quadratic terms too
LINEAR_SHARE, CURVED_SHARE = 0.005, 0.03  # of the local variance, that earns a direction those
INPUT_WEIGHT = 0.3  # of inputs in distances, so that patches span the gaps between their levels
MIN_SIZE = 1e-3  # of a neighbourhood, over its frame's: keeps the ridge above zero


class Bandwidth(NamedTuple):
    """How one local fit is smoothed. Ridges are relative to the neighbourhood's size."""

    neighbors: int  # cells
    slope_ridge: float
    curve_ridge: float
    thin_ridge: float  # for slopes across the data's surface


class Neighborhoods:
    """Each cell as an anchor, with up to ``most`` nearest cells in its own local coordinates."""

    def __init__(self, cells: Cells, inputs: int, most: int, curve: bool = False) -> None:
        rank = cells.place.shape[1] - inputs
        self.cells, self.stretch = cells, torch.ones_like(cells.place[0])
        self.stretch[rank:] = INPUT_WEIGHT
        self.anchors = anchors = cells.place * self.stretch
        self._frame = slice(FRAME_NEIGHBORS // (CURVE_DIVISOR if curve else 1) + 1)
        self.rows = nearest(anchors, anchors, max(most + 1, self._frame.stop), centred=True)
        offsets = anchors[self.rows[:, self._frame]] - anchors[:, None]
        squared = offsets.square().sum(2)
        frames, self.tangents = _frames((offsets * taper(squared)[..., None] ** 0.25), inputs)
        if curve:  # slopes across it would be fitted to noise, and could make a cycle repel
            frames, self.tangents = frames[..., :1], 1
        radii = squared.amax(1).clamp(min=TINY).sqrt()[:, None, None]
        self.frames = frames / radii
        curved = min(self.tangents + inputs, MAX_CURVED)
        self.terms = polynomial_terms(frames.shape[2], curved).to(frames.device)
        self._degrees = (self.terms > 0).sum(0)
        self._kinds = self._degrees.masked_fill(self.terms[1] > self.tangents + inputs, 3)
        blocks = torch.arange(len(anchors)).split(max(BLOCK // self.rows.shape[1] // rank, 1))
        parts = zip(*(self._design_of(block, radii[block, 0]) for block in blocks), strict=True)
        self._design, self._squared = map(torch.cat, parts)
        self._solved: dict[Bandwidth, tuple[Tensor, Tensor]] = {}

    def fit(self, values: Tensor, bandwidth: Bandwidth) -> Tensor:
        """Each anchor's polynomial ``(A, p, q)`` of the cells' ``values`` ``(A, q)``."""
        if bandwidth not in self._solved:
            self._solved[bandwidth] = self._solve(bandwidth)
        inverse, weights = self._solved[bandwidth]
        near = slice(weights.shape[1])
        return inverse @ neighbor_sums(
            self._design[:, near].mT, weights, self.rows[:, near], values
        )

    def fit_each(self, values: Tensor, bandwidths: Sequence[Bandwidth], choices: Tensor) -> Tensor:
        """As `fit`, with a choice ``(q,)`` among the bandwidths for each column."""
        result = values.new_empty(len(values), self.terms.shape[1], len(choices))
        for choice in choices.unique().tolist():
            columns = choices == choice
            result[..., columns] = self.fit(values[:, columns], bandwidths[choice])
        return result

    def average(self, values: Tensor) -> Tensor:
        """The tapered mean of ``values`` ``(A, q)`` over the cells of each anchor's frame."""
        near = self._frame
        weights, constant = taper(self._squared[:, near]), self._design[:, None, near, 0]
        sums = neighbor_sums(constant, weights, self.rows[:, near], values)[:, 0]
        return sums / weights.sum(1, keepdim=True)

    def reach(self, bandwidth: Bandwidth) -> Tensor:
        """The distance over which fits share most of their cells: half a neighbourhood's radius."""
        last = self.rows[:, : bandwidth.neighbors + 1][:, -1]
        return (self.anchors[last] - self.anchors).norm(dim=1).median().clamp(min=TINY) / 2

    def blend(self, places: Tensor) -> tuple[Tensor, Tensor]:
        return blend(places * self.stretch, self.anchors, self.frames, self.terms)

    def owners(self, places: Tensor) -> Tensor:
        """The cell ``(B,)`` that each place lies in."""
        return nearest(places, self.cells.place, 1, centred=True)[:, 0]

    def monomials_at(self, places: Tensor, cells: Tensor | slice = slice(None)) -> Tensor:
        """``(B, k, p)`` for ``places`` ``(B, k, r + U)``, in the frames of these ``cells``."""
        offsets = places * self.stretch - self.anchors[cells, None]
        return monomials(offsets @ self.frames[cells], self.terms)

    def curvature(self, sample: Tensor) -> Tensor:
        """``(A, p)``: the mean of each quadratic term over the ``sample``'s places in a cell."""
        owners = self.owners(sample)
        terms = self.monomials_at(sample[:, None], owners)[:, 0]
        sums = torch.zeros_like(self._design[:, 0]).index_add_(0, owners, terms)
        return sums / sums[:, :1].clamp(min=1) * (self._degrees == 2)

    def _design_of(self, block: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        offsets = torch.embedding(self.anchors, self.rows[block]).sub_(self.anchors[block, None])
        design = monomials(offsets @ self.frames[block], self.terms)
        return design, offsets.square_().sum(2) / radii**2

    def _solve(self, bandwidth: Bandwidth) -> tuple[Tensor, Tensor]:
        near = slice(bandwidth.neighbors + 1)
        design, squared = self._design[:, near], self._squared[:, near]
        weights = taper(squared) * self.cells.weight[self.rows[:, near]]
        weights /= weights.sum(1, keepdim=True)
        size = (weights * squared).sum(1, keepdim=True).clamp(min=MIN_SIZE)
        ridges = size.new_tensor([0, *bandwidth[1:]])[self._kinds] * size**self._degrees
        gram = (design * weights[..., None]).mT @ design + ridges.diag_embed()
        return torch.linalg.inv(gram), weights


def _frames(patches: Tensor, inputs: int) -> tuple[Tensor, int]:
    """Axes ``(A, r + U, d)`` and how many are tangents; then come all inputs, then thin axes."""
    rank = patches.shape[2] - inputs
    extents, axes = local_axes(patches[..., :rank], MAX_LINEAR)
    shares = (extents / extents.sum(1, keepdim=True).clamp(min=TINY)).mean(0)
    linear, tangents = (max(int((shares > s).sum()), 1) for s in (LINEAR_SHARE, CURVED_SHARE))
    tangents = min(tangents, MAX_CURVED)
    axes = torch.nn.functional.pad(axes, (0, 0, 0, inputs))
    own = torch.eye(rank + inputs).to(axes)[:, rank:].expand(len(axes), -1, -1)
    return torch.cat([axes[..., :tangents], own, axes[..., tangents:linear]], 2), tangents
