"""Delay coordinates: a state built from a stretch of history."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchvf.data.layout import Embedding
from torchvf.data.ordering import Rows

ON_SAMPLE = 0.02  # a time within this share of a step from a sample is that sample
MAX_GAP = 5.0  # typical steps across which a value may be interpolated


def typical_step(rows: Rows) -> float:
    steps = np.diff(rows.t)[rows.linked]
    if not len(steps):
        raise ValueError("delays need trajectories of more than one sample")
    return float(np.median(steps))


def delay_rows(rows: Rows, embedding: Embedding) -> tuple[Rows, NDArray[np.int64]]:
    """The delay state of each row with enough history, and where each row went (-1: dropped)."""
    if embedding.delays == 1:
        return rows, np.arange(len(rows.t))
    step = typical_step(rows)
    elapsed = rows.t - rows.t[np.searchsorted(rows.owner, rows.owner)]
    kept = elapsed >= embedding.span - ON_SAMPLE * step
    if not kept.any():
        raise ValueError(
            f"{embedding.delays} delays at a lag of {embedding.lag:.6g} need a history that spans "
            f"{embedding.span:.6g}, but the longest spans {elapsed.max():.6g}"
        )
    # One axis for all trajectories, with a gap between them that nothing is interpolated across.
    axis = np.r_[0, np.cumsum(np.where(rows.linked, np.diff(rows.t), 2 * MAX_GAP * step))] / step
    lags = embedding.lag / step * np.arange(embedding.delays)
    states = torch.cat([values_at(rows.y, axis, axis[kept] - lag) for lag in lags], dim=1)
    target = np.where(kept, np.cumsum(kept) - 1, -1)
    return rows.take(np.flatnonzero(kept))._replace(y=states), target


def values_at(y: Tensor, axis: NDArray[np.float64], at: NDArray[np.float64]) -> Tensor:
    """``y (N, D)`` interpolated at ``at (M,)``; times are in typical steps, and gaps give NaN."""
    left = (np.searchsorted(axis, at + ON_SAMPLE, side="right") - 1).clip(min=0)
    right = (left + 1).clip(max=len(axis) - 1)
    on_sample = np.abs(at - axis[left]) <= ON_SAMPLE
    right = np.where(on_sample, left, right)
    width = axis[right] - axis[left]
    share = np.where(width > MAX_GAP, np.nan, (at - axis[left]) / width.clip(min=ON_SAMPLE))
    return torch.lerp(y[left], y[right], torch.from_numpy(share).to(y)[:, None])
