"""What a field leaves of the data, read for the ways in which a fit can mislead."""

from functools import partial

import torch
from torch import Tensor

from torchvf.inference.integral import at
from torchvf.inference.preparation import Prepared
from torchvf.inference.statespace import MAX_WIDTH
from torchvf.model.chart import Chart
from torchvf.model.drift import Model
from torchvf.model.envelope import Envelope
from torchvf.model.nodes import Nodes
from torchvf.numerics.quadrature import over_steps
from torchvf.numerics.regression import Moments
from torchvf.numerics.stepping import rk4_step

NODES, CELLS = 3000, 2**16  # that are looked at: for an autoregression, and for a transient
LAGS, ROWS_PER_TERM = 6, 5  # of an autoregression; with fewer rows it is not tried
MIN_TESTS = 30  # its predictions: fewer could beat a field by luck
FASTEST, PARTS = 32, 2  # steps that are followed in search of a missed transient, each in parts
MAX_ALIKE = 0.95  # correlation of neighbouring residuals: more cannot be measured in a window
STRETCH = 0.3  # over the data's rate: a field's error stays about the same for twice as long
LUCK, JITTER = 1.0, 0.3  # standard errors, and the share of the noise that smoothing leaves
NOISE_REACH = 4.0  # deviations: no step among many thousands is farther off by noise alone


def autoregression_misses(prepared: Prepared, ahead: int) -> Tensor | None:
    """The held-out mean squared miss of a linear prediction ``ahead`` nodes from the last few."""

    def rows(nodes: Nodes) -> tuple[Tensor, Tensor, Tensor]:
        y, u, seen = (
            a.unfold(1, LAGS + ahead, 1)[nodes.valid[:, LAGS + ahead - 1 :]]
            for a in (nodes.y, nodes.u, nodes.weight[..., None] * nodes.seen.expand_as(nodes.y))
        )
        whole = seen[..., :LAGS].flatten(1).all(1)  # a filled cell has seen the future
        y, u, seen = y[whole], u[whole], seen[whole]
        design = torch.cat([y[..., :LAGS].flatten(1), u.flatten(1)], 1)
        return torch.constant_pad_nd(design, (0, 1), 1.0), y[..., -1], seen[..., -1]

    length = min(prepared.train.t.shape[1], prepared.held.t.shape[1])
    if length < LAGS + ahead or len(prepared.noise) > MAX_WIDTH:
        return None
    (design, targets, _), (tests, truth, weight) = (
        rows(nodes.thinned(NODES)) for nodes in (prepared.train, prepared.held)
    )
    if len(design) < ROWS_PER_TERM * design.shape[1] or len(tests) < MIN_TESTS:
        return None
    misses = tests @ Moments.of(design, targets, len(design)).ridge() - truth
    return (weight * misses**2).sum() / weight.sum()


def transient_error(prepared: Prepared, model: Model, envelope: Envelope) -> float:
    """What the fastest steps are missed by, beyond noise, over the RMS velocity of all steps.

    Rollouts hardly notice a brief transient, though the field is largest there.
    """
    nodes = prepared.nodes.thinned(max(CELLS // len(prepared.noise), NODES // 3))
    chart, real = prepared.chart, nodes.valid[:, 1:]
    variance = (nodes.weight[..., None] * nodes.seen).reciprocal()
    reach = NOISE_REACH * prepared.noise * (variance[:, 1:] + variance[:, :-1])[real].sqrt()
    steps, moves = nodes.steps[real], nodes.y.diff(dim=1)[real]
    speeds = ((moves.abs() - reach).clamp(min=0) / steps).square().sum(1)
    fastest = speeds.topk(min(FASTEST, len(speeds))).indices
    first, u = nodes.y[:, :-1][real][fastest], nodes.middle_inputs[real][fastest]

    def velocity(w: Tensor, u: Tensor) -> Tensor:
        return envelope.fence.drift(chart, model.forward, w, u if u.numel() else None, True)

    last = first
    for _ in range(PARTS):
        last = rk4_step(velocity, last, steps[fastest] / PARTS, [u] * 3)
    misses = (last - first - moves[fastest]).abs().fmin(moves[fastest].abs())
    missed = ((misses - reach[fastest]).clamp(min=0) / steps[fastest]).square().sum()
    total = speeds.maximum(nodes.v[:, :-1][real].square().sum(1)).sum()
    return float((missed / total.clamp(min=1e-300)).sqrt())


def redundancy(misses: Tensor) -> float:
    """How many ``misses`` ``(W, L, K)`` say as much as one, if they are alike as filtered noise is.

    Zeros are not observed, and are skipped.
    """
    order = (misses != 0).to(torch.uint8).sort(dim=1, descending=True, stable=True).indices
    misses = (misses / misses.square().mean((0, 1)).sqrt()).nan_to_num().gather(1, order)
    first, second = misses[:, :-1] * (misses[:, 1:] != 0), misses[:, 1:]
    alike = (first * second).sum() / (first.norm() * second.norm() + 1e-300)
    alike = float(alike.clamp(0, MAX_ALIKE))
    return (1 + alike) / (1 - alike)


def shown_error(held: Nodes, chart: Chart, trial: Model) -> Tensor:
    """The least squared error of the velocity that these windows show, summed over outputs.

    Noise in what a field misses on one stretch has nothing to do with that on the next; the
    field's own error does. Noise in the states at which it is read is allowed for.
    """
    velocity = partial(trial.forward, pull=False)
    slopes = at(velocity, held.quadrature(chart))
    left = held.y[:, 1:] - over_steps(held.steps, slopes).cumsum(1)
    left = torch.cat([held.y[:, :1], left], 1)
    lag = min(max(round(STRETCH / float(chart.rate) / held.step), 1), (left.shape[1] - 2) // 2)
    real = held.valid[:, 2 * lag + 1 :]
    rates = (left[:, lag:] - left[:, :-lag]) / (held.t[:, lag:] - held.t[:, :-lag])[..., None]
    products = (rates[:, : -lag - 1] * rates[:, lag + 1 :]).sum(2)[real]
    if len(products) < 2:
        return products.new_zeros(())
    raw = at(velocity, held.with_states(held.y, held.v).arguments(chart))
    jitter = (raw - slopes[:, : 2 * left.shape[1] - 1 : 2])[held.valid].square().sum(1).mean()
    return products.mean() - LUCK * products.std() / len(products) ** 0.5 - JITTER * jitter
