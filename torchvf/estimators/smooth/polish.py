"""Correcting kernels by shooting, where the state is narrow enough to afford it."""

from functools import partial

import torch

from torchvf.estimators.smooth.candidate import Candidate
from torchvf.inference.integral import Sums
from torchvf.inference.preparation import Prepared
from torchvf.inference.statespace import MAX_WIDTH
from torchvf.model.nodes import Nodes
from torchvf.numerics.regression import Moments

BUDGET = 4e9  # observations times squared coefficients in one step: a third of a second
OBSERVATIONS_PER_TERM = 8
MIN_TRUST = 0.1  # modes whose data weigh less against their prior are left as they are
STEPS = 2


def affordable_terms(prepared: Prepared) -> float:
    """How many coefficients one step of shooting can take."""
    count = prepared.nodes.count * len(prepared.noise)
    return min((BUDGET / count) ** 0.5, count / OBSERVATIONS_PER_TERM)


def polished(candidate: Candidate, prepared: Prepared, sums: Sums) -> Candidate | None:
    """The candidate after Gauss-Newton steps on its kernels; ``None`` where that cannot be done."""
    if not candidate.layers or len(prepared.noise) > MAX_WIDTH:
        return None
    start = candidate.layers[0]
    ridge = start.ridge
    free = ridge.strengths * ridge.prior > MIN_TRUST
    if start.outputs is not None or not 0 < free.sum() <= affordable_terms(prepared):
        return None
    penalty = (ridge.prior * ridge.noise).reciprocal().expand_as(free)[free]

    def innovations(current: Candidate, nodes: Nodes) -> Moments:
        flow = current.linearised(nodes, prepared)
        return flow.moments(start.modes, free, current.layers[0].amounts * free)

    for _ in range(STEPS):
        moments = sums(partial(innovations, candidate))
        unexplained = moments.residual(candidate.layers[0].amounts[free][:, None]) / moments.count
        solution = moments.solve(0, penalty * unexplained)[0]
        if not solution.isfinite().all():
            return None
        correction = torch.zeros_like(start.amounts)
        correction[free] = solution - start.amounts[free]
        candidate = candidate.with_kernels(correction=correction)
    return candidate
