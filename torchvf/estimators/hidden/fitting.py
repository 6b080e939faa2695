"""The fit with hidden variables: read, search, judge on free runs, and refit."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from torchvf.data.trajectories import Trajectories
from torchvf.estimators.hidden import final, result
from torchvf.estimators.hidden.constants import MIN_RUNS
from torchvf.estimators.hidden.moves import system_of
from torchvf.estimators.hidden.paces import Plain, fit_paced
from torchvf.estimators.hidden.records import MAX_MEASURED, Records
from torchvf.estimators.hidden.result import Hidden
from torchvf.estimators.hidden.search import MAX_HIDDEN, Search
from torchvf.inference.parameters import Fit
from torchvf.inference.sensors import Sensors
from torchvf.model.envelope import Envelope
from torchvf.model.timing import Timing

FEW_WINDOWS = range(3, 11)  # of which a fifth would be too little to set a band by


def checked_hidden(hidden: Any) -> bool | int:
    if isinstance(hidden, bool):
        return hidden
    if not isinstance(hidden, Integral):
        raise TypeError(f"hidden must be True, False or a number of variables, got {hidden!r}")
    if not 0 <= int(hidden) <= MAX_HIDDEN:
        raise ValueError(f"expected from 0 to {MAX_HIDDEN} hidden variables, got {hidden}")
    return int(hidden)


def fit_hidden(
    data: Trajectories, validation: Trajectories | None, hidden: bool | int, seed: int, plain: Plain
) -> Hidden:
    """``hidden`` is the number of variables, or ``True`` to choose it. ``plain`` fits none."""
    if data.layout.embedding or data.layout.grid:
        kind = "delays" if data.layout.embedding else "a grid"
        raise ValueError(f"hidden variables do not go with {kind}; pass the columns as measured")
    sensors = replace(Sensors.of(data), warp=None)
    records = Records.of(
        sensors.read(data.distinct()), validation and sensors.read(validation), seed
    )
    if records.is_wide:
        if hidden is not True and (hidden > 1 or data.u is not None or len(data) < MIN_RUNS):
            raise ValueError(
                f"the data span over {MAX_MEASURED} directions, so the one hidden variable that "
                f"they can have is a pace of each of {MIN_RUNS} or more runs without inputs; got "
                f"hidden={hidden}. Pass hidden=True, or fewer columns"
            )
        return fit_paced(data, plain, must=hidden is not True)
    search = Search(records, None if hidden is True else hidden)
    found, timing = search.run()
    halvings = final.halvings(found, search.halvings)
    fit, runs = _refitted(found, records, timing, halvings)
    system, paths, noise = system_of(fit), fit.linear.smoothed(), _white_noise(fit, halvings)
    chart = result.widened_chart(system, records, paths, noise)
    parts: dict[str, nn.Module] = {
        "chart": (whole := sensors.widened(chart)),
        "envelope": (envelope := Envelope.around(paths, chart)),
        "model": (model := result.joint_model(fit)),
        "observation": result.observation(
            fit, records, data, whole, _lasting_miss(fit, runs, noise)
        ),
    }
    layout = result.widened_layout(system, records, data.layout)
    settings: dict[str, Any] = {
        "hidden": list(layout.names[data.dim :]),
        "terms": int(system.table[: len(system.terms)].count_nonzero()),
        "ridges": len(system.hinges),
    }
    if fit.model.kicks.any():
        parts["kicks"], settings["diffusion"] = result.diffusion(fit), "constant"
    if timing and (timing.held.any() or timing.delay.any()):
        parts["input_timing"], settings = timing, settings | timing.describe(layout.input_names)
    points = envelope.arguments(chart)
    doubt = model.variance(points).sum() / model.forward(points, False).square().sum()
    findings = _findings(data, fit, runs, noise) | {"doubt": float(doubt.nan_to_num().sqrt())}
    notes = sensors.notes(data.names)
    return Hidden(layout, findings | {"settings": settings, "notes": notes}, parts)


def _refitted(
    found: Fit, records: Records, timing: Timing | None, halvings: int
) -> tuple[Fit, final.Runs | None]:
    """The fit to all windows, and free runs of fits that did not see their own."""
    nodes, train, held = records.windows(timing)
    if found.runs_free and timing and records.validation is None and len(nodes) in FEW_WINDOWS:
        fit = final.refitted(found, nodes, halvings)
        return fit, final.cross_validated(fit, nodes, halvings)
    fit = final.refitted(found, train, halvings)
    runs = final.free_runs(fit, held, halvings) if len(held) else None
    return fit if train is nodes else final.refitted(fit, nodes, halvings), runs


def _white_noise(fit: Fit, halvings: int) -> Tensor:
    """``(M,)``: the readings' noise. A free run's misses also hold the drift's lasting error."""
    noise = fit.model.noise[fit.model.sensors]
    if fit.model.kicks.any():
        return noise
    misses = fit.innovations[:, :: 2**halvings]
    both = (misses[:, 1:] != 0) & (misses[:, :-1] != 0)
    white = (misses.diff(dim=1).square() * both).sum((0, 1)) / (2 * both.sum((0, 1)).clamp(min=1))
    return noise * white.sqrt().clamp(1e-3, 1)


def _squared_misses(runs: final.Runs, predicted: Tensor) -> Tensor:
    """``(M,)``: the mean, where a run that blew up misses by twice the data's scale."""
    squares = (predicted - runs.readings).square().nan_to_num(torch.inf).clamp(max=4)
    return (squares * runs.weight).sum(0) / runs.weight.sum(0).clamp(min=1e-12)


def _lasting_miss(fit: Fit, runs: final.Runs | None, noise: Tensor) -> Tensor | None:
    """``(M,)``: by how much free runs under inputs miss, beyond the noise."""
    if fit.model.kicks.any() or not system_of(fit).inputs:
        return None
    squares = fit.model.noise[fit.model.sensors] ** 2
    squares = squares if runs is None else squares.maximum(_squared_misses(runs, runs.predicted))
    return (squares - noise**2).clamp(min=0).sqrt()


def _findings(
    data: Trajectories, fit: Fit, runs: final.Runs | None, noise: Tensor
) -> dict[str, Any]:
    system, nodes, measured = system_of(fit), fit.linear.nodes, len(noise)
    read = nodes.valid & nodes.seen.any(2)
    spread = nodes.y[read][:, :measured].var(0).sum().clamp(min=1e-12).sqrt()
    share = min(float(noise.norm() / spread), 1.0)
    found = {
        "trajectories": len(data),
        "samples": len(data.t),
        "columns": data.dim,
        "components": measured,
        "noise": share,
        "sample_noise": share,
        "inputs": system.inputs,
        "hidden": system.width - measured,
    }
    if runs is None or not runs.weight.any():
        return found
    error, still = (
        float(_squared_misses(runs, each).sum().sqrt() / spread)
        for each in (runs.predicted, runs.still)
    )
    left = share * float((runs.weight > 0).sum() / runs.weight.sum()) ** 0.5
    motion = max(still**2 - left**2, 0.0) ** 0.5
    is_driven = fit.runs_free and system.inputs
    sensitivity, kicks = (runs.doubts.sqrt() / spread).tolist()
    return found | {
        "sensitivity": None if is_driven else sensitivity,
        "kick_error": kicks if fit.model.kicks.any() else None,
        "free_run_error": error if is_driven else None,
        "noise": left,
        "horizon": runs.horizon,
        "rollout_error": error,
        "still_error": still,
        "motion": motion,
        "explained": 1 - max(error**2 - left**2, 0.0) / max(motion**2, 1e-12),
        "held_out": int(runs.weight.mean(1).sum()),
    }
