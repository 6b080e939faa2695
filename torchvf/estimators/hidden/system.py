"""The drift of measured and hidden variables, as it is being fitted.

Any invertible mix of the hidden variables would explain the data as well. So each is *defined* by
one equation, whose linear part in the state is fixed: the first as rates of measured columns, and
each further one by the equation of an earlier one. As many equations as columns stay free.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import comb, log

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvf.estimators.smooth.dictionary import Product
from torchvf.inference.collocation import Collocation, Steps
from torchvf.inference.integral import Basis
from torchvf.inference.parameters import Parameters
from torchvf.inference.statespace import Flow
from torchvf.model.ridges import Ridges
from torchvf.model.terms import Trend
from torchvf.numerics.quadrature import simpson

# Prior spreads, with time in units of the linear start's own: wide, since terms also pay a toll.
LINEAR, NONLINEAR, WEIGHT = 10.0, 3.0, 20.0


@dataclass(frozen=True)
class System:
    """Monomials and ridges. The arguments are the state, its angles' cosines, and the inputs."""

    terms: list[Product]  # the constant, each argument, and then products
    table: Tensor  # (T + R, K) coefficients of the terms and ridges, over `rate`
    free: Tensor  # (T + R, K) which of them are fitted
    weights: Tensor  # (1 + F + U, R) of the ridges
    tuned: Tensor  # (1 + F + U, R) which of them are fitted
    hinges: Tensor  # (R,)
    direct: Tensor  # (U, M) what the inputs add to the readings at once
    passed: Tensor  # (U, M) which of that is fitted
    rate: float
    defining: tuple[int, ...]  # for each hidden variable that moves, the equation that defines it
    constants: int = 0  # hidden variables at the end of the state that stay put within a run

    @classmethod
    def linear(cls, table: Tensor, rate: float, defining: Sequence[int], inputs: int) -> "System":
        """From the coefficients ``(1 + F + U, K)`` of the constant and the arguments."""
        free = torch.ones_like(table, dtype=torch.bool)
        free[: len(table) - inputs, list(defining)] = False
        terms, none = [(), *((i,) for i in range(1, len(table)))], table[:, :0]
        direct = table.new_zeros(inputs, table.shape[1] - len(defining))
        ridges = none, none.bool(), free[0, :0]
        return cls(terms, table, free, *ridges, direct, direct.bool(), rate, tuple(defining))

    @property
    def inputs(self) -> int:
        return len(self.direct)

    @property
    def width(self) -> int:
        return self.table.shape[1]

    @property
    def measured(self) -> int:
        return self.direct.shape[1]

    @property
    def arguments(self) -> int:
        return len(self.weights) - 1

    @property
    def open_rows(self) -> list[int]:
        """The equations that define no hidden variable."""
        return [k for k in range(self.width - self.constants) if k not in self.defining]

    @property
    def rate_rows(self) -> Tensor:
        """``(K,)``: which equations are of measured columns, and define a hidden variable."""
        return self.free.new_tensor(
            [k in self.defining and k < self.measured for k in range(self.width)]
        )

    @property
    def rates(self) -> dict[int, int]:
        """For each measured column whose rate is a hidden variable, that variable."""
        pairs = enumerate(self.defining, self.measured)
        return {
            k: i for i, k in pairs if k < self.measured and self.table[:, k].count_nonzero() == 1
        }

    @cached_property
    def trend(self) -> Trend:
        degree, none = max(map(len, self.terms)), self.table[0, :0]
        factors = [[*term, *[0] * (degree - len(term))] for term in self.terms]
        return Trend(
            factors=torch.tensor(factors, device=none.device).T,
            sources=none.long(),
            knots=none,
            slopes=none,
            coefficients=self.rate * self.table[: len(self.terms)],
        )

    @cached_property
    def ridges(self) -> Ridges:
        coefficients = self.rate * self.table[len(self.terms) :]
        return Ridges(weights=self.weights, hinges=self.hinges, coefficients=coefficients)

    def drift(self, arguments: Tensor) -> Tensor:
        velocity = self.trend.forward(arguments)
        return velocity + self.ridges.forward(arguments) if len(self.hinges) else velocity

    def flat(self, *blocks: Tensor | float) -> Tensor:
        """``(P,)``: the fitted entries of blocks that broadcast like table, weights and direct."""
        pairs = zip(blocks, (self.free, self.tuned, self.passed), strict=True)
        return torch.cat(
            [(self.table.new_zeros(mask.shape) + block)[mask] for block, mask in pairs]
        )

    def blocks(self, values: Tensor) -> list[Tensor]:
        """The inverse of `flat`, with zeros where nothing is fitted."""
        masks = self.free, self.tuned, self.passed
        parts = values.split([int(mask.sum()) for mask in masks])
        return [
            part.new_zeros(mask.shape).masked_scatter(mask, part)
            for part, mask in zip(parts, masks, strict=True)
        ]

    @property
    def values(self) -> Tensor:
        return self.flat(self.table, self.weights, self.direct)

    def with_values(self, values: Tensor) -> "System":
        table, weights, direct = self.blocks(values)
        table, weights = table.where(self.free, self.table), weights.where(self.tuned, self.weights)
        return replace(
            self, table=table, weights=weights, direct=direct.where(self.passed, self.direct)
        )

    @property
    def degrees(self) -> Tensor:
        """``(T + R, 1)``; a ridge counts as a square."""
        return self.table.new_tensor([*map(len, self.terms), *[2] * len(self.hinges)])[:, None]

    @property
    def parameters(self) -> "SystemParameters":
        def drift(values: Tensor) -> Basis:
            return self.with_values(values).drift

        spread = self.flat(torch.where(self.degrees > 1, NONLINEAR, LINEAR), WEIGHT, LINEAR)
        return SystemParameters(drift, self.values, 0 * spread, spread, self)

    @property
    def rivals(self) -> Tensor:
        """``(P,)``: the logarithm of the number of terms that are as simple as each fitted one."""
        counts = [
            log(comb(self.arguments + d, d)) * (d > 1) for d in self.degrees[:, 0].int().tolist()
        ]
        return self.flat(self.table.new_tensor(counts)[:, None], 0, 0)

    def offering(self, entries: Sequence[tuple[Product, int]]) -> "System":
        """The same drift, with these terms free in these equations."""
        new = sorted({term for term, _ in entries} - set(self.terms), key=lambda t: (len(t), t))
        terms, at = self.terms + new, len(self.terms)
        table, free = (_inserted(part, at, len(new)) for part in (self.table, self.free))
        place = {term: i for i, term in enumerate(terms)}
        free[[place[term] for term, _ in entries], [row for _, row in entries]] = True
        return replace(self, terms=terms, table=table, free=free)

    def with_ridges(self, weights: Tensor, hinges: Tensor, tuned: bool) -> "System":
        """The same drift, with further ridges that are free in all equations but those of rates."""
        free = self.free.new_ones(len(hinges), self.width)
        free[:, list(self.rates)] = free[:, self.width - self.constants :] = False
        return replace(
            self,
            table=pad(self.table, (0, 0, 0, len(hinges))),
            free=torch.cat([self.free, free]),
            weights=torch.cat([self.weights, weights], 1),
            tuned=pad(self.tuned, (0, len(hinges)), value=tuned),
            hinges=torch.cat([self.hinges, hinges]),
        )

    def keeping(self, kept: Tensor) -> "System":
        """With the fitted entries that are not ``kept`` ``(P,)`` at zero, and no idle terms."""
        system, (free, tuned, passed) = self.with_values(self.values * kept), self.blocks(kept)
        rows = free.any(1) | (self.degrees[:, 0] < 2)
        ridges = rows[len(self.terms) :]
        return replace(
            system,
            passed=passed,
            terms=[term for term, used in zip(self.terms, rows, strict=False) if used],
            table=system.table[rows],
            free=free[rows],
            weights=system.weights[:, ridges],
            tuned=tuned[:, ridges],
            hinges=self.hinges[ridges],
        )

    def widened(self) -> "System":
        """With one more hidden variable, which nothing reads or moves yet."""
        atom = self.width + 1
        terms = [tuple(a + (a >= atom) for a in term) for term in self.terms]
        table, free = (pad(_inserted(part, atom), (0, 1)) for part in (self.table, self.free))
        return replace(
            self,
            terms=[*terms[:atom], (atom,), *terms[atom:]],
            table=table,
            free=free,
            weights=_inserted(self.weights, atom),
            tuned=_inserted(self.tuned, atom),
        )

    def with_state(self, row: int, decay: float) -> "System":
        """With a hidden variable that decays, and that the open equation ``row`` defines."""
        system, last = self.widened(), self.width
        system.table[1 + last, row], system.table[1 + last, last] = 0.3, -decay
        system.free[: 1 + system.arguments, last] = True
        system.free[: 1 + system.arguments - self.inputs, row] = False
        system.free[len(system.terms) :, last] = system.tuned[1 + last] = True
        return replace(system, defining=(*self.defining, row))

    def rescaled(self, sizes: Tensor) -> "System":
        """The same drift, for the state divided by ``sizes`` ``(K,)``."""
        atoms = pad(sizes, (1, self.arguments - self.width), value=1.0)
        weights = self.weights * atoms[:, None]
        sharper = weights[1:].norm(dim=0) / self.weights[1:].norm(dim=0)
        factors = torch.cat([atoms[self.trend.factors].prod(0), sharper.where(self.hinges, 1)])
        return replace(self, table=self.table * factors[:, None] / sizes, weights=weights)


@dataclass(frozen=True)
class SystemParameters(Parameters):
    """Each parameter adds one function of the arguments, along one direction of the state."""

    layout: System

    @cached_property
    def system(self) -> System:
        return self.layout.with_values(self.values)

    def applied(self, model: Collocation) -> Collocation:
        return replace(model, drift=self.system.drift, feedthrough=self.system.direct)

    def effects(self, steps: Steps, flow: Flow) -> Tensor:
        system, response = self.system, flow.response
        (term, row), ridge = system.free.nonzero().T, system.tuned.nonzero()[:, 1]

        def functions(arguments: Tensor) -> Tensor:
            parts = [system.trend.basis(arguments), system.ridges.basis(arguments)]
            if len(ridge):
                turned = replace(
                    system, weights=system.weights[:, used], hinges=system.hinges[used]
                )
                parts.append(turned.ridges.slopes(arguments)[:, system.tuned[:, used]])
            return torch.cat(parts, 1)

        used = system.tuned.any(0)
        first, middle, last = steps.read(functions)
        which = torch.cat([term, len(system.table) + torch.arange(len(ridge), device=term.device)])
        axes = torch.eye(system.width).to(first)[row]
        directions = system.rate * torch.cat([axes, system.table[len(system.terms) + ridge]]).T
        bent = ((first - last) * steps.lengths / 12)[..., None, which]
        effects = (response @ directions).mul_(
            simpson(steps.lengths, first, middle, last)[..., None, which]
        )
        effects.addcmul_(response @ flow.generator @ directions, bent)
        if not system.passed.any():
            return effects
        # To the filter, an input in a reading is a shift of the state that each step puts anew.
        source, column = system.passed.nonzero().T
        u, axes = flow.nodes.u[..., None, source], torch.eye(system.width).to(first)[:, column]
        return torch.cat([effects, axes * u[:, 1:] - flow.transition[..., column] * u[:, :-1]], -1)


def _inserted(rows: Tensor, at: int, count: int = 1) -> Tensor:
    return torch.cat([rows[:at], rows.new_zeros(count, rows.shape[1]), rows[at:]])
