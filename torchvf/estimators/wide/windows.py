"""Integrals along windows from values at the nodes alone, for columns that come first."""

from copy import copy

import torch
from torch import Tensor

from torchvf.numerics.increments import Increments
from torchvf.numerics.windows import distinct_windows

ORDER = 6  # nodes that one step's integral reads: as exact as Simpson's rule on a Hermite cubic
STEADYING = 1e-12  # ridge on a rule's weights, which nodes that nearly coincide would inflate


class Windows:
    """Linear maps on ``(..., W, L)`` for windows with times ``t`` and ``weight``, both ``(W, L)``.

    Thousands of columns cannot afford the midpoints of `Increments`, whose whitening this keeps.
    """

    def __init__(self, t: Tensor, weight: Tensor, corner: float) -> None:
        self.first, self.pattern = distinct_windows(t, weight)
        self.valid = weight[:, 1:] > 0
        self.integrals = _rules(t[self.first], weight[self.first] > 0, ORDER)
        self.errors = self.integrals - _rules(t[self.first], weight[self.first] > 0, ORDER - 2)
        self.whiten = Increments(t, weight, corner).whiten
        self.designs = self.whiten @ self.integrals

    @property
    def count(self) -> int:
        return int(self.valid.sum())

    def __getitem__(self, windows: Tensor) -> "Windows":
        some = copy(self)
        some.pattern, some.valid = self.pattern[windows], self.valid[windows]
        return some

    def apply(self, matrices: Tensor, values: Tensor) -> Tensor:
        """Each window of ``values`` times the one of the ``matrices`` for its pattern."""
        if len(matrices) == 1:
            return values @ matrices[0].T.to(values)
        rows = values.reshape(-1, *values.shape[-2:]).transpose(0, 1)
        result = values.new_empty(*values.shape[:-1], matrices.shape[1])
        result.view(-1, *result.shape[-2:]).transpose(0, 1).copy_(
            rows @ matrices.to(values)[self.pattern].mT
        )
        return result

    def targets(self, y: Tensor) -> Tensor:
        """Observations to white increments ``(..., W (L − 1))``."""
        return self.apply(self.whiten, y.diff()).flatten(-2)

    def design(self, velocities: Tensor) -> Tensor:
        """Velocities to what they make of the `targets`."""
        return self.apply(self.designs, velocities).flatten(-2)

    def adjoint(self, rows: Tensor) -> Tensor:
        """The transpose of `design`."""
        return self.apply(self.designs.mT, rows.unflatten(-1, self.valid.shape))


def _rules(t: Tensor, valid: Tensor, order: int) -> Tensor:
    """``(P, L − 1, L)``: each step's integral of the polynomial through the nearest nodes."""
    length, counts = t.shape[1], valid.sum(1, keepdim=True)
    powers = torch.arange(min(order, length), device=t.device)
    starts = torch.arange(length - 1, device=t.device) + 1 - len(powers) // 2
    rows = starts.minimum(counts - len(powers)).clamp(min=0)[..., None] + powers
    offsets = t[:, None].take_along_dim(rows, 2) - t[:, :-1, None]
    reach = offsets.abs().amax(2, keepdim=True).clamp(min=1e-300)
    known = powers < counts[..., None]  # a short window has a lower order
    table = (offsets / reach)[..., None, :] ** powers[:, None] * known[..., None]
    table = table * known[..., None, :]
    moments = reach * (t.diff()[..., None] / reach) ** (powers + 1) / (powers + 1) * known
    gram = table @ table.mT + STEADYING * torch.diag(powers > 1) + (~known).diag_embed()
    weights = table.mT @ torch.linalg.solve_ex(gram, moments[..., None]).result
    rules = t.new_zeros(len(t), length - 1, length).scatter_(2, rows, weights[..., 0])
    return rules * valid[:, 1:, None]
