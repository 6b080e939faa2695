"""The refined kNN model: a local polynomial at each anchor, blended among the nearest few."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.fields.drift import Model
from torchvf.fields.knn_cells import Cells
from torchvf.numerics.local import (
    TINY,
    local_axes,
    monomials,
    neighbor_sums,
    polynomial_terms,
    taper,
)
from torchvf.numerics.neighbors import nearest

BLEND = 6  # anchors that a query reads; the last only sets the scale of the weights
REACH = 4.0  # in radii of an anchor's frame: beyond, its polynomial stays as it is there
FRAME_NEIGHBORS = 24  # cells whose principal axes are an anchor's frame
MAX_LINEAR, MAX_CURVED = 6, 4  # directions with linear terms, and with quadratic terms too
LINEAR_SHARE, CURVED_SHARE = 0.005, 0.03  # of the local variance, that earns a direction those
INPUT_WEIGHT = 0.3  # of inputs in distances, so that patches span the gaps between their levels


class Patches(Model):
    """Velocities as a tapered average of the polynomials of the nearest anchors."""

    metric: Tensor  # (F + U, r) arguments to the coordinates in which distances are taken
    anchors: Tensor  # (A, r)
    frames: Tensor  # (A, r, d) to an anchor's local coordinates, over its bandwidth
    terms: Tensor  # (2, p) the monomials
    coefficients: Tensor  # (A, p, q) for the velocity's components
    outputs: Tensor  # (q, K) those components, in working coordinates
    surface: Tensor  # (A, p, s) for the place on the data's surface; s is r, or 0 without a pull
    contraction: Tensor  # (s, K) the pull for a step to that place
    trainable = ("metric", "frames", "coefficients")

    def forward(self, arguments: Tensor, pull: bool) -> Tensor:
        places = arguments @ self.metric
        rows, basis = blend(places, self.anchors, self.frames, self.terms)
        velocity = evaluate(self.coefficients, rows, basis) @ self.outputs
        if pull and self.surface.numel():
            return velocity + (evaluate(self.surface, rows, basis) - places) @ self.contraction
        return velocity


def blend(places: Tensor, anchors: Tensor, frames: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest anchors ``(B, k)`` and their weighted monomials ``(B, 1, k p)`` at each place."""
    rows = nearest(places, anchors, BLEND, centred=True)
    offsets = places[:, None] - torch.embedding(anchors, rows)
    weights = taper(torch.linalg.vecdot(offsets, offsets))
    local = (offsets[:, :, None] @ _take(frames, rows)).clamp(-REACH, REACH)
    shares = weights / weights.sum(1, keepdim=True)
    return rows, (monomials(local, terms) * shares[..., None, None]).flatten(1)[:, None]


def evaluate(coefficients: Tensor, rows: Tensor, basis: Tensor) -> Tensor:
    """The polynomials ``(A, p, q)`` under a `blend`: ``(B, q)``."""
    return torch.bmm(basis, _take(coefficients, rows).flatten(1, 2))[:, 0]


def _take(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


class Bandwidth(NamedTuple):
    """How one local fit is smoothed."""

    neighbors: int  # cells
    slope_ridge: float  # both ridges are relative to the neighbourhood's size
    curve_ridge: float


class Neighborhoods:
    """Each cell as an anchor, with its nearest cells in its own local coordinates."""

    def __init__(self, cells: Cells, inputs: int, most: int) -> None:
        rank = cells.place.shape[1] - inputs
        self.stretch = torch.ones_like(cells.place[0])
        self.stretch[rank:] = INPUT_WEIGHT
        self.anchors = anchors = cells.place * self.stretch
        self.rows = nearest(anchors, anchors, max(most, FRAME_NEIGHBORS) + 1, centred=True)
        self.weight = cells.weight[self.rows]
        offsets = torch.embedding(anchors, self.rows).sub_(anchors[:, None])
        squared = torch.linalg.vecdot(offsets, offsets)
        near = slice(FRAME_NEIGHBORS + 1)
        radius = squared[:, near].amax(1)[:, None].clamp(min=TINY)
        patches = offsets[:, near, :rank] * (taper(squared[:, near]) ** 0.25)[..., None]
        frames, self.terms = _frames(patches, inputs)
        self.frames, self.squared = frames * radius.rsqrt()[..., None], squared / radius
        self.design = monomials(offsets @ self.frames, self.terms)

    def fit(self, values: Tensor, bandwidth: Bandwidth) -> Tensor:
        """Each anchor's weighted least-squares polynomial ``(A, p, q)`` of ``values`` ``(A, q)``."""
        near = slice(bandwidth.neighbors + 1)
        design, squared = self.design[:, near], self.squared[:, near]
        weights = taper(squared) * self.weight[:, near]
        weights /= weights.sum(1, keepdim=True)
        weighted = (design * weights[..., None]).mT
        degree = (self.terms > 0).sum(0)
        size = (weights * squared).sum(1, keepdim=True).clamp(min=1e-3)
        ridges = size.new_tensor([0, bandwidth.slope_ridge, bandwidth.curve_ridge])
        gram = weighted @ design + (ridges[degree] * size**degree).diag_embed()
        return torch.linalg.inv(gram) @ neighbor_sums(weighted, self.rows[:, near], values)

    def blend(self, places: Tensor) -> tuple[Tensor, Tensor]:
        return blend(places * self.stretch, self.anchors, self.frames, self.terms)


def _frames(patches: Tensor, inputs: int) -> tuple[Tensor, Tensor]:
    """Axes ``(A, r + U, d)``: the main tangent directions, all the inputs, then thin directions."""
    extents, axes = local_axes(patches, MAX_LINEAR)
    shares = (extents / extents.sum(1, keepdim=True).clamp(min=TINY)).mean(0)
    linear = max(int((shares > LINEAR_SHARE).sum()), 1)
    curved = min(max(int((shares > CURVED_SHARE).sum()), 1), MAX_CURVED)
    axes = torch.nn.functional.pad(axes, (0, 0, 0, inputs))
    own = torch.eye(axes.shape[1]).to(axes)[:, patches.shape[2] :].expand(len(axes), -1, -1)
    frames = torch.cat([axes[..., :curved], own, axes[..., curved:linear]], 2)
    terms = polynomial_terms(linear + inputs, min(curved + inputs, MAX_CURVED))
    return frames, terms.to(axes.device)
