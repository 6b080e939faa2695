"""A law on windows of the data, in coordinates that follow its hidden states."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvf.estimators.parametric.laws import Law
from torchvf.inference.collocation import Collocation
from torchvf.inference.parameters import Fit, Parameters
from torchvf.inference.statespace import Linearised
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.kalman import Gaussian
from torchvf.numerics.windows import cut_evenly, offsets_of

BREADTH = 10.0  # of a parameter's prior, over its value or its balanced size
FIRST_KICKS = 0.5  # times the root of the data's rate: the paths then keep to the data
DRIVEN = 0.05  # of those on a hidden state: it then follows its equation, driven by the data
EXTENT = 1.5  # of a hidden state, over its standard deviation, as for measured columns
SHRINK = 0.1  # the most that a hidden state's scale falls at once
OPEN = 100.0  # scales by which a hidden start may be off, once nothing is assumed of it ...
DIGITS = 3e4  # ... or this many times the noise, for the filter's digits


class Start(NamedTuple):
    values: Tensor  # (P + H,) the parameters, and the hidden states' centres
    mix: Tensor  # (2 M, H) from the measured columns and their rates to the hidden paths


@dataclass(frozen=True, kw_only=True)
class OpenStarts(Collocation):
    """Nothing is assumed of the hidden starts, so that they neither bias nor pin a parameter."""

    def start(self, nodes: Nodes) -> Gaussian:
        width = (DIGITS * self.noise[self.sensors].min()).clamp(1, OPEN)
        widths = width.repeat(len(self.noise)).index_fill(0, self.sensors, 1)
        return Gaussian(0 * nodes.x[:, 0], widths.square().diag().expand(len(nodes), -1, -1))


@dataclass(frozen=True)
class Problem:
    law: Law
    chart: Chart  # of the measured columns
    noise: Tensor  # (M,) what a smoother takes for their noise, in working coordinates
    sizes: Tensor  # (P + H,) of the parameters and the hidden states, from their balance

    @property
    def first_kicks(self) -> Tensor:
        shares = pad(torch.ones_like(self.noise), (0, self.law.layout.hidden), value=DRIVEN)
        return FIRST_KICKS * self.chart.rate.sqrt() * shares

    def first_fit(self, start: Start, nodes: Nodes) -> Fit:
        """On windows of the measured columns."""
        values, hidden = start.values.tensor_split([len(self.law.parameters)])
        chart = self.chart_with(hidden, hidden.abs().maximum(self.sizes[len(values) :].abs() / 2))
        parameters = self.parameters(chart, values)
        model = Collocation(
            chart,
            parameters.drift(values),
            pad(self.noise, (0, len(hidden)), value=float(self.noise.mean())),
            sensors=torch.arange(self.law.measured, device=values.device),
            kicks=self.first_kicks,
        )
        paths = torch.cat([nodes.x, nodes.v / chart.rate], 2) @ start.mix
        nodes = self.padded(nodes).on_path(torch.cat([nodes.x, paths], 2))
        return Fit(parameters, Linearised(model, nodes))

    def padded(self, nodes: Nodes) -> Nodes:
        """With the hidden columns, unseen and at their centres."""
        room, seen = (0, self.law.layout.hidden), nodes.seen.expand_as(nodes.y)
        y, x, v, seen = (pad(part, room) for part in (nodes.y, nodes.x, nodes.v, seen))
        return replace(nodes, y=y, x=x, v=v, seen=seen)

    def chart_with(self, centre: Tensor, scale: Tensor) -> Chart:
        """With hidden columns ``(H,)``."""
        chart = self.chart
        return chart.with_parts(
            centre=torch.cat([chart.centre, centre]),
            scale=torch.cat([chart.scale, scale]),
            noise=torch.cat([chart.noise, self.noise.mean() * scale]),
            noise_law=None,
        )

    def parameters(self, chart: Chart, values: Tensor) -> Parameters:
        """Under a prior about the values themselves, which bounds steps and biases nothing."""
        spread = BREADTH * values.abs().maximum(self.sizes[: len(values)].abs())
        return Parameters(partial(self.law.drift, chart), values, values, spread)

    def recentred(self, fit: Fit) -> Fit:
        """The same paths, with the hidden coordinates and the prior centred on what was found."""
        old, nodes, hidden = fit.model.chart, fit.linear.nodes, slice(self.law.measured, None)
        x, chart = old.decode(nodes.x), old
        if self.law.layout.hidden:
            found = x[nodes.valid][:, hidden]
            scale = EXTENT * (found - found.mean(0)).square().mean(0).sqrt()
            chart = self.chart_with(found.mean(0), scale.maximum(SHRINK * old.scale[hidden]))
        parameters = self.parameters(chart, fit.parameters.values)
        model = parameters.applied(replace(fit.model, chart=chart))
        linear = Linearised(model, nodes.on_path(chart.encode(x)))
        return replace(fit, parameters=parameters, linear=linear)


def on(fit: Fit, nodes: Nodes) -> Fit:
    """The fit on other windows."""
    return replace(fit, linear=Linearised(fit.model, nodes))


def cut(nodes: Nodes, length: int) -> Nodes:
    """The windows in pieces of at most ``length`` nodes."""
    window, node = nodes.valid.nonzero().T
    first, last = cut_evenly(offsets_of(node == 0), length)
    rows = first[:, None] + torch.arange(int((last - first).max()) + 1, device=first.device)
    at = window[first, None], node[rows.minimum(last[:, None])]
    parts = {name: getattr(nodes, name)[at] for name in ("seen", "y", "x", "v", "u")}
    t, weight = nodes.t[at], nodes.weight[at] * (rows <= last[:, None])
    return Nodes(t - t[:, :1], weight, group=nodes.group[window[first]], held=nodes.held, **parts)
