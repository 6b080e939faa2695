"""The form of one equation: a sum of products of arguments and of saturating units."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations
from itertools import product as choices
from math import prod
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

Product = tuple[int, ...]  # of atoms, sorted: arguments count from 0, and ``~h`` is unit ``h``
OUTER = -1


class Parameter(NamedTuple):
    """The factor on a product, in the equation itself or in the sum that a unit saturates."""

    unit: int  # or `OUTER`
    product: Product


@dataclass(frozen=True)
class Form:
    """``Σ coefficient * product``, where a unit is ``tanh(bias + Σ weight * argument)``."""

    parameters: tuple[Parameter, ...]  # sorted

    @classmethod
    def of(cls, parameters: Iterable[Parameter]) -> "Form":
        return cls(tuple(sorted(set(parameters))))

    def __len__(self) -> int:
        return len(self.parameters)

    @cached_property
    def terms(self) -> list[Product]:
        return [product for unit, product in self.parameters if unit == OUTER]

    @cached_property
    def units(self) -> dict[int, list[int]]:
        """The arguments of each unit."""
        units: dict[int, list[int]] = {}
        for unit, product in self.parameters[len(self.terms) :]:
            units.setdefault(unit, []).extend(product)
        return units

    @cached_property
    def arguments(self) -> list[int]:
        return sorted({atom for _, product in self.parameters for atom in product if atom >= 0})

    def closed(self) -> "Form":
        """With the lower terms that moving the arguments' origins splits off its own."""
        parts = (
            Parameter(unit, part)
            for unit, product in self.parameters
            for size in range(len(product) + 1)
            for part in combinations(product, size)
            if sum(atom < 0 for atom in part) == sum(atom < 0 for atom in product)
        )
        return Form.of(parts)

    def whole(self) -> "Form":
        """Without the units that read nothing or that nothing reads."""
        read = {~atom for term in self.terms for atom in term if atom < 0}
        live = {unit for unit, arguments in self.units.items() if arguments and unit in read}
        kept = Form.of(
            Parameter(unit, product)
            for unit, product in self.parameters
            if unit in live or (unit == OUTER and all(a >= 0 or ~a in live for a in product))
        )
        return kept if kept == self else kept.whole()


Values = dict[Parameter, float]


def renamed(values: Values, atoms: Mapping[int, int]) -> Values:
    """The same equation with other numbers for some of its arguments and units."""

    def moved(unit: int, product: Product) -> Parameter:
        unit = unit if unit == OUTER else ~atoms.get(~unit, ~unit)
        return Parameter(unit, tuple(sorted(atoms.get(atom, atom) for atom in product)))

    return {moved(*parameter): value for parameter, value in values.items()}


def moved(values: Values, gains: Sequence[float], shifts: Sequence[float], size: float) -> Values:
    """An equation times ``size``, in new arguments of which the old are ``gain * new + shift``."""
    result: Values = defaultdict(float)
    for (unit, atoms), value in values.items():
        options = [[((a,), 1.0)] if a < 0 else [((a,), gains[a]), ((), shifts[a])] for a in atoms]
        for picked in choices(*options):
            key = Parameter(unit, tuple(atom for kept, _ in picked for atom in kept))
            result[key] += value * prod(f for _, f in picked) * (size if unit == OUTER else 1)
    return result


class Evaluation:
    """A form at ``arguments`` ``(A, ...)``, under ``values`` ``(P, ...)`` that broadcast."""

    def __init__(self, form: Form, arguments: Tensor, values: Tensor) -> None:
        self.form, self.arguments = form, arguments
        self.values = dict(zip(form.parameters, values, strict=True))
        self.products: dict[Product, Tensor] = {(): torch.ones_like(arguments[0])}
        self.sums = {unit: self._sum(unit) for unit in form.units}
        self.products |= {(~unit,): total.tanh() for unit, total in self.sums.items()}

    def product(self, atoms: Product) -> Tensor:
        if atoms not in self.products:
            last = self.arguments[atoms[-1]] if atoms[-1] >= 0 else self.products[atoms[-1:]]
            self.products[atoms] = self.product(atoms[:-1]) * last if atoms[1:] else last
        return self.products[atoms]

    @cached_property
    def velocity(self) -> Tensor:
        return self._sum(OUTER)

    @cached_property
    def gains(self) -> dict[int, Tensor]:
        """The velocity's derivative in each unit's sum."""
        return {h: self._partial(~h) * (1 - self.products[(~h,)].square()) for h in self.sums}

    def gradient(self, parameters: Iterable[Parameter]) -> Tensor:
        """The velocity's derivatives ``(P, ...)``, also in parameters that the form lacks."""
        return torch.stack(
            [
                self.product(atoms) if unit == OUTER else self.gains[unit] * self.product(atoms)
                for unit, atoms in parameters
            ]
        )

    def slope(self, argument: int) -> Tensor:
        """The velocity's derivative in one argument."""
        weights = {h: self.values.get(Parameter(h, (argument,))) for h in self.sums}
        through = (w * self.gains[h] for h, w in weights.items() if w is not None)
        return reduce(add, through, self._partial(argument))

    def _sum(self, unit: int) -> Tensor:
        total = torch.zeros_like(self.products[()])
        for (owner, product), value in self.values.items():
            if owner == unit:
                total.addcmul_(self.product(product), value)
        return total

    def _partial(self, atom: int) -> Tensor:
        total = torch.zeros_like(self.products[()])
        for term in self.form.terms:
            if atom in term:
                rest = self.product(term[: (at := term.index(atom))] + term[at + 1 :])
                total.addcmul_(rest, self.values[Parameter(OUTER, term)], value=term.count(atom))
        return total
