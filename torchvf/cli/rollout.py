"""``torchvf rollout``."""

from argparse import Namespace
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchvf.cli import tables
from torchvf.data.layout import Layout, listed
from torchvf.data.readers.files import read_files
from torchvf.data.readers.notes import noting
from torchvf.data.readers.options import Options
from torchvf.data.trajectories import Trajectories
from torchvf.fields.base import Field
from torchvf.fields.storage import load

MAX_CELLS = 50_000_000  # about a gigabyte of CSV


class Request(NamedTuple):
    """What to follow, and for how long."""

    begin: Tensor | Trajectories  # states (n, D), or histories
    labels: list[str]
    times: Tensor  # (n, m)
    every: int  # the stride of the times to print
    u: Tensor | None


@torch.no_grad()
def run(arguments: Namespace) -> None:
    field, (begin, labels, times, every, u) = read_request(arguments)
    if isinstance(begin, Trajectories):
        forecast = field.forecast(begin, future=times, future_u=u)
        parts = {"{}": forecast.mean, "lower({})": forecast.lower, "upper({})": forecast.upper}
    else:
        parts = {"{}": field.rollout(begin, times, u=u)}
    tables.write_csv(as_columns(field.layout, labels, times, every, parts), arguments.output)


def read_request(arguments: Namespace) -> tuple[Field, Request]:
    files = [arguments.field, arguments.starts, arguments.u_file, *(arguments.history or [])]
    tables.check_csv_target(arguments.output, files)
    if arguments.samples < 2:
        raise ValueError(f"--samples must be at least 2, got {arguments.samples}")
    field = load(arguments.field)
    constant = tables.given_values(arguments.u, field.layout.input_names, "--u")
    schedule = arguments.u_file and _read_schedule(arguments.u_file, arguments, field.layout)
    read = _from_history if arguments.history else _from_starts
    return field, read(field, arguments, constant, schedule)


def _from_starts(
    field: Field, arguments: Namespace, u: Tensor | None, schedule: Trajectories | None
) -> Request:
    layout = field.layout
    if layout.embedding or layout.hidden:
        unseen = "delays" if layout.embedding else "hidden columns"
        raise ValueError(f"this field has {unseen}, so one state is no start; give --history FILE")
    start = tables.given_values(arguments.start, layout.names, "--start")
    if start is None:
        with_inputs = u is None and schedule is None
        x, own = tables.read_states(arguments.starts, arguments, layout, with_inputs)
    else:
        x, own = start[None], None
    begin = x.new_full((len(x),), float(schedule.t[0]) if schedule else 0.0)
    times, every = _times(field, arguments, begin, schedule)
    u = _inputs_at(schedule, times) if schedule else _held(own if u is None else u, len(x))
    if u is None and layout.input_names:
        raise ValueError(
            f"this field needs the inputs {listed(layout.input_names)}; give --u or --u-file"
        )
    return Request(x, [str(i) for i in range(len(x))], times, every, u)


def _from_history(
    field: Field, arguments: Namespace, u: Tensor | None, schedule: Trajectories | None
) -> Request:
    layout = field.layout
    data, labels = tables.read_data(arguments.history, arguments, layout)
    times, every = _times(field, arguments, data.t[data.offsets[1:] - 1], schedule)
    u = _inputs_at(schedule, times) if schedule else _held(u, len(data))
    return Request(data, labels, times, every, u)


def _times(
    field: Field, arguments: Namespace, begin: Tensor, schedule: Trajectories | None
) -> tuple[Tensor, int]:
    """Times ``(n, m)`` fine enough to follow the inputs, and the stride of those to print."""
    usual = field.report.horizon or float(field.scales.span.diff())
    duration = arguments.duration or (float(schedule.t[-1] - begin.max()) if schedule else usual)
    if duration <= 0:
        raise ValueError("the inputs in --u-file end before the rollout begins")
    every = 1
    if schedule:
        every = ceil(duration / (arguments.samples - 1) / float(schedule.t.diff().median()))
    count = (arguments.samples - 1) * every + 1
    if (cells := len(begin) * count * field.dim) > MAX_CELLS:
        raise ValueError(
            f"{cells:,} values are past the limit of {MAX_CELLS:,}; use fewer starts or --samples"
        )
    return begin[:, None] + torch.linspace(0, duration, count, dtype=torch.float64), every


def _read_schedule(path: Path, arguments: Namespace, layout: Layout) -> Trajectories:
    if not layout.input_names:
        raise ValueError("--u-file needs a field fitted with inputs")
    inputs = Layout(layout.input_names, time_name=layout.time_name)
    with noting():
        options = Options(arguments.time, dayfirst=arguments.dayfirst)
        schedule = Trajectories.from_recording(read_files(path, options, inputs))
    if layout.input_names[0] != "u1" or schedule.dim != len(inputs.names):
        schedule = schedule.conform(inputs)
    if len(schedule) > 1 or len(schedule.t) < 2:
        raise ValueError(f"{path}: expected one course of inputs, at two times or more")
    return schedule


def _inputs_at(schedule: Trajectories, times: Tensor) -> Tensor:
    """The inputs ``(n, m, U)`` at times ``(n, m)``."""
    t, y = schedule.t.numpy(), schedule.y.numpy()
    slack = 1e-6 * (t[-1] - t[0])
    if times.min() < t[0] - slack or times.max() > t[-1] + slack:
        raise ValueError(
            f"the inputs in --u-file cover the times {t[0]:.10g} to {t[-1]:.10g}, but the rollout "
            f"runs from {times.min():.10g} to {times.max():.10g}"
        )
    known = ~np.isnan(y.T)
    columns = [np.interp(times.numpy(), t[k], u[k]) for u, k in zip(y.T, known, strict=True)]
    return torch.from_numpy(np.stack(columns, -1))


def _held(u: Tensor | None, count: int) -> Tensor | None:
    """Constant inputs as ``(n, 1, U)``, which cannot be mistaken for a course in time."""
    return None if u is None else u.expand(count, -1)[:, None]


def as_columns(
    layout: Layout, labels: list[str], times: Tensor, every: int, parts: dict[str, Tensor]
) -> tables.Columns:
    name, times = layout.time_name, times[:, ::every]
    if layout.time_unit:  # dates have become seconds since 1970, which nobody can read
        name, times = "elapsed (s)", times - times[:, :1]
    columns = tables.labelled(labels, times.shape[1]) + tables.named([name], times[..., None])
    for pattern, values in parts.items():
        columns += tables.named(map(pattern.format, layout.observed), values[:, ::every])
    return columns
