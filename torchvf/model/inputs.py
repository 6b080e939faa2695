"""Which inputs the data hold at each state."""

import torch
from torch import Tensor

from torchvf.model.fitted import Fitted
from torchvf.model.terms import Kernels
from torchvf.numerics.regression import Moments

CENTRES = 24  # of the kernels: enough for a controller that saturates, too few to learn a forcing
RIDGE = 1e-8  # for each point
MARGIN = 0.1, 0.02  # shares of the range of what the state leaves free, and of an input's scale


class InputRange(Fitted, tag="input-range"):
    """The range of the part of the inputs that the state does not set.

    Under feedback there is no such part, and the data say nothing of any other input.
    """

    feedback: Kernels  # features -> (U,) scaled inputs, beside the linear part
    gains: Tensor  # (F + 1, U)
    axes: Tensor  # (U, U) of what is left, so that inputs which move together count as one
    bounds: Tensor  # (2, U) along them

    @classmethod
    def of(cls, features: Tensor, inputs: Tensor) -> "InputRange":
        kernels = Kernels.among(features, min(CENTRES, len(features) // CENTRES + 1), 1.5)
        design = torch.cat([kernels.basis(features), _affine(features)], 1)
        solution = Moments.of(design, inputs, 0).ridge(RIDGE * len(design))
        weights, gains = solution.tensor_split([kernels.size])
        kernels = Kernels(metric=kernels.metric, centres=kernels.centres, coefficients=weights)
        free = inputs - design @ solution
        axes = torch.linalg.eigh(free.T @ free).eigenvectors
        low, high = (free @ axes).aminmax(dim=0)
        margin = MARGIN[0] * (high - low) + MARGIN[1]
        bounds = torch.stack([low - margin, high + margin])
        return cls(feedback=kernels, gains=gains, axes=axes, bounds=bounds)

    def beyond(self, features: Tensor, inputs: Tensor) -> Tensor:
        """``(B,)``: how far these scaled inputs are from those seen at these states."""
        free = (inputs - self.feedback(features) - _affine(features) @ self.gains) @ self.axes
        return torch.linalg.vector_norm(free - free.clamp(*self.bounds), dim=1)


def _affine(features: Tensor) -> Tensor:
    return torch.constant_pad_nd(features, (0, 1), 1.0)
