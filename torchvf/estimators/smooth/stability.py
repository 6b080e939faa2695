"""The settings that keep rollouts on the data, of which a likelihood sees nothing.

A contraction pulls toward the surface that the data lie on, and flatness penalises the kernels'
slopes across it. Each in turn moves along its grid for as long as held-out rollouts gain.
"""

from dataclasses import replace
from functools import cache

import torch

from torchvf.estimators.smooth.candidate import Candidate, fit_surface
from torchvf.estimators.smooth.kernels import Placement
from torchvf.estimators.smooth.scores import Scores

CONTRACTIONS = (0.0, 0.08, 0.3, 1.0)  # over the data's rate; the last only for rough fits
SURFACE_WIDTHS = (0.5, 0.25)  # in spreads: likewise, since narrow ones flatter noisy starts
FLATNESSES = (0.0, 0.02, 0.06, 0.2, 0.6, 2.0, 6.0)  # times the noise's share of the spread ...
MIN_NOISE = 1e-3  # ... which counts as at least this
PATIENCE = 1.05  # rollouts' errors are erratic, so a search goes on past a step this much worse

Place = tuple[int, ...]  # on the three grids


def stabilised(start: Candidate, placement: Placement, scores: Scores) -> Candidate:
    """``start`` with the best settings. A tie leaves a faint contraction: drift can be slow."""
    prepared, noise = scores.prepared, max(scores.rollouts.floor, MIN_NOISE)
    if not (scores.rollouts.is_thin and len(scores.rollouts)):
        return start
    rates = torch.full_like(prepared.noise, float(prepared.chart.rate))
    rates[prepared.chart.angles] = 0
    surface = cache(
        lambda i: fit_surface(prepared.train, prepared.chart, placement, SURFACE_WIDTHS[i])
    )
    flat = cache(lambda i: start.with_kernels(flatness=FLATNESSES[i] * noise) if i else start)

    @cache
    def candidate(place: Place) -> Candidate:
        contraction, width, flatness = place
        if not contraction:
            return flat(flatness)
        pull = CONTRACTIONS[contraction] * rates
        return replace(flat(flatness), surface=surface(width), contraction=pull)

    def along(best: Place, axis: int, size: int) -> Place:
        first = best
        for steps in (range(first[axis] + 1, size), range(first[axis] - 1, -1, -1)):
            last = first
            for step in steps:
                place = (*first[:axis], step, *first[axis + 1 :])
                if scores.steadier(candidate(place), candidate(best)):
                    best = place
                if scores.error(candidate(place)) >= patience * scores.error(candidate(last)):
                    break
                last = place
        return best

    best: Place = (1, 0, 0)
    for _ in range(2):
        is_rough, before = scores.is_rough(candidate(best)), best
        patience = PATIENCE if is_rough else 1
        best = along(best, 0, len(CONTRACTIONS) - (not is_rough))
        best = along(best, 1, len(SURFACE_WIDTHS) if best[0] and is_rough else 0)
        best = along(best, 2, len(FLATNESSES) if start.layers else 0)
        if best[1:] == before[1:]:
            break
    return candidate(best)
