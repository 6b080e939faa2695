"""The directions in which ``learnable=True`` lets an optimiser move a fitted field.

A fit's own coefficients are large and cancel, so one step of Adam on them would wreck it. These
directions are orthonormal over the data, and a step of 0.001 along all of them changes the field
by about 0.2% of its speed. The parameters start at zero, so weight decay leads back to the fit.
"""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor

from torchvf.model.fitted import Fitted
from torchvf.model.terms import Term

COUNT = 128  # the same in every fit, so that an optimiser's state outlives a refit
WEAKEST = 1e-6  # of the largest singular value: a weaker direction is rounding
DECAY = 0.75  # the i-th direction moves i to this power times slower, so smooth changes come first


class Directions(Fitted, tag="directions"):
    """`COUNT` functions of the arguments, mixed from the bases of some terms."""

    mix: Tensor  # (T, COUNT)

    @classmethod
    def of(cls, terms: Sequence[Term], points: Tensor, speed: Tensor) -> "Directions":
        parts = {f"part{i}": deepcopy(term).without_posterior() for i, term in enumerate(terms)}
        basis = torch.cat([term.basis(points) for term in terms], 1).double()
        _, sizes, axes = torch.linalg.svd(basis / len(points) ** 0.5, full_matrices=False)
        rank = min(int((sizes > WEAKEST * sizes[0]).sum()), COUNT)
        weights = speed * torch.arange(1, rank + 1).to(sizes) ** -DECAY / sizes[:rank]
        mix = torch.constant_pad_nd(axes[:rank].T * weights, (0, COUNT - rank))
        return cls(mix=mix.to(points), **parts)

    def forward(self, arguments: Tensor, change: Tensor) -> Tensor:
        """What the parameters ``change`` ``(COUNT, K)`` add to the velocity."""
        terms: list[Term] = list(self._modules.values())  # type: ignore[arg-type]
        return torch.cat([term.basis(arguments) for term in terms], 1) @ self.mix @ change
