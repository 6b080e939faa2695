"""Searching each output's equation among few terms of few arguments."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchvf.estimators.smooth.dictionary import Dictionary, Product
from torchvf.inference.integral import IntegralForm
from torchvf.numerics.regression import Moments
from torchvf.numerics.subsets import best_subset

MAX_SHARED = 8  # with more arguments, each output gets a dictionary on its own shortlist
SHORTLIST = 5  # arguments on it
PRODUCTS = 6  # of two other arguments, beside the shortlist's
MAX_TERMS = 24  # in one equation; what needs more is the kernels' job
MAX_SHORTLISTED_TERMS = 10  # among many arguments, longer equations merely approximate
NODES_PER_TERM = 4  # with fewer, a search finds equations in the noise
MAX_DENSE_START = 60
SCOUTS = 2  # the search ends when this many more than a quarter of the outputs were not sparse


class Equation(NamedTuple):
    terms: list[Product]
    cost: float  # comparable with `Ridge.cost`


class Search:
    """Equations for the outputs of ``form``; a term must also cut a share ``toll`` of the residual.

    ``screen`` is a small part of ``form``, on which arguments are shortlisted.
    """

    def __init__(
        self, form: IntegralForm, screen: IntegralForm, dictionary: Dictionary, toll: float = 0.0
    ) -> None:
        self.form, self.screen, self.dictionary, self.toll = form, screen, dictionary, toll
        self.arguments = range(dictionary.width)
        self.is_shared = dictionary.width <= MAX_SHARED
        most = MAX_TERMS if self.is_shared else MAX_SHORTLISTED_TERMS
        self.most = min(most, form.count // NODES_PER_TERM)
        self.terms = dictionary.monomials(self.arguments, None if self.is_shared else 1)
        self.terms += dictionary.steps(self.arguments) if self.is_shared else []
        self.design = form.design(dictionary.trend(self.terms).basis)
        self.moments = Moments.of(self.design, form.targets, form.count)

    def equations(self, rival_costs: Tensor) -> list[list[Product]]:
        """Each output's best terms, or none where they cost more than its rival."""
        found: list[list[Product]] = [[] for _ in rival_costs]
        failures = 0
        for done, output in enumerate(np.random.default_rng(0).permutation(len(found)).tolist()):
            equation = self.best(output)
            if equation.cost < rival_costs[output] and len(equation.terms) < self.most:
                found[output] = equation.terms
            elif (failures := failures + 1) > SCOUTS + done / 4:
                break
        return found

    def best(self, output: int) -> Equation:
        return self._among_all(output) if self.is_shared else self._shortlisted(output)

    def leanest(self, output: int) -> Equation:
        """The best equation in the output's own argument and one other. Needs `is_shared`."""
        monomials, found = self.dictionary.monomials, []
        for other in self.arguments:
            pair = sorted({output, other})
            allowed = monomials(pair, 3) + self.dictionary.curve(other)
            starts = [monomials(pair, 3), monomials(pair, 1) + self.dictionary.curve(other)]
            rows = [self.terms.index(term) for term in allowed]
            found.append(self._best(self.moments.of_columns(rows), output, allowed, starts))
        return min(found, key=lambda equation: equation.cost)

    def lowest(self, output: int, degree: int) -> Equation:
        """The best polynomial of at most this degree. Needs `is_shared`."""
        terms = self.dictionary.monomials(self.arguments, degree)
        return self._best(self.moments.of_columns(list(range(len(terms)))), output, terms, [terms])

    def _among_all(self, output: int) -> Equation:
        starts = [self.dictionary.monomials(self.arguments, degree) for degree in range(4)]
        starts += [starts[1] + self.dictionary.curve(other) for other in self.arguments]
        small = [start for start in starts if len(start) <= MAX_DENSE_START]
        return self._best(self.moments, output, self.terms, small)

    def _shortlisted(self, output: int) -> Equation:
        """Linear terms in all arguments, and cubics in the few that matter most."""
        own, monomials = (1 + output,), self.dictionary.monomials
        first = self._with(output, [own * 2, own * 3], [[], monomials([output], 3)])
        ranked = self._partners(output)
        used = sorted((term[0] - 1 for term in first.terms if len(term) == 1), key=ranked.index)
        shortlist = list(dict.fromkeys([output, ranked[0], *used, *ranked]))[:SHORTLIST]
        extra = [term for term in monomials(shortlist, 3) if len(term) > 1]
        starts = [first.terms, monomials(shortlist[:2], 3), monomials(shortlist, 2)]
        extra += [term for term in self._products(output) if term not in extra]
        return self._with(output, extra + self.dictionary.steps(shortlist[:2]), starts)

    def _with(self, output: int, extra: list[Product], starts: list[list[Product]]) -> Equation:
        """The best equation among the shared terms and ``extra``."""
        design, shared = self.form.design(self.dictionary.trend(extra).basis), self.moments
        side = self.design.T @ design
        rows = torch.cat([shared.gram, side], 1), torch.cat([side.T, design.T @ design], 1)
        cross = torch.cat([shared.cross[:, output], design.T @ self.form.targets[:, output]])
        moments = Moments(
            torch.cat(rows), cross[:, None], shared.energy[output].view(1, 1), shared.count
        )
        return self._best(moments, 0, self.terms + extra, starts)

    def _best(
        self, moments: Moments, target: int, terms: list[Product], starts: list[list[Product]]
    ) -> Equation:
        count, place = self.form.count, {term: i for i, term in enumerate(terms)}
        penalties = self.dictionary.penalties(terms, count) + self.toll * count
        indices = [[place[term] for term in start] for start in starts]
        chosen, cost = best_subset(moments, target, penalties, indices, self.most)
        return Equation(sorted(terms[i] for i in chosen), cost - self.toll * count * len(chosen))

    @cached_property
    def _powers(self) -> list[Tensor]:
        return [self.screen.increments.design(self.screen.points**power) for power in range(4)]

    def _products(self, output: int) -> list[Product]:
        """The products of two arguments that correlate best with the output."""
        points = self.screen.points.flatten(0, 1)
        points = (points - points.mean(0)) / points.std(0).clamp(min=1e-9)
        weights = self.screen.increments.adjoint(self.screen.targets[:, output])
        scores = (points.T @ (points * (weights - weights.mean()).view(-1, 1))).abs().triu(1)
        pairs = [divmod(i, len(scores)) for i in scores.flatten().topk(PRODUCTS).indices.tolist()]
        return [(1 + i, 1 + j) for i, j in pairs if i < j]

    def _partners(self, output: int) -> list[int]:
        """All arguments, by how well a cubic in them and the output's own explains the output."""
        points, increments = self.screen.points, self.screen.increments
        own = points[..., output, None]
        mixed = (own * points, own * own * points, own * points * points)
        columns = [power[:, output, None].expand_as(power) for power in self._powers]
        columns += self._powers[1:] + [increments.design(values) for values in mixed]
        designs = torch.stack([column.T for column in columns], 1)
        gram, cross = designs @ designs.mT, designs @ self.screen.targets[:, output, None]
        gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-9).add_(1e-200)
        explained = (torch.linalg.solve_ex(gram, cross).result * cross).sum((1, 2))
        return explained.nan_to_num().argsort(descending=True).tolist()
