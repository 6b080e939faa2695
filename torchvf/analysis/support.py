"""The data's subspace, and the surface in it along which they determine the field's slopes."""

from functools import cached_property
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from torchvf.analysis.derivatives import COARSE_STEP, secant_step, secants
from torchvf.fields.base import Field
from torchvf.fields.queries import as_inputs
from torchvf.fields.rollout import TOLERANCE
from torchvf.numerics.coordinates import principal_axes
from torchvf.numerics.neighbors import kmeans, nearest
from torchvf.numerics.windows import thin

DRAWS = 4096  # of states on the data
LANDMARKS = 256  # cluster centres: they average the noise away, and weigh transients fairly
PATCH = 24  # landmarks that show the local shape; more where the surface has many dimensions
MIN_SIGNAL = 0.5  # of the noise's deviation: smoothing leaves less than this of pure noise
MIN_WIDTH = 0.01  # of the widest direction: a thinner one is rounding or the smoother's bias
PATCHES = 32  # enough for a steady median
MAX_THICKNESS = 0.13  # of a patch's length: what a surface may leave of it beyond the noise
MAX_DIMENSION = 14  # a quadratic in more has too many terms for the landmarks
REACH = 0.5  # of the data's spread: how far from them an orbit may run
MIN_PULL = 1e-3  # of the typical speed: a weaker pull does not shape an orbit
FIRM_PULL = 0.2  # a stronger one is the fence, which can stand inside a sparse rim of the envelope
STEPWISE_TOLERANCE = 1e-3  # of a solver's step: a tighter one would locate every jump
RIDGE = 1e-4  # keeps the quadratic through a patch tame where the patch does not determine it


class Support:
    """A field without its pull, under constant inputs, in the coordinates that its data span.

    *Places* ``(..., r)`` are float64 states, scaled and on their principal axes.
    """

    def __init__(self, field: Field, u: Any = None, dimension: int | None = None) -> None:
        self.states = states_on_data(field)
        self.field, self.u = field, constant_inputs(field, self.states, u)
        self.rate, self.scale = float(field.scales.rate), field.scales.scale.double()
        self.centre = self.states.double().mean(0)
        self.periods = torch.zeros_like(self.scale)
        for column, period in field.layout.periods.items():
            self.periods[column] = period / self.scale[column]
        self.axes, self.noise = self._span()
        self.rank = self.axes.shape[1]
        self.places = self.encode(self.states)
        self.spread = float(self._lift(self.places).std(0, correction=0).norm())
        self.step = secant_step(field, self.u)
        self.is_stepwise = self.step == COARSE_STEP
        if dimension is not None:
            if not (isinstance(dimension, Integral) and 1 <= dimension <= self.rank):
                raise ValueError(
                    f"dimension must be a whole number from 1 to {self.rank}, the number of "
                    f"directions that the data span; got {dimension!r}"
                )
            self.dimension = dimension

    def encode(self, x: Tensor) -> Tensor:
        return ((x - self.centre) / self.scale) @ self.axes

    def decode(self, z: Tensor) -> Tensor:
        return z @ self.axes.T * self.scale + self.centre

    def velocity(self, z: Tensor) -> Tensor:
        """``(..., r)``; a piecewise constant field is averaged over the pieces around ``z``."""
        axes = self.step * torch.eye(self.rank).to(z)
        around = torch.cat([axes, -axes]) if self.is_stepwise else 0 * axes[:1]
        velocity = self.field(self.decode(z[..., None, :] + around), u=self.u, pull=False)
        return (velocity.mean(-2) / self.scale) @ self.axes

    def rollout(self, x: Tensor, times: Any, pull: bool = True) -> Tensor:
        """`Field.rollout`, with no more care at the jumps of a field than they deserve."""
        tolerance = STEPWISE_TOLERANCE if self.is_stepwise else TOLERANCE
        return self.field.rollout(x, times, u=self.u, pull=pull, tolerance=tolerance)

    def slopes(self, z: Tensor, directions: Tensor) -> Tensor:
        """The Jacobian at ``z`` ``(B, r)`` times ``directions`` ``(B, r, k)``."""
        return secants(self.velocity, z, directions, self.step)

    def offsets(self, z: Tensor, origin: Tensor) -> Tensor:
        """``z − origin``, the short way round for angles."""
        return wrapped(z - origin, self.periods) if self.periods.any() else z - origin

    def nearby(self, z: Tensor, count: int) -> Tensor:
        """Offsets ``(B, count, r)`` from ``z`` to the nearest landmarks."""
        rows = nearest(self._lift(z), self._lift(self.landmarks), count)
        return self.offsets(self.landmarks[rows], z[:, None])

    def is_astray(self, x: Tensor) -> Tensor:
        """Which states ``(..., D)`` are far from the data, or are kept near them by the pull."""
        gaps = self.nearby(self.encode(x).view(-1, self.rank), 1).norm(dim=2)
        far = gaps.view(x.shape[:-1]) > REACH * self.spread
        pull = (self.field(x, u=self.u) - self.field(x, u=self.u, pull=False)) / self.scale
        share = pull.norm(dim=-1) / (self.rate * self.spread)
        outside = ~self.field.in_envelope(x, u=self.u)
        return (share > FIRM_PULL) | (outside & (far | (share > MIN_PULL)))

    @cached_property
    def landmarks(self) -> Tensor:
        """``(L, r)``: places that cover the data evenly."""
        return kmeans(self.places, min(LANDMARKS, len(self.places)), 0)[0]

    @cached_property
    def dimension(self) -> int:
        """The fewest dimensions of a surface that holds the data, in most places."""
        # One decaying oscillation is a curve, except where it winds onto its point of rest.
        slowest = self.landmarks[self.velocity(self.landmarks).norm(dim=1).argmin()]
        places = torch.cat([slowest[None], self.landmarks[thin(len(self.landmarks), PATCHES)]])
        for d in range(1, min(self.rank, MAX_DIMENSION)):
            thickness = self._quadrics(places, d)[2]
            if thickness.median() < MAX_THICKNESS and (d > 1 or thickness[0] < MAX_THICKNESS):
                return d
        return min(self.rank, MAX_DIMENSION)

    def surface(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Places ``(B, r)`` on the data's surface near ``z``, and its tangents ``(B, r, d)``."""
        d = self.dimension
        if d == self.rank:
            return z, torch.eye(d).to(z).expand(len(z), d, d)
        return self._quadrics(z, d)[:2]

    def _quadrics(self, z: Tensor, d: int) -> tuple[Tensor, Tensor, Tensor]:
        """`surface` from a quadratic through each patch, and the patch's thickness about it."""
        patches = self.nearby(z, max(PATCH, (d + 1) * (d + 2)))
        distances = patches.norm(dim=2, keepdim=True)
        radius = distances.amax(1, keepdim=True).clamp(min=1e-12)
        weights = 1.001 - (distances / radius) ** 2  # tapered, so that the surface is continuous
        mean = (weights**2 * patches).sum(1, keepdim=True) / weights.square().sum(1, keepdim=True)
        _, lengths, axes = torch.linalg.svd(weights * (patches - mean), full_matrices=False)
        plane = axes[:, :d]
        local = patches @ plane.mT / radius
        i, j = torch.triu_indices(d, d)
        terms = weights * torch.cat([0 * distances + 1, local, local[..., i] * local[..., j]], 2)
        ridge = RIDGE * torch.eye(terms.shape[2]).to(z)
        heights = weights * (patches - radius * local @ plane)
        fit = torch.linalg.solve(terms.mT @ terms + ridge, terms.mT @ heights)
        tangents = torch.linalg.qr((plane + fit[:, 1 : d + 1] / radius).mT).Q
        rest = torch.linalg.matrix_norm(heights - terms @ fit, 2)
        signal = rest - MIN_SIGNAL * self.noise * weights.norm(dim=(1, 2))
        return z + fit[:, 0], tangents, signal / lengths[:, 0]

    def _lift(self, z: Tensor) -> Tensor:
        """Places with each angle on a circle, so that a search finds the short way round."""
        if not (angles := self.periods > 0).any():
            return z
        radii = self.periods[angles] / (2 * torch.pi)
        turns = z[:, angles] / radii
        return torch.cat([z[:, ~angles], radii * turns.cos(), radii * turns.sin()], 1)

    def _span(self) -> tuple[Tensor, float]:
        """Orthonormal axes ``(D, r)`` of the scaled data, and the noise along a typical one."""
        noise = self.field.scales.noise.double() / self.scale
        variances, axes = principal_axes((self.states - self.centre) / self.scale)
        noises = (noise.square() @ axes.square()).sqrt()
        kept = variances.sqrt() > (MIN_SIGNAL * noises).maximum(MIN_WIDTH * variances[0].sqrt())
        kept[0] |= ~kept.any()
        columns = self.periods.any() or int(kept.sum()) == len(noise)
        axes = torch.eye(len(noise)).to(noise) if columns else axes[:, kept]
        return axes, float(noises[kept].median())


def states_on_data(field: Field) -> Tensor:
    """Distinct denoised states ``(S, D)`` that cover the data, the same in every call."""
    if not isinstance(field, Field):
        raise TypeError(
            f"expected a fitted field, got a {type(field).__name__}; for a NeuralODE, pass "
            "model.field"
        )
    states, _ = field.sample(DRAWS, torch.Generator().manual_seed(0))
    keys = states.double() @ torch.linspace(1, 2, field.dim).to(states).double().sqrt()
    order = keys.argsort()
    return states[order[keys[order].diff(prepend=keys.new_full((1,), -torch.inf)) > 0]]


def constant_inputs(field: Field, states: Tensor, u: Any) -> Tensor | None:
    """``u`` as one value ``(U,)`` for each input, within the range that the data cover."""
    names = field.layout.input_names
    if (u := as_inputs(u, names)) is None:
        return None
    if u.numel() != len(names):
        raise ValueError(f"expected one constant for each of {list(names)}, got {tuple(u.shape)}")
    u = u.flatten().to(states)
    if not field.in_envelope(states[:: max(len(states) // 16, 1)], u=u).any():
        raise ValueError(f"u={u.tolist()} is outside the range of {list(names)} in the data")
    return u


def wrapped(offsets: Tensor, periods: Tensor) -> Tensor:
    """``offsets`` ``(..., D)`` within half a period of zero; a period of zero stands for none."""
    return offsets - periods * (offsets / periods.where(periods > 0, torch.inf)).round()
