"""Condensing dense samples into fewer nodes whose noise stays independent."""

import torch
from torch import Tensor

from torchvf.numerics.windows import offsets_of, owners

MIN_BINS = 12  # in a run, so that short runs keep their shape
END_GRADING = 0.6  # end bins are narrower by this share: fast first moments need the resolution


def bin_labels(t: Tensor, offsets: Tensor, width: float) -> Tensor:
    """Consecutive labels ``(N,)`` of bins about ``width`` long that never span two runs."""
    run, sizes = owners(offsets), offsets.diff()
    begin = t[offsets[:-1]]
    span = t[offsets[1:] - 1] - begin
    step = span / (sizes - 1).clamp(min=1)
    bins = ((span + step) / width + 2 * END_GRADING).round().clamp(min=MIN_BINS)[run]
    share = ((t - (begin - step / 2)[run]) / (span + step)[run]).nan_to_num()
    position = share * (bins - 2 * END_GRADING) + END_GRADING
    label = (position + 1e-6).floor()  # the nudge keeps rounding from moving a sample on an edge
    fresh = (run.diff() != 0) | (label.diff() != 0) | (sizes <= MIN_BINS)[run[1:]]
    return torch.cat([fresh.new_zeros(1), fresh]).cumsum(0)


def bin_means(values: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    """The mean of ``values`` ``(N, C)`` in each bin."""
    sums = values.new_zeros(len(counts), values.shape[1]).index_add_(0, labels, values)
    return sums / counts[:, None]


def _half_curvature(t: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    """Second divided differences, extended linearly to the ends of runs of four rows or more."""
    run = owners(offsets)
    inner = (y.diff(dim=0) / t.diff()[:, None]).diff(dim=0) / (t[2:] - t[:-2])[:, None]
    result = torch.zeros_like(y)
    result[1:-1] = inner.masked_fill((run[2:] != run[:-2])[:, None], 0)
    long = offsets.diff() >= 4
    for end, inward in ((offsets[:-1][long], 1), (offsets[1:][long] - 1, -1)):
        result[end] = 2 * result[end + inward] - result[end + 2 * inward]
    return result


def condense(t: Tensor, y: Tensor, offsets: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """Times, values, sample counts and offsets of the bins.

    A bin's mean is the curve at its mean time plus half the curvature times the variance of its
    times. That term is taken off, which leaves an error of fourth order in the width.
    """
    counts = labels.bincount().to(t)
    begins = torch.zeros_like(counts, dtype=torch.bool).index_fill_(0, labels[offsets[:-1]], True)
    origin = t[offsets_of(labels.diff(prepend=labels[:1] - 1) != 0)[:-1]]
    elapsed = t - origin[labels]
    mean, square = bin_means(torch.stack([elapsed, elapsed**2], 1), labels, counts).T
    times, values, offsets = origin + mean, bin_means(y, labels, counts), offsets_of(begins)
    values -= (square - mean**2)[:, None] * _half_curvature(times, values, offsets)
    return times, values, counts, offsets
