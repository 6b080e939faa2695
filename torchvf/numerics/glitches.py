"""One-sample glitches: values that neither noise nor the motion around them can explain."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.numerics.neighbors import nearest

SIGMAS = 6.0  # Gaussian noise strays this far about twice in a billion samples
UNREST = 12.0  # a glitch also dwarfs what its neighbours do beyond noise, as a real spike does not
HARMLESS = 1e-3  # noise counts as at least this share of the spread, so clean data stay whole
DOUBT = 30.0  # a noise level read from this few samples may be half the true one
FEW = 0.03  # a share of samples that glitches do not reach, but ties among counts do
REACH = 4  # neighbours on each side through which a parabola predicts a sample
PEERS = 5  # visits to the same state that vote on whether a jump from it is real
SAMPLE_ROWS = 4096  # enough for a column's noise level, and to find those visits
CHUNK_VALUES = 1 << 19  # values screened at once: a few of these fit in the cache
BEND_TO_SIGMA = 1.4826 / 2.09  # from the median size of a twice-taken bend of white noise


class _Scales(NamedTuple):
    """Robust figures ``(D,)`` for each column."""

    noise: Tensor
    spread: Tensor
    quantum: Tensor  # one count, or one step of rounding; 0 for continuous values
    low: Tensor


def find_glitches(y: Tensor, t: Tensor, offsets: Tensor) -> Tensor:
    """Row and column ``(G, 2)`` of each glitch in flat trajectories ``y (N, D)``, ``t (N,)``."""
    owner = torch.repeat_interleave(offsets.diff())
    count = min(len(y), SAMPLE_ROWS, max(CHUNK_VALUES // y.shape[1], SAMPLE_ROWS // 16))
    sample = torch.arange(count, device=y.device) * len(y) // count
    scales = _scales(y, t, owner, sample)
    found = []
    for rows in torch.arange(len(y), device=y.device).split(max(64, CHUNK_VALUES // y.shape[1])):
        cells = _suspects(y, t, owner, rows, scales.noise)
        found.append(cells[_stand_out(y, t, owner, cells, scales)])
    cells = torch.cat(found)
    return cells[~_recur(y, owner, cells, sample, scales.spread)] if len(cells) else cells


def _around(owner: Tensor, rows: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor]:
    """The rows ``(R, S)`` at these shifts, and whether each is in the same trajectory."""
    wanted = rows[:, None] + shifts
    near = wanted.clamp(0, len(owner) - 1)
    return near, (near == wanted) & (owner[near] == owner[rows, None])


def wiggles(y: Tensor, t: Tensor, owner: Tensor) -> Tensor:
    """Like a fourth difference along axis 0, which loses two rows at each end."""
    for _ in range(2):
        share = ((t[1:-1] - t[:-2]) / (t[2:] - t[:-2])).where(owner[2:] == owner[:-2], torch.nan)
        y = y[1:-1] - torch.lerp(y[:-2], y[2:], share.to(y)[..., None])
        t, owner = t[1:-1], owner[1:-1]
    return y


def _scales(y: Tensor, t: Tensor, owner: Tensor, sample: Tensor) -> _Scales:
    values = y[sample]
    spread = (values - values.nanmedian(0).values).abs().nanmedian(0).values
    rows = sample[:: 1 + 3 * len(sample) // SAMPLE_ROWS]
    near = (rows + torch.arange(-2, 3, device=y.device)[:, None]).clamp(0, len(y) - 1)
    bends = wiggles(y[near], t[near], owner[near])[0].abs_()
    known = bends.isfinite().sum(0)
    noise = (BEND_TO_SIGMA * bends.nanmedian(0).values).where(known >= 2 * REACH, spread)
    noise = noise * (1 + DOUBT / known.clamp(min=1))
    steps = (values - values.roll(1, 0)).abs()
    discrete = (steps == 0).sum(0) > FEW * len(steps)
    quantum = (steps.where(steps > 0, torch.nan).nanquantile(FEW, dim=0) * discrete).nan_to_num()
    noise = noise.fmax(quantum).fmax(HARMLESS * spread)
    return _Scales(noise, spread.fmax(SIGMAS * noise), quantum, values.nanquantile(FEW, dim=0))


def _suspects(y: Tensor, t: Tensor, owner: Tensor, rows: Tensor, noise: Tensor) -> Tensor:
    """A cheap screen of consecutive rows for cells ``(C, 2)`` worth a closer look."""
    block = slice(max(0, int(rows[0]) - 2), int(rows[-1]) + 3)
    wiggle = wiggles(y[block], t[block], owner[block]).abs_()
    first = block.start + 2 - int(rows[0])
    size = y.new_full((len(rows), y.shape[1]), torch.nan)
    size[first : first + len(wiggle)] = wiggle
    blind = size.sum(1).isnan().nonzero()[:, 0]  # beside an end or a missing value
    near, inside = _around(owner, rows[blind], rows.new_tensor([-2, -1, 1, 2]))
    steps = (y[near] - y[rows[blind], None]).abs().where(inside[..., None], torch.nan)
    size[blind] = size[blind].where(~size[blind].isnan(), steps.nanmedian(1).values)
    return (size > SIGMAS * noise).nonzero() + rows.new_tensor([int(rows[0]), 0])


def _stand_out(y: Tensor, t: Tensor, owner: Tensor, cells: Tensor, scales: _Scales) -> Tensor:
    """Whether each cell lies far from a parabola that fits its neighbours well."""
    rows, columns = cells.T
    shifts = torch.arange(1, REACH + 1, device=y.device)
    shifts = torch.cat([-shifts, shifts])
    near, inside = _around(owner, rows, shifts)
    values = y[near, columns[:, None]].double().where(inside, torch.nan)
    times = (t[near] - t[rows, None]) * inside
    times = times / times.abs().amax(1, keepdim=True)
    value, level = y[rows, columns].double(), values.nanmedian(1, keepdim=True).values
    # A second glitch nearby would hide this one, so also try without the wildest neighbour.
    wildest = (values - level).abs().nan_to_num().argmax(1, keepdim=True)
    calmer = values.scatter(1, wildest, torch.nan)
    quantum = scales.quantum[columns]
    counts = (calmer.nan_to_num(-torch.inf).amax(1) - scales.low[columns]) / quantum
    sigma = scales.noise[columns].fmax(quantum * (counts + 1).sqrt())  # as Poisson counts scatter
    is_off = _off_parabola(times, values, value, sigma) | _off_parabola(times, calmer, value, sigma)
    return is_off & (inside[:, 0] | ~_dies_away(value, values[:, REACH:], sigma))


def _dies_away(value: Tensor, after: Tensor, sigma: Tensor) -> Tensor:
    """Whether the next samples carry on a fall from ``value``, as a fast first transient's do."""
    first, second, third = torch.cat([value[:, None], after[:, :3]], 1).diff().T
    is_tail = (first * second > 0) & (second.abs() > SIGMAS * sigma)
    return is_tail & (third / second < 0.5)


def _off_parabola(times: Tensor, values: Tensor, value: Tensor, sigma: Tensor) -> Tensor:
    seen = ~values.isnan()
    centre = values.nanmedian(1).values
    targets = (values - centre[:, None]).nan_to_num()[..., None]
    design = torch.stack([torch.ones_like(times), times, times**2], 2) * seen[..., None]
    inverse, _ = torch.linalg.inv_ex(design.mT @ design)
    coefficients = inverse @ (design.mT @ targets)
    freedom = seen.sum(1) - 3
    misfit = (targets - design @ coefficients).square().sum((1, 2)) / freedom
    unrest = (misfit - (1.5 * sigma) ** 2).clamp(min=0).sqrt()
    limit = (SIGMAS * sigma + UNREST * unrest) * (1 + inverse[:, 0, 0]).sqrt()
    return (freedom >= 1) & ((value - centre - coefficients[:, 0, 0]).abs() > limit)


def _recur(y: Tensor, owner: Tensor, cells: Tensor, sample: Tensor, spread: Tensor) -> Tensor:
    """Whether other visits to the state before each cell jump the same way: then it is real."""
    rows, columns = cells.T
    followed = (sample + 1 < len(y)) & (owner[(sample + 1) % len(y)] == owner[sample])
    sample = sample[followed & ~torch.isin(sample, rows)]
    if len(sample) <= PEERS:
        return torch.zeros_like(rows, dtype=torch.bool)
    before = (rows - 1).clamp(min=0)
    sound = (owner[before] == owner[rows]) & ~torch.isin(before, rows)
    centre = y[sample].nanmedian(0).values
    queries, points = (((y[at] - centre) / spread).nan_to_num().asinh() for at in (before, sample))
    peers = sample[nearest(queries, points, PEERS + 1)]
    jump, jumps = (
        y[at + 1, columns[:, None]] - y[at, columns[:, None]] for at in (before[:, None], peers)
    )
    votes = (jumps / jump > 0.25) & (peers != before[:, None])
    return sound & (votes.sum(1) > PEERS // 2)
