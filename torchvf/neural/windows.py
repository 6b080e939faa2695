"""Batches of windows from ragged and uneven trajectories; each row has its own times."""

from collections.abc import Callable, Iterator
from math import ceil
from typing import Any

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.fields.base import Field
from torchvf.fields.forecasting.background import Background
from torchvf.fields.forecasting.denoising import acting
from torchvf.fields.forecasting.sensors import as_fitted, restored
from torchvf.fields.forecasting.timeline import denoised
from torchvf.neural.batches import Batch
from torchvf.numerics.windows import cut_at_gaps, cut_evenly, owners, thin

# Times below are in units of one over the data's rate; a period is about six.
SPACING = 0.25  # between the samples of a window: closer ones cost solver steps and add little
MAX_GAP = 4.0  # no window crosses a longer step, which would set the solver's pace for its batch
MIN_SAMPLES = 4  # that a typical trajectory keeps when dense samples are skipped
INPUT_TOLERANCE = 0.01  # of an input's scale: what skipping samples may lose of it
MAX_STEPS = 256  # in one window
HELD_OUT_WINDOWS = 128
DENOISING_WORK = 1e7  # rows times (components + 8)²: a few seconds
BLOCK = 128  # rows denoised together, where not all can be


class Windows:
    """The windows of ``data`` that last up to ``horizon``, with starts denoised by ``field``."""

    def __init__(self, data: Trajectories, field: Field, horizon: float) -> None:
        data = acting(field, data.without_glitches().conform(field.layout))
        self.data, self.field = data, field
        rate, step = float(field.scales.rate), float(field.scales.step)
        offsets = cut_at_gaps(data.t, owners(data.offsets), max(MAX_GAP / rate, 2 * step))
        run = owners(offsets)
        self.first, self.last = offsets[run], offsets[run + 1] - 1  # of each row's run
        typical = int((self.last - self.first).median())
        self.stride = max(min(round(SPACING / rate / step), typical // MIN_SAMPLES), 1)
        while self.stride > 1 and self._input_loss(field) > INPUT_TOLERANCE:
            self.stride //= 2
        self.steps = min(ceil(horizon / (self.stride * step)), MAX_STEPS)
        self.horizon = horizon
        self.states = _denoised_states(data, field)
        rows = torch.arange(len(run), device=run.device)
        usable = self.states.isfinite().all(1) & data.y.isfinite().any(1)
        self.starts = rows[usable & (rows + self.stride <= self.last)]

    def _input_loss(self, field: Field) -> float:
        """The RMS error of reading the inputs between the kept samples, not at all of them."""
        if (u := self.data.u) is None:
            return 0.0
        rows = (torch.arange(len(u), device=u.device) + self.stride <= self.last).nonzero()[:, 0]
        half = self.stride // 2
        ramps = ~field.timing.held.to(u.device) if field.timing else 1
        line = u[rows] + (u[rows + self.stride] - u[rows]) * (half / self.stride) * ramps
        return float(((u[rows + half] - line) / field.scales.input_scale).square().mean().sqrt())

    def batch(self, starts: Tensor) -> Batch:
        """The windows that begin at these rows."""
        data, counts = self.data, torch.arange(self.steps + 1, device=starts.device)
        rows = starts[:, None] + self.stride * counts
        inside = rows <= self.last[starts, None]
        elapsed = data.t[rows * inside] - data.t[starts, None]
        inside[:, 1:] &= elapsed[:, :-1] < self.horizon
        inside = inside[:, : int(inside.sum(1).max())]
        rows = (rows[:, : inside.shape[1]] * inside).cummax(1).values
        y = data.y[rows].masked_fill(~inside[..., None], torch.nan)
        return Batch(self.states[starts], data.t[rows], y, None if data.u is None else data.u[rows])

    def draw(self, count: int, generator: torch.Generator) -> Batch:
        picks = torch.randint(len(self.starts), (count,), generator=generator)
        return self.batch(self.starts[picks])

    def evenly(self) -> Batch:
        """The same spread of windows at each call, as long as their runs allow."""
        room, whole = self.last[self.starts] - self.starts, (self.last - self.first)[self.starts]
        long = self.starts[room >= (whole * 3 // 4).clamp(max=self.steps * self.stride)]
        long = long if len(long) else self.starts
        return self.batch(long[thin(len(long), HELD_OUT_WINDOWS)])

    @property
    def independent(self) -> int:
        """About how many of the `evenly` spread windows do not overlap."""
        lengths = (self.last - self.first)[self.first[self.starts].unique()]
        return min(
            int((lengths // (self.steps * self.stride)).clamp(min=1).sum()), HELD_OUT_WINDOWS
        )


@torch.no_grad()
def _denoised_states(data: Trajectories, field: Field) -> Tensor:
    """``(N, D)``. Of large data only evenly spread blocks get states, and the rest NaN."""
    straight, data = as_fitted(field, data, partial=False)
    background = Background.of(straight)
    share = DENOISING_WORK / (background.basis.shape[1] + 8) ** 2 / len(data.t)
    if share >= 1:
        return restored(field, denoised(background, data))
    first, last = cut_evenly(data.offsets, BLOCK)
    chosen = thin(len(first), ceil(share * len(first)))
    blocks = data.pieces(first[chosen], last[chosen])
    shifts = (first[chosen] - blocks.offsets[:-1])[owners(blocks.offsets)]
    rows = shifts + torch.arange(len(shifts), device=shifts.device)
    states = restored(field, denoised(background, blocks))
    return torch.full_like(data.y, torch.nan).index_copy_(0, rows, states)


class Loader:
    """``count`` batches an epoch. Lightning takes any sized iterable, and adds no sampler to it."""

    def __init__(self, windows: Any, batches: Callable[[], Iterator[Batch]], count: int) -> None:
        self.windows, self.batches, self.count = windows, batches, count

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def __len__(self) -> int:
        return self.count
