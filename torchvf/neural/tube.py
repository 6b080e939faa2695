"""What a field teaches: its velocities on the data, and in a tube around them."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.fields.base import Field
from torchvf.numerics.coordinates import leading_axes

# Radii are shares of the data's spread.
TUBE_SHARE = 0.33  # of the points lie off the data
RADIUS = 0.1  # several times the error of a usable rollout
WEIGHT = 0.05  # off the data the field needs the right sign, not the right digits
SLIDE = 0.05  # over the data's rate: moves along the flow, which make repeated draws differ
SURFACE_RADIUS = 0.3  # wider, as it is shared between many directions
SURFACE_WEIGHT = 0.12  # lighter, the contraction is not learnt; heavier, it costs accuracy
CONTRACTION = 0.6  # times the data's rate: strong enough to stand out of a network's own error
THIN_VARIANCE = 1e-4  # share of the variance in directions that a network will not move in
FEET = 256  # points of a surface that the tube stands on; each costs a tangent space


class Lessons(NamedTuple):
    """States ``(N, D)``, inputs, the field's velocities there, and the weight of each miss."""

    x: Tensor
    u: Tensor | None
    v: Tensor
    weight: Tensor  # (N, D): ``((f(x) - v) * weight) ** 2`` averages to a squared relative error

    def rows(self, index: Tensor | slice) -> "Lessons":
        u = None if self.u is None else self.u[index]
        return Lessons(self.x[index], u, self.v[index], self.weight[index])

    def to(self, device: torch.device, dtype: torch.dtype | None) -> "Lessons":
        x, u, v, weight = (part if part is None else part.to(device, dtype) for part in self)
        return Lessons(x, u, v, weight)  # type: ignore[arg-type]

    def loss(self, velocities: Tensor) -> Tensor:
        return ((velocities - self.v) * self.weight).square().mean()


@torch.no_grad()
def draw_lessons(field: Field, count: int, generator: torch.Generator) -> Lessons:
    """The field at ``count`` points on and around the data, in random order."""
    unit = field.scales.extent
    x, u = _on_data(field, count, generator)
    off = (torch.rand(count, 1, generator=generator) < TUBE_SHARE).to(x)
    spread = ((x - field.scales.centre) / unit).std(0).clamp(max=1).norm()
    x = x + off * _offsets(count, field.dim, generator).to(x) * (RADIUS * spread * unit)
    return _weighted(field, Lessons(x, u, field(x, u=u), 1 - off * (1 - WEIGHT)), unit)


@torch.no_grad()
def draw_surface_lessons(
    field: Field, count: int, generator: torch.Generator, unit: Tensor
) -> Lessons:
    """As `draw_lessons`, for data on a thin surface, with each column measured in ``unit``.

    Across the surface no data support the field, and its pull may be too gentle for a network to
    learn. So the tube has the velocities of the surface beneath it, plus a plain contraction.
    """
    x, u = _on_data(field, count, generator)
    lessons = Lessons(x, u, field(x, u=u), torch.ones_like(x[:, :1]))
    feet = torch.arange(count)
    off = int(TUBE_SHARE * count)
    feet[:off] %= FEET
    x, u, v, weight = lessons.rows(feet)

    variances, axes = (part.to(x) for part in leading_axes(x[-1024:] / unit, THIN_VARIANCE))
    offsets = _offsets(off, len(variances), generator).to(x) @ axes.T
    tangents = torch.linalg.qr(field.tangent(x[:FEET]) / unit[:, None]).Q[feet[:off]]
    offsets -= (tangents @ (tangents.mT @ offsets[..., None]))[..., 0]
    offsets *= SURFACE_RADIUS * variances.sum().sqrt() * unit
    x[:off] += offsets
    v[:off] -= CONTRACTION * field.scales.rate * offsets
    weight[:off] = SURFACE_WEIGHT
    order = torch.randperm(count, generator=generator)
    return _weighted(field, Lessons(x, u, v, weight).rows(order), unit)


def is_surface(field: Field) -> bool:
    """Whether most directions lead off the data."""
    return field.dim > 2 * field.scales.dimension + 1


def draw_time(field: Field, generator: torch.Generator) -> Tensor:
    """One time within the span of the field's data."""
    first, last = field.scales.span
    return first.lerp(last, float(torch.rand((), generator=generator)))


def _on_data(field: Field, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor | None]:
    x, u = field.sample(count, generator)
    times = torch.randn(count, 1, generator=generator).to(x) * (SLIDE / field.scales.rate)
    return x + times * field(x, u=u), u


def _offsets(count: int, dim: int, generator: torch.Generator) -> Tensor:
    """In all directions, with an RMS length of one and many short ones."""
    normal = torch.randn(count, dim + 1, generator=generator)
    return normal[:, 1:] * normal[:, :1] / dim**0.5


def _weighted(field: Field, lessons: Lessons, unit: Tensor) -> Lessons:
    """With misses measured against the typical speed."""
    rest = 1e-3 * field.scales.rate * (field.scales.extent / unit).mean()
    speed = (lessons.v / unit).square().mean().sqrt().clamp(min=rest)
    return lessons._replace(weight=lessons.weight / (speed * unit))
