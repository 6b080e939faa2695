"""A fit with hidden variables as the parts of an ordinary field."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchvf.data.layout import Layout
from torchvf.data.trajectories import Trajectories
from torchvf.estimators.hidden.moves import system_of
from torchvf.estimators.hidden.records import Records, saturation
from torchvf.estimators.hidden.system import System
from torchvf.inference.parameters import Fit, faithful_damping
from torchvf.model.chart import Chart
from torchvf.model.diffusion import Diffusion
from torchvf.model.nodes import Nodes
from torchvf.model.observation import Observation
from torchvf.model.posterior import SparsePosterior, square_root
from torchvf.model.ridges import JointModel

PASSED = 3.0  # noise deviations by which the paths must pass a limit, for it to be one


class Hidden(NamedTuple):
    """What a field adopts."""

    layout: Layout
    findings: dict[str, Any]  # the entries of its `Report`
    parts: dict[str, nn.Module]


def unused_name(own: list[str], stem: str, taken: set[str]) -> str:
    options = (*own, *(f"{stem}{i}" for i in range(1, len(taken) + 2)))
    return next(name for name in options if name not in taken)


def named_rates(system: System, records: Records) -> dict[int, int]:
    """The rates of the user's own columns; those of principal components get no name."""
    return system.rates if system.measured == records.data.dim else {}


def widened_layout(system: System, records: Records, layout: Layout) -> Layout:
    """Rates are ``NAME_rate``, constants ``c1``, ``c2``, ..., and the others ``h1``, ``h2``, ..."""
    names, taken = list(layout.names), {*layout.names, *layout.input_names, layout.time_name}
    rates = {variable: column for column, variable in named_rates(system, records).items()}
    for variable in range(system.measured, system.width):
        stem = "h" if variable < system.width - system.constants else "c"
        own = [f"{records.data.names[rates[variable]]}_rate"] if variable in rates else []
        names.append(unused_name(own, stem, taken))
        taken.add(names[-1])
    return replace(layout, names=tuple(names), hidden=system.width - system.measured)


def widened_chart(system: System, records: Records, paths: Nodes, noise: Tensor) -> Chart:
    """With the hidden columns, a rate in its own units; ``noise`` ``(M,)`` is the readings'."""
    chart, hidden = records.chart, system.width - system.measured
    scale, frame = pad(chart.scale, (0, hidden), value=1.0), chart.frame
    for column, variable in named_rates(system, records).items():
        scale[variable] = scale[column] * system.rate * system.table[1 + variable, column]
    own = noise * chart.scale if system.measured == records.data.dim else chart.noise
    if records.axes is not None:
        frame = frame @ records.axes if frame.numel() else records.axes
    x, v = chart.lift(paths.x[paths.valid]), paths.v[paths.valid]
    return chart.with_parts(
        centre=pad(chart.centre, (0, hidden)),
        scale=scale,
        noise=torch.cat([own, noise.mean() * scale[len(own) :]]),
        frame=torch.block_diag(frame, torch.eye(hidden).to(frame)) if frame.numel() else frame,
        rate=(v.square().sum(1).mean() / x.var(0).sum())
        .sqrt()
        .nan_to_num()
        .clamp(min=chart.rate / 10),
        noise_law=None,
    )


def joint_model(fit: Fit) -> JointModel:
    """The drift with its posterior, given the feedthrough and the constants' units."""
    system = system_of(fit)
    open_ = system.flat(~_units_of_constants(system), 1, 0).bool()
    precision = torch.linalg.inv_ex(fit.covariance(faithful_damping(fit))).inverse
    modes = square_root(torch.linalg.inv_ex(precision[open_][:, open_]).inverse).T
    errors = [system.blocks((0 * system.values).masked_scatter(open_, mode)) for mode in modes]
    table = torch.stack([0 * system.table, *(system.rate * each[0] for each in errors)])
    weights = torch.stack([0 * system.weights, *(each[1] for each in errors)])
    parts = {}
    for i, (term, own) in enumerate(
        zip((system.trend, system.ridges), table.tensor_split([len(system.terms)], 1), strict=True)
    ):
        rows = torch.arange(own.shape[1], device=own.device).expand(system.width, -1)
        posterior = SparsePosterior(rows=rows, roots=own.permute(2, 1, 0), is_joint=True)
        parts[f"part{i}"] = term.with_posterior(posterior)
    return JointModel(
        contraction=table.new_empty(0), coefficient_errors=table, weight_errors=weights, **parts
    )


def _units_of_constants(system: System) -> Tensor:
    """The entries of the table that set each constant's scale and origin, which are arbitrary."""
    fixed = torch.zeros_like(system.free)
    for atom in range(system.width - system.constants + 1, system.width + 1):
        is_first_power = fixed.new_tensor([term.count(atom) == 1 for term in system.terms])
        sizes = system.table[: len(system.terms)].abs() * is_first_power[:, None]
        term, row = divmod(int(sizes.argmax()), system.width)
        if sizes.any():
            fixed[term, row] = True
            if (rest := tuple(a for a in system.terms[term] if a != atom)) in system.terms:
                fixed[system.terms.index(rest), row] = True
    return fixed


def observation(
    fit: Fit, records: Records, data: Trajectories, chart: Chart, miss: Tensor | None
) -> Observation:
    """For the user's ``data`` and the whole ``chart``; ``miss`` is in working coordinates."""
    system = system_of(fit)
    room, read = (0, system.width - system.measured), slice(data.dim)
    gains = chart.decode_change(pad(system.direct, room))[:, read]
    # Readings also pile up at a steady state, which the paths do not pass.
    limits, reached = saturation(data), chart.decode(fit.linear.nodes.x[fit.linear.nodes.valid])
    low, high = reached[:, read].aminmax(dim=0)
    passed = torch.stack([limits[0] - low, high - limits[1]]) > PASSED * chart.noise[read]
    return Observation(
        limits=limits.where(passed, limits.new_tensor([[-torch.inf], [torch.inf]])),
        feedthrough=gains / chart.input_scale[:, None],
        centre=chart.input_centre,
        miss=chart.scale[:0]
        if miss is None
        else chart.decode_variance(pad(miss, room) ** 2).sqrt(),
        memory=fit.redundancy * max(records.condenser.width, float(chart.step)),
    )


def diffusion(fit: Fit) -> Diffusion:
    kicks, arguments = fit.model.kicks, system_of(fit).arguments
    return Diffusion(
        axes=torch.eye(len(kicks)).to(kicks)[kicks > 0],
        constant=kicks[kicks > 0].diag(),
        entries=kicks[:0].long(),
        bounds=kicks.new_zeros(2, arguments),
    )
