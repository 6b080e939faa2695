"""The files that commands read and the CSV that they write."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchvf.data.layout import Layout, listed
from torchvf.data.readers.files import BINARY_SUFFIXES, read_files
from torchvf.data.readers.headings import escaped
from torchvf.data.readers.notes import noting
from torchvf.data.readers.options import Options
from torchvf.data.readers.points import read_points
from torchvf.data.trajectories import Trajectories
from torchvf.data.writing import check_target, replacing

Columns = list[tuple[str, Any]]  # headings and values


def reading_options(arguments: Namespace) -> Options:
    given: dict[str, Any] = {f.name: getattr(arguments, f.name, None) for f in fields(Options)}
    given["periods"] = dict(given["periods"] or ())
    return Options(**given)


def read_data(
    paths: Sequence[Path], arguments: Namespace, like: Layout | None = None
) -> tuple[Trajectories, list[str]]:
    """Trajectories, and their labels.

    With a field's layout, its columns are found by name, and ``--u`` stands in for absent inputs.
    """
    with noting():
        recording = read_files(paths, reading_options(arguments), like)
    u = given_values(arguments.u, like.input_names, "--u") if like else None
    if like and u is not None and recording.rows.u is None:
        rows = recording.rows._replace(u=torch.tile(u, (len(recording.rows.t), 1)))
        layout = replace(recording.layout, input_names=like.input_names)
        recording = recording._replace(rows=rows, layout=layout)
    return Trajectories.from_recording(recording), recording.labels


def read_states(
    path: Path, arguments: Namespace, layout: Layout, with_inputs: bool
) -> tuple[Tensor, Tensor | None]:
    """States ``(N, D)``, and the inputs ``(N, U)`` beside them if the field needs those."""
    names = _chosen(arguments.columns, layout.names, "--columns")
    inputs = _chosen(arguments.inputs, layout.input_names, "--inputs") if with_inputs else ()
    options = replace(reading_options(arguments), grid=layout.grid)
    with noting():
        points = read_points(path, names + inputs, options)
    x, u = points.tensor_split([len(names)], 1)
    return x, u if inputs else None


def _chosen(given: list[str] | None, names: tuple[str, ...], option: str) -> tuple[str, ...]:
    """The headings of a field's columns in a file. Its own names count in any order."""
    if given is None or {name.casefold() for name in given} == {name.casefold() for name in names}:
        return names
    if len(given) != len(names):
        raise ValueError(
            f"{option} must name {len(names)} columns for this field, got {len(given)}"
        )
    return tuple(given)


def given_values(values: list[float] | None, names: tuple[str, ...], option: str) -> Tensor | None:
    """The numbers after an option, one for each name."""
    if values is not None and len(values) != len(names):
        wanted = f"a number for each of {listed(names)}" if names else "a field fitted with inputs"
        raise ValueError(f"{option} needs {wanted}, got {len(values)} numbers")
    return None if values is None else torch.tensor(values, dtype=torch.float64)


def named(names: Iterable[str], values: Tensor | None) -> Columns:
    """The columns of ``values (..., K)``, flattened."""
    if values is None:
        return []
    return list(zip(names, values.reshape(-1, values.shape[-1]).numpy(force=True).T, strict=True))


def labelled(labels: Sequence[str], lengths: Any) -> Columns:
    return [("trajectory", np.repeat([escaped(label) for label in labels], lengths))]


def check_csv_target(path: Path | None, inputs: Iterable[Path | None]) -> None:
    if path is not None:
        check_target(path, filter(None, inputs))
        if path.suffix.lower() in (".safetensors", *BINARY_SUFFIXES):
            raise ValueError(f"the output is CSV, so {path} is the wrong name for it")


def write_csv(columns: Columns, path: Path | None) -> None:
    frame = pd.DataFrame({i: values for i, (_, values) in enumerate(columns)})
    header = [escaped(name) for name, _ in columns]
    if path is None:
        frame.to_csv(sys.stdout, header=header, index=False, lineterminator="\n")
        return
    with replacing(path) as draft:
        frame.to_csv(draft, header=header, index=False)
