"""Setting a damped field's pace, so that its rollouts keep time with the data."""

from dataclasses import replace

import torch

from torchvf.estimators.smooth.candidate import Candidate
from torchvf.inference.validation import Validation

ROUNDS = 2  # of Gauss-Newton; one is nearly enough
MAX_CHANGE = 0.1  # in one round: a larger lag is no longer linear in the pace
MEDIAN_ERROR = 1.86  # a median's standard error, in median deviations over the root of the count


def paced(candidate: Candidate, rollouts: Validation) -> Candidate:
    """The candidate, faster or slower by the one factor that suits these rollouts best.

    Flatness and stiffness shrink velocities, and a contraction acts a little along the motion.
    Increments hardly show the few percent that this costs, but a rollout adds them up into a lag.
    """
    for _ in range(ROUNDS):
        if not (lag := _lag(candidate, rollouts)):
            break
        candidate = replace(candidate, pace=candidate.pace * (1 + lag))
    return candidate


def _lag(candidate: Candidate, rollouts: Validation) -> float:
    """The share of the elapsed time by which the typical rollout trails the data.

    It is shrunk by its standard error, since under chaos the rollouts' lags are random.
    """
    paths, steps, weight = rollouts.paths(candidate.model), rollouts.steps, rollouts.weight
    moves = torch.gradient(torch.cat([rollouts.start[:, None], paths], 1), dim=1)[0][:, 1:]
    shifts = (moves * steps.cumsum(1) / steps).nan_to_num(0.0, 0.0, 0.0)
    lags = (weight * shifts * (rollouts.targets - paths)).sum((1, 2))
    lags = lags / (weight * shifts.square()).sum((1, 2))
    lag = lags.nanmedian()
    doubt = MEDIAN_ERROR * (lags - lag).abs().nanmedian() / len(rollouts.stretch.unique()) ** 0.5
    shrunk = lag * (1 - (doubt / lag) ** 2).clamp(min=0)
    return float(shrunk.nan_to_num().clamp(-MAX_CHANGE, MAX_CHANGE))
