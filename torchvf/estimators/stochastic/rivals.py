"""Whether kicks explain held-out data better than a deterministic field and its sensors do."""

from copy import copy

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, pad

from torchvf.estimators.stochastic.filtering import Filtered
from torchvf.estimators.stochastic.result import Tracks
from torchvf.inference.choice import clearly_better
from torchvf.inference.integral import Basis, at
from torchvf.model.nodes import Nodes
from torchvf.numerics.kalman import Gaussian, Kalman
from torchvf.numerics.neighbors import nearest

SLACK = 0.01  # of the kicks' variance, that a deterministic rival is allowed for its own error
LEAST_GAIN = 0.4  # in 2 log p for each cell: a drift's own error under heavy noise feigns less
MEMORIES = (1.0, 2.5, 6.0, 15.0)  # of filtered noise in the sensors, in steps
BLOCK = 8  # steps whose innovations are summed
MAX_PERSISTENCE = 2.5  # variance of such sums over that of white ones
DIVERGED = 10.0  # mean squared innovation of a fit that has lost the data
MAX_REPETITION = 0.15
WHITE, KURTOSIS = 0.3, 4.0  # how far from one the persistence of plain kicks is; a normal's is 3


def persistence(innovations: Tensor) -> float:
    """Above one where misses ``(W, L, K)`` keep their sign, as those of a hidden state do."""
    sums = innovations.unfold(1, min(BLOCK, innovations.shape[1]), 1)
    ratios = sums.sum(3).square().sum((0, 1)) / sums.square().sum((0, 1, 3))
    return float(ratios.nanmean())


def repetition(points: Tensor, innovations: Tensor) -> float:
    """The correlation of misses ``(W, L, K)`` at the nearest ``points`` of other windows.

    A drift of the wrong form misses in the same way each time, and kicks do not.
    """
    real = innovations.any(2)
    misses, places, odd = innovations[real].tanh(), points[real], real.nonzero()[:, 0] % 2 == 1
    if odd.all() or not odd.any():
        return 0.0
    misses -= misses.mean(0)
    others = misses[~odd][nearest(places[odd], places[~odd], 1, centred=True)[:, 0]]
    luck = 3 / int(odd.sum()) ** 0.5
    return float(cosine_similarity(misses[odd], others, dim=0).max()) - luck


def prevails(kicked: Filtered, field: Basis) -> bool:
    """Against the deterministic ``field``: without kicks, under them, and with filtered noise.

    Where fast transients outweigh the kicks, both drifts are right and predict alike. The
    innovations must then be all that a diffusion promises: white and normal.
    """
    innovations = kicked.innovations()[:, 1:]
    if not innovations[innovations != 0].square().mean() < DIVERGED:
        return False
    lasting = persistence(innovations)
    if not (lasting < MAX_PERSISTENCE and repetition(kicked.middles, innovations) < MAX_REPETITION):
        return False
    cost, rival = kicked.cost(), kicked.advanced(drift=field).advanced()
    kicks, calm = at(kicked.model.diffusion, rival.middles), _calm(kicked).minimum(_calm(rival))
    return (
        (_beats(cost, rival.cost()) or (_is_plain(innovations) and not _beats(rival.cost(), cost)))
        and _beats(cost + LEAST_GAIN * kicked.counts, calm)
        and not any(_beats(_with_filtered_noise(rival, kicks, m), cost) for m in MEMORIES)
    )


def predicts_better(nodes: Nodes, kicked: Tracks, rival: Tracks) -> bool:
    """For states too wide for `prevails`: by the misses of one step, which must not repeat."""
    real = (nodes.valid[..., None] * nodes.seen > 0)[:, 1:]
    size = (nodes.y - kicked.predicted)[:, 1:].square().mean((0, 1)).sqrt().clamp(min=1e-12)
    own, other = ((nodes.y - each.predicted)[:, 1:] * real / size for each in (kicked, rival))
    is_fresh = repetition(kicked.predicted[:, 1:], own) < MAX_REPETITION
    return is_fresh and _beats(own.square().sum((1, 2)), other.square().sum((1, 2)))


def _is_plain(innovations: Tensor) -> bool:
    """Whether they are white and normal, as far as so many can tell."""
    squares = innovations[innovations != 0].square()
    luck = 2 * (BLOCK / int(innovations.any(2).sum())) ** 0.5
    is_normal = squares.square().mean() < KURTOSIS * squares.mean() ** 2
    return abs(persistence(innovations) - 1) < max(WHITE, luck) and (
        luck > WHITE or bool(is_normal)
    )


def _calm(linear: Filtered) -> Tensor:
    """The windows' costs under the same drift, all but without kicks."""
    calm, kicks = copy(linear), at(linear.model.diffusion, linear.middles)
    calm.kalman = linear.kalman_under(SLACK * kicks, linear.observation[0])
    return calm.cost()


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
    return innovations.square().sum((1, 2, 3)) + kalman.volume + linear.sensor_volume
