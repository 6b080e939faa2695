"""The few directions in which wide data move, and the way back from them."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torchvf.estimators.smooth.dictionary import Dictionary
from torchvf.estimators.stochastic.result import Tracks
from torchvf.inference.integral import Basis
from torchvf.model.chart import Chart
from torchvf.model.diffusion import Diffusion
from torchvf.model.drift import Model
from torchvf.model.nodes import Nodes
from torchvf.model.projected import Projected
from torchvf.model.smooth import SmoothModel
from torchvf.model.terms import Term
from torchvf.numerics.coordinates import principal_axes

SIGNIFICANT = 6.0  # standard errors by which the sample before must predict a component
ROUNDING = 1e-9  # of the largest variance: a component with less is an exact dependence
EXTENT = 1.5  # deviations in a component's unit, as in a chart's


@dataclass(frozen=True)
class Subspace:
    """Components in which the sensors' noise stays independent; or all columns as they are."""

    analysis: Tensor  # (K, r)
    synthesis: Tensor  # (r, K)
    inputs: int

    @classmethod
    def of(cls, nodes: Nodes, chart: Chart, noise: Tensor) -> Self:
        """Those that the past predicts, if they are at most half of the columns."""
        real, inputs = nodes.valid[:, 1:], nodes.u.shape[2]
        before, after = nodes.y[:, :-1][real] / noise, nodes.y[:, 1:][real] / noise
        values, axes = principal_axes(before, len(noise))
        axes = (axes / values.sqrt())[:, values > ROUNDING * values[0]]
        memory = (axes.T @ (before.T @ after) @ axes).square().sum(0) / len(before)
        kept = memory > len(memory) + SIGNIFICANT * (2 * len(memory)) ** 0.5
        if len(chart.angles) or not 0 < kept.sum() <= len(noise) / 2:
            identity = torch.eye(len(noise)).to(noise)
            return cls(identity, identity, inputs)
        axes = axes[:, kept] / EXTENT
        return cls(axes / noise[:, None], (axes / axes.square().sum(0)).T * noise, inputs)

    @property
    def is_whole(self) -> bool:
        return len(self.analysis) == len(self.synthesis)

    @property
    def metric(self) -> Tensor:
        return torch.block_diag(self.analysis, torch.eye(self.inputs).to(self.analysis))

    def reduced(self, nodes: Nodes) -> Nodes:
        if self.is_whole:
            return nodes
        y = nodes.y @ self.analysis
        return replace(nodes, y=y, x=y, v=0 * y, seen=nodes.seen.mean(2, keepdim=True))

    def whole(self, tracks: Tracks) -> Tracks:
        """Tracks of the `reduced` nodes, in working coordinates."""
        if self.is_whole:
            return tracks
        states = Tracks(*(part @ self.synthesis for part in tracks))
        return states._replace(variance=tracks.variance @ self.synthesis.square())

    def noise(self, deviations: Tensor, nodes: Nodes) -> Tensor:
        """``(K,)``: the sensors' variances, from the components' and from all that those leave."""
        if self.is_whole:
            return deviations**2
        seen = (nodes.seen > 0) & nodes.valid[..., None]
        left = (nodes.y - nodes.y @ self.analysis @ self.synthesis).square() * nodes.weight[
            ..., None
        ]
        return deviations**2 @ self.synthesis**2 + (left * seen).sum((0, 1)) / seen.sum(
            (0, 1)
        ).clamp(min=1)

    def seen_from(self, model: Model) -> Basis:
        """A model in working coordinates, as a drift of the components."""
        if self.is_whole:
            return lambda arguments: model.forward(arguments, False)
        back = torch.block_diag(self.synthesis, torch.eye(self.inputs).to(self.synthesis))
        return lambda arguments: model.forward(arguments @ back, False) @ self.analysis

    def _term(self, term: Term, outputs: Tensor) -> Projected:
        parts = dict(term.named_children())
        return Projected(
            coefficients=term.coefficients,
            metric=self.metric,
            inner=deepcopy(term).without_posterior(),
            outputs=outputs,
            **parts,
        )

    def drift(self, parts: list[Term], dictionary: Dictionary, rate: Tensor) -> SmoothModel:
        """The model in working coordinates, with a pull onto the subspace."""
        if self.is_whole:
            return SmoothModel.of(parts)
        rank = len(self.synthesis)
        same = dictionary.trend([(k + 1,) for k in range(rank)], torch.eye(rank).to(rate))
        parts = [self._term(part, self.synthesis) for part in parts]
        return SmoothModel.of(
            parts, self._term(same, self.synthesis), rate.expand(len(self.analysis))
        )

    def diffusion(self, kicks: Diffusion, points: Tensor) -> Diffusion:
        """The diffusion in working coordinates, for data at the arguments ``points``."""
        if self.is_whole:
            return kicks
        same = torch.eye(len(kicks.entries)).to(points)
        part = {"varying": self._term(kicks.varying, same)} if kicks.depends_on_state else {}
        bounds = torch.stack(points.aminmax(dim=0))
        return Diffusion(
            axes=self.synthesis,
            constant=kicks.constant,
            entries=kicks.entries,
            bounds=bounds,
            **part,
        )
