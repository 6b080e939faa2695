"""``torchvf predict``."""

from argparse import Namespace

import torch

from torchvf.cli import tables
from torchvf.fields.storage import load


@torch.no_grad()
def run(arguments: Namespace) -> None:
    tables.check_csv_target(arguments.output, [arguments.field, arguments.points])
    field = load(arguments.field)
    layout, columns = field.layout, []
    constant = tables.given_values(arguments.u, layout.input_names, "--u")
    if layout.embedding or layout.hidden:
        data, labels = tables.read_data([arguments.points], arguments, layout)
        data = data.conform(layout, partial=True)
        x, u = data.y, data.u
        columns = [*tables.labelled(labels, data.lengths), (layout.time_name, data.t.numpy())]
    else:
        x, u = tables.read_states(arguments.points, arguments, layout, constant is None)
    u = u if constant is None else constant.expand(len(x), -1)
    names, width = layout.observed, len(layout.observed)
    columns += tables.named(names, x[:, :width]) + tables.named(layout.input_names, u)
    columns += tables.named([f"d({name})/dt" for name in names], field(x, u=u)[:, :width])
    columns.append(("in_envelope", field.in_envelope(x, u=u).numpy()))
    tables.write_csv(columns, arguments.output)
