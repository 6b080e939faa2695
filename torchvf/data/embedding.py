"""Delay coordinates: a state built from a stretch of history."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchvf.data.arrays import check_size
from torchvf.data.layout import Embedding
from torchvf.data.ordering import Rows
from torchvf.data.times import as_duration

ON_SAMPLE = 0.02  # a time within this share of a step from a sample is that sample
MIN_LAG = 0.1  # typical steps: a shorter delay only copies the columns
MAX_GAP = 5.0  # typical steps across which a value may be interpolated


def typical_step(rows: Rows) -> float:
    steps = np.diff(rows.t)[rows.linked]
    if not len(steps):
        raise ValueError("delays need trajectories of more than one sample")
    return float(np.median(steps))


def checked_lag(given: Any, rows: Rows) -> float:
    """A user's lag as a number."""
    lag, step = as_duration(given, "lag"), typical_step(rows)
    if lag < MIN_LAG * step:
        raise ValueError(
            f"the lag of {lag:.6g} is far shorter than the step of {step:.6g}; it is a time in the "
            "unit of t (seconds, for dates), not a number of samples"
        )
    return lag


def joint_axis(rows: Rows, step: float) -> NDArray[np.float64]:
    """Times in steps for all trajectories in a row, with a gap between them that nothing spans."""
    return np.r_[0, np.cumsum(np.where(rows.linked, np.diff(rows.t) / step, 2 * MAX_GAP))]


def delay_rows(rows: Rows, embedding: Embedding, partial: bool) -> tuple[Rows, NDArray[np.int64]]:
    """The delay state of each row, and where each row went.

    Rows without enough history are dropped (-1) or, if ``partial``, have NaN for what they lack.
    """
    if embedding.delays == 1:
        return rows, np.arange(len(rows.t))
    step = embedding.lag if partial and not rows.linked.any() else typical_step(rows)
    elapsed = rows.t - rows.t[np.searchsorted(rows.owner, rows.owner)]
    kept = partial | (elapsed >= embedding.span - ON_SAMPLE * step)
    if not kept.any():
        raise ValueError(
            f"{embedding.delays} delays at a lag of {embedding.lag:.6g} need a history that spans "
            f"{embedding.span:.6g}, but the longest spans {elapsed.max():.6g}"
        )
    check_size((int(kept.sum()), embedding.delays, rows.y.shape[1]), "the embedding")
    axis, delayed = joint_axis(rows, step), []
    for lag in embedding.lag * np.arange(embedding.delays):
        known = elapsed >= lag - ON_SAMPLE * step
        delayed.append(values_at(rows.y, axis, np.where(known, axis - lag / step, np.nan)[kept]))
    states = torch.cat(delayed, 1)
    target = np.where(kept, np.cumsum(kept) - 1, -1)
    return rows.take(np.flatnonzero(kept))._replace(y=states), target


def values_at(y: Tensor, axis: NDArray[np.float64], at: NDArray[np.float64]) -> Tensor:
    """``y (N, D)`` interpolated at ``at (M,)``; times are in typical steps, and gaps give NaN."""
    left = (np.searchsorted(axis, at + ON_SAMPLE, side="right") - 1).clip(min=0)
    right = (left + 1).clip(max=len(axis) - 1)
    on_sample = np.abs(at - axis[left]) <= ON_SAMPLE
    right = np.where(on_sample, left, right)
    width = axis[right] - axis[left]
    inside = on_sample | ((width > 0) & (width <= MAX_GAP))
    share = np.where(~inside, np.nan, (at - axis[left]) / width.clip(min=ON_SAMPLE))
    return torch.lerp(y[left], y[right], torch.from_numpy(share).to(y)[:, None])
