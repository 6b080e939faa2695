"""What a column's readings show of its sensor: holds, copies, and noise that spans decades."""

import torch
from torch import Tensor

from torchvf.numerics.glitches import wiggles

MIN_UPDATES = 8  # fewer cannot show a habit
HELD_SHARE = 0.2  # of the readings that are repeated: stops and saturation repeat only a few
JUMP = 3.0  # in steps of rounding: a value that is merely rounded moves on by one or two
TWIN = 0.3  # of a column's noise: a second sensor would differ from it by more than all of it
FOURTH_DIFFERENCE = 5.64  # its median size in unit white noise
EXACT = 1e-6  # of the spread: the rounding of a copy in single precision
RIM = 0.005  # share of the values at each end that may be glitches
DECADES = 30.0  # noise that grows less across a column is served as well on a straight axis
KNEES = (-12, 1, 27)  # tried, in decades of the largest value
WRAP, MIN_WRAPS = 0.75, 3  # a jump across this much of the range, so often: a glitch makes two
PERIODS = (2 * torch.pi, 360.0, 1.0, 24.0, torch.pi, 180.0)
TIE = 3.0  # in log likelihood: a lower knee that is this near the best gives a plainer logarithm
MIN_COUNTS = 10.0  # at a knee: the logarithm of fewer is biased


def repeats(y: Tensor, owner: Tensor) -> Tensor:
    """``(N, D)``: which cells equal the one before them in their trajectory."""
    same = (y[1:] == y[:-1]) & (owner.diff() == 0)[:, None]
    return torch.cat([same.new_zeros(1, y.shape[1]), same])


def held_columns(y: Tensor, owner: Tensor) -> Tensor:
    """The columns that follow a curve in occasional updates, and repeat the last in between."""
    again = repeats(y, owner)
    fresh = ~again & y.isfinite()
    kept = fresh & again.roll(-1, 0)
    suspects = (kept.sum(0) >= (HELD_SHARE * fresh.sum(0)).clamp(min=MIN_UPDATES)).nonzero()[:, 0]
    found = [c for c in suspects.tolist() if _is_held(y[:, c], fresh[:, c], kept[:, c], owner)]
    return suspects.new_tensor(found)


def _is_held(column: Tensor, fresh: Tensor, kept: Tensor, owner: Tensor) -> bool:
    updates = column[fresh]
    jumps = updates.diff()[owner[fresh].diff() == 0].abs()
    if len(jumps) < MIN_UPDATES or jumps.median() <= JUMP * jumps.min():
        return False
    is_floor = column[kept].unique(return_counts=True)[1].max() > HELD_SHARE * kept.sum()
    return bool(not is_floor and jumps.square().mean() < updates.var())


def stale_cells(y: Tensor, owner: Tensor) -> Tensor:
    """``(N, C)``: the cells of held columns that are no updates.

    A trajectory's first reading is one of them if it is held for less time than is usual.
    """
    stale = repeats(y, owner)
    begins = owner.diff(prepend=owner[:1] - 1) != 0
    for column in stale.T:
        rows = (~column).nonzero()[:, 0]
        lengths = rows.diff(append=rows.new_tensor([len(y)]))
        is_followed = ~begins[(rows + lengths) % len(y)]
        column[rows[begins[rows] & is_followed & (lengths < lengths.median())]] = True
    return stale


def twins(y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each column ``(D,)``: the first that it repeats, noise and all, or else itself.

    Also the gain and the offset from that one to it.
    """
    source, y = torch.arange(y.shape[1], device=y.device), y[y.isfinite().all(1)]
    if len(y) < MIN_UPDATES:
        return source, torch.ones_like(source).to(y), torch.zeros_like(source).to(y)
    mean, spread = y.mean(0), y.std(0)
    scores = ((y - mean) / spread).nan_to_num()
    alike = scores.T @ scores / (len(y) - 1)
    noise = scores.diff(n=4, dim=0).abs().median(0).values / FOURTH_DIFFERENCE
    is_same = 2 - 2 * alike.abs() < (TWIN * noise).clamp(min=EXACT) ** 2
    source = (is_same | (source[:, None] == source)).int().argmax(0)
    source = source.where(source[source] == source, torch.arange(len(source), device=y.device))
    gain = (alike.gather(0, source[None])[0].sign() * spread / spread[source]).nan_to_num(1)
    return source, gain, mean - gain * mean[source]


def wrapped_columns(y: Tensor, owner: Tensor) -> dict[int, float]:
    """The columns that jump from one end of their range to the other, each with a likely period."""
    low, high = y.nan_to_num(torch.inf).amin(0), y.nan_to_num(-torch.inf).amax(0)
    places = (y - low) / (high - low)
    jumps = places.diff(dim=0)[owner.diff() == 0].abs()
    wraps, halves = (jumps > WRAP).sum(0), ((jumps - 0.5).abs() < WRAP - 0.5).sum(0)
    is_filled = ((places - 0.5).abs() < 0.25).double().mean(0) > HELD_SHARE / 4
    found = {}
    for column in (
        ((wraps >= MIN_WRAPS) & (wraps > 4 * halves) & is_filled).nonzero()[:, 0].tolist()
    ):
        size = float(high[column] - low[column])
        found[column] = next((p for p in PERIODS if 0.85 < size / p < 1.15), size)
    return found


def is_one_sided(y: Tensor) -> Tensor:
    """``(D,)``: whether one sign is rare or small, as a column with a knee needs."""
    y = y.nan_to_num()
    low, high = (-y).clamp(min=0).mean(0), y.clamp(min=0).mean(0)
    return 2 * torch.minimum(low, high) < torch.maximum(low, high) / DECADES**0.5


def knee_of(column: Tensor, t: Tensor, owner: Tensor) -> float | None:
    """Where noise stops shrinking with the value, if it grows by `DECADES` from there; or None.

    The knee is the one under which ``asinh(column / knee)`` has the likeliest even noise. Values
    without noise have one only if they rise from next to nothing, since small ones matter then.
    """
    values = column[column.isfinite() & (column != 0)]
    distinct = values.unique()
    if len(distinct) < 4 * MIN_UPDATES:
        return None
    least, most = values.abs().quantile(values.new_tensor([RIM, 1 - RIM]))
    quantum = distinct.diff().min() * (len(distinct) < 0.9 * len(values))
    crossing = torch.minimum(-distinct[1], distinct[-2])  # how far both signs reach, but for one
    floor = torch.stack([crossing, MIN_COUNTS * quantum, least / 1e3]).max()
    if most < DECADES * least.maximum(floor):
        return None
    knees = most * torch.logspace(*KNEES).to(column)
    knees = knees[knees >= floor]
    bends = wiggles((column[:, None] / knees).asinh(), t, owner)
    real = bends[:, -1].abs() > 0
    costs = bends[real].abs().mean(0).log() + column[2:-2, None][real].hypot(knees).log().mean(0)
    best = ((costs - costs.min()) * real.sum() < TIE).int().argmax()
    is_noisy = (bends[real, best].sign().diff() != 0).double().mean() > 0.5
    rise = (column / column[torch.searchsorted(owner, owner)]).nan_to_num(0, 0, 0).max()
    is_wide = most.hypot(knees[best]) > DECADES * least.hypot(knees[best])
    return float(knees[best]) if is_wide and (is_noisy or rise > DECADES**2) else None
