"""From the search's drift to the fit on all windows, and its free runs on the held-out ones."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchvf.estimators.hidden.kicks import FIRST_KICKS
from torchvf.estimators.hidden.moves import (
    HISTORY,
    kicked,
    on_paths,
    restated,
    system_of,
    with_columns,
)
from torchvf.inference.collocation import halved
from torchvf.inference.parameters import Fit, improve, level
from torchvf.model.nodes import Nodes
from torchvf.model.timing import with_jumps
from torchvf.numerics.integrate import integrate
from torchvf.numerics.kalman import Kalman

MAX_TURN = 0.45  # a step times the Jacobian: the collocation then errs by 6e-5 of each radian
MAX_NODES = 32_000  # times two columns: the final fit takes no more
LOST = 30.0  # times the misfit of the search's worst window: such a window is on a wrong path
STEPS = 6
FOLDS = 5
HORIZON = 16.0  # of a run without inputs, over the data's rate, as for other fields


class Runs(NamedTuple):
    """Free runs on held-out windows, in the working coordinates of the measured columns."""

    readings: Tensor  # (N, M)
    predicted: Tensor  # (N, M)
    still: Tensor  # (N, M) a prediction that stays where each run begins
    weight: Tensor  # (N, M) zero where there is no reading
    horizon: float
    doubts: Tensor  # (2,) the variance that the starts' errors grow to, and that the kicks add


def placed(fit: Fit, nodes: Nodes, halvings: int) -> Fit:
    """The fit on other windows of the measured columns. Ever smaller kicks lead their paths in."""
    system = system_of(fit)
    nodes = with_columns(nodes, nodes.x.new_zeros(*nodes.t.shape, system.width - system.measured))
    for _ in range(halvings):
        nodes = halved(nodes)
    own, fit = fit.model.kicks, restated(fit, system, nodes)
    moving = torch.as_tensor(fit.model.slack) > 0
    for share in (1, 0.1, 0.01):
        kicks = own.clamp(min=share * FIRST_KICKS * system.rate**0.5) * moving
        fit = on_paths(fit.with_noise(kicks=kicks), 2)
    return on_paths(fit.with_noise(kicks=own), 2)


def halvings(fit: Fit, done: int) -> int:
    """How often the steps between readings must be halved, where the fit's were ``done`` times."""
    return min(done + sum(fit.linear.turn > MAX_TURN * 2**more for more in range(2)), 2)


def refitted(fit: Fit, nodes: Nodes, halvings: int) -> Fit:
    """The fit after steps on these windows, without any whose paths cannot be found."""
    worst = LOST * fit.linear.misfit().max()
    fit = placed(
        fit, nodes.thinned(2 * MAX_NODES // (2**halvings * max(system_of(fit).width, 2))), halvings
    )
    if (sound := fit.linear.misfit() < worst).any():
        fit = restated(fit, system_of(fit), fit.linear.nodes[sound])
    groups = kicked(system_of(fit)) if fit.model.kicks.any() else []
    return level(improve(fit, STEPS), groups, 1 + len(groups))


def free_runs(fit: Fit, held: Nodes, halvings: int) -> Runs:
    """Each window's rest, from the state that its first readings show."""
    system, chart = system_of(fit), fit.model.chart
    first = max(min(int(held.valid.sum(1).median()) // HISTORY, held.t.shape[1] - 2), 1)
    start = placed(fit, _between(held, 0, first + 1), halvings).linear.nodes.x[:, -1]
    length = held.t.shape[1] if system.inputs else round(HORIZON / float(chart.rate) / held.step)
    rest = _between(held, first, first + length + 1)
    times, u, given = rest.t, rest.u, slice(1, None)
    if rest.held is not None:
        (times, u), given = with_jumps(times, u, rest.held), slice(3, None, 2)

    def velocity(x: Tensor, u: Tensor | None) -> Tensor:
        return system.drift(chart.lift(x) if u is None else torch.cat([chart.lift(x), u], 1))

    options = {
        "scale": torch.ones_like(start[0]),
        "tolerance": 1e-5,
        "max_steps": 20 * times.shape[1],
    }
    states = integrate(velocity, start, times, u if system.inputs else None, **options).states  # type: ignore[arg-type]
    predicted = states[:, given, : system.measured] + rest.u[:, 1:] @ system.direct
    if fit.model.limits is not None:
        predicted = predicted.clamp(*fit.model.limits)
    weight = (rest.weight[..., None] * rest.seen).expand_as(rest.y)[:, 1:]
    horizon, steps = float((rest.t[:, -1] - rest.t[:, 0]).median()), rest.t.shape[1] - 1
    doubts = _doubts(fit, first * 2**halvings, steps * 2**halvings)
    parts = rest.y[:, 1:], predicted, predicted[:, :1].expand_as(predicted), weight
    readings, predicted, still, weight = (part.flatten(0, 1) for part in parts)
    return Runs(readings, predicted, still, weight, horizon, doubts)


def cross_validated(whole: Fit, nodes: Nodes, halvings: int) -> Runs:
    """`free_runs` on each window in turn. The rare events of a short record decide its errors."""
    folds = []
    own, places = whole.linear.nodes, torch.arange(len(nodes), device=nodes.t.device)
    for out in places.chunk(FOLDS):
        others = ~torch.isin(places, out)
        if len(own) == len(nodes):  # their paths are known
            trial = improve(restated(whole, system_of(whole), own[others]), 2 * STEPS)
        else:
            trial = refitted(whole, nodes[others], halvings)
        folds.append(free_runs(trial, nodes[out], halvings))
    readings, predicted, still, weight = (torch.cat([fold[i] for fold in folds]) for i in range(4))  # type: ignore[misc]
    return Runs(readings, predicted, still, weight, *folds[0][4:])


def _doubts(fit: Fit, first: int, steps: int) -> Tensor:
    """See `Runs`. They are taken on the fitted windows, whose flow is at hand."""
    linear, read = fit.linear, fit.model.sensors
    places = torch.arange(linear.nodes.t.shape[1], device=read.device)[:, None, None]
    sensor, process = linear.observation[0] * (places <= first), fit.model.process(linear.flow)
    first, variances = min(first, len(places) - 2), []
    for kicks in (process * (places[1:] <= first), process):
        kalman = Kalman(fit.model.start(linear.nodes), linear.flow.transition, kicks, sensor)
        ahead = torch.stack(kalman.predicted[first + 1 :][:steps]).diagonal(dim1=2, dim2=3)
        variances.append(ahead[..., read].nan_to_num(1).clamp(0, 1).sum(2).mean())
    return torch.stack([variances[0], (variances[1] - variances[0]).clamp(min=0)])


def _between(nodes: Nodes, first: int, stop: int) -> Nodes:
    parts = "t", "weight", "seen", "y", "x", "v", "u"
    return replace(nodes, **{name: getattr(nodes, name)[:, first:stop] for name in parts})
