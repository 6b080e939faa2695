"""Smoothing along time with a Matérn 7/2 process, tuned per column by marginal likelihood.

Everything takes windows: times ``t`` and ``weight`` ``(W, L)``, and centred values ``y``
``(W, L, C)``. A weight is the number of samples behind a value; zero marks padding or a gap.
"""

from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.numerics.windows import cut_at_gaps, distinct_windows, owners, steps, thin, window_rows

# In typical steps. The grid can be coarse, because the ratio makes up for a wrong length.
LENGTHS = (2.0, 6.0, 20.0, 80.0)
LOG_RATIOS = (-4.0, 11.0, 61)  # from pure noise to the limit of float64 eigenvalues
TUNING_CELLS = 24_000  # per column: enough to see the noise in counts that are mostly zero
TUNING_PATTERNS = 48  # each costs an eigendecomposition per length
WINDOW = 64  # samples of a run that are taken together
MEDIAN_MISS = 1.15  # of the roughest interpolation on unit white noise
GAPPY_WINDOW = 24  # the same with missing cells, where each window of each column is a pattern ...
GAPPY_VALUES, LONGEST = 14, 128  # ... unless it must be longer to hold this many values


class Smoother(NamedTuple):
    """The process for each column; every entry is ``(C,)``."""

    length: Tensor  # correlation time
    ratio: Tensor  # variance of the signal over that of the noise
    noise: Tensor  # standard deviation of a value of weight one


class Smoothed(NamedTuple):
    """The posterior at the windows' own times; every entry is ``(W, L, C)``."""

    value: Tensor
    slope: Tensor
    variance: Tensor  # of the value


def _matern(t: Tensor, length: float) -> tuple[Tensor, Tensor]:
    """The correlation between all pairs of times, and its derivative in the first."""
    lag = (t[:, :, None] - t[:, None, :]) * (7**0.5 / length)
    r = lag.abs()
    decay = (-r).exp()
    correlation = (1 + r * (1 + r * (0.4 + r / 15))) * decay
    return correlation, -(7**0.5 / length / 15) * lag * (3 + r * (3 + r)) * decay


def _modes(correlation: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues ``(P, L, 1)`` and weighted eigenvectors ``(P, L, L)`` of the whitened prior."""
    root = weight.sqrt()[:, :, None]
    values, vectors = torch.linalg.eigh(root * correlation * root.mT)
    return values.clamp(min=0)[..., None], root * vectors


def tune_smoother(t: Tensor, weight: Tensor, y: Tensor, step: float) -> Smoother:
    """The most likely process for each column, from a sample of the windows."""
    keep = thin(len(t), TUNING_CELLS // t.shape[1])
    if len(distinct_windows(t[keep], weight[keep])[0]) > TUNING_PATTERNS:
        keep = thin(len(t), TUNING_PATTERNS * WINDOW // t.shape[1])
    t, weight, y = t[keep], weight[keep], y[keep]
    first, pattern = distinct_windows(t, weight)
    count, repeats = (weight > 0).sum().clamp(min=1), pattern.bincount().to(y)
    ratios = torch.logspace(*LOG_RATIOS).to(y)
    costs, variances = [], []
    for length in LENGTHS:
        values, vectors = _modes(_matern(t[first], length * step)[0], weight[first])
        power = torch.zeros_like(y[first]).index_add(0, pattern, (vectors[pattern].mT @ y) ** 2)
        spread = 1 + values * ratios
        variances.append(spread.reciprocal().flatten(0, 1).T @ power.flatten(0, 1) / count)
        costs.append(count * variances[-1].log() + (repeats @ spread.log().sum(1))[:, None])
    best = torch.cat(costs).argmin(0)
    noise = torch.cat(variances).gather(0, best[None])[0].sqrt()
    lengths = y.new_tensor(LENGTHS) * step
    return Smoother(lengths[best // len(ratios)], ratios[best % len(ratios)], noise)


def smooth(t: Tensor, weight: Tensor, y: Tensor, smoother: Smoother) -> Smoothed:
    """Each column's posterior under its own process."""
    first, pattern = distinct_windows(t, weight)
    result = Smoothed(*(torch.empty_like(y) for _ in Smoothed._fields))
    for length in smoother.length.unique():
        columns = (smoother.length == length).nonzero()[:, 0]
        ratio, noise = smoother.ratio[columns], smoother.noise[columns]
        correlation, derivative = _matern(t[first], float(length))
        values, vectors = _modes(correlation, weight[first])
        gain, shapes = ratio / (1 + values * ratio), correlation @ vectors
        amounts = gain[pattern] * (vectors[pattern].mT @ y[..., columns])
        unexplained = (1 - shapes.square() @ gain).clamp(min=0)
        result.value[..., columns] = shapes[pattern] @ amounts
        result.slope[..., columns] = (derivative @ vectors)[pattern] @ amounts
        result.variance[..., columns] = (unexplained * ratio * noise**2)[pattern]
    return result


def resolved_share(smoother: Smoother, step: float, max_ratio: Tensor) -> Tensor:
    """Each column's degrees of freedom per sample, were its noise at least ``1 / max_ratio``."""
    frequency = torch.logspace(-3, 0, 64).to(smoother.ratio)[:, None] * torch.pi
    length = smoother.length / step / 7**0.5
    spectrum = 6.4 * length / (1 + (length * frequency) ** 2) ** 4  # of the Matérn 7/2 correlation
    signal = spectrum * smoother.ratio.minimum(max_ratio)
    return torch.trapezoid(signal / (1 + signal), frequency, dim=0) / torch.pi


def tune_on_runs(t: Tensor, y: Tensor, offsets: Tensor, step: float) -> Smoother:
    """`tune_smoother` for flat runs ``(N,), (N, C)`` in which NaN marks a missing cell."""
    rows, valid = window_rows(offsets, WINDOW)
    whole = ~y.isnan().any(1)[rows].any(1)
    if 2 * whole.sum() >= len(rows):
        smoother = _tune_on_rows(t, y, rows[whole], valid[whole], step)
    else:
        columns = [_tune_on_seen(t, column, offsets, step) for column in y.split(1, 1)]
        smoother = Smoother(*map(torch.cat, zip(*columns, strict=True)))
    # A column that is mostly constant, as rare counts are, may show no noise in a sample.
    spread = (y - y.nanmean(0)).square().nanmean(0).sqrt().nan_to_num()
    unseen = smoother.noise < 10 ** (-LOG_RATIOS[1] / 2 - 1) * spread
    return smoother._replace(noise=torch.where(unseen, spread, smoother.noise))


def _tune_on_seen(t: Tensor, column: Tensor, offsets: Tensor, step: float) -> Smoother:
    """For one column with missing cells, whose lengths are then in its own typical steps."""
    seen = column[:, 0].isfinite()
    runs = cut_at_gaps(t[seen], owners(offsets)[seen], torch.inf)
    if not (runs.diff() > 1).any():
        return _tune_on_rows(t, column, *window_rows(offsets, GAPPY_WINDOW), step)
    own_step = float(steps(t[seen], runs).median())
    length = max(round(GAPPY_WINDOW * float(seen.double().mean())), GAPPY_VALUES)
    return _tune_on_rows(t[seen], column[seen], *window_rows(runs, length), own_step)


def _tune_on_rows(t: Tensor, y: Tensor, rows: Tensor, valid: Tensor, step: float) -> Smoother:
    keep = thin(len(rows), TUNING_CELLS // rows.shape[1])
    values = y[rows[keep]]
    weight = (valid[keep] & values[..., 0].isfinite()).to(y)
    t, values = t[rows[keep]], values.nan_to_num_()
    smoother = tune_smoother(t, weight, values, step)
    rough = smoother.length < 1.5 * LENGTHS[0] * step
    if not rough.any():
        return smoother
    # Bursts and coarse sampling let the roughest process absorb the noise. Its typical error on
    # samples that it has not seen shows the noise all the same.
    hidden = (weight > 0) & (torch.arange(t.shape[1], device=t.device) % 4 == 2)
    values, own = values[..., rough], Smoother(*(part[rough] for part in smoother))
    misses = (smooth(t, weight * ~hidden, values, own).value - values)[hidden].abs()
    noise = own.noise.maximum(misses.median(0).values / MEDIAN_MISS) if len(misses) else own.noise
    smoother.ratio[rough] *= (own.noise / noise).square()
    smoother.noise[rough] = noise
    return smoother


def fill_missing(
    t: Tensor, y: Tensor, offsets: Tensor, smoother: Smoother
) -> tuple[Tensor, Tensor]:
    """Flat runs with each NaN interpolated, and each cell's variance from that."""
    filled, variance = y.nan_to_num(), y.isnan().to(y)
    windows = cache(partial(window_rows, offsets))
    for column in y.isnan().any(0).nonzero():
        share = max(float(y[:, column].isfinite().double().mean()), GAPPY_VALUES / LONGEST)
        rows, valid = windows(max(GAPPY_WINDOW, round(GAPPY_VALUES / share)))
        missing = y[rows, column].isnan()
        some = missing.any(1)
        if not some.any():
            continue
        where, missing = rows[some], missing[some]
        own = Smoother(*(part[column] for part in smoother))
        weight = (valid[some] & ~missing).to(y)
        guess = smooth(t[where], weight, filled[where, column][..., None], own)
        # With no value in its window a cell gets the mean, which misses all of a column's signal.
        guess.variance[~weight.any(1)] = own.ratio / (1 + own.ratio)
        filled[where[missing], column] = guess.value[missing][:, 0]
        variance[where[missing], column] = guess.variance[missing][:, 0]
    return filled, variance
