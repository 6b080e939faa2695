"""The terms that a sparse trend is chosen from."""

from collections.abc import Sequence
from itertools import combinations, combinations_with_replacement
from math import comb, log

import numpy as np
import torch
from torch import Tensor

from torchvf.model.terms import Trend

Product = tuple[int, ...]  # atoms: 1 + i for argument i, and steps after those; () is the constant

MAX_MONOMIALS = 130  # the degree is the highest that stays within this, from 3 to 5
STEP_PLACES = ((3, 0.5), (5, 0.25), (9, 0.125))  # knots, and their width as a share of the range
STEPS = sum(knots for knots, _ in STEP_PLACES)
MAX_MODULATED = 3  # with more arguments, steps are not also multiplied by each argument


def closure(equation: Sequence[Product]) -> list[Product]:
    """The terms, with the lower ones that moving the origin splits off those of low degree.

    Such terms are nearly always there, however small, so leaving them out is a bias.
    """
    low = [term for term in equation if len(term) <= 3]
    parts = (part for term in low for size in range(len(term)) for part in combinations(term, size))
    return sorted({*equation, *parts})


class Dictionary:
    """Monomials, and smooth steps that add up to any function of one argument.

    Arguments are centred and scaled, so the choice depends on neither units nor offsets.
    """

    def __init__(self, arguments: Tensor) -> None:
        self.width = arguments.shape[1]
        levels = torch.linspace(0.005, 0.995, 33).to(arguments)
        quantiles = arguments.quantile(levels, dim=0)
        # Halfway between even and equal-count spacing: finer where the data dwell.
        places = (quantiles + torch.lerp(quantiles[0], quantiles[-1], levels[:, None])) / 2
        knots, widths = [], []
        for count, share in STEP_PLACES:
            index = torch.linspace(0, 32, count).round().long()
            reach = round(16 * share)
            low, high = (index - reach).clamp(min=0), (index + reach).clamp(max=32)
            knots.append(places[index])
            widths.append(
                (places[high] - places[low]) * 32 * share / (high - low).to(places)[:, None]
            )
        self.knots = torch.cat(knots).T.flatten()
        self.slopes = torch.cat(widths).T.flatten().clamp(min=1e-6).reciprocal()

    def monomials(self, variables: Sequence[int], degree: int | None = None) -> list[Product]:
        """All products of these arguments up to a degree, the lowest first."""
        if degree is None:
            fitting = (d for d in (5, 4) if comb(len(variables) + d, d) <= MAX_MONOMIALS)
            degree = next(fitting, 3)
        atoms = sorted(1 + variable for variable in variables)
        return [t for d in range(degree + 1) for t in combinations_with_replacement(atoms, d)]

    def curve(self, variable: int) -> list[Product]:
        """The steps in one argument."""
        return [(1 + self.width + STEPS * variable + i,) for i in range(STEPS)]

    def steps(self, variables: Sequence[int]) -> list[Product]:
        """The steps in these arguments; among few arguments, also times each of them."""
        modulators = self.monomials(variables, int(self.width <= MAX_MODULATED))
        return [term + step for term in modulators for v in variables for step in self.curve(v)]

    def relatives(self, equation: Sequence[Product], most: int) -> list[Product]:
        """Terms that an equation may lack: up to ``most`` monomials, and the rest of its curves."""
        steps = [(term[-1] - 1 - self.width) // STEPS for term in equation if self.is_step(term)]
        variables = {atom - 1 for term in equation for atom in term if atom <= self.width}
        options = [(range(self.width), 3), (range(self.width), 2), (sorted(variables), 2)]
        monomials = (self.monomials(*option) for option in options)
        linear = self.monomials(range(self.width), 1)
        curves = [step for v in set(steps) if steps.count(v) > 1 for step in self.curve(v)]
        return linear + next((terms for terms in monomials if len(terms) <= most), []) + curves

    def penalties(self, terms: Sequence[Product], count: float) -> np.ndarray:
        """Extended BIC: each term pays for the number of terms that are as simple as it is."""

        rivals = [comb(self.width + degree, degree) for degree in range(6)]
        counts = [rivals[len(term)] * (STEPS if self.is_step(term) else 1) for term in terms]
        return log(count) / 2 + 2 * np.log(np.array(counts, dtype=float))

    def is_step(self, term: Product) -> bool:
        return bool(term) and term[-1] > self.width

    def trend(self, terms: Sequence[Product], coefficients: Tensor | None = None) -> Trend:
        """These terms as a module that holds only the steps they use."""
        first = 1 + self.width
        used = sorted({term[-1] for term in terms if self.is_step(term)})
        renamed = {atom: first + i for i, atom in enumerate(used)}
        degree = max(1, *map(len, terms))
        factors = [[renamed.get(a, a) for a in t] + [0] * (degree - len(t)) for t in terms]
        steps = self.knots.new_tensor(used, dtype=torch.int64) - first
        return Trend(
            factors=steps.new_tensor(factors).T,
            sources=steps // STEPS,
            knots=self.knots[steps],
            slopes=self.slopes[steps],
            coefficients=self.knots[:0] if coefficients is None else coefficients,
        )
