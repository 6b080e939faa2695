"""Batches of windows: ours, and those that a user's own `DataLoader` gives."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.fields.base import Field

MAX_SAMPLES = 500_000  # read from a loader to fit a field on, as it may never end
OVERLAP = 0.25  # a window with more of its steps in earlier ones would leak into held-out data


class Batch(NamedTuple):
    """Windows of ``L`` samples. A short one repeats its last time, with NaN in ``y``."""

    start: Tensor  # (B, D) the denoised state at the first time
    t: Tensor  # (B, L) float64
    y: Tensor  # (B, L, D) observations; NaN marks a missing one
    u: Tensor | None  # (B, L, U)

    def head(self, length: int) -> "Batch":
        u = None if self.u is None else self.u[:, :length]
        return Batch(self.start, self.t[:, :length], self.y[:, :length], u)

    def rows(self, index: Tensor | slice) -> "Batch":
        return Batch._make(part if part is None else part[index] for part in self)

    def padded(self, length: int) -> "Batch":
        slots, last = torch.arange(length, device=self.t.device), self.t.shape[1] - 1
        t, y, u = (part if part is None else part[:, slots.clamp(max=last)] for part in self[1:])
        return Batch(self.start, t, y.masked_fill(slots[:, None] > last, torch.nan), u)  # type: ignore[arg-type, union-attr]


def joined(batches: Sequence[Batch]) -> Batch:
    length = max(batch.t.shape[1] for batch in batches)
    columns = zip(*(batch.padded(length) for batch in batches), strict=True)
    return Batch._make(None if parts[0] is None else torch.cat(parts) for parts in columns)


def as_batch(given: Any, field: Field | None = None) -> Batch:
    """From ``(y, t)``, ``(y, t, u)`` or a dict of these names, checked against ``field``.

    ``y`` is ``(B, L, D)``, or only the starts ``(B, D)``; ``t`` is ``(B, L)`` or ``(L,)``; ``u`` is
    ``(B, L, U)`` or ``(B, U)``. Rollouts begin at the first sample, or at a dict's ``start``.
    """
    if isinstance(given, Batch):
        return given
    if isinstance(given, list | tuple) and len(given) in (2, 3):
        given = dict(zip("ytu", given, strict=False))
    if not (isinstance(given, Mapping) and all(isinstance(given.get(k), Tensor) for k in "yt")):
        raise TypeError(
            "expected a batch of tensors (y, t) or (y, t, u), or a dict with those keys, got "
            f"{type(given).__name__}; let the Dataset give each window's states and times"
        )
    y, t, u = given["y"], given["t"].double(), given.get("u")
    shapes = f"y {tuple(y.shape)} and t {tuple(t.shape)}"
    y = y if y.is_floating_point() else y.double()
    if y.ndim == 2 and t.ndim and field and y.shape[1] == field.dim:
        y = torch.constant_pad_nd(y[:, None], (0, 0, 0, t.shape[-1] - 1), torch.nan)
    y = y[..., None] if y.ndim == 2 else y.flatten(2) if y.ndim > 3 else y
    if y.ndim != 3 or t.shape not in (y.shape[:2], y.shape[1:2]) or y.shape[1] < 2:
        raise ValueError(
            f"expected windows y (B, L, D) of L >= 2 samples and then times t (B, L), got {shapes}"
        )
    t = t.expand(y.shape[:2])
    u = None if u is None else (u if u.ndim == 3 else u.reshape(len(y), 1, -1)).to(y)
    batch = Batch(given.get("start", y[:, 0]), t, y, u if u is None else u.expand(*t.shape, -1))
    return batch if field is None else _suiting(batch, field)


def _suiting(batch: Batch, field: Field) -> Batch:
    if field.layout.hidden and batch.y.shape[2] == len(field.layout.observed):
        batch = _with_hidden(batch, field)
    given = batch.y.shape[2], 0 if batch.u is None else batch.u.shape[2]
    if given != (wanted := (field.dim, len(field.layout.input_names))):
        raise ValueError(f"expected {wanted} columns and inputs, but the batch has {given}")
    if batch.u is None or not (timing := field.timing):
        return batch
    return batch._replace(u=timing.acting(batch.t, batch.u, batch.t))


def _with_hidden(batch: Batch, field: Field) -> Batch:
    """From measured columns. Unless whole starts are given, the teacher infers them."""
    teacher, start = getattr(field, "base", field), batch.start
    data = Trajectories(batch.y, batch.t, batch.u)
    if start.shape[1] < field.dim:
        start = torch.as_tensor(teacher.denoise(data, full=True))[:, 0]
    u = (
        batch.u
        if batch.u is None or not field.timing
        else field.timing.acting(batch.t, batch.u, batch.t)
    )
    y = field.sensors.unread(batch.y, u) if field.sensors else batch.y
    return batch._replace(
        start=start, y=torch.constant_pad_nd(y, (0, field.layout.hidden), torch.nan)
    )


def read(loader: Iterable[Any], field: Field | None, samples: int) -> Iterator[Batch]:
    """A loader's first batches, up to about this many samples."""
    for given in loader:
        yield (batch := as_batch(given, field))
        if (samples := samples - batch.t.numel()) <= 0:
            return


def trajectories_of(loader: Iterable[Any]) -> Trajectories:
    """The windows of a loader, less those that repeat others."""
    seen: set[tuple[bytes, bytes]] = set()
    kept: list[Batch] = []
    for batch in read(loader, None, MAX_SAMPLES):
        for row, window in enumerate(batch.y.double().numpy(force=True)):
            steps = set(pairwise(sample.tobytes() for sample in window))
            if len(steps & seen) <= OVERLAP * len(steps):
                seen |= steps
                kept.append(batch.rows(slice(row, row + 1)))
    if not kept:
        raise ValueError("the training loader gave no batch")
    u = None if kept[0].u is None else [window.u[0] for window in kept]  # type: ignore[index]
    return Trajectories([window.y[0] for window in kept], [window.t[0] for window in kept], u)
