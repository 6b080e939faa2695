"""A law as it is being fitted: each column's terms, with their constants and coefficients."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from math import inf, isfinite

import torch
from torch import Tensor

from torchvf.estimators.smooth.law.equation import Integrals, Piece, penalty, stepped
from torchvf.estimators.smooth.law.forms import Form, parsed, shown_name
from torchvf.estimators.smooth.scores import EXACT
from torchvf.inference.integral import Basis
from torchvf.inference.preparation import Prepared
from torchvf.inference.statespace import SLACK, Linearised, StateSpace, gauss_newton
from torchvf.model.chart import Chart
from torchvf.model.formula import quoted, renamed
from torchvf.model.nodes import Nodes
from torchvf.model.symbolic import Symbolic
from torchvf.numerics.regression import Moments

RESOLUTION = 3e-4  # of the spread: a smaller misfit may be the quadrature's, and earns no term
LOOSENING, MAX_SLACK = 4.0, 100.0  # the factor between slacks, and where paths are just the data
BLOCK = 16  # nodes over which misses are added up: about a turn of the motion
STEPS = 8  # of Gauss-Newton at most
SETTLED = 3.0  # in twice the log likelihood: after a step that gains less, the next gains nothing


@dataclass(frozen=True)
class Law:
    """Its unknowns are, column by column, the coefficients and then the constants' slopes."""

    equations: Sequence[Sequence[Piece]]
    chart: Chart  # to the user's own values
    variables: Sequence[str]  # the user's names for the states and inputs

    @property
    def pieces(self) -> list[Piece]:
        return [piece for equation in self.equations for piece in equation]

    @property
    def forms(self) -> list[set[Form]]:
        return [{piece.form for piece in equation} for equation in self.equations]

    @property
    def has_constants(self) -> bool:
        return any(piece.constants for piece in self.pieces)

    def entries(self) -> Iterator[tuple[int, int, int | None]]:
        """For each unknown: its column, its piece, and which of that one's constants it is."""
        for k, equation in enumerate(self.equations):
            yield from ((k, i, None) for i in range(len(equation)))
            yield from ((k, i, c) for i, p in enumerate(equation) for c in range(len(p.constants)))

    @cached_property
    def now(self) -> Tensor:
        """The unknowns' present values. A slope's is zero."""
        entries = self.entries()
        values = [self.equations[k][i].coefficient * (c is None) for k, i, c in entries]
        return self.chart.centre.new_tensor(values)

    @cached_property
    def part(self) -> Symbolic:
        return self._symbolic()[0]

    def with_spare(self, forms: Sequence[Form]) -> "Law":
        """With those of these plain forms that each equation lacks, at a coefficient of zero."""
        pairs = zip(self.equations, self.forms, strict=True)
        wider = [[*e, *(Piece(f, (), 0.0) for f in forms if f not in own)] for e, own in pairs]
        return replace(self, equations=wider)

    def with_covariance(self, covariance: Tensor) -> Symbolic:
        """The term, with the posterior that this ``covariance`` of the unknowns implies."""
        term, rows = self._symbolic()
        places, scales = [], []
        for k, i, c in self.entries():
            piece = self.equations[k][i]
            places.append((1, rows[k, i], k) if c is None else (0, rows[k, i], c))
            scales.append(1.0 if c is None else piece.constants[c] / piece.coefficient)
        order, scale = (
            sorted(range(len(places)), key=places.__getitem__),
            self.now.new_tensor(scales),
        )
        return term.with_covariance((covariance * scale * scale[:, None])[order][:, order])

    def effects(self, linear: Linearised) -> Tensor:
        """``(W, L - 1, K, P)``, for `Linearised.regression`."""
        integrals, response = Integrals(linear, self.chart), linear.flow.response
        return torch.cat(
            [
                response[..., k, None] * integrals.of(equation, k)[:, :, None]
                for k, equation in enumerate(self.equations)
            ],
            -1,
        )

    def at(self, solution: Tensor) -> "Law":
        """The law at, or on the way to, these unknowns. Terms that come to zero are left out."""
        sizes = [sum(1 + len(piece.constants) for piece in e) for e in self.equations]
        pairs = zip(self.equations, solution.split(sizes), strict=True)
        moved = (stepped(equation, own.tolist()) for equation, own in pairs)
        return replace(self, equations=[[p for p in pieces if p.coefficient] for pieces in moved])

    def _symbolic(self) -> tuple[Symbolic, dict[tuple[int, int], int]]:
        """The term, and the row in it of each column's each piece."""
        names = {f"x{i}": quoted(name) for i, name in enumerate(self.variables)}
        texts: dict[str, int] = {}
        constants: dict[str, float] = {}
        rows, coefficients = {}, self.now.new_zeros(len(self.pieces) + 1, len(self.equations))
        places = [(k, i) for k, i, constant in self.entries() if constant is None]
        for k, i in sorted(places, key=lambda p: self.equations[p[0]][p[1]].form.order):
            (form, values, coefficient), own = self.equations[k][i], {}
            for name, value in zip(form.names, values, strict=True):
                fresh = _fresh(shown_name(name), {*constants, *self.variables})
                own[name], constants[fresh] = quoted(fresh), value
            rows[k, i] = texts.setdefault(renamed(form.text, names | own), len(texts))
            coefficients[rows[k, i], k] = coefficient
        formulas = [parsed(text) for text in texts or ["1"]]
        coefficients = coefficients[: len(formulas)]
        return Symbolic.of(formulas, self.variables, constants, self.chart, coefficients), rows


@dataclass(frozen=True)
class Shooting:
    """Fits laws as if the data had further noise of `RESOLUTION`, a share ``floor`` of all."""

    model: StateSpace
    floor: float
    redundancy: float = 1.0  # observations that say as much as one independent one

    @classmethod
    def of(cls, prepared: Prepared, drift: Basis) -> "Shooting":
        resolution = RESOLUTION * min(float(prepared.nodes.t.max() * prepared.chart.rate), 1)
        noise = (prepared.noise**2 + resolution**2).sqrt()
        return cls(
            StateSpace(prepared.chart, drift, noise), float((resolution / noise).square().mean())
        )

    def discounted(self, moments: Moments) -> Moments:
        """The sums with the floor's noise, and with as many observations as are independent."""
        products = moments.products + self.floor * moments.count
        return replace(moments, products=products, count=moments.count / self.redundancy)

    def along(self, law: Law, nodes: Nodes) -> Linearised:
        model = replace(self.model, drift=law.part)
        return Linearised(model, model.on_paths(nodes))

    def step(self, law: Law, linear: Linearised) -> tuple[Law, float, float]:
        """The law after a Gauss-Newton step; its cost before; and what the step should gain."""
        moments = self.discounted(linear.regression(law.effects(linear), law.now))
        solution = moments.ridge()
        before, after = (
            float(moments.count * moments.residual(unknowns).log())
            for unknowns in (law.now[:, None], solution)
        )
        if not isfinite(before + after):
            return law, inf, 0.0
        return law.at(solution[:, 0]), before + penalty(law.pieces), before - after

    def fitted(self, law: Law, start: Linearised) -> tuple[Law, Linearised, float]:
        """The best law that steps from the paths of ``start`` reach, its paths, and its cost.

        The slack begins at that of ``start``, and is drawn tight.
        """
        best = law, start, inf

        def update(linear: Linearised) -> Linearised | None:
            nonlocal law, best
            (moved, cost, gain), slack = self.step(law, linear), float(linear.model.slack)
            if slack == SLACK and cost < best[2]:
                best = law, linear, cost - gain * (gain < SETTLED)
            if cost == inf or (slack == SLACK and gain < SETTLED):
                return None
            law = moved
            return linear.with_drift(law.part, slack=max(slack / LOOSENING**2, SLACK))

        gauss_newton(Linearised(replace(start.model, drift=law.part), start.nodes), update, STEPS)
        return best


def loosened(linear: Linearised) -> Linearised:
    """With as much slack as its drift needs to keep up with the data."""
    while linear.model.slack < MAX_SLACK and not linear.misfit().mean() < EXACT:
        linear = linear.with_noise(replace(linear.model, slack=LOOSENING * linear.model.slack))
    return linear


def redundancy(linear: Linearised, floor: float) -> float:
    """By how much the misses add up faster than independent ones, if that is beyond doubt.

    Filtered noise does that, and so does whatever no field of these columns can explain.
    """
    misses = linear.innovations()[:, 1:].nan_to_num(0, 0, 0)
    length = max(min(BLOCK, misses.shape[1]), 1)
    sums = misses.unfold(1, length, length).sum(-1)
    squares = misses.square().unfold(1, length, length).sum()
    extra = floor * float(linear.counts.sum())
    ratio = (float(sums.square().sum()) + extra) / (float(squares) + extra + 1e-300)
    doubt = (2 / max(int(sums.count_nonzero()), 1)) ** 0.5
    return ratio if ratio > 1 + 3 * doubt else 1.0


def _fresh(name: str, taken: set[str]) -> str:
    options = (name if number == 1 else f"{name}{number}" for number in count(1))
    return next(option for option in options if option not in taken)
