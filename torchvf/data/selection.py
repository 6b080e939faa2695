"""Which rows to keep: held-out blocks, and trajectories that are not copies of others."""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchvf.numerics.windows import MIN_UNITS, is_held_out

MIN_BLOCK = 8  # samples in the shortest block of time worth holding out
KEY_COLUMNS = 8  # enough to tell most trajectories apart before comparing them in full


def held_out_blocks(
    offsets: NDArray[np.int64], share: float, seed: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Edges ``(B + 1,)`` of blocks of rows, and which blocks ``(B,)`` are held out."""
    if not 0 < share < 1:
        raise ValueError(f"the share to hold out must lie between 0 and 1, got {share}")
    edges = offsets
    if len(offsets) <= MIN_UNITS:
        block = max(MIN_BLOCK, offsets[-1] // MIN_UNITS)
        cuts = [np.linspace(a, b, max(1, (b - a) // block) + 1) for a, b in pairwise(offsets)]
        edges = np.unique(np.concatenate(cuts).round().astype(np.int64))
    if (count := len(edges) - 1) < 2:
        raise ValueError(f"one trajectory of {offsets[-1]} samples is too short to split")
    order = torch.from_numpy(np.random.default_rng(seed).permutation(count))
    held = is_held_out(order, min(max(round(share * count), 1), count - 1) / count).numpy()
    begins = np.isin(edges[:-1], offsets) | np.r_[True, held[1:] != held[:-1]]
    return edges[np.r_[begins, True]], held[begins]


def originals(y: Tensor, t: Tensor, u: Tensor | None, offsets: Tensor) -> NDArray[np.bool_]:
    """For each trajectory, whether no earlier one has the same values, steps and inputs."""
    first, last = offsets[:-1], offsets[1:] - 1
    ends = [y[rows, :KEY_COLUMNS].double() for rows in (first, (first + last) // 2, last)]
    keys = torch.column_stack([last - first, *ends]).nan_to_num().numpy(force=True)
    _, leader, group = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    leader, bounds = leader[group.ravel()], offsets.tolist()
    original = leader == np.arange(len(keys))
    for i in np.flatnonzero(~original):
        a, b = (slice(bounds[j], bounds[j + 1]) for j in (i, leader[i]))
        pairs = [(values[a], values[b]) for values in (y, u) if values is not None]
        same = all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs)
        original[i] = not (same and torch.allclose(t[a].diff(), t[b].diff(), atol=0))
    return original
