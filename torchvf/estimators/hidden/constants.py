"""Hidden variables that stay put within a run, for runs that differ in something unrecorded.

Each run would like its own value of some coefficient, or its own pace. The one on which the runs
disagree the most becomes a product with a new variable, which a filter then infers like any other.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchvf.estimators.hidden.moves import pruned, restated, settled, system_of, with_columns
from torchvf.inference.parameters import Fit

MIN_RUNS = 3  # two runs can differ in any one way
DISAGREEMENT = 3.0  # times what noise would give: less is not worth a fit


def with_constant(fit: Fit) -> Fit | None:
    """The fit with one more constant; ``None`` if the runs are too few to show any."""
    system, nodes = system_of(fit), fit.linear.nodes
    runs, run = nodes.group.unique(return_inverse=True)
    if len(runs) < MIN_RUNS:
        return None
    pool = system.offering([(term, k) for term in system.terms for k in system.open_rows])
    is_term = torch.arange(len(pool.table), device=run.device)[:, None] < len(pool.terms)
    usable = pool.flat(is_term & ~pool.rate_rows, 0, 0)
    directions = torch.cat([usable.diag()[usable > 0], (usable * pool.values)[None]])
    slopes, curvatures = _by_run(fit, fit.effects(pool.parameters) @ directions.T, run)
    wishes = slopes / (curvatures + curvatures.mean(0) / len(runs) + 1e-300)
    evidence = (slopes * wishes).mean(0).nan_to_num() / (fit.misfit * fit.redundancy)
    best = int(evidence.argmax())
    size = wishes[:, best].square().mean().sqrt().clamp(min=1e-12)
    change = pool.blocks(size * directions[best])[0]

    wider = replace(system.widened(), constants=system.constants + 1)
    atom, entries = wider.width, change.nonzero().tolist()
    products = [
        (tuple(sorted([*(a + (a >= atom) for a in pool.terms[t]), atom])), k) for t, k in entries
    ]
    wider = wider.offering(products)
    for (term, k), value in zip(products, change[change != 0], strict=True):
        wider.table[wider.terms.index(term), k] = value
    values = (wishes[run, best] / size)[:, None, None].expand(*nodes.t.shape, 1)
    trial = restated(fit, wider, with_columns(nodes, values))
    return pruned(settled(trial)) if evidence[best] > DISAGREEMENT else trial


def _by_run(fit: Fit, effects: Tensor, run: Tensor) -> tuple[Tensor, Tensor]:
    """``(R, P)`` each: the slope and curvature of each run's misses, along each effect."""
    errors = fit.by_window(effects)
    sums = torch.stack([-errors[..., :1] * errors[..., 1:], errors[..., 1:].square()]).sum(2)
    return tuple(sums.new_zeros(2, int(run.max()) + 1, sums.shape[2]).index_add(1, run, sums))
