"""Which terms one output's drift has: the forms that it may take, each with its evidence."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.estimators.smooth.dictionary import closure
from torchvf.estimators.stochastic.library import Library
from torchvf.numerics.regression import Moments, Ridge
from torchvf.numerics.subsets import best_subset

DECAYS = (0.5, 1.0, 2.0)  # powers of the kernels' spectrum that are tried as priors
TOLL = 4.0  # in −2 log p, for a remainder's size and smoothness
STEPS_PER_TERM = 12
MAX_START = 64  # terms in a search's dense start


class Form(NamedTuple):
    """Coefficients ``span @ θ`` on a library's rows, with a ridge on each ``θ``."""

    span: Tensor  # (T, p)
    ridge: Tensor  # (p,)
    cost: float = 0.0  # −2 log p of the data, up to what all forms share


def spanned(moments: Moments, span: Tensor) -> Moments:
    """The sums for the design times ``span``."""
    return replace(moments, gram=span.T @ moments.gram @ span, cross=span.T @ moments.cross)


def beside(moments: Moments, span: Tensor, ridge: Tensor | float = 0.0) -> Moments:
    """The sums for what is left once the design times ``span`` has explained what it can."""
    known, shared = spanned(moments, span), span.T @ moments.gram
    fits = replace(known, cross=torch.cat([known.cross, shared], 1)).ridge(ridge)
    left = (moments.products - known.cross.T @ fits[:, :1]).clamp(min=1e-300)
    gram, cross = moments.gram - shared.T @ fits[:, 1:], moments.cross - shared.T @ fits[:, :1]
    return Moments(gram, cross, left, moments.count)


def forms(library: Library, moments: Moments, rows: Tensor) -> list[Form]:
    """The likeliest first. ``moments`` are for the library's ``rows``, which hold their closure."""
    identity, degrees = torch.eye(len(rows)).to(moments.gram), library.degrees[rows]
    curved = degrees.isinf()
    spectrum = library.spectrum[rows[curved] - len(library.terms)]
    remainders = [identity[:, curved] * spectrum ** ((decay - 1) / 2) for decay in DECAYS]
    remainders += [identity[:, (degrees > 1) & (degrees <= top)] for top in (2, 3)]
    remainders += [identity[:, degrees == 1]]  # many weak couplings
    found = []
    for span, price in _equations(library, moments, rows[~curved].tolist(), len(rows)):
        rest, flat = beside(moments, span), 0 * span[0]
        found.append(Form(span, flat, price + float(rest.count * rest.energy.log())))
        for more in (more for more in remainders if more.shape[1]):
            ridge = Ridge.solve(spanned(rest, more))
            ridges = torch.cat([flat, ridge.prior.reciprocal().expand(more.shape[1])])
            found.append(Form(torch.cat([span, more], 1), ridges, price + TOLL + float(ridge.cost)))
    found.sort(key=lambda form: form.cost)
    whole = torch.eye(len(library)).to(identity)[:, rows]
    return [form._replace(span=whole @ form.span) for form in found]


def _equations(
    library: Library, moments: Moments, rows: list[int], size: int
) -> Iterator[tuple[Tensor, float]]:
    """Spans and prices: the best few monomials, the best about the user's zero, and lines.

    About the data's mean a product brings its lower terms along. A law in the user's own units
    mostly has none of those, and is found with fewer coefficients.
    """
    terms, identity = [library.terms[row] for row in rows], torch.eye(size).to(moments.gram)
    prices = library.dictionary.penalties(terms, float(moments.count))
    most = max(int(moments.count) // STEPS_PER_TERM, 1)
    linear, cubic = ([i for i, t in enumerate(terms) if len(t) <= top] for top in (1, 3))
    starts = [start for start in ([0], linear, cubic) if len(start) <= MAX_START]

    picked = best_subset(spanned(moments, identity[:, : len(rows)]), 0, prices, starts, most)[0]
    implied = {(), *closure([terms[i] for i in picked])}
    picked = [i for i, term in enumerate(terms) if term in implied]
    options = {tuple(picked), tuple(i for i in picked if i in linear), tuple(linear), (0,)}
    for option in sorted(option for option in options if len(option) <= max(most, len(picked))):
        yield identity[:, list(option)], float(prices[list(option)].sum())

    moved = identity[:, : len(rows)] @ library.about_origin[rows][:, rows]
    if picked := best_subset(spanned(moments, moved), 0, prices, starts, most)[0]:
        yield moved[:, picked], float(prices[picked].sum())
