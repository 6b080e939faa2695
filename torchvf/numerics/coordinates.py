"""Principal components, and which of them stand above the noise."""

import torch
from torch import Tensor

EXACT_WIDTH = 600  # wider data take subspace iteration in place of a full eigendecomposition
MAX_RANK = 96  # components kept at most; what lies beyond is too weak to place a kernel
EDGE_MARGIN = 1.08  # allows for the error in estimated noise levels


def principal_axes(x: Tensor, most: int = MAX_RANK) -> tuple[Tensor, Tensor]:
    """The largest mean squares ``(r,)`` of ``x`` ``(N, D)`` and their axes ``(D, r)``."""
    frame = None
    if x.shape[1] > max(EXACT_WIDTH, 2 * most):
        start = torch.randn(x.shape[1], most + 16, generator=torch.Generator().manual_seed(0))
        frame = start.to(x)
        for _ in range(3):
            frame = torch.linalg.qr(x.T @ (x @ frame)).Q
        x = x @ frame
    values, axes = torch.linalg.eigh((x.T @ x).double() / len(x))
    values, axes = values.flip(0)[:most].clamp(min=0), axes.flip(1)[:, :most]
    return values, axes if frame is None else frame.double() @ axes


def signal_axes(whitened: Tensor) -> Tensor:
    """The axes ``(D, r)`` whose variance unit noise cannot explain; at least one."""
    values, axes = principal_axes(whitened, whitened.shape[1])
    edge = (1 + (whitened.shape[1] / len(whitened)) ** 0.5) ** 2  # Marchenko-Pastur
    return axes[:, : max(1, int((values > EDGE_MARGIN * edge).sum()))]


def leading_axes(x: Tensor, loss: float) -> tuple[Tensor, Tensor]:
    """As `principal_axes` of the centred ``x``, less a tail with a share ``loss`` of variance."""
    values, axes = principal_axes(x - x.mean(0))
    rank = max(1, int((values.flip(0).cumsum(0) > loss * values.sum()).sum()))
    return values[:rank], axes[:, :rank]


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """``(A, r), (B, r) -> (A, B)``, for points that are centred and of order one."""
    return torch.addmm(b.square().sum(1), a, b.T, alpha=-2).add_(a.square().sum(1, keepdim=True))
