"""Joining short windows into long ones, which say far more about a few unknowns."""

import torch

from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.windows import offsets_of, owners, window_rows


def joined(nodes: Nodes, chart: Chart, length: int) -> Nodes:
    """The same nodes in windows of up to ``length``. Windows that share a node are one run."""
    windows = torch.arange(len(nodes), device=nodes.t.device)
    last = nodes.valid.sum(1) - 1
    jumps = nodes.y[windows, last].roll(1, 0) - nodes.y[:, 0]
    turns = torch.zeros_like(jumps)
    turns[:, chart.angles] = 2 * torch.pi * (jumps[:, chart.angles] / (2 * torch.pi)).round()
    follows = ((jumps - turns).abs().amax(1) < 1e-12) & (nodes.group.roll(1) == nodes.group)
    follows[0] = False
    if not follows.any():
        return nodes
    kept = nodes.valid.clone()
    kept[follows, 0] = False
    begins = torch.zeros_like(kept)
    begins[~follows, 0] = True
    rows, valid = window_rows(offsets_of(begins[kept]), length)
    first = offsets_of(~follows)[owners(offsets_of(~follows))]
    turns = (turns.cumsum(0) - turns.cumsum(0)[first])[:, None]
    t = (nodes.t + nodes.t[windows, last].roll(1).cumsum(0)[:, None])[kept][rows]
    weight, seen, y, x, v, u = (
        part[kept][rows]
        for part in (nodes.weight, nodes.seen, nodes.y + turns, nodes.x + turns, nodes.v, nodes.u)
    )
    group = nodes.group[kept.nonzero()[rows[:, 0], 0]]
    return Nodes(t - t[:, :1], weight * valid, seen, y, x, v, u, group, nodes.held)
