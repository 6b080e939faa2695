"""Hermite's cubic across a step, and Simpson's rule, which integrates it exactly."""

from torch import Tensor

MIN_STEP = 1e-4  # of the longest in a window: across a shorter step, a change is mostly rounding


def simpson(step: Tensor, first: Tensor, middle: Tensor, last: Tensor) -> Tensor:
    """The integral over a step, from a function's values at its ends and halfway."""
    return step / 6 * (first + last).add_(middle, alpha=4)


def hermite(values: Tensor, slopes: Tensor, steps: Tensor, share: Tensor | float) -> Tensor:
    """``(W, L − 1, C)``: the cubic through windows ``(W, L, C)``, a ``share`` into each step."""
    rest = 1 - share
    value = values[:, :-1].lerp(values[:, 1:], share**2 * (3 - 2 * share))
    value.addcmul_(slopes[:, :-1], steps * share * rest**2)
    return value.addcmul_(slopes[:, 1:], -steps * share**2 * rest)


def hermite_slope(values: Tensor, slopes: Tensor, steps: Tensor, share: Tensor) -> Tensor:
    """The derivative of `hermite` in time."""
    rest = 1 - share
    chord = 6 * share * rest * (steps > MIN_STEP * steps.amax(1, keepdim=True))
    slope = values.diff(dim=1).mul_((chord / steps).nan_to_num())
    slope.addcmul_(slopes[:, :-1], rest - chord / 2)
    return slope.addcmul_(slopes[:, 1:], share - chord / 2)


def over_steps(steps: Tensor, values: Tensor) -> Tensor:
    """`simpson` for ``steps`` ``(W, L − 1, ...)`` and values at `Nodes.quadrature`."""
    last = 2 * steps.shape[1]
    ends = values[:, last + 1 :] if values.shape[1] > last + 1 else values[:, 2::2]
    return simpson(steps, values[:, :last:2], values[:, 1:last:2], ends)
