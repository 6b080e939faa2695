"""The diffusion ``g gᵀ`` of ``dx = f dt + g dW``."""

import torch
from torch import Tensor

from torchvf.model.fitted import Fitted
from torchvf.model.terms import Term


class Diffusion(Fitted, tag="diffusion"):
    """``g = axesᵀ (constant + varying(x))``. As a square, ``g gᵀ`` is never negative."""

    axes: Tensor  # (r, K) the directions that are kicked, in working coordinates
    constant: Tensor  # (r, r)
    varying: Term  # arguments -> (B, E); absent where the data show no dependence
    entries: Tensor  # (E,) those of the flattened matrix that vary
    bounds: Tensor  # (2, F + U) of the data: beyond them the kicks stay as they are at the rim

    @property
    def depends_on_state(self) -> bool:
        return "varying" in self._modules

    def root(self, arguments: Tensor) -> Tensor:
        """``(B, F + U) -> (B, K, r)``."""
        if not self.depends_on_state:
            return (self.axes.T @ self.constant).expand(len(arguments), -1, -1)
        change = self.varying.forward(arguments.clamp(self.bounds[0], self.bounds[1]))
        flat = self.constant.flatten().expand(len(arguments), -1).index_add(1, self.entries, change)
        return self.axes.T @ flat.unflatten(1, self.constant.shape)

    def forward(self, arguments: Tensor) -> Tensor:
        """``(B, F + U) -> (B, K, K)``."""
        root = self.root(arguments)
        return torch.bmm(root, root.mT)
