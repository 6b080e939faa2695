"""Adam in the eigenvectors of each matrix's gradient covariances (the method known as SOAP)."""

import torch
from torch import Tensor

MOMENTUM = 0.85  # a little under the usual, as runs are short
MEMORY = 0.98  # of the squared gradients: short, as they shrink fast
MAX_SIDE = 512  # a longer side stays unrotated: its eigenvectors would cost more than they save
REFRESH_GROWTH = 1.5  # eigenvectors are found again once the step count has grown by this factor
MAX_REFRESH = 40  # ... or after this many steps
FLOOR = 1e-4  # of a matrix's largest gradient: weaker directions are not blown up to full steps


class RotatedAdam:
    """Turns the gradients of one matrix into steps of about unit size.

    All that it remembers is in ``state``, a dictionary of tensors and numbers that starts empty.
    """

    def __init__(self, state: dict) -> None:
        self.__dict__ = state

    def _begin(self, like: Tensor) -> None:
        self.mean, self.square = torch.zeros_like(like), torch.zeros_like(like)
        self.covariances = {
            side: like.new_zeros(size, size)
            for side, size in enumerate(like.shape)
            if 1 < size <= MAX_SIDE
        }
        self.axes: dict[int, Tensor] = {}
        self.count, self.due = 0, 1

    def direction(self, gradient: Tensor, floor: float = FLOOR) -> Tensor:
        if not vars(self):
            self._begin(gradient)
        self.count += 1
        for side, covariance in self.covariances.items():
            rows = gradient.T if side else gradient
            covariance.addmm_(rows, rows.T, beta=MEMORY)
        if self.count == self.due:
            self._refresh()
        gradient = _rotate(gradient, self.axes)
        self.mean.lerp_(gradient, 1 - MOMENTUM)
        self.square.lerp_(gradient.square(), 1 - MEMORY)
        size = self.square.sqrt()
        size += floor * size.max() + 1e-30
        bias = (1 - MEMORY**self.count) ** 0.5 / (1 - MOMENTUM**self.count)
        return _rotate(self.mean / size, self.axes, back=True).mul_(bias)

    def _refresh(self) -> None:
        axes = {
            side: torch.linalg.eigh(covariance / (covariance.trace() + 1e-30)).eigenvectors
            for side, covariance in self.covariances.items()
        }
        turns = {side: old.T @ axes[side] for side, old in self.axes.items()}
        self.mean = _rotate(self.mean, turns)
        self.square = _rotate(self.square, {side: turn**2 for side, turn in turns.items()})
        self.axes = axes
        self.due += min(int(self.due * (REFRESH_GROWTH - 1)) + 3, MAX_REFRESH)


def _rotate(matrix: Tensor, axes: dict[int, Tensor], back: bool = False) -> Tensor:
    for side, vectors in axes.items():
        vectors = vectors.T if back else vectors
        matrix = matrix @ vectors if side else vectors.T @ matrix
    return matrix
