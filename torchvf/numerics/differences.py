"""Velocities from noisy samples, as weighted differences along time."""

import torch
from torch import Tensor

from torchvf.numerics.smoothing import Smoother, smooth
from torchvf.numerics.windows import distinct_windows


def symmetric_differences(y: Tensor, step: float, lags: int) -> Tensor:
    """The paper's slopes ``(n, m − 2 lags, D)`` of evenly spaced samples ``y`` ``(n, m, D)``.

    They average the quotients at lags ``l = 1 … lags`` with the weights ``∝ l²`` that minimise
    the variance. Running sums make the cost independent of ``lags``.

    >>> symmetric_differences(torch.arange(5.0).view(1, 5, 1) ** 2, 1.0, lags=1).flatten()
    tensor([2., 4., 6.])
    """
    # The sum of l (y[j+l] − y[j−l]) is, by parts, a difference of the first two running sums.
    once = torch.nn.functional.pad(y - y[:, :1], (0, 0, 1, 0)).cumsum(1)
    twice, width = once.cumsum(1), 2 * lags + 1
    total = lags * (once[:, width:] + once[:, :-width]) - (
        twice[:, width - 1 : -1] - twice[:, :-width]
    )
    return total * (3 / (lags * (lags + 1) * width * step))


def filtered(t: Tensor, weight: Tensor, y: Tensor, smoother: Smoother) -> tuple[Tensor, Tensor]:
    """Values and slopes ``(W, L, C)`` of windows, all columns through one filter of high order.

    ``smoother`` describes a single column. The ends of a window get one-sided differences.
    """
    first, pattern = distinct_windows(t, weight)
    length = t.shape[1]
    impulses = torch.eye(length).to(y).expand(len(first), -1, -1).contiguous()
    shared = Smoother(*(part.expand(length) for part in smoother))
    response = smooth(t[first], weight[first], impulses, shared)
    level = (y * weight[..., None]).sum(1, keepdim=True) / weight.sum(1)[:, None, None]
    swing = y - level
    return response.value[pattern] @ swing + level, response.slope[pattern] @ swing
