"""From the search's fit to that on whole windows, with kicks only where the data show some."""

from dataclasses import fields, replace
from math import isfinite, log

import torch
from torch import Tensor

from torchvf.estimators.parametric.problem import OpenStarts, Problem, on
from torchvf.inference.collocation import halved
from torchvf.inference.parameters import Fit, calibrate, improve, level
from torchvf.inference.statespace import Linearised
from torchvf.model.nodes import Nodes

EASING = (0.3, 0.05, 0.005)  # shares of the first kicks, under which paths are led in
READINGS = 10  # for each level of noise or kicks: fewer cannot tell the two apart
WEANING = 4  # steps from the likeliest kicks to none, which are worth their time ...
FEW, CLOSE = 500, 0.5  # ... on this few readings, or if kicks gain less than this on each
TURNS = 0.15, 0.6  # a step times the Jacobian: the finest that is asked for, and the coarsest
MAX_HALVINGS, MAX_NODES = 4, 40_000


def placed(problem: Problem, fit: Fit, nodes: Nodes) -> Fit:
    """The fit on other windows of the measured columns. Ever smaller kicks lead their paths in."""
    own, fit = fit.model.kicks, on(fit, problem.padded(nodes))
    finest, halvings = _finest(problem, fit), 0
    for share in EASING:
        fit = fit.with_noise(kicks=own.maximum(share * problem.first_kicks))
        for _ in range(2):
            while halvings < MAX_HALVINGS and _is_coarse(fit, finest):
                fit, halvings = on(fit, halved(fit.linear.flow.nodes)), halvings + 1
            fit = fit.moved(fit.parameters)
    return fit


def refined(problem: Problem, fit: Fit, nodes: Nodes) -> Fit:
    """The likeliest parameters on these windows, with no prior on the hidden starts."""
    fit = problem.recentred(improve(placed(problem, fit, nodes), 4))
    model = OpenStarts(**{each.name: getattr(fit.model, each.name) for each in fields(fit.model)})
    return settled(replace(fit, linear=Linearised(model, fit.linear.nodes)))


def settled(fit: Fit) -> Fit:
    """The fit without kicks, unless they gain more than they cost."""
    cost, groups = (len(fit.model.kicks) + 1) * log(fit.count + 1), each_column(fit)
    kicked = level(replace(fit, is_causal=False), groups)
    still = _without_kicks(kicked)
    if not still.deviance - kicked.deviance < cost:
        kicked = calibrate(kicked, groups, 4)
        if fit.count <= FEW or still.deviance - kicked.deviance < CLOSE * fit.count:
            still = min(still, _without_kicks(_weaned(kicked)), key=lambda each: each.deviance)
    is_scant = fit.count < READINGS * (len(groups) + len(fit.model.sensors))
    if still.deviance - kicked.deviance < cost or (is_scant and isfinite(still.deviance)):
        return level(improve(still.moved(still.parameters), 3), [])
    return calibrate(replace(kicked, is_causal=True), groups, 2)


def _without_kicks(fit: Fit) -> Fit:
    fit = fit.with_noise(kicks=0 * fit.model.kicks)
    return calibrate(fit.moved(fit.parameters), [], 3)


def _weaned(fit: Fit) -> Fit:
    """Under ever smaller kicks: paths that lean on them do not survive their loss at once."""
    for _ in range(WEANING):
        fit = fit.with_noise(kicks=fit.model.kicks / 4)
        fit = level(improve(fit.moved(fit.parameters), 4), [])
    return fit


def each_column(fit: Fit) -> list[Tensor]:
    return list(torch.arange(len(fit.model.kicks), device=fit.model.kicks.device)[:, None])


def _finest(problem: Problem, fit: Fit) -> float:
    """The turn at which the collocation's error, ``turn⁴ / 720``, is that of a mean of the data."""
    error = float(problem.noise.min()) / fit.count**0.5
    return min(max((720 * error / 4) ** 0.25, TURNS[0]), TURNS[1])


def _is_coarse(fit: Fit, finest: float) -> bool:
    return fit.linear.turn > finest and 2 * fit.linear.nodes.count <= MAX_NODES
