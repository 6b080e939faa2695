"""A user's equations as the fitted part of a model."""

from collections.abc import Mapping, Sequence
from copy import deepcopy

import torch
from torch import Generator, Tensor, nn

from torchvf.data.layout import Layout
from torchvf.model.chart import Chart
from torchvf.model.convention import convention
from torchvf.model.formula import Formula
from torchvf.model.posterior import normal
from torchvf.model.symbolic import JointPosterior, Symbolic, user_values
from torchvf.model.terms import Term
from torchvf.model.written import Equation


class GivenFormulas(Symbolic, tag="given-formulas"):
    """Formulas whose constants have ``errors`` of their own.

    The posterior leaves out the changes that the data cannot see: those run along curves, and a
    straight step along one would spoil the field. The errors include them.
    """

    errors: Tensor  # (P,)

    @classmethod
    def given(
        cls,
        formulas: Sequence[Formula],
        variables: Sequence[str],
        constants: Mapping[str, float],
        chart: Chart,
    ) -> "GivenFormulas":
        """As `Symbolic.of`, with errors of zero."""
        plain = Symbolic.of(formulas, variables, constants, chart)
        tensors = dict(plain.named_buffers(recurse=False))
        term = cls(chart=plain.chart, errors=0 * plain.constants, **tensors)
        term._name(formulas, variables, list(constants))
        return term

    def written(self, chart: Chart, layout: Layout) -> list[Equation]:
        found = self.estimates()
        return [
            each._replace(constants={name: found[name] for name in each.constants})
            for each in super().written(chart, layout)
        ]

    def estimates(self) -> dict[str, tuple[float, float]]:
        pairs = zip(self.constants.tolist(), self.errors.tolist(), strict=True)
        return dict(zip(self.constant_names, pairs, strict=True))


class GivenModule(Term, tag="given-module"):
    """A frozen copy of a user's module, read at ``constants``, with ``errors`` as for formulas."""

    chart: Chart
    constants: Tensor  # (P,) the trainable parameters, end to end
    errors: Tensor  # (P,)
    order: Tensor  # (D,) the module's column for each of the state's
    posterior: JointPosterior
    net: nn.Module
    shapes: Mapping[str, torch.Size]

    def hold(self, module: nn.Module) -> "GivenModule":
        self.shapes = {name: p.shape for name, p in module.named_parameters() if p.requires_grad}
        self.time_at = convention(module).time_at
        self.net = deepcopy(module).double().eval().requires_grad_(False)
        return self

    def thawed(self) -> nn.Module:
        """A copy of the module, whose fitted parameters are trainable again."""
        module = deepcopy(self.net)
        for name, value in self.named(self.constants).items():
            module.get_parameter(name).requires_grad_().data.copy_(value)
        return module

    def train(self, mode: bool = True) -> "GivenModule":
        """Dropout and the like stay off: an equation has one value."""
        return super().train(False)

    @property
    def extrapolates(self) -> bool:
        return True

    def basis(self, arguments: Tensor) -> Tensor:
        return self._working(arguments, self.constants)

    def forward(self, arguments: Tensor) -> Tensor:
        return self.basis(arguments)

    def variance(self, arguments: Tensor) -> Tensor:
        """From a small share of each of the posterior's modes, to either side."""
        share = torch.finfo(arguments.dtype).eps ** 0.25
        steps = share * torch.cat([self.posterior.root.T, -self.posterior.root.T])
        moved = torch.vmap(self._working, (None, 0))(arguments, self.constants + steps)
        return (torch.sub(*moved.chunk(2)) / (2 * share)).square().sum(0)

    def draw(self, count: int, generator: Generator) -> dict[str, Tensor]:
        root = self.posterior.root
        return {"constants": self.constants + normal((count, len(root)), generator, root) @ root.T}

    def estimates(self) -> dict[str, tuple[float, float] | tuple[Tensor, Tensor]]:
        values, errors = self.named(self.constants.clone()), self.named(self.errors.clone())
        return {
            name: (value, errors[name])
            if value.numel() > 1
            else (value.item(), errors[name].item())
            for name, value in values.items()
        }

    def named(self, constants: Tensor) -> dict[str, Tensor]:
        """``(P,)`` as the module's parameters."""
        parts = constants.split([shape.numel() for shape in self.shapes.values()])
        return {n: p.view(shape) for (n, shape), p in zip(self.shapes.items(), parts, strict=True)}

    def velocity(self, values: Tensor, constants: Tensor, time: float = 0.0) -> Tensor:
        """``(B, D)`` at states and inputs ``(B, D + U)``, all in the user's units."""
        x, u = values.tensor_split([self.order.shape[0]], 1)
        arguments = [x[:, self.order.argsort()]]
        if self.time_at is not None:
            arguments.insert(self.time_at, x.new_tensor(time))
        inputs = {"u": u} if u.shape[1] else {}
        found = torch.func.functional_call(self.net, self.named(constants), (*arguments,), inputs)
        if found.shape != x.shape:
            raise ValueError(f"it gave {tuple(found.shape)} for states {tuple(x.shape)}")
        return found[:, self.order] + 0 * x[:, :1]  # which keeps a NaN row NaN

    def _working(self, arguments: Tensor, constants: Tensor) -> Tensor:
        return self.chart.encode_change(
            self.velocity(user_values(self.chart, arguments), constants)
        )
