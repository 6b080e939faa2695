"""The figures behind a report, measured on the windows that a fit held out."""

from typing import Any

from torchvf.data.trajectories import Trajectories
from torchvf.fields.drift import Model
from torchvf.fields.preparation import Prepared
from torchvf.fields.tuning import Rehearsal

MIN_SPREAD = 1e-3  # of the chart's scale, which for constant data is their size


def findings(
    data: Trajectories, prepared: Prepared, rehearsal: Rehearsal, trial: Model
) -> dict[str, Any]:
    """The measured entries of a `Report`; ``trial`` is a model that never saw those windows."""
    chart, held, embedding = prepared.chart, prepared.held, data.layout.embedding
    signal = prepared.nodes.x[prepared.nodes.valid].var(0).sum()
    noise_power = (chart.noise / chart.scale).square().sum()
    spread = (signal + noise_power).clamp(min=MIN_SPREAD**2).sqrt()
    noise = float(noise_power.sqrt() / spread)
    found = {
        "trajectories": len(data),
        "samples": len(data.t),
        "columns": data.dim,
        "components": prepared.denoiser.analysis.shape[1],
        "delays": embedding.delays if embedding else 1,
        "noise": noise,
        "sample_noise": noise,
    }
    if not len(rehearsal):
        return found
    slopes = held.v[held.valid]
    misses = trial(held.arguments(chart)[held.valid], False) - slopes
    return found | {
        "noise": min(float((rehearsal.noise / rehearsal.variance).sqrt()), 1.0),
        "motion": float(
            ((held.x - held.x[:, :1])[held.valid].square().sum(1).mean()).sqrt() / spread
        ),
        "horizon": float(rehearsal.steps.sum(1).median()),
        "rollout_error": float(rehearsal.errors(trial).mean().sqrt()),
        "still_error": float(rehearsal.compare(rehearsal.start[:, None]).mean().sqrt()),
        "explained": float(1 - misses.square().sum() / slopes.square().sum().clamp(min=1e-300)),
        "held_out": int(held.weight.sum()),
    }
