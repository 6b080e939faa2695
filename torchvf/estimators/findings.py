"""The figures behind a report, measured on the windows that a fit held out."""

from copy import copy
from dataclasses import replace
from math import log
from typing import Any

import torch
from torch import Tensor

from torchvf.data.layout import listed
from torchvf.data.trajectories import Trajectories
from torchvf.estimators.stochastic.result import Kicked
from torchvf.fields.report import KICK_LUCK, SENSITIVE
from torchvf.inference.integral import at
from torchvf.inference.preparation import Prepared
from torchvf.inference.residuals import LAGS, autoregression_misses, transient_error
from torchvf.inference.validation import Validation
from torchvf.model.chart import Chart
from torchvf.model.drift import Model
from torchvf.model.envelope import Envelope
from torchvf.model.nodes import Nodes
from torchvf.model.posterior import normal
from torchvf.numerics.windows import thin

MIN_SPREAD = 1e-3  # of the chart's scale, which for constant data is their size
WELL_EXPLAINED, LARGE_ERROR = 0.9, 0.1  # only a fit with both is worth two rollouts to test chaos
UNREPRESENTATIVE = 1 / 3  # held-out windows with less of the data's motion cannot test the field
SHORT = 1.0  # over the data's rate: the prediction on which a linear autoregression competes
FREE_RUN = 400  # steps, and times the data's rate: many of any transient
PAIRS, CHAOS_STEPS, CHAOS_STEP = 16, 90, 0.4  # of runs that test for chaos; a step times the rate
CHAOS_GROWTH = 2.5  # of an error in their second half, in which shear only doubles it
PROBES = 96  # states on which the field's standard error is read
NOTED_CELLS = 2**18  # in which missing ones are counted


def findings(
    data: Trajectories,
    prepared: Prepared,
    rollouts: Validation,
    model: Model,
    trial: Model,
    kicked: Kicked | None = None,
) -> dict[str, Any]:
    """The measured entries of a `Report`; ``trial`` is a model that never saw those windows."""
    chart, nodes = prepared.chart, prepared.nodes
    noise_power = (chart.noise / chart.scale).square().sum()
    spread = (nodes.x[nodes.valid].var(0).sum() + noise_power).clamp(min=MIN_SPREAD**2).sqrt()
    noise = float(noise_power.sqrt() / spread)
    found = _described(data, prepared) | {"noise": noise, "sample_noise": noise}
    if not len(rollouts) or nodes.t.shape[1] == 2:  # pairs cannot tell motion from noise
        return found
    found["held_out"] = int(prepared.held.weight.sum())
    if not kicked and _motion(prepared.held) < UNREPRESENTATIVE * _motion(nodes):
        prepared, horizon = replace(prepared, held=nodes), _horizon(rollouts) * float(chart.rate)
        rollouts = Validation(prepared, rollouts.envelope, horizon)
    held = prepared.held
    slopes = held.v[held.valid]
    misses = trial(held.arguments(chart)[held.valid], False) - slopes
    explained = float(1 - misses.square().sum() / slopes.square().sum().clamp(min=1e-300))
    error = float(rollouts.errors(trial).mean().sqrt())
    free = _free_runs(prepared, rollouts.envelope)
    found |= {
        "noise": min(float((rollouts.noise / rollouts.variance).sqrt()), 1.0),
        "motion": float(_motion(held) / spread),
        "horizon": _horizon(rollouts),
        "rollout_error": error,
        "still_error": float(rollouts.compare(rollouts.start[:, None]).mean().sqrt()),
        "explained": explained,
        "doubt": doubt(model, rollouts.envelope, chart),
        "free_run_error": _free_run_error(free, trial, kicked) if free else None,
    }
    if kicked:
        return found | _under_kicks(prepared, rollouts, trial, kicked)
    found["transient_error"] = transient_error(prepared, model, rollouts.envelope)
    worst = max(error, found["free_run_error"] or 0)
    if explained > WELL_EXPLAINED and worst > min(LARGE_ERROR, SENSITIVE * found["noise"]):
        found["sensitivity"] = sensitivity = _sensitivity(held, rollouts, trial)
        may_be_chaos = worst > LARGE_ERROR and sensitivity > SENSITIVE * found["noise"]
        found["chaotic"] = may_be_chaos and _is_chaotic(rollouts, free, trial)
    return found | _against_autoregression(prepared, rollouts, trial)


def doubt(model: Model, envelope: Envelope, chart: Chart) -> float | None:
    """The model's standard error on the data, over its size."""
    if not model.has_posterior:
        return None
    points = envelope.arguments(chart)[thin(len(envelope.points), PROBES)]
    velocity = model(points, False)
    weight = envelope.weight[: velocity.shape[1]] ** 2  # columns of pure noise do not count
    variance, size = ((a @ weight).sum() for a in (model.variance(points), velocity**2))
    return float((variance / (size + variance + 1e-300)).sqrt())


def _described(data: Trajectories, prepared: Prepared) -> dict[str, Any]:
    layout, sensors = data.layout, prepared.sensors
    missing = data.y[thin(len(data.t), NOTED_CELLS // data.dim + 1)].isnan().double().mean(0)
    names = [data.names[i] for i in missing.argsort(descending=True).tolist() if missing[i]]
    copies = 1 - len(prepared.rest.data) / len(data)
    losses = {
        f"of the cells were missing and are filled, in {listed(names)}": float(missing.mean()),
        "of the cells were taken for glitches and are filled": prepared.glitches,
        "of the samples were left out, since too much of them was missing": prepared.dropped,
        "of the trajectories were left out as copies of others": copies,
    }
    notes = [f"{100 * share:.2g}% {text}." for text, share in losses.items() if share > 1e-9]
    wrapped = sensors.wrapped if sensors else {}
    return {
        "trajectories": len(data),
        "samples": len(data.t),
        "columns": data.dim,
        "components": prepared.denoiser.analysis.shape[1] if prepared.denoiser else data.dim,
        "delays": layout.embedding.delays if layout.embedding else 1,
        "inputs": len(layout.input_names),
        "angles": {name: wrapped[i] for i, name in enumerate(layout.observed) if i in wrapped},
        "notes": notes + (sensors.notes(data.names) if sensors else []),
    }


def _motion(nodes: Nodes) -> Tensor:
    return (nodes.x - nodes.x[:, :1])[nodes.valid].square().sum(1).mean().sqrt()


def _horizon(rollouts: Validation) -> float:
    return float(rollouts.steps.sum(1).median())


def _sensitivity(held: Nodes, rollouts: Validation, trial: Model) -> float:
    """How far the rollouts move when their starts move by what smoothing took for noise."""
    residuals = (held.y - held.x)[held.valid]
    shifted = rollouts.start + residuals[thin(len(residuals), len(rollouts))]
    moves = rollouts.rollout(trial, shifted) - rollouts.paths(trial)
    return float(rollouts.compare(rollouts.targets + moves).mean().sqrt())


def _is_chaotic(rollouts: Validation, free: Validation | None, trial: Model) -> bool:
    """Whether a tiny error grows in the second half of a long run as only chaos lets it.

    Where inputs vary, the run is the ``free`` one.
    """
    if rollouts.start.shape[1] + (free is not None) < 3:
        return False
    runs, rows = copy(free or rollouts), thin(len(free or rollouts), PAIRS)
    one, rows = runs.start[rows], rows.repeat(2)
    runs.steps, runs.inputs = runs.steps[rows], tuple(u[rows] for u in runs.inputs)  # type: ignore[assignment]
    if free is None:
        runs.steps = one.new_full((len(rows), CHAOS_STEPS, 1), CHAOS_STEP) / runs.chart.rate
        runs.inputs = (runs.inputs[0][:, :1].expand(-1, CHAOS_STEPS, -1),) * 3
    other = one + 1e-9 * normal(one.shape, torch.Generator().manual_seed(0), one)
    gaps = torch.sub(*runs.rollout(trial, torch.cat([one, other])).chunk(2)).norm(dim=2).log()
    half = gaps.shape[1] // 2
    growth = gaps[:, half:].amax(1) - gaps[:, : half + 1].amax(1)
    return bool(growth.nanmedian() > log(CHAOS_GROWTH))


def _free_runs(prepared: Prepared, envelope: Envelope) -> Validation | None:
    """Runs that are long enough to forget their starts, where inputs vary along them."""
    if not (prepared.nodes.u.diff(dim=1).abs() > 1e-9).any():
        return None
    return Validation(replace(prepared, held=prepared.nodes), envelope, FREE_RUN, FREE_RUN)


def _free_run_error(runs: Validation, trial: Model, kicked: Kicked | None) -> float:
    """Beyond what kicks do; but none excuse a run that is worse than the mean."""
    allowed = min(KICK_LUCK * _kick_error(runs, trial, kicked), 1.0) if kicked else 0.0
    return float((runs.errors(trial).mean() - allowed**2).clamp(min=0).sqrt())


def _kick_error(rollouts: Validation, trial: Model, kicked: Kicked) -> float:
    """How far kicks like the data's move the rollouts."""
    states = rollouts.targets
    arguments = torch.cat([rollouts.chart.lift(states), rollouts.inputs[2]], 2)
    roots = at(kicked.diffusion.root, arguments)
    noise = normal((*states.shape[:2], roots.shape[3], 1), torch.Generator().manual_seed(0), roots)
    kicks = (roots @ noise)[..., 0] * rollouts.steps.sqrt()
    moves = rollouts.rollout(trial, rollouts.start, kicks) - rollouts.paths(trial)
    return float(rollouts.compare(states + moves).mean().sqrt())


def _under_kicks(
    prepared: Prepared, rollouts: Validation, trial: Model, kicked: Kicked
) -> dict[str, float]:
    """The error that kicks allow, and how the filter and an autoregression foresee each sample."""
    found, held = {"kick_error": _kick_error(rollouts, trial, kicked)}, prepared.held
    if (linear := autoregression_misses(prepared, 1)) is None:
        return found
    weight = (held.weight[..., None] * held.seen).expand_as(held.y)[:, LAGS:]
    own = (weight * (held.y - kicked.predicted)[:, LAGS:] ** 2).sum() / weight.sum()
    short, rival = (torch.stack([own, linear]) / rollouts.variance).sqrt().tolist()
    return found | {"short_error": short, "linear_error": rival}


def _against_autoregression(
    prepared: Prepared, rollouts: Validation, trial: Model
) -> dict[str, float]:
    """The errors, beyond the noise, of the field and of a linear filter of the past."""
    times = rollouts.steps[..., 0].median(0).values.cumsum(0)
    step = int((times * prepared.chart.rate - SHORT).abs().argmin())
    linear = autoregression_misses(
        prepared, max(round(float(times[step]) / prepared.nodes.step), 1)
    )
    if linear is None:
        return {}
    weight = rollouts.weight[:, step]
    misses = (rollouts.paths(trial)[:, step] - rollouts.targets[:, step]).nan_to_num(2).clamp(-2, 2)
    own = (weight * misses**2).sum() / weight.sum() - rollouts.noise  # a start is noisy too
    errors = (torch.stack([own, linear]).nan_to_num() - rollouts.noise).clamp(min=0)
    short, rival = (errors / rollouts.variance).sqrt().tolist()
    return {"short_error": short, "linear_error": rival}
