"""Choosing delays and lag by held-out forecasts."""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchvf.data.embedding import joint_axis, typical_step, values_at
from torchvf.data.layout import Embedding
from torchvf.data.ordering import Rows
from torchvf.numerics.regression import Moments
from torchvf.numerics.windows import is_held_out

DELAYS = (1, 2, 3, 4, 5, 6, 8)
LAGS = (0.125, 0.25, 0.5, 1.0, 1.5)  # in memories: a sine's memory is a sixth of its period
HORIZONS = np.array([0.25, 0.5, 1.0])  # in memories: longer ones test the forecaster, not the state
LENGTH_SHARE = 0.3  # of a trajectory may go to the delays, and as much to the forecast
SLACK = 1.25, 0.01  # fewer delays win within this factor of the best error, plus this much
MAX_VALUES = 4_000_000  # of the data are read, which bounds the time
COMPONENTS = 10  # of the measured columns are forecast
CASES = 3000  # forecasts made for each candidate
MIN_CASES = 20  # fewer cannot rank candidates
BLOCKS, FOLDS = 12, 3  # stretches of time, and the groups of them that are held out in turn
CENTRES = 120  # of the forecaster's kernels
WIDTHS = (1.0, 0.25)  # of those, in spreads; with wide ones alone, delays stand in for detail
RIDGE = 1e-5  # for each case; it stands for a little noise where the data have none


def choose_embedding(
    rows: Rows, periods: dict[int, float], delays: int | None, lag: float | None
) -> Embedding:
    """The fewest delays that forecast about as well as any, with their best lag."""
    rows = rows.take(np.arange(min(len(rows.t), max(MAX_VALUES // rows.y.shape[1], CASES))))
    step = typical_step(rows)
    axis = joint_axis(rows, step)
    signal = _signal(rows.y, axis, periods)
    first = axis[np.searchsorted(rows.owner, rows.owner)]
    last = axis[np.searchsorted(rows.owner, rows.owner, "right") - 1]
    room = max(LENGTH_SHARE * float(np.median(last - first)), 1.0)
    memory = _memory(signal, axis, room)
    lags = [lag / step] if lag else sorted({max(1, round(share * memory)) for share in LAGS})
    candidates = list(product([delays] if delays else DELAYS, lags))
    candidates = [(d, k) for d, k in candidates if (d - 1) * k <= room] or candidates[:1]
    horizons = np.unique(np.ceil(memory * HORIZONS))
    span = max((d - 1) * k for d, k in candidates)
    now = axis[(axis - span >= first) & (axis + horizons[-1] <= last)]
    if len(now) < MIN_CASES and len(candidates) > 1:
        raise ValueError(
            f"{len(axis)} samples are too few to choose an embedding; give delays and lag"
        )
    best = candidates[0]
    if len(candidates) > 1:
        error = _forecaster(signal, rows.u, axis, now[:: -(-len(now) // CASES)], horizons)
        errors = {candidate: error(*candidate) for candidate in candidates}
        limit = SLACK[0] * min(errors.values()) + SLACK[1]
        best = min((c for c in errors if errors[c] <= limit), key=lambda c: (c[0], errors[c]))
    return Embedding(best[0], lag or best[1] * step)


def _standardised(values: Tensor) -> Tensor:
    values = values - values.mean(0)
    return (values / values.std(0)).nan_to_num(0.0, 0.0, 0.0)


def _signal(y: Tensor, axis: NDArray[np.float64], periods: dict[int, float]) -> Tensor:
    """The leading components ``(N, r)`` of the gap-filled columns, with a total variance of one."""
    columns: list[NDArray[np.float64]] = []
    for i, column in enumerate(y.double().numpy(force=True).T):
        seen = ~np.isnan(column)
        filled = np.interp(axis, axis[seen], column[seen]) if seen.any() else 0 * axis
        phase = 2 * np.pi * filled / periods.get(i, np.inf)
        columns += [np.cos(phase), np.sin(phase)] if i in periods else [filled]
    signal = _standardised(torch.from_numpy(np.column_stack(columns)))
    if signal.shape[1] > COMPONENTS:
        sample = signal[:: -(-len(signal) // 500)]
        signal = signal @ torch.linalg.svd(sample, full_matrices=False).Vh[:COMPONENTS].T
    return (signal / signal.var(0).sum().sqrt()).nan_to_num()


def _memory(signal: Tensor, axis: NDArray[np.float64], most: float) -> float:
    """Steps after which half the correlation that noise leaves is gone."""
    lags = np.unique(np.geomspace(1, most, 40).round())
    now = axis[:: -(-len(axis) // CASES)]
    start = values_at(signal, axis, now)
    moves = (values_at(signal, axis, now + k) - start for k in lags)
    changes = np.array([float(move.square().sum(1).nanmean()) for move in moves])
    faded = np.flatnonzero(changes >= 1 + changes[0] / 2 * (changes[0] < 1))
    return float(lags[faded[0]] if len(faded) else most)


def _forecaster(
    signal: Tensor,
    u: Tensor | None,
    axis: NDArray[np.float64],
    now: NDArray[np.float64],
    horizons: NDArray[np.float64],
) -> Callable[[int, float], float]:
    """The cross-validated RMS error of kernel regression from a delay state to the future.

    It is a geometric mean over the horizons, so that the longest does not decide alone.
    """

    def at(values: Tensor, shifts: NDArray[np.floating]) -> Tensor:
        found = [values_at(values, axis, now + shift) for shift in shifts]
        return torch.cat(found, 1).nan_to_num() / len(shifts) ** 0.5

    targets = at(signal, horizons)
    inputs = signal[:, :0] if u is None else _standardised(u.double().cpu())
    inputs = at(inputs, np.r_[0, horizons])
    block = torch.arange(len(now)) * BLOCKS // len(now)

    def error(delays: int, lag: float) -> float:
        states = torch.cat([at(signal, -lag * np.arange(delays)), inputs], 1)
        centres = states[:: max(4, len(states) // CENTRES)]
        distances = torch.cdist(states, centres)
        kernels = [torch.exp(-((distances / width) ** 2)) for width in WIDTHS]
        design = torch.cat([torch.ones_like(states[:, :1]), states, *kernels], 1)
        misses = torch.empty_like(targets)
        for held in (is_held_out(block, 1 / FOLDS, k) for k in range(FOLDS)):
            weights = Moments.of(design[~held], targets[~held], 0).ridge(RIDGE * len(design))
            misses[held] = design[held] @ weights - targets[held]
        squares = misses.unflatten(1, (len(horizons), -1)).square().sum(2).mean(0) * len(horizons)
        return float((squares.log().mean() / 2).exp())

    return error
