"""A term in which each output reads a few arguments, so that it costs what its links need."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from torchvf.data.layout import Layout
from torchvf.model.chart import Chart
from torchvf.model.fitted import Fitted
from torchvf.model.posterior import normal
from torchvf.model.readings import Slots
from torchvf.model.terms import Term
from torchvf.model.written import Equation


class SharedPosterior(Fitted, tag="shared-posterior"):
    """Errors of values ``(K, P)``, as ``roots[kinds] @ noise[index]``, for laws that share some."""

    roots: Tensor  # (R, P, P) the distinct ones
    kinds: Tensor  # (K,)
    index: Tensor  # (K, P) equal where outputs share a value

    def variance(self, gradients: Tensor) -> Tensor:
        """``(K, P, B) -> (K, B)``."""
        return (self.roots[self.kinds].mT @ gradients).square().sum(1)

    def draw(self, values: Tensor, count: int, generator: Generator) -> Tensor:
        noise = normal((values.numel(), count), generator, values)[self.index]
        return values + (self.roots[self.kinds] @ noise).permute(2, 0, 1)


class Local(Term, tag="local"):
    """For each output, a sum of products of atoms: 1, its slots, and ``tanh`` of sums of those.

    Atoms are numbered in that order over all outputs, and only one output reads each.
    """

    coefficients: Tensor  # (K, P) each output's values: those of its products, then of its units
    sizes: Tensor  # (K, 1) from an output's sum to its velocity
    factors: Tensor  # (G, T) the atoms in each product, padded with atom 0
    products: Tensor  # (T,) the place of each product's coefficient among all
    weights: Tensor  # (3, E) the unit, the atom and the place of each weight in a unit
    laws: Tensor  # (K,) equal for outputs with one form
    slots: Slots
    posterior: SharedPosterior  # type: ignore[assignment]
    units: int

    @property
    def extrapolates(self) -> bool:
        return not self.units

    def basis(self, arguments: Tensor) -> Tensor:
        """For training, whose directions all outputs share: a constant and the arguments."""
        return torch.constant_pad_nd(arguments, (1, 0), 1.0)

    def forward(self, arguments: Tensor) -> Tensor:
        return self._by_rows(lambda rows: self.velocity(self.slots(rows)), arguments)

    def velocity(self, slots: Tensor) -> Tensor:
        """``(S, B) -> (K, B)``."""
        return self._velocity(slots, self.coefficients.reshape(-1, 1))

    def variance(self, arguments: Tensor) -> Tensor:
        def variance(rows: Tensor) -> Tensor:
            slots, values = self.slots(rows), self.coefficients.reshape(-1, 1)
            each = torch.func.grad(lambda v: self._velocity(slots, v).sum())(
                values.expand(-1, rows.shape[0])
            )
            return self.posterior.variance(each.view(*self.coefficients.shape, -1))

        return self._by_rows(variance, arguments)

    def written(self, chart: Chart, layout: Layout) -> list[Equation]:
        from torchvf.model.local_text import written

        return written(self, chart, layout)

    def _by_rows(self, function: Callable[[Tensor], Tensor], arguments: Tensor) -> Tensor:
        return self.slots.in_chunks(function, arguments, self.factors.numel())

    def _velocity(self, slots: Tensor, values: Tensor) -> Tensor:
        """``(K, B)``, from ``slots`` ``(S, B)`` and ``values`` ``(K P, 1 or B)``."""
        atoms, (outputs, size) = (
            torch.constant_pad_nd(slots, (0, 0, 1, 0), 1.0),
            self.coefficients.shape,
        )
        if self.units:
            units, read, places = self.weights
            parts = atoms.index_select(0, read) * values.index_select(0, places)
            atoms = torch.cat([atoms, sums(parts, units, self.units).tanh()])
        parts = values.index_select(0, self.products)
        for factors in self.factors:
            parts = parts * atoms.index_select(0, factors)
        return sums(parts, self.products // size, outputs) * self.sizes


def sums(parts: Tensor, rows: Tensor, count: int) -> Tensor:
    """``(count, B)``: the ``parts`` ``(T, B)`` added into their ``rows``."""
    return parts.new_zeros(count, parts.shape[1]).scatter_add(
        0, rows[:, None].expand_as(parts), parts
    )
