"""A drift that each run follows at a pace of its own."""

import torch
from torch import Generator, Tensor

from torchvf.model.drift import Model


class Paced(Model, tag="paced"):
    """The ``shared`` model's velocity times ``exp(spread * c)``, for a last coordinate ``c``."""

    shared: Model  # which knows nothing of ``c``
    place: int  # of ``c`` among the arguments
    spread: float

    def forward(self, arguments: Tensor, pull: bool) -> Tensor:
        others, pace = self._split(arguments)
        return torch.constant_pad_nd(self.shared.forward(others, pull) * pace, (0, 1))

    @property
    def has_posterior(self) -> bool:
        return self.shared.has_posterior

    def variance(self, arguments: Tensor) -> Tensor:
        others, pace = self._split(arguments)
        return torch.constant_pad_nd(self.shared.variance(others) * pace**2, (0, 1))

    def draw(self, count: int, generator: Generator) -> dict[str, Tensor]:
        drawn = self.shared.draw(count, generator)
        return {f"shared.{name}": values for name, values in drawn.items()}

    def _split(self, arguments: Tensor) -> tuple[Tensor, Tensor]:
        before, own, after = arguments.tensor_split([self.place, self.place + 1], 1)
        return torch.cat([before, after], 1), (self.spread * own).exp()
