"""A term of a state that many columns show in a few linear mixtures."""

from torch import Tensor

from torchvf.model.terms import Term


class Projected(Term, tag="projected"):
    """A term in the components ``arguments @ metric``, whose ``coefficients`` are ``(T, r)``."""

    metric: Tensor  # (F + U, r + U)
    inner: Term  # gives the basis alone
    outputs: Tensor  # (r, K) from the components to working coordinates

    def basis(self, arguments: Tensor) -> Tensor:
        return self.inner.basis(arguments.mm(self.metric))

    def forward(self, arguments: Tensor) -> Tensor:
        return super().forward(arguments).mm(self.outputs)

    def variance(self, arguments: Tensor) -> Tensor:
        return super().variance(arguments) @ self.outputs.square()
