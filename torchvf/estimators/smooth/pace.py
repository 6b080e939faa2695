"""Keeping a contracted field's rollouts in time with the data.

Flatness shrinks velocities, and a contraction acts a little along the motion. Increments hardly
show the few percent that this costs, but a rollout adds them up into a lag.
"""

import torch

from torchvf.inference.validation import Validation
from torchvf.model.smooth import SmoothModel

MAX_CHANGE = 0.1  # a larger lag is no longer linear in the speed
MEDIAN_ERROR = 1.86  # a median's standard error, in median deviations over the root of the count


def keep_pace(model: SmoothModel, rollouts: Validation) -> None:
    """Speed the model up by the share of the time by which its typical rollout trails the data.

    That share is shrunk by its standard error, since under chaos the rollouts' lags are random.
    """
    paths, steps, weight = rollouts.rollout(model, rollouts.start), rollouts.steps, rollouts.weight
    moves = torch.gradient(torch.cat([rollouts.start[:, None], paths], 1), dim=1)[0][:, 1:]
    shifts = (moves * steps.cumsum(1) / steps).nan_to_num(0.0, 0.0, 0.0)
    lags = (weight * shifts * (rollouts.targets - paths)).sum((1, 2))
    lags = lags / (weight * shifts.square()).sum((1, 2))
    lag = lags.nanmedian()
    doubt = MEDIAN_ERROR * (lags - lag).abs().nanmedian() / len(rollouts.stretch.unique()) ** 0.5
    shrunk = lag * (1 - (doubt / lag) ** 2).clamp(min=0)
    factor = 1 + shrunk.nan_to_num().clamp(-MAX_CHANGE, MAX_CHANGE)
    model.contraction = factor * model.contraction
    for part in model.parts:
        part.coefficients = factor * part.coefficients
