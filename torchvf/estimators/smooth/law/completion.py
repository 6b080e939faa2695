"""Fitting a law to all the data, and testing it there against the flexible fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from torchvf.model.symbolic import Symbolic
from torchvf.numerics.regression import Moments
from torchvf.numerics.subsets import best_subset

LUCK = 10.0  # in twice the log likelihood: by this much more a rival may fit better by chance
LONG_RUN, MAX_JOINED = 256, 5000  # nodes in a window, and in all: long windows take a slow filter
STRAYED = 1.2  # growth of the misfit on the nodes of the search that more data cannot explain
RIDGE = 1e-11  # of the Gram's diagonal: the rival's terms repeat the law's


@dataclass(frozen=True)
class Proposal:
    """A law as the search leaves it."""

    law: Law
    trial: SmoothModel  # the law, fitted without the held-out windows
    spare: Sequence[Form]  # that each equation may gain
    rival: Candidate
    shooting: Shooting
    paths: Linearised  # of the search
    whole: Nodes | None  # all the data, if the search saw them
    wins: bool | None  # on held-out data, where those have to decide
    is_near: bool  # whether it sums up a rival that has no short form

    def estimate(self, sums: Sums, flexible: Callable[[], Estimate]) -> Estimate:
        """The law fitted to all the data; or, if that loses, the ``flexible`` fit to them."""
        term, wins = self._completed(sums)
        if term is not None and wins:
            return Estimate(
                SmoothModel.of([term]), self.trial, {"trend_terms": int(term.free.sum())}
            )
        estimate = flexible()
        if term is not None:
            estimate.model.add_module("summary", term)
        return estimate

    def _completed(self, sums: Sums) -> tuple[Symbolic | None, bool]:
        """With any spare forms that only all the data show; and whether it wins."""
        law, wins = self.law, False
        for _ in range(2 if law.has_constants and self.whole is None else 1):
            wider = law.with_spare(self.spare)
            moments = self.shooting.discounted(sums(partial(self._moments, law, wider)))
            if not (moments.gram.isfinite().all() and (chosen := _chosen(wider, moments))):
                return None, False
            rivals = list(range(len(wider.now), len(moments.gram)))
            wins = not self._loses(moments, chosen, rivals) if self.wins is None else self.wins
            if not (wins or self.is_near):
                return None, False
            unknowns = torch.zeros_like(wider.now)
            unknowns[chosen], covariance = moments.of_columns(chosen).solve()
            law = wider.at(unknowns)
        if law.has_constants and self._has_strayed(law):
            return None, False
        # Every fit's posterior is widened for alike misses afterwards, so this one must not be yet.
        return law.with_covariance(covariance / self.shooting.redundancy), wins

    def _has_strayed(self, law: Law) -> bool:
        """Whether steps in constants that the data leave open took it away from them."""
        before, after = (p.misfit().mean() for p in (self.paths, self.paths.with_drift(law.part)))
        return not after < STRAYED * (before + self.shooting.floor)

    def _loses(self, moments: Moments, own: list[int], rivals: list[int]) -> bool:
        """By Akaike's rule, to the rival alone or to the two together."""
        law, rival, both = (_misfit(moments.of_columns(c)) for c in (own, rivals, own + rivals))
        least = min(rival - 2 * len(own), both) + 2 * _freedom(self.rival)
        return not law < least + LUCK

    def _moments(self, law: Law, wider: Law, nodes: Nodes) -> Moments:
        if nodes is self.whole:
            linear = self.paths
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
