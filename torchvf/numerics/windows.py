"""Cutting flat trajectories into runs without gaps, and runs into padded windows."""

import torch
from torch import Tensor

HELD_OUT = 0.2  # share of the data that is held out by default
MIN_UNITS = 10  # with fewer trajectories, stretches of time are held out instead
MAX_PADDING = 2.0  # windows shrink until they hold at most this many slots per sample


def owners(offsets: Tensor) -> Tensor:
    """The run that each row belongs to: ``(n + 1,) -> (N,)``."""
    return torch.repeat_interleave(offsets.diff())


def parts_of(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For items cut into ``counts`` parts: each part's item, and its rank within that item."""
    item = torch.repeat_interleave(counts)
    return item, torch.arange(len(item), device=item.device) - (counts.cumsum(0) - counts)[item]


def subdivided(counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's step cut into ``counts`` parts: the rows around each part's start, and its share.

    >>> subdivided(torch.tensor([2, 1]))[:2]
    (tensor([0, 0, 1]), tensor([0, 1, 1]))
    """
    before, rank = parts_of(counts)
    return before, before + (rank > 0), rank.double() / counts[before]


def offsets_of(begins: Tensor) -> Tensor:
    """The offsets of the runs whose first rows are marked: ``(N,) bool -> (n + 1,)``."""
    return torch.cat([begins, begins.new_ones(1)]).nonzero()[:, 0]


def steps(t: Tensor, offsets: Tensor) -> Tensor:
    """The time steps inside runs."""
    return t.diff()[owners(offsets).diff() == 0]


def cut_at_gaps(t: Tensor, owner: Tensor, gap: float) -> Tensor:
    """The offsets of the stretches that have one owner and no step longer than ``gap``."""
    breaks = (owner.diff() != 0) | (t.diff() > gap)
    return offsets_of(torch.cat([breaks.new_ones(1), breaks]))


def cut_evenly(offsets: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """First and last rows of near-equal pieces of at most ``length`` rows.

    Neighbouring pieces share a row, so that no step is lost. Runs of one row give no piece.
    """
    intervals = (offsets.diff() - 1).clamp(min=0)
    counts = -(-intervals // (length - 1))
    run, rank = parts_of(counts)
    first, last = (offsets[run] + (rank + i) * intervals[run] // counts[run] for i in (0, 1))
    return first, last


def window_rows(offsets: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Row numbers ``(W, L)`` of windows that cover every run, and which of them are not padding.

    Padding repeats a window's last row, so its time steps are zero.
    """
    first, last = cut_evenly(offsets, length)
    sizes = last - first + 1
    longest = int(sizes.max())
    if longest * len(sizes) > MAX_PADDING * int(sizes.sum()) and longest > 8:
        return window_rows(offsets, longest * 2 // 3)
    rows = first[:, None] + torch.arange(longest, device=first.device)
    return rows.minimum(last[:, None]), rows <= last[:, None]


def distinct_windows(t: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """One window for each pattern of relative times and weights, and each window's pattern.

    On a regular grid this leaves one or two, which makes per-window factorisations free.
    """
    elapsed = t - t[:, :1]
    mix = torch.arange(2, 2 + 2 * t.shape[1], dtype=t.dtype, device=t.device).sqrt().sin()
    key = (torch.cat([elapsed / elapsed.max(), weight], 1) * 2**24).round() @ mix
    unique, pattern = key.round(decimals=3).unique(return_inverse=True)
    order = torch.arange(len(t), device=t.device)
    first = order.new_full((len(unique),), len(t)).scatter_reduce(0, pattern, order, "amin")
    return first, pattern


def is_held_out(units: Tensor, share: float = HELD_OUT, fold: int = 0) -> Tensor:
    """An evenly spread ``share`` of numbered units. Each ``fold`` takes the next such share.

    >>> is_held_out(torch.arange(10)).nonzero()[:, 0]
    tensor([2, 7])
    """
    before = (units.double() - fold) * share + 0.5 + 1e-9
    return (before + share).floor() > before.floor()


def thin(count: int, most: int) -> Tensor:
    """At most ``most`` evenly spread indices below ``count``."""
    most = min(count, most)
    return torch.arange(most) * count // max(most, 1)
