"""The fit of given equations: read, search, refine, add a rest, and judge."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from torchvf.data.layout import listed
from torchvf.data.trajectories import Trajectories
from torchvf.estimators.hidden.records import Records
from torchvf.estimators.parametric import final, rest, result
from torchvf.estimators.parametric.identifiability import errors_and_notes, unread
from torchvf.estimators.parametric.laws import Law
from torchvf.estimators.parametric.problem import Problem
from torchvf.estimators.parametric.search import search
from torchvf.estimators.parametric.starts import balanced, starts
from torchvf.inference.parameters import MIN_NOISE, Fit, faithful_damping
from torchvf.inference.preparation import Denoiser
from torchvf.inference.sensors import Sensors
from torchvf.inference.timing import find_timing
from torchvf.model.timing import Timing

MAX_GAP = 4.0  # over the data's rate: known equations carry a path across such a step
MISFIT = 1.5  # redundancy from which the misses are clearly no noise


def fit_law(
    law: Law, data: Trajectories, validation: Trajectories | None, has_rest: bool, seed: int
) -> tuple[dict[str, Any], dict[str, nn.Module]]:
    """The entries of a `Report`, and the parts of a field."""
    sensors = Sensors.of(data, may_change_columns=False)
    distinct = sensors.read(data.distinct())
    timing = _timing(law, distinct, seed)
    records = _records(distinct, validation and sensors.read(validation), seed)
    prepared, chart = replace(records.prepared, sensors=sensors), records.chart
    nodes, _, held = records.windows(timing)
    denoised = cast(Denoiser, prepared.denoiser)
    nodes = denoised(nodes)

    sizes = balanced(law, chart, nodes, law.guess.nan_to_num(1.0), law.guess.isinf())
    problem = Problem(law, chart, prepared.noise, sizes)
    guesses = starts(law, chart, nodes, sizes, torch.Generator().manual_seed(seed))
    fit, is_confirmed = search(problem, nodes, guesses)
    fit = final.refined(problem, fit, nodes)
    fit = result.anchored(law, rest.with_rest(fit, seed) if has_rest else fit)

    errors, notes = errors_and_notes(law, fit)
    model = result.model_of(law, fit, errors, fit.covariance(faithful_damping(fit)))
    tests = final.placed(problem, fit, denoised(held)).linear.smoothed() if validation else None
    envelope, found = result.judged(law, fit, data, prepared, model, tests)
    whole = sensors.widened(result.chart_of(fit, chart))
    parts: dict[str, nn.Module] = {"chart": whole, "envelope": envelope, "model": model}
    settings: dict[str, Any] = {"parameters": len(law.parameters)}
    if law.layout.hidden:
        settings["hidden"] = list(law.layout.names[law.measured :])
    if has_rest:
        settings |= rest.described(fit)
    if diffusion := result.diffusion_of(fit):
        parts["kicks"], settings["diffusion"] = diffusion, "constant"
    if timing:
        parts["input_timing"] = timing
        settings |= timing.describe(law.layout.input_names)
    notes = [*found["notes"], *notes, *_notes(law, fit, has_rest, is_confirmed)]
    return found | {"settings": settings, "notes": notes}, parts


def _timing(law: Law, data: Trajectories, seed: int) -> Timing | None:
    """The lag that a hidden state makes would pass for a dead time, so only holds count then."""
    timing = find_timing(data, seed)
    if timing and law.layout.hidden:
        is_held = (data.u.diff(dim=0) == 0).double().mean(0) > 0.5  # type: ignore[union-attr]
        return Timing(held=is_held, delay=0 * timing.delay) if is_held.any() else None
    return timing


def _records(data: Trajectories, validation: Trajectories | None, seed: int) -> Records:
    records = Records.of(data, validation, seed)
    gap = max(records.condenser.gap, MAX_GAP / float(records.chart.rate))
    return replace(records, axes=None, condenser=replace(records.condenser, gap=gap))


def _notes(law: Law, fit: Fit, has_rest: bool, is_confirmed: bool) -> list[str]:
    notes = []
    if not is_confirmed and (fit.model.kicks.any() or fit.redundancy > MISFIT):
        notes.append(
            "Only one of the starts led to this fit, and it leaves more than the sensors' noise, "
            "so a better one may exist. Give `start`, or try another `seed`."
        )
    if idle := [law.layout.names[k] for k in unread(law, fit).nonzero()[:, 0].tolist()]:
        notes.append(
            f"No equation reads {listed(idle)}, so the data do not show where that starts."
        )
    if fit.redundancy > MISFIT and fit.model.noise.max() > 10 * MIN_NOISE:
        remedy = "" if has_rest else ", or pass rest=True (--rest on the command line)"
        notes.append(
            "The equations miss the data by more than independent noise, and the standard errors "
            f"are widened for that. Check the model{remedy}."
        )
    return notes
