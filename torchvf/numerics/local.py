"""Local polynomial regression in the few directions that each neighbourhood spans."""

import torch
from torch import Tensor

from torchvf.numerics.neighbors import BLOCK

EDGE = 1.001  # the farthest neighbour keeps a trace of weight, so that ties leave no 0 / 0
TINY = 1e-20


def taper(squared: Tensor) -> Tensor:
    """Weights ``(..., k)`` that fall smoothly to zero at the largest of the squared distances.

    A neighbour enters and leaves with weight zero, which keeps an average continuous.
    """
    return (EDGE - squared / squared.amax(-1, keepdim=True).clamp(min=TINY)).square()


def local_axes(offsets: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The leading mean squares ``(A, d)`` and axes ``(A, r, d)`` of each set ``(A, k, r)``."""
    if offsets.shape[2] <= most:
        values, axes = torch.linalg.eigh(offsets.mT @ offsets / offsets.shape[1])
        return values.flip(1), axes.flip(2)
    mixes = torch.randn(offsets.shape[2], most, generator=torch.Generator().manual_seed(0))
    frame = mixes.to(offsets)
    for _ in range(2):  # subspace iteration: local spectra fall fast
        frame = torch.linalg.qr(offsets.mT @ (offsets @ frame)).Q
    values, axes = local_axes(offsets @ frame, most)
    return values, frame @ axes


def polynomial_terms(width: int, curved: int) -> Tensor:
    """Index pairs ``(2, p)`` for `monomials`: linear, and quadratic in the first ``curved``."""
    pairs = torch.triu_indices(width + 1, width + 1)
    return pairs[:, (pairs[0] == 0) | (pairs[1] <= curved)]


def monomials(z: Tensor, terms: Tensor) -> Tensor:
    """Products ``(..., p)`` of the pairs ``terms`` from ``(1, z)``.

    >>> monomials(torch.tensor([2.0, 3.0]), polynomial_terms(2, curved=1))
    tensor([1., 2., 3., 4.])
    """
    padded = torch.constant_pad_nd(z, (1, 0), 1.0)
    left, right = padded.gather(-1, terms.flatten().expand(*z.shape[:-1], -1)).chunk(2, -1)
    return left * right


def neighbor_sums(design: Tensor, weights: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """``design (A, p, k)`` times the weighted ``values[rows]`` ``(A, k, q)``, block by block."""
    size = max(BLOCK // 8 // (rows.shape[1] * values.shape[1]), 1)
    blocks = zip(design.split(size), weights[..., None].split(size), rows.split(size), strict=True)
    return torch.cat([x @ torch.embedding(values, near).mul_(w) for x, w, near in blocks])
