"""Measured velocities as nodes: each is the increment over a vanishing step.

The integral form and shooting then both reduce to plain regression of the velocities on the
states, so every estimator serves as it is.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.data.velocities import Velocities
from torchvf.inference.condensing import MIN_NOISE, Condenser
from torchvf.inference.preparation import TUNING_NODES, Prepared, hold_out
from torchvf.inference.scaling import Blocks, encode, find_chart
from torchvf.model.chart import Chart
from torchvf.model.drift import Model
from torchvf.model.nodes import Nodes
from torchvf.model.terms import Kernels
from torchvf.numerics.regression import Moments, Ridge
from torchvf.numerics.smoothing import Smoother

STEP = 0.003  # over the data's rate: the flow's curvature across it is a millionth of the velocity
NOISE_POINTS = 4000  # on which the noise is estimated


def prepare_velocities(given: Velocities, seed: int) -> Prepared:
    """As `prepare`; the result has no denoiser, since the states are taken as they are."""
    x, v, u, layout = given
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed)).to(x.device)
    x, v, spread = x[order], v[order], x.std(0)
    rate = float((v / spread)[:, spread > 0].square().mean().sqrt().nan_to_num()) or 1.0
    t = x.new_tensor([-0.5, 0.5]) * STEP / rate
    pairs = Trajectories.from_flat(
        (x[:, None] + t[:, None] * v[:, None]).flatten(0, 1),
        t.repeat(len(x)),
        2 * torch.arange(len(x) + 1, device=x.device),
        None if u is None else u[order].repeat_interleave(2, 0),
        layout,
    )
    blocks = Blocks.of(pairs, seed)
    chart = find_chart(pairs, blocks)
    ones = x.new_ones(chart.encode(x[:1]).shape[1])
    condenser = Condenser(chart, Smoother(ones, ones, ones), 0.0, torch.inf)
    nodes = condenser.windows(condenser.condense(encode(pairs, chart)), 2)
    nodes = nodes.with_states(nodes.y, (nodes.y.diff(dim=1) / nodes.steps).expand_as(nodes.y))
    chart.rate = x.new_tensor(rate)
    chart.step, chart.span = 0.1 / chart.rate, x.new_tensor([0, 16]) / rate  # as of a typical run
    noise = _velocity_noise(nodes[:NOISE_POINTS], chart) * t.diff() / 2**0.5
    condenser = replace(condenser, columns=Smoother(ones, ones, noise.clamp(min=MIN_NOISE)))
    tuning = nodes[: TUNING_NODES // 2]
    out, nothing = hold_out(tuning), replace(blocks, starts=order[:0], stops=order[:0])
    return Prepared(condenser, None, nodes, tuning[~out], tuning[out], nothing)


def velocity_findings(prepared: Prepared, trial: Model) -> dict[str, Any]:
    """The measured entries of a `Report`; ``trial`` never saw the held-out points."""
    held, chart = prepared.held, prepared.chart
    counts = {"trajectories": 0, "samples": len(prepared.nodes), "held_out": len(held)}
    found = counts | {"columns": len(chart.centre), "components": len(prepared.noise), "noise": 0.0}
    if not len(held):
        return found
    v = held.v[:, 0]
    misses = trial(held.arguments(chart).mean(1), False) - v
    return found | {"explained": float(1 - misses.square().sum() / (v.square().sum() + 1e-300))}


def _velocity_noise(nodes: Nodes, chart: Chart) -> Tensor:
    """``(K,)``: what a small kernel regression leaves of the velocities."""
    points = nodes.arguments(chart)[:, 0]
    kernels = Kernels.among(points, 150, 1.5).basis(points)
    design = torch.cat([kernels, points], 1)
    return Ridge.solve(Moments.of(design, nodes.v[:, 0], len(points))).noise.sqrt()
