"""The doubt about which terms of a sparse field are right."""

import torch
from torch import Generator, Tensor

from torchvf.model.posterior import SparsePosterior
from torchvf.model.terms import Kernels, Term, Trend


class Omitted(Term, tag="omitted"):
    """A smooth remainder plus a change to the terms of any trend, with a posterior about zero.

    Only a draw has coefficients, so the fitted field costs no more for it.
    """

    kernels: Kernels
    trend: Trend
    posterior: SparsePosterior

    def basis(self, arguments: Tensor) -> Tensor:
        terms = [self.kernels, self.trend] if "trend" in self._modules else [self.kernels]
        return torch.cat([term.basis(arguments) for term in terms], 1)

    def draw(self, count: int, generator: Generator) -> dict[str, Tensor]:
        zeros = self.coefficients.new_zeros(self.posterior.rows.shape[::-1])
        return {"coefficients": self.posterior.draw(zeros, count, generator)}
