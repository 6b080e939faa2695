"""The data as nodes in the components that move."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.estimators.stochastic.likelihood import Fit
from torchvf.estimators.stochastic.sampling import MAX_PARTS, Sampler
from torchvf.estimators.stochastic.subspace import Subspace
from torchvf.inference.condensing import Condensed
from torchvf.inference.preparation import Prepared, hold_out
from torchvf.inference.scaling import Blocks
from torchvf.model.nodes import Nodes
from torchvf.numerics.stepping import stiffness
from torchvf.numerics.windows import thin

MAX_TURN = 0.6  # a step times the drift's Jacobian; longer steps are cut into parts
POINTS = 2048  # that show where the data lie


class Source:
    """Its sampling starts plain, and is refined once a first drift shows how fast it turns."""

    def __init__(
        self, data: Trajectories, validation: Trajectories | None, prepared: Prepared, seed: int
    ) -> None:
        self.prepared, self.blocks = prepared, Blocks.of(data, seed)
        self.space = Subspace.of(prepared.nodes, prepared.chart, prepared.noise)
        self.sampler = Sampler.of(prepared.condenser, self.blocks, self.space.analysis)
        self.first = next(self.sampler.chunks(self.blocks))
        self.given = validation and next(self.sampler.chunks(Blocks.of(validation, seed)), None)

    @property
    def origin(self) -> Tensor:
        """``(F + U,)``: the arguments at which the user's columns and inputs are zero."""
        chart = self.prepared.chart
        w = (chart.encode(0 * chart.centre) @ self.space.analysis).index_fill(0, chart.angles, 0)
        return torch.cat([chart.lift(w), chart.encode_inputs(0 * chart.input_centre)])

    def reduced(self, flat: Condensed) -> Nodes:
        return self.space.reduced(self.sampler.windows(flat))

    def all(self) -> Iterator[Nodes]:
        return map(self.reduced, self.sampler.chunks(self.blocks))

    def parts(self, nodes: Nodes) -> tuple[Nodes, Nodes]:
        if self.given:
            return nodes, self.sampler.windows(self.given)
        out = hold_out(nodes)
        return nodes[~out], nodes[out]

    def split(self) -> tuple[Nodes, Nodes]:
        """The windows to train on, and those to hold out."""
        train, held = self.parts(self.sampler.windows(self.first))
        return self.space.reduced(train), self.space.reduced(held)

    def follow(self, fit: Fit, nodes: Nodes) -> None:
        """From now on, cut the steps that are too long for this drift."""
        rows, chart = thin(nodes.count, POINTS), self.prepared.chart
        x, u = nodes.y[nodes.valid][rows], nodes.u[nodes.valid][rows]
        pace = stiffness(lambda x: fit.drift(torch.cat([chart.lift(x), u], 1)), x)
        longest = min(max(MAX_TURN / (pace + 1e-300), 2 * nodes.step / MAX_PARTS), 4 * nodes.step)
        self.sampler = replace(self.sampler, longest=longest)
