"""The search for the right valley: short fits from many starts, on short windows."""

from collections.abc import Iterable
from itertools import islice
from math import isfinite

import torch

from torchvf.estimators.parametric.problem import Problem, Start, cut
from torchvf.inference.collocation import halved
from torchvf.inference.parameters import Fit, improve, level
from torchvf.model.nodes import Nodes

MAX_STEP = 0.35  # between nodes, over the data's rate
LENGTH, NODES = 32, 700  # of a window, and in all: a step costs by the first, and hardly the second
STARTS = 20
LEAD_IN, FIRST_STEPS = 4, 8  # moves of the paths alone, and then steps under the first kicks
STAGES, STEPS = 5, 5  # of levelling the noise, and of steps in each
SAME = 4.0, 0.02  # fits are alike within this much −2 log p: in all, and for each reading
CONFIRMATIONS = 4  # starts, and half of all, must reach a fit that leaves more than noise
FAINT = 0.02  # times the root of the data's rate: such kicks leave nothing to explain
EXCESS, CLOSE = 1.25, 0.02  # a wrong valley leaves more than a smoother's noise, and of the scale


def search(problem: Problem, nodes: Nodes, starts: Iterable[Start]) -> tuple[Fit, bool]:
    """The likeliest fit, and whether it is confirmed by its misses or by another start.

    Of equal fits the first stays, so that mirror images do not win.
    """
    while nodes.step * problem.chart.rate > MAX_STEP:
        nodes = halved(nodes)
    nodes, fits = cut(nodes, LENGTH).thinned(NODES), []
    for start in islice(starts, STARTS):
        if not isfinite((fit := descend(problem, problem.first_fit(start, nodes))).deviance):
            continue
        fits.append(fit)
        least = min(each.deviance for each in fits)
        best = [each for each in fits if each.deviance < least + SAME[0] + SAME[1] * fit.count]
        if len(best) >= max(CONFIRMATIONS, len(fits) / 2) or _leaves_only_noise(problem, best[0]):
            break
    if not fits:
        raise ValueError(
            "the model's velocities are not finite on the data, from any of the first guesses "
            "tried; check for a division by zero or an overflow, or give `start`"
        )
    return best[0], len(best) > 1 or _leaves_only_noise(problem, best[0])


def descend(problem: Problem, fit: Fit) -> Fit:
    """Steps under kicks that shrink as the drift improves."""
    columns = torch.arange(len(fit.model.noise), device=fit.model.noise.device)
    groups = [each for each in columns.tensor_split([problem.law.measured]) if len(each)]
    for _ in range(LEAD_IN):
        fit = fit.moved(fit.parameters)
    if isfinite(fit.deviance):  # noise levelled at the start would take up what the drift should
        fit = problem.recentred(improve(fit, FIRST_STEPS))
    earlier = torch.inf
    for _ in range(STAGES):
        if not isfinite(fit.deviance):
            break
        fit = level(problem.recentred(improve(fit, STEPS)), groups, 2)
        if earlier - fit.deviance < SAME[0] + SAME[1] * fit.count:
            break
        earlier = fit.deviance
    return fit


def _leaves_only_noise(problem: Problem, fit: Fit) -> bool:
    """Whether its kicks are faint or needless, and its noise is about a smoother's."""
    if (fit.model.kicks > FAINT * problem.chart.rate.sqrt()).any():
        kicked, fit = fit, fit.with_noise(kicks=0 * fit.model.kicks)
        if not fit.deviance < kicked.deviance + SAME[0]:
            return False
    noise = fit.model.noise[fit.model.sensors] * fit.misfit**0.5
    return bool((noise < (EXCESS * problem.noise).clamp(min=CLOSE)).all())
