"""Drift and noises by instrumental variables: no filter, so at any width.

Increments are regressed on the mean of the basis at their two ends. That mean holds the step's
kick and the sensors' noise, so it is replaced by what the sample before the step predicts of it.
"""

from functools import reduce
from operator import add

import torch
from torch import Tensor

from torchvf.estimators.stochastic.drift import Drift
from torchvf.estimators.stochastic.library import Library
from torchvf.inference.integral import Basis, at
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.regression import Moments, Ridge

CHUNK_ROWS = 4096
FEW = 1000  # steps


def _means(function: Basis, nodes: Nodes, chart: Chart) -> Tensor:
    """The mean of a function at the observed ends of each step."""
    nodes = nodes.with_states(nodes.y, nodes.v)
    values = at(function, nodes.arguments(chart))
    ends = values[:, 1:] if nodes.held is None else at(function, nodes.end_arguments(chart))
    return (values[:, :-1] + ends) / 2


def first_stage(nodes: Nodes, chart: Chart, library: Library) -> Moments:
    """The sums for the basis and the velocity of each step, as targets of the instruments."""
    basis = library.basis(torch.ones(len(library), dtype=torch.bool, device=nodes.t.device))

    def sums(some: Nodes) -> Moments:
        real, steps = some.valid[:, 2:], some.steps[:, 1:]
        inputs = some.middle_inputs[:, 1:]  # known ahead, unlike the state
        past = at(basis, torch.cat([chart.lift(_last_seen(some)[:, :-2]), inputs], 2))
        means, changes = _means(basis, some, chart)[:, 1:], some.y[:, 1:].diff(dim=1)
        weight = (2 / (steps + nodes.step))[real].sqrt()  # kicks and sensors share the variance
        targets = torch.cat([means * steps, changes], 2)[real] * weight
        return Moments.of((past * steps)[real] * weight, targets, len(targets))

    size = max(CHUNK_ROWS // nodes.t.shape[1], 1)
    return reduce(add, (sums(nodes[i : i + size]) for i in range(0, len(nodes), size)))


def _last_seen(nodes: Nodes) -> Tensor:
    """``y`` with missing cells held from before, since an interpolation would know the future."""
    rows = torch.arange(nodes.t.shape[1], device=nodes.t.device)[:, None] * (nodes.seen > 0)
    return nodes.y.gather(1, rows.cummax(1).values.expand_as(nodes.y))


def second_stage(library: Library, sums: Moments) -> Drift:
    return Drift.of(library, *_predicted(library, sums))


def dense(library: Library, sums: Moments) -> Basis:
    """A quick drift, under one ridge and with no search for terms."""
    moments, rows = _predicted(library, sums)
    ridge = Ridge.solve(moments.of_columns(rows))
    basis = library.basis(torch.isin(torch.arange(len(library)).to(rows), rows))
    coefficients = ridge.axes @ (ridge.shrinkage * ridge.cross)
    return lambda arguments: basis(arguments) @ coefficients


def _predicted(library: Library, sums: Moments) -> tuple[Moments, Tensor]:
    """The sums for the predicted basis, and the rows to use.

    Few data get lines alone: many weak instruments would predict the kicks by chance.
    """
    size, top = len(library), torch.inf if sums.count > FEW else 1
    rows = (library.degrees <= top).nonzero()[:, 0]
    sums = sums.of_columns(rows)
    products = sums.cross.T @ sums.ridge(1e-9 * sums.gram.diagonal())
    changes = sums.products[size:, size:]
    moments = Moments(products[:size, :size], products[:size, size:], changes, sums.count)
    return moments, rows


def misses(nodes: Nodes, chart: Chart, drift: Basis) -> Tensor:
    """``(W, L - 1, K)``: what the drift leaves of each increment; zero in padding."""
    return nodes.y.diff(dim=1) - nodes.steps * _means(drift, nodes, chart)


def noises(nodes: Nodes, chart: Chart, drift: Basis) -> tuple[Tensor, Tensor]:
    """The sensors' variances ``(K,)`` and the diffusion ``(K, K)``.

    A sample's noise enters the steps on both sides of it with opposite signs, and a kick only one.
    """
    left, real = misses(nodes, chart, drift), nodes.valid[:, 2:]
    now, later = left[:, :-1][real], left[:, 1:][real]
    shared = now.T @ later / len(now)
    total = (now.T @ now + later.T @ later) / (2 * len(now))
    variances = (-shared.diagonal()).clamp(min=0).minimum(total.diagonal() / 2)
    diffusion = (total - 2 * variances.diag()) / nodes.steps[nodes.valid[:, 1:]].mean()
    return variances * nodes.weight[nodes.valid].mean(), diffusion
