"""What a field teaches: its velocities on the data, and in a tube around them."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.fields.base import Field
from torchvf.numerics.coordinates import leading_axes

TUBE_SHARE = 0.25  # of the points lie off the data
RADIUS = 0.1  # of the data's spread: several times the error of a usable rollout
SLIDES = 0.05, 0.2  # over the data's rate: the least and most of moves along the flow
CONTRACTION = 0.6  # times the data's rate: strong enough to stand out of a network's own error
THIN_VARIANCE = 1e-4  # share of the variance in directions that a network will not move in
FEET = 256  # points of a surface that the tube stands on; each costs a tangent space


class Targets(NamedTuple):
    """States ``(N, D)``, inputs, the field's velocities there, and the weight of each miss."""

    x: Tensor
    u: Tensor | None
    v: Tensor
    weight: Tensor  # (N, D): ``((f(x) - v) * weight) ** 2`` averages to a squared relative error
    off: Tensor  # (N,) one in the tube, and zero on the data

    def rows(self, index: Tensor | slice) -> "Targets":
        return Targets._make(part if part is None else part[index] for part in self)

    def to(self, device: torch.device, dtype: torch.dtype | None) -> "Targets":
        return Targets._make(part if part is None else part.to(device, dtype) for part in self)

    def on_data(self, most: int | None = None) -> "Targets":
        return self.rows((self.off == 0).nonzero()[:most, 0])

    def errors(self, velocities: Tensor) -> Tensor:
        """``(2,)``: the RMS error over the typical speed, on the data and in the tube."""
        squares = ((velocities - self.v) * self.weight).square().mean(1)
        sets = torch.stack([1 - self.off, self.off]).to(squares)
        return (sets @ squares / sets.sum(1).clamp(min=1) + 1e-20).sqrt()


@torch.no_grad()
def draw_targets(
    field: Field, count: int, generator: torch.Generator, radius: float = RADIUS
) -> Targets:
    """The field at ``count`` points on and around the data, in random order."""
    unit = field.scales.extent
    x, u = _on_data(field, count, generator)
    off = (torch.rand(count, generator=generator) < TUBE_SHARE).to(x)
    spread = ((x - field.scales.centre) / unit).std(0).clamp(max=1).norm()
    offsets = _offsets(count, field.dim, generator).to(x) * (radius * spread * unit)
    x = x + off[:, None] * offsets * field.stretch(x)
    return _weighted(field, x, u, field(x, u=u), off, unit)


@torch.no_grad()
def draw_surface_targets(
    field: Field, count: int, generator: torch.Generator, unit: Tensor
) -> Targets:
    """As `draw_targets`, for data on a thin surface, with each column measured in ``unit``.

    Across the surface no data support the field, and its pull may be too gentle for a network to
    learn. So the tube has the velocities of the surface beneath it, plus a plain contraction. Half
    of it lies in the directions that the data span, and half in all directions.
    """
    x, u = _on_data(field, count, generator)
    size, feet = int(TUBE_SHARE * count), torch.arange(count)
    feet[:size] = feet[-FEET:][feet[:size] % FEET]
    variances, axes = (part.to(x) for part in leading_axes(x[-1024:] / unit, THIN_VARIANCE))
    offsets = _offsets(size, len(variances), generator).to(x) @ axes.T
    offsets += _offsets(size, field.dim, generator).to(x)
    tangents = torch.linalg.qr(field.tangent(x[-FEET:]) / unit[:, None]).Q[feet[:size] - count]
    offsets -= (tangents @ (tangents.mT @ offsets[..., None]))[..., 0]
    offsets *= 3 * RADIUS * variances.sum().sqrt() * unit  # wider, as many directions share it
    offsets *= field.stretch(x[feet[:size]])

    x, u = x[feet], None if u is None else u[feet]
    v = field(x[size:], u=None if u is None else u[size:])[feet - size]
    x[:size] += offsets
    v[:size] -= CONTRACTION * field.scales.rate * offsets
    targets = _weighted(field, x, u, v, (torch.arange(count) < size).to(x), unit)
    return targets.rows(torch.randperm(count, generator=generator))


def is_surface(field: Field) -> bool:
    """Whether most directions lead off the data."""
    return field.dim > 2 * field.scales.dimension + 1


def draw_time(field: Field, generator: torch.Generator) -> Tensor:
    """One time within the span of the field's data."""
    first, last = field.scales.span
    return first.lerp(last, float(torch.rand((), generator=generator)))


def _on_data(field: Field, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor | None]:
    """The field's own sample, moved along the flow so as to fill the gaps between its points."""
    x, u = field.sample(count, generator)
    scales, v = field.scales, field(x, u=u)
    speeds = (v / (scales.extent * field.stretch(x))).norm(dim=1, keepdim=True)
    haste = (speeds / speeds.mean()).nan_to_num().clamp(min=1)  # fast states move no farther
    slide = (scales.step * scales.rate / 2).clamp(*SLIDES) / (scales.rate * haste)
    times = (2 * torch.rand(count, 1, generator=generator).to(x) - 1) * slide
    return x + times * field(x + times / 2 * v, u=u), u


def _offsets(count: int, dim: int, generator: torch.Generator) -> Tensor:
    """In all directions, with an RMS length of one and many short ones."""
    normal = torch.randn(count, dim + 1, generator=generator)
    return normal[:, 1:] * normal[:, :1] / dim**0.5


def _weighted(
    field: Field, x: Tensor, u: Tensor | None, v: Tensor, off: Tensor, unit: Tensor
) -> Targets:
    """With misses measured against the typical speed on the data."""
    rest = 1e-3 * field.scales.rate * (field.scales.extent / unit).mean()
    unit = unit * field.stretch(x)
    speed = (v / unit)[off == 0].square().mean().sqrt().clamp(min=rest)
    return Targets(x, u, v, (1 / (speed * unit)).expand_as(v), off)
