"""The data's subspace, and the surface in it along which they determine the field's slopes."""

from collections.abc import Sequence
from copy import copy
from functools import cache, partial
from numbers import Integral
from typing import Any, Self

import torch
from scipy.optimize import nnls
from torch import Tensor

from torchvf.analysis.derivatives import COARSE_STEP, secant_step, secants
from torchvf.data.layout import listed
from torchvf.fields.base import Field
from torchvf.fields.queries import as_inputs
from torchvf.fields.rollout import TOLERANCE
from torchvf.numerics.coordinates import principal_axes
from torchvf.numerics.dimension import intrinsic_dimension
from torchvf.numerics.neighbors import kmeans, nearest

STATES = 4096  # sampled from the data: twice as many as a field keeps
LANDMARKS = 256  # cluster centres: they average the noise away, and weigh transients fairly
PATCH = 24  # landmarks that show the local shape; more where the surface has many dimensions
DRAWS = 64  # from the posterior: a standard error is then itself known to 9%
SURE = 2.0  # standard errors by which a value must differ from zero
# Shares of the data's spread, or of their typical speed:
RESOLUTION = 0.06  # smoothing leaves states about this far from the true ones at worst
NEAR = 0.15  # the envelope reaches further than this only where the data are sparse
REACH = 0.6  # a wider hole in the data may hide anything


class Support:
    """A field without its pull, under constant inputs, in the coordinates that its data span.

    *Places* ``(..., r)`` are float64 states on their principal axes, with unit variance along the
    first ``dimension`` of them. ``u`` is ``(U,)``, or has one row for each place.
    """

    def __init__(self, field: Field, u: Any = None, dimension: int | None = None) -> None:
        self.field, self.states = field, states_on_data(field)
        self.u = constant_inputs(field, self.states, u)
        self.posterior = cache(partial(_posterior, field))  # drawn once, for all copies
        self.rate, self.centre = float(field.scales.rate), self.states.double().mean(0)
        self.encoder, self.decoder, found = _coordinates(field, self.states - self.centre)
        self.rank, self.periods = len(self.decoder), periods_of(field) @ self.encoder
        self.places = self.encode(self.states)
        self.spread = float(self._lift(self.places).std(0, correction=0).norm())
        self.step = secant_step(field, self.u)
        self.is_stepwise = self.step == COARSE_STEP
        self.landmarks = kmeans(self.places, min(LANDMARKS, len(self.places)), 0)[0]
        self.dimension = found if dimension is None else dimension
        if not (isinstance(self.dimension, Integral) and 1 <= self.dimension <= self.rank):
            raise ValueError(
                f"dimension must be a whole number from 1 to {self.rank}, the number of "
                f"directions that the data span; got {dimension!r}"
            )

    def under(self, u: Tensor | None) -> Self:
        """The same under other inputs."""
        other = copy(self)
        other.u = u
        return other

    def rows(self, rows: Any) -> Self:
        """The same for some of the rows that have inputs of their own."""
        return self if self.u is None or self.u.ndim == 1 else self.under(self.u[rows])

    def draws(self) -> list[Self]:
        """The same for each draw of the field."""
        others = [copy(self) for _ in self.posterior()]
        for other, field in zip(others, self.posterior(), strict=True):
            other.field = field
        return others

    def encode(self, x: Tensor) -> Tensor:
        return (x - self.centre) @ self.encoder

    def decode(self, z: Tensor) -> Tensor:
        return z @ self.decoder + self.centre

    def state(self, z: Tensor) -> Tensor:
        """`decode` for the user: in the field's dtype, with angles within half a turn of centre."""
        return centred(self.field, self.decode(z)).to(self.states)

    def velocity(self, z: Tensor) -> Tensor:
        """``(..., r)``; a piecewise constant field is averaged over the pieces around ``z``."""
        axes = self.step * torch.eye(self.rank).to(z)
        around = torch.cat([axes, -axes]) if self.is_stepwise else 0 * axes[:1]
        x = self.decode(z + around.view(-1, *[1] * (z.ndim - 1), self.rank))
        return self.field(x, u=self.u, pull=False).mean(0) @ self.encoder

    def error(self, z: Tensor) -> Tensor:
        """The standard error ``(...,)`` of the velocity, as a length."""
        errors = self.field.std(self.decode(z), u=self.u)
        return (errors.square() @ self.encoder.square().sum(1)).sqrt()

    def slopes(self, z: Tensor, directions: Tensor | None = None, step: Any = None) -> Tensor:
        """The Jacobian at ``z`` ``(B, r)``, times ``directions`` ``(B, r, k)`` if given."""
        directions = torch.eye(self.rank).to(z)[None] if directions is None else directions
        return secants(self.velocity, z, directions, self.step if step is None else step)

    def rollout(self, x: Tensor, times: Any, pull: bool = True, rough: bool = False) -> Tensor:
        """`Field.rollout`, which need not locate every jump of a piecewise constant field."""
        tolerance = 100 * TOLERANCE if rough or self.is_stepwise else TOLERANCE
        u = self.u if self.u is None or self.u.ndim == 1 else self.u[:, None]
        return self.field.rollout(x, times, u=u, pull=pull, tolerance=tolerance)

    def offsets(self, z: Tensor, origin: Tensor) -> Tensor:
        """``z − origin``, the short way round for angles."""
        return wrapped(z - origin, self.periods) if self.periods.any() else z - origin

    def distances(self, z: Tensor, origin: Tensor) -> Tensor:
        """The lengths of `offsets`, as shares of the data's spread."""
        return self.offsets(z, origin).norm(dim=-1) / self.spread

    def nearby(self, z: Tensor, count: int, places: Tensor | None = None) -> Tensor:
        """Offsets ``(B, count, r)`` from ``z`` to the nearest ``places``, or else landmarks."""
        places = self.landmarks if places is None else places
        return self.offsets(places[nearest(self._lift(z), self._lift(places), count)], z[:, None])

    def covers(self, z: Tensor) -> Tensor:
        """Which places are in the envelope."""
        return self.field.in_envelope(self.decode(z), u=self.u)

    def vouches_for(self, z: Tensor) -> bool:
        """Whether ``z`` is at the data, or amid them with the field known there."""
        offsets = self.offsets(self.places, z) / self.spread
        if (gaps := offsets.norm(dim=1)).min() < NEAR:
            return True
        fine, wide = (self.slopes(z[None], step=step) for step in (None, COARSE_STEP))
        if not self.covers(z) and (wide - fine).norm() > wide.norm() / 4:
            return False  # a seam between local fits that reach into a hole from its sides
        # The pull spares a hole only where the posterior is sure of the field in it.
        is_known = bool(self.covers(z) or (not self.pull(self.decode(z)) and self.posterior()))
        foot, tangents = (part[0] for part in self.surface(z[None]))
        is_close = (gaps < REACH) & (self.distances(foot, z) < NEAR)
        around = (offsets[is_close | is_known] @ tangents).cpu() / REACH
        if len(around) <= self.dimension:
            return False
        # z is in their convex hull if weights that sum to one can cancel their offsets.
        system = torch.nn.functional.pad(around, (1, 0), value=1.0).T
        return bool(nnls(system.numpy(), torch.eye(len(system))[0].numpy())[1] < RESOLUTION)

    def pull(self, x: Tensor) -> Tensor:
        """The pull ``(...,)`` at states, as a share of the typical speed."""
        pull = (self.field(x, u=self.u) - self.field(x, u=self.u, pull=False)) @ self.encoder
        return pull.norm(dim=-1) / (self.rate * self.spread)

    def is_astray(self, x: Tensor) -> Tensor:
        """Which states ``(..., D)`` are far from the data, or are kept near them by the pull."""
        gaps = self.nearby(self.encode(x).view(-1, self.rank), 1).norm(dim=2)
        far = gaps.view(x.shape[:-1]) > REACH * self.spread
        share = self.pull(x)
        # A firm pull is the fence, which can stand inside a sparse rim of the envelope.
        return (share > NEAR) | (~self.field.in_envelope(x, u=self.u) & (far | (share > 1e-3)))

    def surface(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Places ``(B, r)`` on the data's surface near ``z``, and its tangents ``(B, r, d)``."""
        d = self.dimension
        if d == self.rank:
            return z, torch.eye(d).to(z).expand(len(z), d, d)
        heights, tangents = _quadrics(self.nearby(z, max(PATCH, (d + 1) * (d + 2))), d)
        return z + heights, tangents

    def _lift(self, z: Tensor) -> Tensor:
        """Places with each angle on a circle, so that a search finds the short way round."""
        if not (angles := self.periods > 0).any():
            return z
        radii = self.periods[angles] / (2 * torch.pi)
        turns = z[:, angles] / radii
        return torch.cat([z[:, ~angles], radii * turns.cos(), radii * turns.sin()], 1)


def states_on_data(field: Field) -> Tensor:
    """Distinct denoised states ``(S, D)`` that cover the data, the same in every call."""
    states, _ = _sample(field)
    keys = states.double() @ torch.linspace(1, 2, field.dim).to(states).double().sqrt()
    order = keys.argsort()
    distinct = order[keys[order].diff(prepend=keys.new_full((1,), -torch.inf)) > 0]
    return centred(field, states[distinct])


def inputs_on_data(field: Field) -> Tensor | None:
    """Inputs ``(S, U)`` that the data cover, if there are any."""
    return _sample(field)[1]


def constant_inputs(field: Field, states: Tensor, u: Any) -> Tensor | None:
    """``u`` as one value ``(U,)`` for each input, within the range that the data cover."""
    names = field.layout.input_names
    if (u := as_inputs(u, names)) is None:
        return None
    if u.numel() != len(names):
        raise ValueError(f"expected one constant for each of {list(names)}, got {tuple(u.shape)}")
    u = u.flatten().to(states)
    if not field.in_envelope(states, u=u).any():
        raise ValueError(f"u={u.tolist()} is outside the range of {list(names)} in the data")
    return u


def column_index(column: Any, names: Sequence[str], noun: str = "column") -> int:
    """The place of a column or input that is given by its name or index."""
    if column in names:
        return names.index(column)
    if isinstance(column, Integral) and -len(names) <= int(column) < len(names):
        return int(column) % len(names)
    raise ValueError(f"there is no {noun} {column!r}; the field has {listed(names)}")


def periods_of(field: Field) -> Tensor:
    """``(D,)``, with zero for a column that is no angle."""
    periods = [field.layout.periods.get(i, 0.0) for i in range(field.dim)]
    return field.scales.centre.double().new_tensor(periods)


def wrapped(offsets: Tensor, periods: Tensor) -> Tensor:
    """``offsets`` ``(..., D)`` within half a period of zero; a period of zero stands for none."""
    return offsets - periods * (offsets / periods.where(periods > 0, torch.inf)).round()


def centred(field: Field, x: Tensor) -> Tensor:
    """States with each angle within half a turn of the data's centre."""
    if not field.layout.periods:
        return x
    centre = field.scales.centre.to(x)
    return centre + wrapped(x - centre, periods_of(field).to(x))


def _posterior(field: Field) -> list[Field]:
    """Draws of the field; none if it has no posterior."""
    try:
        return field.draws(DRAWS)
    except ValueError:
        return []


def _sample(field: Field) -> tuple[Tensor, Tensor | None]:
    if not isinstance(field, Field):
        raise TypeError(
            f"expected a fitted field, got a {type(field).__name__}; for a NeuralODE, pass "
            "model.field"
        )
    count = min(STATES, 2 * field.report.samples or STATES)
    return field.sample(count, torch.Generator().manual_seed(0))


def _coordinates(field: Field, offsets: Tensor) -> tuple[Tensor, Tensor, int]:
    """The matrices ``(D, r)`` from the data's ``offsets`` to places and back, and the dimension."""
    scale, d = field.scales.scale.double(), field.scales.dimension
    d = d if d <= 5 else field.dim  # a field keeps too few states to count further
    if field.layout.periods:
        return (1 / scale).diag(), scale.diag(), min(d, field.dim)
    variances, axes = principal_axes(offsets / scale)
    widths = variances.sqrt().clamp(min=1e-12)
    # Smoothing leaves less than half of the noise.
    noises = ((field.scales.noise / scale).square() @ axes.square()).sqrt() / 2
    kept = widths > noises.maximum(widths[0] / 1000)
    kept[0] |= ~kept.any()
    widths, axes, noises = widths[kept], axes[:, kept], noises[kept]
    if d < len(widths):  # short delays flatten a surface so much that it seems to lack a direction
        stretch = 1 / widths.clamp(min=widths[d])
        places, noise = offsets / scale @ axes * stretch, float((noises * stretch).max())
        d += intrinsic_dimension(places, patch=40, share=0.06, noise=noise) > d
    widths = widths.clamp(min=widths[:d][-1])
    return axes / widths / scale[:, None], (axes * widths).T * scale, min(d, len(widths))


def _quadrics(patches: Tensor, d: int) -> tuple[Tensor, Tensor]:
    """The offset ``(B, r)`` and tangents ``(B, r, d)`` at zero of a quadratic through each."""
    distances = patches.norm(dim=2, keepdim=True)
    radius = distances.amax(1, keepdim=True).clamp(min=1e-12)
    weights = 1.001 - (distances / radius) ** 2  # tapered, so that the surface is continuous
    mean = (weights**2 * patches).sum(1, keepdim=True) / weights.square().sum(1, keepdim=True)
    plane = torch.linalg.svd(weights * (patches - mean), full_matrices=False).Vh[:, :d]
    local = patches @ plane.mT / radius
    i, j = torch.triu_indices(d, d)
    terms = weights * torch.cat([0 * distances + 1, local, local[..., i] * local[..., j]], 2)
    ridge = 1e-4 * torch.eye(terms.shape[2]).to(patches)  # for what a patch does not determine
    heights = weights * (patches - radius * local @ plane)
    fit = torch.linalg.solve(terms.mT @ terms + ridge, terms.mT @ heights)
    return fit[:, 0], torch.linalg.qr((plane + fit[:, 1 : d + 1] / radius).mT).Q
