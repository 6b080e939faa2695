"""From data that show kicks to a drift and a diffusion."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import add

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.estimators.stochastic import columns, instruments
from torchvf.estimators.stochastic.evidence import MIN_STEPS
from torchvf.estimators.stochastic.library import Library
from torchvf.estimators.stochastic.likelihood import Fit
from torchvf.estimators.stochastic.noise import Noise
from torchvf.estimators.stochastic.result import Kicked, Tracks
from torchvf.estimators.stochastic.rivals import (
    MAX_PERSISTENCE,
    WHITE,
    persistence,
    predicts_better,
    prevails,
)
from torchvf.estimators.stochastic.source import POINTS, Source
from torchvf.inference.integral import Basis, at
from torchvf.inference.preparation import Prepared
from torchvf.inference.validation import Validation
from torchvf.model.chart import Chart
from torchvf.model.drift import Model
from torchvf.model.nodes import Nodes
from torchvf.model.smooth import SmoothModel
from torchvf.numerics.regression import Moments
from torchvf.numerics.windows import thin

MAX_FILTERED = 8  # components: a round of the filter costs their fourth power
MONOMIALS, STEPS_PER_MONOMIAL = 400, 20  # in the library: more instruments would learn the kicks
TRAINING_CELLS = 30_000  # on which the terms are first chosen
HEAD_START = 0.05  # of a step's variance, for each noise: steps on a root cannot leave zero

Tracker = Callable[[Fit, Nodes], Tracks]


def with_kicks(
    data: Trajectories,
    validation: Trajectories | None,
    rollouts: Validation,
    prepared: Prepared,
    field: Model,
    seed: int,
) -> Kicked | None:
    """A fit with noise in the dynamics; ``None`` where the deterministic ``field`` is as good."""
    source = Source(data, validation, prepared, seed)
    is_wide = len(source.space.synthesis) > MAX_FILTERED
    if is_wide and 2 * rollouts.envelope.dimension <= MAX_FILTERED:
        return None  # a curved surface in many columns, which monomials cannot follow
    train, held = source.split()
    if train.count < MIN_STEPS or not len(held):
        return None
    chart, space, rival = prepared.chart, source.space, source.space.seen_from(field)
    library = _library(source, train, seed)
    sums = instruments.first_stage(train, chart, library)
    left = instruments.misses(held, chart, instruments.dense(library, sums))
    if persistence(left) > (1 + WHITE / 2 if is_wide else MAX_PERSISTENCE):
        return None
    trial = _from_sums(train, chart, library, sums)
    if is_wide:
        ahead = _columnwise(trial, held), _columnwise(trial, held, rival)
        model = _model(source, trial, chart.rate)
        if not predicts_better(held, *ahead) or rollouts.beats(field, model):
            return None
        sums = reduce(add, (instruments.first_stage(n, chart, library) for n in source.all()))
        final = _from_sums(source.reduced(source.first), chart, library, sums)
        return _result(source, trial, final, _columnwise)

    source.follow(trial, train)
    train, held = source.split()
    trial = trial.trained(train.thinned(TRAINING_CELLS // len(space.synthesis)))
    if not prevails(trial.filtered(held, 2), rival):
        return None
    return _result(source, trial, trial.completed(source.all()), Fit.tracks)


def _library(source: Source, nodes: Nodes, seed: int) -> Library:
    points = nodes.arguments(source.prepared.chart)[nodes.valid]
    most = min(MONOMIALS, max(nodes.count // STEPS_PER_MONOMIAL, 10))
    return Library.of(points[thin(len(points), POINTS)], source.origin, most, seed)


def _from_sums(nodes: Nodes, chart: Chart, library: Library, sums: Moments) -> Fit:
    drift = instruments.second_stage(library, sums)
    sensors, kicks = instruments.noises(nodes, chart, drift)
    if len(sensors) <= MAX_FILTERED:
        extra = HEAD_START * (sensors + kicks.diagonal().abs() * nodes.step)
        sensors, kicks = sensors + extra, kicks + (extra / nodes.step).diag()
    return Fit(chart, drift, Noise.constant(library.dictionary, library.bounds, sensors, kicks))


def _columnwise(fit: Fit, nodes: Nodes, drift: Basis | None = None) -> Tracks:
    kicks = fit.noise.diffusion.constant.square().sum(1)
    return columns.tracks(nodes, fit.chart, drift or fit.drift, fit.noise.deviations, kicks)


def _model(source: Source, fit: Fit, rate: Tensor) -> SmoothModel:
    return source.space.drift(fit.drift.with_posterior(), fit.drift.library.dictionary, rate)


def _result(source: Source, trial: Fit, final: Fit, track: Tracker) -> Kicked:
    """The fits in working coordinates, with a chart and nodes that suit them."""
    space, sampler, before = source.space, source.sampler, source.prepared
    nodes, chart = sampler.windows(source.first), before.chart.with_parts(noise_law=None)
    tracks = space.whole(track(final, space.reduced(nodes)))
    nodes = _along(nodes, tracks.smoothed, _model(source, final, chart.rate), chart)
    points = nodes.arguments(chart)[nodes.valid]
    diffusion = space.diffusion(final.noise.diffusion, points)
    kicks = diffusion.root(points[thin(len(points), 256)]).square().sum(2).mean(0)
    noise = sampler.sensor_variances(space.noise(final.noise.deviations, nodes), kicks).sqrt()
    outside = (chart.noise**2 - chart.decode_variance(before.noise**2)).clamp(min=0)  # a frame
    chart.noise = (outside + chart.decode_variance(noise**2)).sqrt()
    chart.rate = _rate(nodes, chart, kicks)
    model, tried = (_model(source, fit, chart.rate) for fit in (final, trial))

    train, held = source.parts(nodes)
    ahead = space.whole(track(trial, space.reduced(held)))
    variance = ahead.variance + noise**2 / held.weight.clamp(min=1)[..., None]
    held = _along(held, ahead.filtered, tried, chart)
    sensors = sampler.condenser.columns._replace(noise=noise)
    condenser = replace(sampler.condenser, chart=chart, columns=sensors)
    nothing = replace(before.rest, starts=before.rest.starts[:0], stops=before.rest.stops[:0])
    prepared = replace(
        before, condenser=condenser, nodes=nodes, train=train, held=held, rest=nothing
    )
    kind = "state-dependent" if diffusion.depends_on_state else "constant"
    settings = {**final.drift.settings(), "diffusion": kind}
    return Kicked(prepared, model, tried, diffusion, settings, ahead.predicted, variance, tracks)


def _along(nodes: Nodes, states: Tensor, model: Model, chart: Chart) -> Nodes:
    nodes = nodes.on_path(states)
    return nodes.with_states(states, at(lambda a: model.forward(a, False), nodes.arguments(chart)))


def _rate(nodes: Nodes, chart: Chart, kicks: Tensor) -> Tensor:
    """The drift's speed over the spread; at least the rate at which the kicks alone fill it."""
    x, v = nodes.x[nodes.valid], nodes.v[nodes.valid]
    scale = torch.ones_like(kicks).index_copy(0, chart.angles, chart.angle_scale)
    spread = chart.lift(x).var(0).sum().clamp(min=1e-14)
    speed = ((v / scale).square().sum(1).mean() / spread).sqrt()
    return speed.maximum((kicks / scale**2).sum() / (2 * spread))
