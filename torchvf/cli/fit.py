"""``torchvf fit``."""

import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

import torchvf
from torchvf.cli.arguments import FIELDS
from torchvf.cli.model import parametric_field
from torchvf.cli.tables import read_data, reading_options
from torchvf.data.layout import checked_names, listed
from torchvf.data.readers.files import BINARY_SUFFIXES
from torchvf.data.readers.notes import noting
from torchvf.data.readers.options import find_periods
from torchvf.data.readers.points import read_velocities
from torchvf.data.writing import check_target
from torchvf.fields.equations.reading import has_equations

DATA_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", *BINARY_SUFFIXES)
NEED_TIMES = ("time", "step", "trajectory", "validation", "delays", "lag", "grid", "hidden")

Fit = tuple[Callable[[], object], str]  # the call that fits, and what was read


def run(arguments: Namespace) -> None:
    output = arguments.output
    check_target(output, arguments.data + (arguments.validation or []))
    if output.suffix.lower() in DATA_SUFFIXES:
        raise ValueError(f"{output} is named like data; save the field as NAME.safetensors")
    kind, given = FIELDS[arguments.field], vars(arguments)
    options = {name: given[name] for name in ("hidden", "terms") if given[name]}
    if options and kind != "SmoothField":
        raise ValueError(f"--{min(options)} needs the smooth field, not --field {arguments.field}")
    if arguments.model:
        field = parametric_field(arguments)
    elif arguments.start or arguments.rest:
        raise ValueError("--start and --rest are for a fit with --model")
    else:
        field = getattr(torchvf, kind)(seed=arguments.seed, **options)
    fit, summary = (_to_velocities if arguments.velocities else _to_trajectories)(field, arguments)
    start = time.perf_counter()
    fit()
    seconds = time.perf_counter() - start
    field.save(output)
    print(summary)
    print(f"\n{field.report}")
    if has_equations(field):
        print(f"\n{field.equations()}")
    print(f"\nFitted in {seconds:.1f} s and saved to {output}.")


def _to_trajectories(field: Any, arguments: Namespace) -> Fit:
    data, _ = read_data(arguments.data, arguments)
    validation = arguments.validation and read_data(arguments.validation, arguments)[0]
    summary = f"Read {data.summary()}."
    if arguments.delays is not None or arguments.lag:
        data = data.embed(None if arguments.delays == "auto" else arguments.delays, arguments.lag)
    if embedding := data.layout.embedding:
        summary += f"\nThe state has {embedding.delays} delays, {embedding.lag:.6g} apart."
    return partial(field.fit, data, validation=validation), summary


def _to_velocities(field: Any, arguments: Namespace) -> Fit:
    for option in NEED_TIMES:
        if getattr(arguments, option) is not None:
            raise ValueError(f"--{option} is for trajectories, and does not go with --velocities")
    options = reading_options(arguments)
    with noting():
        files = [read_velocities(path, arguments.velocities, options) for path in arguments.data]
    x, v, *u = (pd.concat(parts, ignore_index=True) for parts in zip(*files, strict=True))
    if any(list(own) != list(x) for own, *_ in files):
        raise ValueError("the files' states differ in their columns or their order; give --columns")
    names = checked_names(x.columns if x.columns.inferred_type == "string" else None, x.shape[1])
    pairs = ", ".join(f"{name!r} ({rate!r})" for name, rate in zip(names[:8], v, strict=False))
    states = pairs if tuple(x) == names else listed(names)
    periods = find_periods(options.periods, names, names)
    fit = partial(field.fit_velocities, x, v, *u, periods=periods)
    return fit, f"Read {len(x)} points, columns (and velocities) {states}."
