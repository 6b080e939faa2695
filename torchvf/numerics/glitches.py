"""One-sample glitches."""

import torch
from torch import Tensor


def find_glitches(y: Tensor, t: Tensor, offsets: Tensor) -> Tensor:
    """Row and column ``(G, 2)`` of each glitch in flat trajectories ``y (N, D)``."""
    return torch.empty(0, 2, dtype=torch.long, device=y.device)
