"""Trajectories from the arrays that a file stores."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchvf.data import arrays
from torchvf.data.inputs import flatten_inputs
from torchvf.data.layout import Layout, checked_grid, checked_names
from torchvf.data.ordering import Rows
from torchvf.data.readers.options import (
    Options,
    Recording,
    as_list,
    check_roles,
    find,
    find_periods,
    recording,
)
from torchvf.data.readers.tables import as_table
from torchvf.data.readers.variables import Arrays
from torchvf.data.times import unit_of


def array_table(content: Arrays, options: Options) -> tuple[pd.DataFrame, Options] | None:
    """Vectors, records or a lone matrix without times as a table, and the options for that."""
    y, t = content["y"], content.get("t")
    if isinstance(y, list) or (isinstance(y, dict) and "d" not in options.axes):
        return None
    if not isinstance(y, dict) and not y.dtype.names:
        if len(content) > 1 or y.ndim != 2 or options.step is not None:
            return None
        table = as_table(pd.DataFrame(np.asarray(y, y.dtype.newbyteorder("="))), options)
        return table.rename(columns=lambda i: i + 1), options
    columns = y if isinstance(y, dict) else {name: y[name] for name in y.dtype.names}
    roles = {key.removeprefix("u/"): v for key, v in content.items() if key[0] in "tu"}
    if t is not None and (np.size(t) == 1 or options.step is not None):
        options = replace(options, time=None, step=options.step or roles["t"].item())
        del roles["t"]
    columns = {name: np.squeeze(values) for name, values in (columns | roles).items()}
    if (
        len({v.shape for v in columns.values()} - {()}) > 1
        or max(map(np.ndim, columns.values())) > 1
    ):
        shapes = ", ".join(f"{name!r} {values.shape}" for name, values in columns.items())
        raise ValueError(
            f"columns must be vectors of one length, got {shapes}; if each holds the runs of one "
            "column, give axes 'nt' or 'tn'"
        )
    native = {
        name: v.astype(str if v.dtype.kind == "S" else v.dtype.newbyteorder("="))
        for name, v in columns.items()
    }
    return pd.DataFrame(native), replace(
        options,
        time="t" if "t" in roles else options.time,
        trajectory="trajectory" if "trajectory" in roles else options.trajectory,
        inputs=[*dict.fromkeys(["u"] * ("u" in roles) + as_list(options.inputs))] or None,
        axes="ntd",
    )


def from_arrays(content: Arrays, options: Options) -> Recording:
    axes, grid = options.axes, checked_grid(options.grid)
    if isinstance(columns := content["y"], dict):
        stacked = np.stack(list(columns.values()), -1)
        content, axes = content | {"y": stacked, "names": np.array(list(columns))}, axes + "d"
    for role, choice in (("t", options.time), ("trajectory", options.trajectory)):
        if choice is not None and role not in content:
            raise ValueError(f"there is no variable {choice!r} beside the samples")
    y, form = arrays.flatten_states(content["y"], axes, grid)
    time = content.get("t") if options.step is None else options.step
    names = array_names(content, "names", y.shape[1], "y")
    u, input_names = _stored_inputs(content, form, y)
    asked = [
        name
        for name in as_list(options.inputs)
        if not {name, f"u/{name}"} & set(content) - {"y", "t"}
    ]
    moved = [name for name in find(asked, names + input_names) if name in names]
    states = find(options.columns, names) or [name for name in names if name not in moved]
    check_roles(states, moved, names)
    u = torch.cat([u, y[:, [names.index(name) for name in moved]]], 1)
    y = y if tuple(states) == names else y[:, [names.index(name) for name in states]]
    owner, labels = form.owner, np.arange(len(form.lengths))
    if (label := content.get("trajectory")) is not None and len(form.lengths) == 1:
        if np.size(label) != len(y):
            raise ValueError(f"expected {len(y)} trajectory labels, got shape {np.shape(label)}")
        labels, owner = np.unique(np.ravel(label), return_inverse=True)
    rows = Rows(y, arrays.flatten_times(time, y, form), owner, u if u.shape[1] else None).grouped()
    if label is not None and np.asarray(time).ndim == 0:
        rows = rows._replace(t=arrays.flatten_times(time, y, arrays.Form(np.bincount(owner), "t")))
    kept = checked_names(states if "names" in content else None, len(states))
    inputs = (*input_names, *moved) if "names" in content or not moved else None
    inputs = checked_names(inputs, u.shape[1], "u")
    periods = find_periods(options.periods, states, kept)
    layout = Layout(kept, inputs, periods, time_unit=unit_of(time), grid=grid)
    return recording(rows, layout, [str(label) for label in labels])


def _stored_inputs(content: Arrays, form: arrays.Form, y: Tensor) -> tuple[Tensor, tuple[str, ...]]:
    """The array ``u``, and then the variables that were named as inputs."""
    u = flatten_inputs(content["u"], form) if "u" in content else y[:, :0]
    names = array_names(content, "input_names", u.shape[1], "u")
    for key in (key for key in content if key.startswith("u/")):
        more = flatten_inputs(content[key], form)
        own = checked_names([key[2:]] if more.shape[1] == 1 else None, more.shape[1], key[2:])
        u, names = torch.cat([u, more], 1), names + own
    return u, names


def array_names(content: Arrays, key: str, count: int, stem: str) -> tuple[str, ...]:
    given = np.char.strip(np.ravel(content[key]).astype(str)) if key in content else None
    return checked_names(given, count, stem)
