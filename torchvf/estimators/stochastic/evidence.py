"""Whether a deterministic field leaves anything that looks like kicks. It costs a few milliseconds.

What the field leaves of a path is the sensors' noise, its own error, and the kicks. Over a growing
lag the variance of the first stays level, the second grows as its square, and kicks grow linearly.
"""

from functools import partial

import torch
from torch import Tensor

from torchvf.inference.integral import at
from torchvf.inference.preparation import Prepared
from torchvf.inference.statespace import MAX_WIDTH, Linearised, StateSpace
from torchvf.model.drift import Model
from torchvf.numerics.coordinates import principal_axes
from torchvf.numerics.quadrature import over_steps

NODES = 2000  # that are looked at
MIN_STEPS = 100  # fewer cannot tell two noises apart
COMPONENTS = 8  # of wider data: single columns would hide the kicks in their noise
LAGS = (1, 2, 4, 8, 16, 32)
EXACT = 1.25  # mean squared innovation, within the doubt about the noise level
FORGOTTEN = 0.5  # the lag that counts is the first with at most this autocorrelation, from 4 on
# Growth that a good deterministic fit may show: over the first lag's variance, in all or for noise
MAX_GROWTH, NOISE_GROWTH = 3.0, 0.5
ROUGH_ERROR, SMOOTH_ERROR = 1e-3, 0.1  # ... and over the data's, where the growth is linear or not
LEAST_ERROR = 3e-5  # ... and in any case: such kicks move a path by under 1% of the spread


def variogram(path: Tensor, real: Tensor, lags: list[int]) -> Tensor:
    """``(lags, C)``: half the mean squared change of windows ``(W, L, C)`` up to their padding."""
    changes = ((path[:, lag:] - path[:, :-lag])[real[:, lag:]] for lag in lags)
    return torch.stack([change.square().nanmean(0) / 2 for change in changes])


def is_smooth(growth: Tensor) -> Tensor:
    """``(C,)``: where a `variogram` at the lags 1, 2, 4 grows faster than kicks can make it."""
    one, two, four = growth[:3]
    return (two > 2.6 * one) | (four - two > 2.25 * (two - one) + 0.1 * one)


def shows_kicks(prepared: Prepared, model: Model) -> bool:
    nodes = prepared.nodes.thinned(NODES)
    observed = nodes.valid & nodes.seen.any(2)
    lags = [lag for lag in LAGS if (observed.sum(1) - lag).clamp(min=0).sum() >= MIN_STEPS]
    if len(lags) < 3:
        return False
    velocity = at(lambda a: model.forward(a, False), nodes.quadrature(prepared.chart))
    moved = torch.constant_pad_nd(over_steps(nodes.steps, velocity).cumsum(1), (0, 0, 1, 0))
    both = torch.stack([nodes.y - moved, nodes.y])
    if both.shape[3] > COMPONENTS:
        both = both @ principal_axes(nodes.x[observed], COMPONENTS)[1]
    real, order = observed.sort(dim=1, descending=True, stable=True)
    left, y = both.take_along_dim(order[None, ..., None], 2)
    growth, variance = variogram(left, real, lags), y[real].var(0)
    remembered = variogram(y, real, lags).sum(1) < (1 - FORGOTTEN) * variance.sum()
    last = min(max(int(remembered.cumprod(0).sum()), 2), len(lags) - 1)
    variance = variance.maximum(variance.mean())  # a faint component holds others' errors
    error = (MAX_GROWTH * growth[0]).clamp(LEAST_ERROR * variance, ROUGH_ERROR * variance)
    error = torch.where(is_smooth(growth), SMOOTH_ERROR * variance, error)
    luck = 2 * (lags[last] / int(real.sum())) ** 0.5
    grows = (growth[last] > (1 + NOISE_GROWTH + luck) * growth[0] + error).any()
    return bool(grows) and not _is_exact(prepared, model)


def _is_exact(prepared: Prepared, model: Model) -> bool:
    """Whether its own paths follow the data within the noise, and only smoothing erred."""
    if len(prepared.noise) > MAX_WIDTH:
        return False
    space = StateSpace(prepared.chart, partial(model.forward, pull=False), prepared.noise)
    paths = space.on_paths(prepared.nodes.thinned(NODES // 2))
    return bool(Linearised(space, paths).misfit().median() < EXACT)
