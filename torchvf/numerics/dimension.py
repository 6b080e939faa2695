"""The intrinsic dimension of a set of points."""

import torch
from torch import Tensor

from torchvf.numerics.neighbors import nearest
from torchvf.numerics.windows import thin

PATCHES = 48  # enough for a steady median


def intrinsic_dimension(points: Tensor, patch: int, share: float, noise: float = 0.0) -> int:
    """The number of directions in which most patches of ``points`` ``(N, D)`` extend; at least 1.

    A patch is ``patch`` neighbours. A direction counts if its variance is at least ``share`` of the
    patch's largest, and more than a standard deviation of ``noise`` in each coordinate explains.

    >>> angle = torch.linspace(0, 6, 200)
    >>> intrinsic_dimension(torch.stack([angle.cos(), angle.sin(), angle], 1), 20, 0.1)
    1
    """
    patches = points[nearest(points[thin(len(points), PATCHES)], points, patch)]
    size, width = patches.shape[1:]
    extents = torch.linalg.svdvals(patches - patches.mean(1, keepdim=True)).square()
    edge = noise**2 * (size**0.5 + width**0.5) ** 2  # Marchenko-Pastur
    counts = (extents > share * extents[:, :1] + edge).sum(1)
    return max(int(counts.median()), 1)
