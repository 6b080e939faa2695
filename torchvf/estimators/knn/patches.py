"""The refined kNN model: a local polynomial at each anchor, blended among the nearest few."""

import torch
from torch import Generator, Tensor
from torch.nn.functional import embedding_bag

from torchvf.model.drift import Model
from torchvf.model.local_patches import BLEND
from torchvf.model.posterior import LocalErrors
from torchvf.numerics.local import monomials, taper
from torchvf.numerics.neighbors import nearest
from torchvf.numerics.tracing import may_branch

REACH = 4.0  # in radii of an anchor's frame: beyond, its polynomial stays as it is there
FUSED_FROM = 2**18  # coefficients read, from which summing them in place beats gathering them


class Patches(Model, tag="patches"):
    """Velocities as a tapered average of the polynomials of the nearest anchors."""

    metric: Tensor  # (F + U, r) arguments to the coordinates in which distances are taken
    anchors: Tensor  # (A, r)
    frames: Tensor  # (A, r, d) to an anchor's local coordinates, over its bandwidth
    terms: Tensor  # (2, p) the monomials
    coefficients: Tensor  # (A, p, q) for the velocity's components
    outputs: Tensor  # (q, K) those components, in working coordinates
    surface: Tensor  # (A, p, q) the part of the coefficients that is the pull's target
    contraction: Tensor  # (F + U, q) and the part of the pull that is linear in the arguments
    blended: int  # as `BLEND` and `REACH` were at the fit
    reach: float
    posterior: LocalErrors

    def forward(self, arguments: Tensor, pull: bool) -> Tensor:
        places, shape = arguments.mm(self.metric), (self.blended, self.reach)
        rows, basis = blend(places, self.anchors, self.frames, self.terms, *shape)
        total = evaluate(self.coefficients, rows, basis)
        if pull:
            return torch.addmm(total, arguments, self.contraction, alpha=-1).mm(self.outputs)
        return (total - evaluate(self.surface, rows, basis)) @ self.outputs

    @property
    def has_posterior(self) -> bool:
        return "posterior" in self._modules

    def variance(self, arguments: Tensor) -> Tensor:
        places = arguments.mm(self.metric)
        rows, basis = blend(places, self.anchors, self.frames, self.terms[:, :1], self.blended)
        return evaluate(self.posterior.errors.square()[:, None], rows, basis)

    def draw(self, count: int, generator: Generator) -> dict[str, Tensor]:
        coefficients = self.coefficients.repeat(count, 1, 1, 1)
        coefficients[:, :, 0] += self.posterior.draw(self.anchors, count, generator)
        return {"coefficients": coefficients}


def blend(
    places: Tensor,
    anchors: Tensor,
    frames: Tensor,
    terms: Tensor,
    count: int = BLEND,
    reach: float = REACH,
) -> tuple[Tensor, Tensor]:
    """The nearest anchors ``(B, k)`` and their weighted monomials ``(B, 1, k p)`` at each place."""
    rows = nearest(places, anchors, count, centred=True)
    offsets = places[:, None] - _take(anchors, rows)
    weights = taper((offsets * offsets).sum(2))
    local = (offsets[:, :, None] @ _take(frames, rows)).clamp(-reach, reach)
    shares = weights / weights.sum(1, keepdim=True)
    return rows, (monomials(local, terms) * shares[..., None, None]).flatten(1)[:, None]


def evaluate(coefficients: Tensor, rows: Tensor, basis: Tensor) -> Tensor:
    """The polynomials ``(A, p, q)`` under a `blend`: ``(B, q)``."""
    terms, width = coefficients.shape[1:]
    plain = may_branch(basis) and not (basis.requires_grad or coefficients.requires_grad)
    if plain and basis.numel() * width > FUSED_FROM:
        entries = (rows[..., None] * terms + torch.arange(terms)).flatten(1)
        table = coefficients.flatten(0, 1)
        return embedding_bag(entries, table, mode="sum", per_sample_weights=basis[:, 0])
    return torch.bmm(basis, _take(coefficients, rows).flatten(1, 2))[:, 0]


def _take(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.flatten()).view(*rows.shape, *table.shape[1:])
