"""What a fitted `SmoothField` evaluates: a sum of terms."""

import torch
from torch import Generator, Tensor

from torchvf.model.drift import Model
from torchvf.model.fitted import Fitted
from torchvf.model.terms import Term


class SmoothModel(Model, tag="smooth-model"):
    """The sum of its terms. With ``pull``, plus ``contraction * (surface(x) − x)``."""

    summary: Term  # short equations that are nearly the same, if any; they are only written down
    contraction: Tensor  # (K,) rates; empty where there is no surface
    surface: Term
    omitted: Term  # the doubt about which terms are right; it has coefficients only in a draw

    @classmethod
    def of(
        cls,
        parts: list[Term],
        surface: Term | None = None,
        contraction: Tensor | None = None,
    ) -> "SmoothModel":
        named: dict[str, Fitted] = {f"part{i}": part for i, part in enumerate(parts)}
        if surface is None:
            return cls(contraction=parts[0].coefficients.new_empty(0), **named)
        return cls(contraction=contraction, surface=surface, **named)

    @property
    def parts(self) -> list[Term]:
        return [part for name, part in self._modules.items() if name.startswith("part")]  # type: ignore[misc]

    def forward(self, arguments: Tensor, pull: bool) -> Tensor:
        first, *others = self.parts
        velocity = first.forward(arguments)
        for part in others:
            velocity = velocity + part.forward(arguments)
        if "omitted" in self._modules and self.omitted.coefficients.numel():
            velocity = velocity + self.omitted.forward(arguments)
        if pull and "surface" in self._modules:
            offset = self.surface.forward(arguments) - arguments[:, : velocity.shape[1]]
            velocity = torch.addcmul(velocity, self.contraction, offset)
        return velocity

    @property
    def has_posterior(self) -> bool:
        return all("posterior" in part._modules for part in self.parts)

    @property
    def extrapolates(self) -> bool:
        return self.has_posterior and all(part.extrapolates for part in self.parts)

    def variance(self, arguments: Tensor) -> Tensor:
        return torch.stack([part.variance(arguments) for part in self._in_doubt.values()]).sum(0)

    def draw(self, count: int, generator: Generator) -> dict[str, Tensor]:
        drawn = {key: part.draw(count, generator) for key, part in self._in_doubt.items()}
        return {f"{key}.{name}": v for key, part in drawn.items() for name, v in part.items()}

    @property
    def _in_doubt(self) -> dict[str, Term]:
        named = self._modules.items()
        return {name: part for name, part in named if name not in ("surface", "summary")}  # type: ignore[misc]

    def bases(self, points: Tensor) -> list[Term]:
        return self.parts
