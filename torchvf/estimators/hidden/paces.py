"""Data too wide for a filter: the columns are taken as the state, and each run gets its pace."""

from collections.abc import Callable
from dataclasses import asdict, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchvf.data.trajectories import Trajectories
from torchvf.estimators.base import Estimator
from torchvf.estimators.hidden.constants import MIN_RUNS
from torchvf.estimators.hidden.result import Hidden, unused_name
from torchvf.inference.choice import clearly_better
from torchvf.inference.condensing import WINDOW
from torchvf.inference.preparation import TUNING_NODES
from torchvf.model.chart import Chart
from torchvf.model.envelope import Envelope
from torchvf.model.nodes import Nodes
from torchvf.model.paced import Paced
from torchvf.numerics.windows import owners, thin, window_rows

LOG_PACES = (-0.4, 0.4, 161)  # tried for each run: from two thirds to half as fast again
HORIZON = 12.0  # of the rollouts that show a pace, over the data's rate: about two periods
POINTS = 48  # at which each is compared with its run
LEAST_GAIN = 0.03  # share of those rollouts' squared miss that paces must remove
PRECISION = 0.05  # of a pace, over the spread of paces: what a forecast takes for its noise

Plain = Callable[[Trajectories], Estimator]


def fit_paced(data: Trajectories, plain: Plain, must: bool) -> Hidden:
    """The ``plain`` fit, with a pace if the runs differ in that or it ``must`` have one."""
    field = plain(data)
    if data.u is None and len(data) >= MIN_RUNS:
        flat = Trajectories.from_flat(data.y, data.t, data.offsets, None, data.layout)
        states = torch.cat(list(field.denoise(flat))).double()
        paces, gains = _log_paces(field, data, states)
        if must or clearly_better(gains, len(data), LEAST_GAIN):
            first, owner = data.t[data.offsets[:-1]], owners(data.offsets)
            t = (data.t - first[owner]) * (paces - paces.mean())[owner].exp()
            shared = plain(Trajectories.from_flat(data.y, t, data.offsets, None, data.layout))
            # Measured anew, they also undo the slowness that smoothing leaves in a field.
            return _with_pace(shared, data, states, _log_paces(shared, data, states)[0])
    note = "No hidden variables: the data span too many directions for any but a pace of each run."
    found = asdict(replace(field.report, notes=[*field.report.notes, note]))
    return Hidden(field.layout, _entries(found), dict(field.named_children()))


def _log_paces(field: Estimator, data: Trajectories, states: Tensor) -> tuple[Tensor, Tensor]:
    """``(n,)`` each: the pace at which a rollout best follows each run, and the share it gains."""
    first, owner = data.offsets[:-1], owners(data.offsets)
    elapsed, horizon = data.t - data.t[first][owner], HORIZON / float(field.scales.rate)
    counts = owner[elapsed <= horizon].bincount()
    rows = first[:, None] + torch.arange(POINTS, device=first.device) * counts[:, None] // POINTS
    logs = torch.linspace(*LOG_PACES).to(elapsed)
    grid = torch.linspace(0, 1.001, 20 * POINTS).to(elapsed) * elapsed[rows].max() * logs[-1].exp()
    costs = []
    for some in rows.split(64):
        paths = field.rollout(states[some[:, 0]], grid) / field.scales.scale
        targets = states[some] / field.scales.scale
        places = (elapsed[some][:, None] * logs.exp()[:, None] / grid[1]).round().long()
        squares = torch.cdist(paths.nan_to_num(), targets.nan_to_num()).square()  # (n, G, POINTS)
        costs.append(squares.gather(1, places).mean(2))
    least, best = (table := torch.cat(costs)).min(1)
    usual = table[:, int(best.median())]
    return logs[best], (usual - least) / usual.mean()


def _with_pace(field: Estimator, data: Trajectories, states: Tensor, paces: Tensor) -> Hidden:
    """``field`` as the shared part of one with a last column ``log_pace``."""
    spread, chart = max(float(paces.std()), 1e-3), field.chart
    model = Paced(shared=field.model, place=field.envelope.points.shape[1], spread=spread)
    parts: dict[str, Tensor | nn.Module] = {
        "centre": pad(chart.centre, (0, 1)),
        "scale": pad(chart.scale, (0, 1), value=spread),
        "noise": pad(chart.noise, (0, 1), value=PRECISION * spread),
        "span": torch.stack(data.t.aminmax()),
    }
    if chart.frame.numel():
        parts["frame"] = torch.block_diag(chart.frame, chart.frame.new_ones(1, 1))
    chart = chart.with_parts(noise_law=None, **parts)  # type: ignore[arg-type]
    states = torch.cat([states, paces[owners(data.offsets), None]], 1)
    envelope = Envelope.around(_nodes(data, chart.encode(states), chart, model), chart)
    layout, report = data.layout, field.report
    name = unused_name(["log_pace"], "c", {*layout.names, layout.time_name})
    found = asdict(replace(report, hidden=1, settings={"hidden": [name]} | report.settings))
    layout = replace(layout, names=(*layout.names, name), hidden=1)
    return Hidden(layout, _entries(found), {"chart": chart, "envelope": envelope, "model": model})


def _nodes(data: Trajectories, w: Tensor, chart: Chart, model: Paced) -> Nodes:
    rows, valid = window_rows(data.offsets, WINDOW)
    some = thin(len(rows), TUNING_NODES // WINDOW)
    rows, weight, x = rows[some], valid[some].to(w), w.nan_to_num()[rows[some]]
    v = model.forward(chart.lift(x.flatten(0, 1)), False).view_as(x)
    t, group = data.t[rows] - data.t[rows[:, :1]], owners(data.offsets)[rows[:, 0]]
    return Nodes(t, weight, weight[..., None], x, x, v, x[..., :0], group)


def _entries(report: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in report.items() if name != "estimator"}
