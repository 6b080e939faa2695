"""Cheap starts where every state is measured: the equations matched to smoothed velocities."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from scipy.optimize import OptimizeResult, least_squares
from torch import Tensor

from torchvf.estimators.parametric.laws import Law
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.windows import thin

POINTS = 128
EVALUATIONS = 30  # in one match
AGREEING = 3  # matches that reach the least cost end the trials ...
SAME, CLOSE = 1.02, 0.05  # ... within this factor, if it is this share of the velocity's square


def solved(misses: Callable[[Tensor], Tensor], first: Tensor, **options: object) -> OptimizeResult:
    """SciPy's least squares for values near one, with all differences taken in one call."""
    nudges = 1e-5 * torch.eye(len(first) + 1, len(first)).to(first)

    def slopes(values: np.ndarray) -> np.ndarray:
        moved = torch.vmap(misses)(first.new_tensor(values) + nudges)
        return ((moved[:-1] - moved[-1]).T / 1e-5).numpy(force=True)

    def plain(values: np.ndarray) -> np.ndarray:
        return misses(first.new_tensor(values)).numpy(force=True)

    return least_squares(plain, first.numpy(force=True), slopes, ftol=1e-2, **options)


def matched(law: Law, chart: Chart, nodes: Nodes, starts: Iterable[Tensor]) -> list[Tensor]:
    """The values that these starts lead to, the best first. A match costs a tenth of a fit."""
    rows = thin(nodes.count, POINTS)
    arguments, v = nodes.arguments(chart)[nodes.valid][rows], nodes.v[nodes.valid][rows]
    speed = v.square().mean(0).sqrt().clamp(min=1e-3 * float(chart.rate))
    found: list[tuple[float, Tensor]] = []
    for start in starts:

        def misses(factors: Tensor, start: Tensor = start) -> Tensor:
            miss = (law.drift(chart, start * factors)(arguments) - v) / speed
            return miss.flatten().nan_to_num(1e30, 1e30, 1e30).asinh()  # poles must not rule

        match = solved(misses, torch.ones_like(start), max_nfev=EVALUATIONS)
        found.append((2 * match.cost / v.numel(), start * start.new_tensor(match.x)))
        least = min(cost for cost, _ in found)
        if least < CLOSE and sum(cost <= SAME * least for cost, _ in found) >= AGREEING:
            break
    least = min(cost for cost, _ in found)  # of equals the first stays, as in the search
    return [values for _, values in sorted(found, key=lambda each: max(each[0], SAME * least))]
