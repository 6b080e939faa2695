"""Standard errors from draws of a field, and values in print with them."""

from math import floor, inf, log10

import torch
from torch import Tensor


def standard_error(deviations: list[Tensor], like: Tensor) -> Tensor:
    """The RMS of the draws' deviations from the fit; NaN, shaped as ``like``, without draws."""
    if not deviations:
        return torch.full_like(like, torch.nan)
    return torch.stack(deviations).square().mean(0).sqrt().to(like)


def with_error(value: float, std: float) -> str:
    """A value to the second digit of its error.

    >>> with_error(6.66329, 0.0123), with_error(6.66329, float("nan"))
    ('6.663 ± 0.012', '6.663')
    """
    if not 1e-9 * abs(value) < std < inf:
        return f"{value:.4g}"
    return f"{round(value, 1 - floor(log10(std))) + 0.0:.12g} ± {std:.2g}"


def brief(state: Tensor, std: Tensor | None = None) -> str:
    """The first few columns of a state."""
    std = torch.zeros_like(state) if std is None else std
    shown = map(with_error, state[:4].tolist(), std[:4].tolist())
    return f"({', '.join(shown)}{', …' * (len(state) > 4)})"
