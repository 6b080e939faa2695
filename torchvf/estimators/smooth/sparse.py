"""Searching each output's equation among all terms in a few arguments."""

from typing import NamedTuple

from torchvf.estimators.smooth.dictionary import Dictionary, Product
from torchvf.inference.integral import IntegralForm
from torchvf.numerics.regression import Moments
from torchvf.numerics.subsets import best_subset

MAX_ARGUMENTS = 8  # with more, `estimators.wide` first finds each output's own few
MAX_TERMS = 24  # in one equation; what needs more is the kernels' job
NODES_PER_TERM = 4  # with fewer, a search finds equations in the noise
MAX_DENSE_START = 60


class Equation(NamedTuple):
    terms: list[Product]
    cost: float  # comparable with `Ridge.cost`


class Search:
    """Equations for the outputs of ``form``; a term must cut a share ``toll`` of the residual."""

    def __init__(self, form: IntegralForm, dictionary: Dictionary, toll: float = 0.0) -> None:
        self.form, self.dictionary, self.toll = form, dictionary, toll
        self.arguments = range(dictionary.width)
        self.most = min(MAX_TERMS, form.count // NODES_PER_TERM)
        self.terms = dictionary.monomials(self.arguments) + dictionary.steps(self.arguments)
        design = form.design(dictionary.trend(self.terms).basis)
        self.moments = Moments.of(design, form.targets, form.count)

    def leanest(self, output: int) -> Equation:
        """The best equation in the output's own argument and one other."""
        monomials, found = self.dictionary.monomials, []
        for other in self.arguments:
            pair = sorted({output, other})
            allowed = monomials(pair, 3) + self.dictionary.curve(other)
            starts = [monomials(pair, 3), monomials(pair, 1) + self.dictionary.curve(other)]
            rows = [self.terms.index(term) for term in allowed]
            found.append(self._best(self.moments.of_columns(rows), output, allowed, starts))
        return min(found, key=lambda equation: equation.cost)

    def best(self, output: int) -> Equation:
        starts = [self.dictionary.monomials(self.arguments, degree) for degree in range(4)]
        starts += [starts[1] + self.dictionary.curve(other) for other in self.arguments]
        small = [start for start in starts if len(start) <= MAX_DENSE_START]
        return self._best(self.moments, output, self.terms, small)

    def _best(
        self, moments: Moments, target: int, terms: list[Product], starts: list[list[Product]]
    ) -> Equation:
        count, place = self.form.count, {term: i for i, term in enumerate(terms)}
        penalties = self.dictionary.penalties(terms, count) + self.toll * count
        indices = [[place[term] for term in start] for start in starts]
        chosen, cost = best_subset(moments, target, penalties, indices, self.most)
        return Equation(sorted(terms[i] for i in chosen), cost - self.toll * count * len(chosen))
