"""Fitting a law to all the data, and testing it there against the flexible fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchvf.estimators.base import Estimate
from torchvf.estimators.smooth.candidate import Candidate
from torchvf.estimators.smooth.law.fit import Law, Shooting
from torchvf.estimators.smooth.law.forms import Form
from torchvf.estimators.smooth.law.runs import joined
from torchvf.inference.integral import Sums
from torchvf.inference.statespace import Linearised
from torchvf.model.nodes import Nodes
from torchvf.model.smooth import SmoothModel
from torchvf.numerics.regression import Moments
from torchvf.numerics.subsets import best_subset

LUCK = 10.0  # in twice the log likelihood: by this much more a rival may fit better by chance
LONG_RUN, MAX_JOINED = 256, 5000  # nodes in a window, and in all: long windows take a slow filter
RIDGE = 1e-11  # of the Gram's diagonal: the rival's terms repeat the law's


@dataclass(frozen=True)
class Proposal:
    """A law as the search leaves it."""

    law: Law
    trial: SmoothModel  # the law, fitted without the held-out windows
    spare: Sequence[Form]  # that each equation may gain
    rival: Candidate
    shooting: Shooting
    known: tuple[Nodes, Linearised] | None  # if the search saw all the data: those, and their paths

    def completed(self, sums: Sums) -> Estimate | None:
        """The law fitted to all the data, with any spare forms that only those show.

        It is ``None`` if the rival is clearly better on them.
        """
        law = self.law
        for _ in range(2 if law.has_constants and not self.known else 1):
            wider = law.with_spare(self.spare)
            moments = self.shooting.discounted(sums(partial(self._moments, law, wider)))
            if not (moments.gram.isfinite().all() and (chosen := _chosen(wider, moments))):
                return None
            if self._loses(moments, chosen, list(range(len(wider.now), len(moments.gram)))):
                return None
            unknowns = torch.zeros_like(wider.now)
            unknowns[chosen], covariance = moments.of_columns(chosen).solve()
            law = wider.at(unknowns)
        model = SmoothModel.of([law.with_covariance(covariance)])
        return Estimate(model, self.trial, {"trend_terms": len(law.pieces)})

    def _loses(self, moments: Moments, own: list[int], rivals: list[int]) -> bool:
        """By Akaike's rule, to the rival alone or to the two together. All observations count."""
        moments = replace(moments, count=moments.count * self.shooting.redundancy)
        law, rival, both = (_misfit(moments.of_columns(c)) for c in (own, rivals, own + rivals))
        least = min(rival - 2 * len(own), both) + 2 * _freedom(self.rival)
        return not law < least + LUCK

    def _moments(self, law: Law, wider: Law, nodes: Nodes) -> Moments:
        if self.known and nodes is self.known[0]:
            linear = self.known[1]
        elif nodes.count <= MAX_JOINED:
            linear = self.shooting.along(law, joined(nodes, self.shooting.model.chart, LONG_RUN))
        else:
            linear = self.shooting.along(law, nodes)
        effects = torch.cat([wider.effects(linear), _rival_effects(self.rival, linear)], -1)
        now = torch.constant_pad_nd(wider.now, (0, effects.shape[-1] - len(wider.now)))
        return linear.regression(effects, now)


def _chosen(law: Law, moments: Moments) -> list[int]:
    """The unknowns that earn their place. A term with constants stays or goes with them."""
    owners = [(k, i) for k, i, _ in law.entries()]
    pieces = {(k, i): law.equations[k][i] for k, i in owners}
    prices = np.array([0 if pieces[o].constants else pieces[o].form.penalty for o in owners])

    def best(kept: set[tuple[int, int]]) -> tuple[float, list[int]]:
        rows = [i for i, o in enumerate(owners) if o in kept or not pieces[o].constants]
        start = [j for j, i in enumerate(rows) if pieces[owners[i]].coefficient]
        found, cost = best_subset(moments.of_columns(rows), 0, prices[rows], [start], len(rows))
        chosen = {*(rows[j] for j in found), *(i for i in rows if owners[i] in kept)}
        return cost + sum(pieces[owner].form.penalty for owner in kept), sorted(chosen)

    shaped = {owner for owner, piece in pieces.items() if piece.constants}
    return min([best(shaped), *(best(shaped - {owner}) for owner in shaped)])[1]


def _rival_effects(rival: Candidate, linear: Linearised) -> Tensor:
    """Of the rival's velocity in each column, and of each term of its trend."""
    flow = linear.flow
    effects = [flow.response * linear.integrals(rival.velocity)[:, :, None]]
    if rival.trend:
        term, output = rival.trend.used.nonzero().T
        integrals = linear.integrals(rival.trend.part.basis)
        effects.append(flow.response[..., output] * integrals[..., None, term])
    return torch.cat(effects, -1)


def _misfit(moments: Moments) -> float:
    residual = moments.residual(moments.ridge(RIDGE * moments.gram.diagonal()))
    return float(moments.count * residual.log())


def _freedom(candidate: Candidate) -> float:
    """The effective number of its coefficients."""
    kernels = sum(float(layer.ridge.freedom.sum()) for layer in candidate.layers)
    return kernels + (int(candidate.trend.used.sum()) if candidate.trend else 0)
