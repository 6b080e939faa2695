"""A whole candidate for the field, and its final fit to all the data."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import Any

from torch import Tensor

from torchvf.estimators.smooth.kernels import KernelFit, Placement, states_of
from torchvf.estimators.smooth.trend import TrendFit
from torchvf.inference.integral import CHUNK_POINTS, resmoothed
from torchvf.inference.preparation import Prepared
from torchvf.inference.statespace import MAX_WIDTH, Linearised, StateSpace
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.model.smooth import SmoothModel
from torchvf.model.terms import Surface, Term
from torchvf.numerics.regression import Moments

SURFACE_RIDGE = 1e-7  # times the mean of the Gram's diagonal
SURFACE_NODES = 8000


@dataclass(frozen=True)
class Candidate:
    """A trend, kernel layers on what it leaves, or both; and a contraction onto the data."""

    trend: TrendFit | None
    layers: tuple[KernelFit, ...]
    surface: Surface | None = None
    contraction: Tensor | None = None  # (K,)

    @property
    def fits(self) -> list[TrendFit | KernelFit]:
        return [*filter(None, [self.trend]), *self.layers]

    @property
    def parts(self) -> list[Term]:
        return [fit.part for fit in self.fits]

    @property
    def is_sparse(self) -> bool:
        """Whether the trend alone explains most outputs."""
        shares = (layer.ridge.prior.bool().double().mean() for layer in self.layers)
        return self.trend is not None and all(share <= 1 / 4 for share in shares)

    @property
    def is_damped(self) -> bool:
        """Whether rollouts, and not the likelihood, have set how far its kernels are shrunk."""
        return any(layer.flatness for layer in self.layers)

    @cached_property
    def model(self) -> SmoothModel:
        return SmoothModel.of(self.parts, self.surface, self.contraction)

    def with_posterior(self) -> SmoothModel:
        """The model as a fit ends with it."""
        pairs = zip(self.parts, self.fits, strict=True)
        parts = [part.with_posterior(fit.posterior) for part, fit in pairs]
        return SmoothModel.of(parts, self.surface, self.contraction)

    def velocity(self, arguments: Tensor) -> Tensor:
        return self.model.forward(arguments, False)

    def paths(self, nodes: Nodes, prepared: Prepared) -> Nodes:
        """The nodes with their states smoothed along this field, as well as their width allows."""
        if len(prepared.noise) > MAX_WIDTH:
            return resmoothed(nodes, prepared.chart, self.velocity)
        return StateSpace(prepared.chart, self.velocity, prepared.noise).on_paths(nodes)

    def linearised(self, nodes: Nodes, prepared: Prepared) -> Linearised:
        """This field's flow along its most likely paths through the nodes."""
        model = StateSpace(prepared.chart, self.velocity, prepared.noise)
        return Linearised(model, model.on_paths(nodes))

    def is_firm(self, chart: Chart) -> bool:
        """Whether it contracts as fast as the data move, which only rough fits need."""
        return self.contraction is not None and bool(self.contraction.max() >= chart.rate)

    def with_kernels(self, **changes: Any) -> "Candidate":
        """The same with other settings for its kernels, to which no earlier correction applies."""
        changes.setdefault("correction", None)
        return replace(self, layers=(replace(self.layers[0], **changes),))

    def settings(self, chart: Chart) -> dict[str, Any]:
        """What was chosen, for the report."""
        chosen: dict[str, Any] = {"trend_terms": int(self.trend.used.sum()) if self.trend else 0}
        if self.layers:
            first = self.layers[0]
            chosen |= {
                "centres": sum(len(layer.placement.centres) for layer in self.layers),
                "width": first.placement.width,
                "flatness": first.flatness,
            }
        if self.contraction is not None:
            chosen["contraction"] = round(float(self.contraction.max() / chart.rate), 3)
        return chosen


def fit_surface(nodes: Nodes, chart: Chart, placement: Placement, width: float) -> Surface:
    """A regression of the states on themselves, with kernels ``width`` spreads wide."""
    nodes, centres = nodes.thinned(SURFACE_NODES), placement.centres.T / width
    surface = Surface(
        metric=placement.metric / width,
        centres=centres,
        biases=-centres.square().sum(0) / 2,
        coefficients=centres[:0],
    )
    points, states = states_of(nodes, chart), nodes.x[nodes.valid]
    pairs = zip(points.split(CHUNK_POINTS), states.split(CHUNK_POINTS), strict=True)
    moments = reduce(add, (Moments.of(surface.basis(a), b, len(a)) for a, b in pairs))
    surface.coefficients = moments.ridge(SURFACE_RIDGE * moments.gram.diagonal().mean())
    return surface
