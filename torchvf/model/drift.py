"""The drift: what every estimator fits, in working coordinates."""

from collections.abc import Callable

from torch import Generator, Tensor

from torchvf.model.fitted import Fitted
from torchvf.model.terms import Kernels, Term

Forward = Callable[[Tensor, bool], Tensor]  # as `Model.forward`


class Model(Fitted):
    """What an estimator fits: velocities ``(B, K)`` from features and scaled inputs ``(B, F + U)``.

    With ``pull``, a model may add a contraction onto the surface that the data lie on.
    """

    def forward(self, arguments: Tensor, pull: bool) -> Tensor:
        raise NotImplementedError

    @property
    def has_posterior(self) -> bool:
        """False for a model from format 1, and for the candidates that a fit tries."""
        return False

    @property
    def extrapolates(self) -> bool:
        """Whether it is an equation, whose posterior also holds away from the data."""
        return False

    def variance(self, arguments: Tensor) -> Tensor:
        """The posterior variance ``(B, K)`` of the velocity."""
        raise NotImplementedError

    def draw(self, count: int, generator: Generator) -> dict[str, Tensor]:
        """By dotted name, ``count`` values of each tensor in doubt, along a new first axis."""
        raise NotImplementedError

    def bases(self, points: Tensor) -> list[Term]:
        """The terms in whose span training may change this model, for data at these arguments."""
        return [Kernels.among(points, 150, 1.5)]
