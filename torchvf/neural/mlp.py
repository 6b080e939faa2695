"""The default network."""

from copy import deepcopy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from torchvf.data.trajectories import Trajectories
from torchvf.fields.base import Field
from torchvf.fields.queries import as_floats, flattened, input_rows
from torchvf.inference.preparation import prepare
from torchvf.model.chart import Chart
from torchvf.model.fitted import Fitted


class MLP(Fitted, tag="mlp"):
    """A SiLU network that centres and scales states, inputs and velocities, and repeats in angles.

    Args:
        like: a fitted field or `Trajectories` to take the scales from, or the width of states that
            need no scaling. Without it, `warm_start` or `NeuralODE` builds the network later.
        width, depth: of the hidden layers.

    It is called as ``net(x)`` or ``net(t, x)``, with ``u=`` where the data have inputs. Its
    ``state_dict`` loads into an empty ``MLP()``.

    >>> MLP(3, width=16)(torch.zeros(5, 3)).shape
    torch.Size([5, 3])
    """

    chart: Chart
    layers: nn.Sequential
    width: int
    depth: int

    def __init__(
        self, like: Field | Trajectories | int | None = None, width: int = 128, depth: int = 2
    ) -> None:
        super().__init__()
        if width < 1 or depth < 0:
            raise ValueError(f"expected width >= 1 and depth >= 0, got {width} and {depth}")
        self.width, self.depth = width, depth
        if like is not None:
            self._build(_chart_of(like))
        self.grid = like.layout.grid if isinstance(like, Field | Trajectories) else None

    @torch.inference_mode(False)
    def _build(self, chart: Chart) -> None:
        self.chart = deepcopy(chart)
        outputs = chart.encode(chart.centre).shape[0]
        features = len(chart.sources) + len(chart.input_centre)
        self.layers = _layers([features, *[self.width] * self.depth, outputs])
        self.to(chart.centre.device).train(self.training)

    def forward(self, t: Any = None, x: Any = None, *, u: Tensor | None = None) -> Tensor:
        """Velocities ``(..., D)`` in the dtype of the states; ``t`` is ignored."""
        if "layers" not in self._modules:
            raise RuntimeError("this MLP is empty: build it as MLP(field) or MLP(data)")
        chart = self.chart
        x, in_kind = flattened(as_floats(t if x is None else x, "x"), self.grid)
        if x.shape[-1:] != chart.centre.shape:
            raise ValueError(f"this MLP takes {len(chart.centre)} columns, got {tuple(x.shape)}")
        features = chart.lift(chart.encode(x.to(chart.centre)))
        given, wanted = 0 if u is None else u.shape[-1], len(chart.input_centre)
        if given != wanted:
            raise ValueError(f"this MLP takes {wanted} inputs as u=, got {given}")
        if u is not None:
            inputs = chart.encode_inputs(input_rows(u.to(features), x.shape[:-1]))
            features = torch.cat([features, inputs.view(*x.shape[:-1], given)], -1)
        change = self.layers(features.to(next(self.layers.parameters()).dtype)).to(chart.centre)
        change = change @ chart.frame.T if chart.frame.numel() else change
        stretch = chart.unit(x.to(chart.centre)) / chart.scale
        return in_kind((change * (chart.rate * chart.extent) * stretch).to(x))

    def _sizes(self) -> list[int]:
        linear = [module for module in self.modules() if isinstance(module, nn.Linear)]
        return [layer.in_features for layer in linear] + [last.out_features for last in linear[-1:]]

    def _describe(self) -> dict[str, Any]:
        double = any(p.dtype == torch.float64 for p in self.parameters())
        return super()._describe() | {"sizes": self._sizes(), "double": double, "grid": self.grid}

    def _restore(self, description: dict[str, Any]) -> None:
        super()._restore(description)
        self.grid = tuple(description.get("grid") or ()) or None
        if description["sizes"] != self._sizes():
            with torch.random.fork_rng([]):
                layers = _layers(description["sizes"]).to(self.chart.centre.device)
            self.layers = layers.double() if description["double"] else layers


def build_empty(net: nn.Module, field: Field) -> None:
    """Scale to ``field`` each `MLP` in ``net`` that was made without data."""
    for module in list(net.modules()):
        if isinstance(module, MLP) and "layers" not in module._modules:
            module._build(_chart_of(field))
            module.grid = field.layout.grid


def _layers(sizes: list[int]) -> nn.Sequential:
    modules = [module for a, b in pairwise(sizes) for module in (nn.Linear(a, b), nn.SiLU())]
    return nn.Sequential(*modules[:-1])


def _chart_of(like: Field | Trajectories | int) -> Chart:
    if isinstance(like, Field):
        like.layout  # noqa: B018  # refuses an unfitted one
        return like.chart  # whole, since the network keeps the field's warp and frame
    if isinstance(like, Trajectories):
        return prepare(like, None, 0).chart
    if not isinstance(like, int) or like < 1:
        raise TypeError(f"expected a fitted field, Trajectories or a width, got {like!r:.60}")
    chart = Chart()
    chart.centre, chart.scale, chart.rate = torch.zeros(like), torch.ones(like), torch.ones(())
    return chart
