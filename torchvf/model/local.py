"""A term in which each output reads a few arguments, so that it costs what its links need."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from torchvf.model.fitted import Fitted
from torchvf.model.posterior import normal
from torchvf.model.readings import Slots
from torchvf.model.terms import Term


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
        return self._by_rows(self.velocity, arguments)

    def velocity(self, slots: Tensor) -> Tensor:
        """``(S, B) -> (K, B)``."""
        atoms, parts = self._atoms(slots), self._values(self.products)
        for factors in self.factors:
            parts = parts * atoms.index_select(0, factors)
        outputs, size = self.coefficients.shape
        return sums(parts, self.products // size, outputs) * self.sizes

    def variance(self, arguments: Tensor) -> Tensor:
        return self._by_rows(lambda z: self.posterior.variance(self._gradients(z)), arguments)

    def _by_rows(self, function: Callable[[Tensor], Tensor], arguments: Tensor) -> Tensor:
        cost = self.factors.numel()
        return self.slots.in_chunks(lambda rows: function(self.slots(rows)), arguments, cost)

    def _values(self, places: Tensor) -> Tensor:
        return self.coefficients.flatten()[places, None]

    def _atoms(self, slots: Tensor) -> Tensor:
        atoms = torch.constant_pad_nd(slots, (0, 0, 1, 0), 1.0)
        if not self.units:
            return atoms
        units, read, places = self.weights
        parts = atoms.index_select(0, read) * self._values(places)
        return torch.cat([atoms, sums(parts, units, self.units).tanh()])

    def _gradients(self, slots: Tensor) -> Tensor:
        """``(K, P, B)``: each velocity's derivatives in its own values."""
        atoms, count = self._atoms(slots), self.coefficients.numel()
        factors = atoms[self.factors]
        gradients = sums(factors.prod(0), self.products, count)
        if self.units:
            others = [
                torch.cat([factors[:i], factors[i + 1 :]]).prod(0) for i in range(len(factors))
            ]
            parts = (torch.stack(others) * self._values(self.products)).flatten(0, 1)
            gains = sums(parts, self.factors.flatten(), atoms.shape[0]) * (1 - atoms.square())
            units, read, places = self.weights
            gradients = gradients + sums(gains[-self.units :][units] * atoms[read], places, count)
        return gradients.view(*self.coefficients.shape, slots.shape[1]) * self.sizes[..., None]


def sums(parts: Tensor, rows: Tensor, count: int) -> Tensor:
    """``(count, B)``: the ``parts`` ``(T, B)`` added into their ``rows``."""
    return parts.new_zeros(count, parts.shape[1]).scatter_add(
        0, rows[:, None].expand_as(parts), parts
    )
