"""Whether kicks explain held-out data better than a deterministic field and its sensors do."""

from copy import copy

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvf.estimators.stochastic.filtering import Filtered
from torchvf.inference.choice import clearly_better
from torchvf.inference.integral import Basis, at
from torchvf.numerics.kalman import Gaussian, Kalman

SLACK = 0.01  # of the kicks' variance, that a deterministic rival is allowed for its own error
MEMORIES = (1.0, 2.5, 6.0, 15.0)  # of filtered noise in the sensors, in steps
BLOCK = 8  # steps whose innovations are summed
MAX_PERSISTENCE = 2.5  # variance of such sums over that of white ones


def persistence(innovations: Tensor) -> float:
    """Above one where misses ``(W, L, K)`` keep their sign, as those of a hidden state do."""
    sums = innovations.unfold(1, min(BLOCK, innovations.shape[1]), 1)
    ratios = sums.sum(3).square().sum((0, 1)) / sums.square().sum((0, 1, 3))
    return float(ratios.nanmean())


def prevails(kicked: Filtered, field: Basis) -> bool:
    """Against the deterministic ``field``: without kicks, under them, and with filtered noise."""
    cost, rival = kicked.cost(), kicked.advanced(drift=field).advanced()
    kicks = at(kicked.model.diffusion, rival.middles)
    calm = copy(rival)
    calm.kalman = rival.kalman_under(SLACK * kicks, rival.observation[0])
    others = [rival.cost(), *(_with_filtered_noise(rival, kicks, memory) for memory in MEMORIES)]
    return (
        persistence(kicked.innovations()) < MAX_PERSISTENCE
        and _beats(cost, calm.cost())
        and not any(_beats(other, cost) for other in others)
    )


def _beats(cost: Tensor, other: Tensor) -> bool:
    """For the costs of windows. Logarithms keep one lost path from deciding."""
    gains = (other - cost).nan_to_num(0, 1e6, -1e6)
    return clearly_better(gains.asinh(), len(gains))


def _with_filtered_noise(linear: Filtered, kicks: Tensor, memory: float) -> Tensor:
    """The windows' costs if the ``kicks`` move no state, but a fading error of the sensors."""
    nodes, flow, (sensor, miss) = linear.nodes, linear.flow, linear.observation
    width, time = miss.shape[2], memory * nodes.step
    decay = (-nodes.steps / time).exp()[..., None]
    variance = kicks[nodes.valid[:, 1:]].mean(0) * time / 2

    def joined(state: Tensor, error: Tensor) -> Tensor:
        return pad(state, (0, width, 0, width)) + pad(error, (width, 0, width, 0))

    mean, covariance = linear.model.start(nodes)
    kalman = Kalman(
        Gaussian(pad(mean, (0, width)), joined(covariance, variance)),
        joined(flow.transition, decay * torch.eye(width).to(miss)),
        joined(SLACK * kicks * nodes.steps[..., None], variance * (1 - decay**2)),
        torch.cat([sensor, sensor], 3),
    )
    innovations = kalman.innovations(miss, pad(linear.forcing, (0, width))[..., None])
    return innovations.square().sum((1, 2, 3)) + kalman.volume
