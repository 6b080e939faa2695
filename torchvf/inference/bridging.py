"""Sparse visits: paths between samples that lie too far apart for a smoother to join them.

A small kernel field is fitted by Gauss-Newton to the observed cells alone, with paths that may
stray from it less in each round. Those paths place nodes inside long steps and fill missing cells.
Both are marked as unseen, and every estimator can then treat the data as dense.
"""

from dataclasses import replace
from math import ceil, log

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.inference.condensing import WINDOW, Condensed
from torchvf.inference.integral import Basis
from torchvf.inference.preparation import TUNING_NODES, Denoiser, Prepared, hold_out
from torchvf.inference.scaling import Blocks, Samples, encode
from torchvf.inference.statespace import Linearised, StateSpace, gauss_newton
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.model.terms import Kernels
from torchvf.numerics.regression import Moments, Ridge
from torchvf.numerics.smoothing import fill_missing
from torchvf.numerics.windows import cut_at_gaps, steps, subdivided, thin

SPARSE = 0.5  # over the data's rate: data are sparse if a quarter of their steps are longer
IRREGULAR = 0.3  # share by which steps vary, or of rows that lack a cell; grids need no bridges
STEP = 0.18  # over the data's rate: the longest step between nodes
MAX_SPAN = 4.0  # over the data's rate: nothing joins samples that lie further apart
MAX_WIDTH = 6  # coordinates: a round costs their fourth power
MIN_SAMPLES = 200  # fewer cannot pin down the bridging field
CENTRES, WIDTH = 60, 3.0  # of the kernels; the width is in spreads
WEAKEST = 1e-10  # of the kernels' modes that are kept, over the strongest
RIDGE = 1e-4  # keeps the first field, and each change to it, tame off the paths too
DESIGN_VALUES = 2e7  # in one round's regression
SLACKS = 0.5, 0.003  # how far paths may stray in the first and last round, over their speed
LOOSEST = 0.05  # paths that could stray further are not the field's
TIGHTENING = 0.4, 0.8  # factors on that slack after a full step, and after a damped one
FIRST_NOISE = 0.05  # of the spread, at most: a smoother takes fast motion for noise
MAX_CHANGE = (
    0.3  # of the field in one round, over the data's rate: a linearisation holds no further
)
OUTLIER = 4.0  # times the typical misfit: a window beyond it is on a wrong path
MAX_NOISE = 1.5  # times the smoother's: bridges that leave more do not explain the data


def bridged(prepared: Prepared, data: Trajectories, validation: Trajectories | None) -> Prepared:
    """``prepared`` itself, unless the data are sparse and one field explains them."""
    chart, rate = prepared.chart, float(prepared.chart.rate)
    is_bridgeable = data.dim <= MAX_WIDTH and len(data.t) >= MIN_SAMPLES
    if not (is_bridgeable and prepared.denoiser and _is_sparse(data, rate)):
        return prepared
    blocks = Blocks.of(data, 0).split(TUNING_NODES)[0]
    samples = encode(blocks.read(), chart)
    if validation is not None:
        more = encode(Blocks.of(validation, 0).split(TUNING_NODES)[0].read(), chart)
        more = more._replace(owner=more.owner + len(blocks))
        samples = Samples(*map(torch.cat, zip(samples, more, strict=True)))
    t, w, u, owner = _refined(samples, rate, prepared.condenser.held)
    filled, _ = fill_missing(t, w, cut_at_gaps(t, owner, torch.inf), prepared.condenser.columns)
    condenser = replace(prepared.condenser, width=0.0, gap=2 * STEP / rate)
    flat = Condensed(t, filled, u, torch.ones_like(t), w.isfinite().to(w), owner)
    nodes = prepared.denoiser(condenser.windows(flat, WINDOW))
    out = hold_out(nodes) if validation is None else nodes.group >= len(blocks)

    nodes, noise, sound = _follow_field(nodes, ~out, chart, prepared.noise)
    if not (sound.double().mean() > 0.5 and noise.norm() < MAX_NOISE * prepared.noise.norm()):
        return prepared
    nodes, out = nodes[sound], out[sound]
    chart.noise = noise * chart.scale
    condenser = replace(condenser, columns=condenser.columns._replace(noise=noise))
    fitted = nodes if validation is None else nodes[~out]
    train = nodes[~out] if validation is None else fitted
    nothing = replace(blocks, starts=blocks.starts[:0], stops=blocks.stops[:0])
    denoiser = Denoiser.tuned(fitted, noise)
    return Prepared(condenser, denoiser, fitted, train, nodes[out], nothing, prepared.sensors)


def _is_sparse(data: Trajectories, rate: float) -> bool:
    t, y = data.t[:TUNING_NODES], data.y[:TUNING_NODES]
    gaps = steps(t, data.offsets.clamp(max=len(t)))
    if not len(gaps):
        return False
    low, high = gaps.quantile(gaps.new_tensor([0.25, 0.75]))
    irregular = low < (1 - IRREGULAR) * high or y.isnan().any(1).double().mean() > IRREGULAR
    return bool(irregular and high * rate > SPARSE)


def _refined(samples: Samples, rate: float, held: Tensor | None) -> Samples:
    """The samples with rows of NaN inside each long step."""
    t, w, u, owner = samples
    gaps = t.diff(append=t[-1:]) * (owner.diff(append=owner[-1:]) == 0) * rate
    counts = (gaps / STEP).ceil().where(gaps <= MAX_SPAN, 1).clamp(min=1).long()
    before, after, share = subdivided(counts)
    w = w[before].masked_fill(share[:, None] > 0, torch.nan)
    u = u[before].lerp(u[after], share[:, None] * (1 if held is None else ~held))
    return Samples(t[before].lerp(t[after], share), w, u, owner[before])


def _basis(points: Tensor) -> Basis:
    """The arguments, and kernels mixed so that equal priors on them make a Gaussian process."""
    kernels = Kernels.among(points, CENTRES, WIDTH)
    values, axes = torch.linalg.eigh(kernels.basis(kernels.centres.T / kernels.metric[0, 0]))
    kept = values > WEAKEST * values[-1]
    mix = axes[:, kept] / values[kept].sqrt()
    return lambda arguments: kernels.basis(arguments) @ mix


def _follow_field(
    nodes: Nodes, train: Tensor, chart: Chart, noise: Tensor
) -> tuple[Nodes, Tensor, Tensor]:
    """Nodes on paths of a field fitted to the ``train`` windows, the noise, and the sound paths."""
    points = nodes.arguments(chart)[nodes.valid]
    basis = _basis(points)
    sums = Moments.of(basis(points), nodes.v[nodes.valid], len(points))
    gram = sums.gram / len(points) + RIDGE * torch.eye(len(sums.gram)).to(points)
    coefficients = sums.ridge(RIDGE * len(points))
    free = torch.ones_like(coefficients, dtype=torch.bool)
    metric = torch.kron(gram, torch.eye(len(noise)).to(gram)) / (MAX_CHANGE * chart.rate) ** 2
    most = int(DESIGN_VALUES / (free.numel() * nodes.y[0].numel()))

    def field(coefficients: Tensor) -> Basis:
        return lambda arguments: basis(arguments) @ coefficients

    slack, noise, sound = SLACKS[0], noise.clamp(max=FIRST_NOISE), train

    def update(linear: Linearised) -> Linearised | None:
        nonlocal coefficients, slack, sound
        misfit, nodes = linear.misfit(), linear.smoothed()
        sound = misfit < OUTLIER * misfit.median().clamp(min=1)
        if slack < SLACKS[1] or not (train & sound).any():
            return None
        trust = 1 / (1 + (misfit / (OUTLIER * misfit.median()).clamp(min=1e-12)) ** 2)
        some = replace(nodes, seen=nodes.seen * trust[:, None, None])[train & sound]
        some = some[thin(len(some), most)]
        moments = Linearised(linear.model, some).moments(basis, free, coefficients)
        if not moments.gram.isfinite().all():  # a stiff flow: these paths are as tight as any get
            sound = sound & (slack < LOOSEST)
            return None
        change, damped = _damped_step(moments, coefficients.flatten(), metric / len(noise))
        coefficients = coefficients + change.view_as(free)
        left = _residual_noise(nodes[sound]).minimum(1.5 * linear.model.noise).clamp(min=slack / 10)
        slack *= TIGHTENING[damped]
        return linear.with_drift(field(coefficients), noise=left, slack=slack / left)

    first = Linearised(StateSpace(chart, field(coefficients), noise, slack / noise), nodes)
    last = gauss_newton(first, update, ceil(log(SLACKS[1] / SLACKS[0], max(TIGHTENING))) + 1)
    return last.smoothed(), last.model.noise, sound


def _damped_step(moments: Moments, now: Tensor, metric: Tensor) -> tuple[Tensor, bool]:
    """The step toward the ridge solution, damped to at most unit length; and whether it was."""
    curvature = moments.gram + torch.eye(len(now)).to(now) / Ridge.solve(moments).prior
    slope, damping = moments.cross[:, 0] - curvature @ now, 0.0
    while True:
        change = torch.linalg.solve_ex(curvature + damping * metric, slope).result
        if not change @ metric @ change > 1:
            return change, damping > 0
        damping = max(4 * damping, 1e-3)


def _residual_noise(nodes: Nodes) -> Tensor:
    """``(K,)``: the scatter about the paths, allowing for each path's fitted start."""
    seen = nodes.seen * nodes.valid[..., None]
    freedom = (1 - nodes.y[:, 0].numel() / seen.sum()).clamp(min=0.2)
    return (((nodes.y - nodes.x) ** 2 * seen).sum((0, 1)) / seen.sum((0, 1)) / freedom).sqrt()
