"""Searching for one column's equation, in the likelihood of a linearised flow."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchvf.estimators.smooth.law.forms import Form
from torchvf.inference.statespace import Linearised
from torchvf.model.chart import Chart
from torchvf.model.symbolic import user_values
from torchvf.numerics.beam import Beam, Subset
from torchvf.numerics.quadrature import over_steps
from torchvf.numerics.regression import Moments
from torchvf.numerics.subsets import best_subset

MAX_DENSE_START = 40
MAX_PAIRED = 5  # linear terms of which every pair is a start for the beam
REFINED = 4  # equations of each length whose constants are moved off their grid
REFINEMENTS = 6
MAX_CHANGE = 0.5  # of a constant in one step, as a share of itself: it keeps its sign
NUDGE = 1e-6  # the same share, for derivatives


class Piece(NamedTuple):
    """One term of an equation."""

    form: Form
    constants: tuple[float, ...]
    coefficient: float = 1.0


class Effect(NamedTuple):
    """What one column's equation adds to its state in each step."""

    impulse: Tensor  # (W, L - 1)
    changes: Tensor  # (W, L - 1, P) per unit of each of its unknowns


class Integrals:
    """Forms integrated over each step of the paths, as velocities in working coordinates."""

    def __init__(
        self,
        linear: Linearised,
        chart: Chart,
        forms: Sequence[Form] = (),
        known: Sequence[Piece] = (),
    ) -> None:
        """The constants of ``known`` pieces take the place of the nearest on their forms' grids."""
        nodes, self.forms, self.is_warped = linear.flow.nodes, forms, chart.is_warped
        self.grids = {form: form.grid for form in forms}
        for form, constants, _ in known:
            grid = list(self.grids[form])
            grid[self._nearest(form, constants)] = constants
            self.grids[form] = tuple(grid)
        values = user_values(chart, nodes.quadrature(linear.model.chart))
        self.columns = {f"x{i}": column for i, column in enumerate(values.split(1, -1))}
        x = values[..., : len(chart.centre)]
        self.gains, self.steps = 1 / chart.unit(x).expand_as(x), nodes.steps

    @cached_property
    def starts(self) -> list[tuple[Form, tuple[float, ...]]]:
        """Each form with each row of its grid."""
        return [(form, row) for form, grid in self.grids.items() for row in grid]

    def subset(self, pieces: Sequence[Piece]) -> Subset:
        """The `starts` that are nearest to these pieces."""
        firsts = dict(
            zip(self.grids, accumulate(map(len, self.grids.values()), initial=0), strict=False)
        )
        return tuple(sorted(firsts[p.form] + self._nearest(p.form, p.constants) for p in pieces))

    def _nearest(self, form: Form, constants: tuple[float, ...]) -> int:
        return int(np.abs(np.array(self.grids[form]) / constants - 1).sum(1).argmin())

    def of_all(self, output: int) -> Tensor:
        """``(W, L - 1, T)`` for all `starts`, up to a factor."""
        if not self.is_warped:
            return self._integrals
        return over_steps(self.steps, self._values * self.gains[..., output, None])

    def of_plain(self, output: int) -> Tensor:
        """``(W, L - 1, T)`` for the monomials, which are the first of the `starts`."""
        return over_steps(self.steps, self._monomials * self.gains[..., output, None])

    @cached_property
    def _factors(self) -> dict[str, Tensor]:
        ones, forms = torch.ones_like(self.gains[..., :1]), {f.factor: f for f in self.forms}
        return {text: form.factors(self.columns) * ones for text, form in forms.items()}

    @cached_property
    def _monomials(self) -> Tensor:
        return torch.cat([self._factors[f.factor] for f in self.forms if f.shape == "1"], -1)

    @cached_property
    def _values(self) -> Tensor:
        shapes: dict[tuple[str, int], Tensor] = {}
        values = []
        for form, grid in self.grids.items():
            if (key := (form.shape, id(grid))) not in shapes:
                shapes[key] = form.shapes(self.columns, grid)
            values.append(self._factors[form.factor] * shapes[key])
        return torch.cat(values, -1).nan_to_num_(0, 0, 0)

    @cached_property
    def _integrals(self) -> Tensor:
        return over_steps(self.steps, self._values)

    def of(self, pieces: Sequence[Piece], output: int) -> Tensor:
        """``(W, L - 1, T + C)``: of these pieces, then their slopes in the log constants."""
        values, slopes = [self.gains[..., :0]], []
        for form, constants, _ in pieces:
            grid = constants * (1 + NUDGE * np.eye(len(constants) + 1)[:, 1:])
            own = form.shapes(self.columns, grid.tolist()) * form.factors(self.columns)
            own = own * self.gains[..., output, None]
            values.append(own[..., :1])
            slopes.append((own[..., 1:] - own[..., :1]) / NUDGE)
        return over_steps(self.steps, torch.cat(values + slopes, -1).nan_to_num(0, 0, 0))

    def effect(self, pieces: Sequence[Piece], output: int) -> Effect:
        changes = self.of(pieces, output)
        coefficients = changes.new_tensor([piece.coefficient for piece in pieces])
        return Effect(changes[..., : len(pieces)] @ coefficients, changes)


class Regression:
    """Least squares for one output's impulses, with the other equations' unknowns left free.

    The filter runs once, on a unit impulse in each step. Any term's effect is a sum of those.
    """

    def __init__(
        self,
        linear: Linearised,
        effects: Sequence[Effect],
        output: int,
        floor: float,
        redundancy: float,
    ) -> None:
        flow, self.output, self.count = linear.flow, output, float(linear.counts.sum())
        impulses = torch.stack([e.impulse * (k != output) for k, e in enumerate(effects)], -1)
        known = flow.response @ (impulses - flow.nodes.x.diff(dim=1))[..., None]
        others = [
            flow.response[..., k, None] * effect.changes[:, :, None]
            for k, effect in enumerate(effects)
            if k != output
        ]
        steps = impulses.shape[1]
        units = flow.response[..., output, None] * torch.eye(steps).to(known)[:, None]
        forcing = torch.cat([known, *others, units], -1)
        errors = linear.kalman.innovations(linear.observation[1], forcing).flatten(1, 2)
        given, units = errors[..., :-steps].flatten(0, 1), errors[..., -steps:]
        axes = torch.linalg.qr(given[:, 1:]).Q
        target = axes @ (axes.T @ given[:, :1]) - given[:, :1]
        self.energy = float(target.square().sum()) + floor * self.count
        self.count /= redundancy
        self.metric = units.mT @ units
        sides = torch.cat([target, axes], 1).unflatten(0, (len(units), -1))
        self.sides = (units.mT @ sides).flatten(0, 1)

    def moments(self, integrals: Tensor) -> Moments:
        flat = integrals.flatten(0, 1)
        cross, shared = (self.sides.T @ flat).tensor_split([1])
        gram = flat.T @ (self.metric @ integrals).flatten(0, 1) - shared.T @ shared
        return Moments(gram, cross.T, flat.new_tensor([[self.energy]]), flat.new_tensor(self.count))

    def beam(self, integrals: Tensor, forms: Sequence[Form]) -> Beam:
        flat, weighted = integrals.flatten(0, 1), (self.metric @ integrals).flatten(0, 1)
        cross, shared = (self.sides.T @ flat).tensor_split([1])
        squares = torch.einsum("nt,nt->t", flat, weighted) - shared.square().sum(0)
        beside = torch.einsum("nt,nt->t", flat[:, 1:], weighted[:, :-1])
        beside -= (shared[:, 1:] * shared[:, :-1]).sum(0)
        is_curve = np.repeat([len(f.names) == 1 for f in forms], [len(f.grid) for f in forms])
        beside[~is_curve[1:]] = torch.nan
        scales = squares.rsqrt().nan_to_num(0, 0, 0)
        place, known = np.full(len(scales), -1), [np.zeros((0, len(scales)))]

        def rows(chosen: np.ndarray) -> np.ndarray:
            if len(new := np.unique(chosen[place[chosen] < 0])):
                gram = flat[:, new].T @ weighted - shared[:, new].T @ shared
                place[new] = len(known[0]) + np.arange(len(new))
                gram = (gram * scales * scales[new, None]).nan_to_num(0, 0, 0)
                known[0] = np.concatenate([known[0], gram.numpy(force=True)])
            return known[0][place[chosen]]

        return Beam(
            rows,
            (beside * scales[1:] * scales[:-1]).numpy(force=True),
            (cross[0] * scales).nan_to_num(0, 0, 0).numpy(force=True),
            self.energy,
            self.count,
            sizes=np.array([len(form.grid) for form in forms]),
            penalties=np.array([form.penalty for form in forms]),
            plain=sum(form.shape == "1" for form in forms),
        )


def best_equation(
    regression: Regression,
    integrals: Integrals,
    earlier: Sequence[Piece],
    most: int,
    is_polynomial: bool,
) -> list[Piece]:
    """For the regression's output. If a polynomial is known to fit, others must be shorter."""
    plain = [form for form in integrals.forms if form.shape == "1"]
    polynomial, linear = _polynomial(regression, integrals, plain, most)
    rivals = [earlier, [Piece(plain[i], ()) for i in polynomial]]
    found = [refined(regression, integrals, pieces) for pieces in rivals if pieces]
    if most := len(polynomial) - 1 if is_polynomial and polynomial else most:
        beam = regression.beam(integrals.of_all(regression.output), integrals.forms)
        pairs = combinations(linear, 2) if len(linear) <= MAX_PAIRED else ()
        beam.search([polynomial, integrals.subset(earlier), *combinations(linear, 1), *pairs], most)
        subsets = [s for size in list(beam.found) for s in beam.best(size, REFINED)]
        subsets.sort(key=beam.cost)
        starts = [[Piece(*integrals.starts[i]) for i in subset] for subset in subsets]
        misfit = min(beam.cost(s) - penalty(p) for s, p in zip(subsets, starts, strict=True))
        for pieces in starts:
            least = min((cost for cost, _ in found), default=np.inf)
            if misfit + penalty(pieces) < least:
                found.append(refined(regression, integrals, pieces))
    return min(found, key=lambda each: each[0])[1]


def refined(
    regression: Regression, integrals: Integrals, pieces: Sequence[Piece]
) -> tuple[float, list[Piece]]:
    """The cost of these forms and their best constants and coefficients, by Gauss-Newton."""
    size, best, least = len(pieces), list(pieces), np.inf
    for _ in range(REFINEMENTS):
        moments = regression.moments(integrals.of(pieces, regression.output))
        own = moments.of_columns(list(range(size)))
        coefficients = own.ridge()
        cost = regression.count * float(own.residual(coefficients).log())
        if not cost < least:
            break
        pairs = zip(pieces, coefficients[:, 0].tolist(), strict=True)
        best, gain, least = [p._replace(coefficient=c) for p, c in pairs], least - cost, cost
        if len(moments.gram) == size or gain < 0.5 or not coefficients.all():
            break
        solution = moments.ridge()[:, 0].tolist()
        pieces = stepped(best, solution)
    return least + penalty(best), best


def stepped(pieces: Sequence[Piece], solution: Sequence[float]) -> list[Piece]:
    """The pieces at a ``solution`` for the columns of `Integrals.of`, or part of the way."""
    slopes = iter(solution[len(pieces) :])
    shares = [np.array([next(slopes) / p.coefficient for _ in p.constants]) for p in pieces]
    excess = max([1.0, *(abs(own).max(initial=0) / MAX_CHANGE for own in shares)])
    return [
        Piece(
            form,
            tuple((constants * np.exp(own / excess)).tolist()),
            new and old + (new - old) / excess,
        )
        for (form, constants, old), own, new in zip(pieces, shares, solution, strict=False)
    ]


def penalty(pieces: Sequence[Piece]) -> float:
    return sum(piece.form.penalty for piece in pieces)


def _polynomial(
    regression: Regression, integrals: Integrals, plain: Sequence[Form], most: int
) -> tuple[Subset, list[int]]:
    """The best one, from dense starts that find terms which help only together; and the lowest."""
    moments = regression.moments(integrals.of_plain(regression.output))
    levels = sorted({form.rivals for form in plain})[1:4] or [1]
    starts = [[i for i, form in enumerate(plain) if form.rivals <= level] for level in levels]
    small = [start for start in starts if len(start) <= MAX_DENSE_START]
    penalties = np.array([form.penalty for form in plain])
    return tuple(best_subset(moments, 0, penalties, small, most)[0]), starts[0]
