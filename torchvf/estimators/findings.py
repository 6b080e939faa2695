"""The figures behind a report, measured on the windows that a fit held out."""

from typing import Any

from torchvf.data.trajectories import Trajectories
from torchvf.inference.preparation import Prepared
from torchvf.inference.validation import Validation
from torchvf.model.drift import Model
from torchvf.model.nodes import Nodes
from torchvf.numerics.windows import thin

MIN_SPREAD = 1e-3  # of the chart's scale, which for constant data is their size
WELL_EXPLAINED, LARGE_ERROR = 0.9, 0.1  # only a fit with both is worth two rollouts to test chaos


def findings(
    data: Trajectories, prepared: Prepared, rollouts: Validation, trial: Model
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
    if not len(rollouts) or prepared.nodes.t.shape[1] == 2:  # pairs cannot tell motion from noise
        return found
    slopes = held.v[held.valid]
    misses = trial(held.arguments(chart)[held.valid], False) - slopes
    explained = float(1 - misses.square().sum() / slopes.square().sum().clamp(min=1e-300))
    error = float(rollouts.errors(trial).mean().sqrt())
    motion = (held.x - held.x[:, :1])[held.valid].square().sum(1).mean().sqrt()
    puzzling = explained > WELL_EXPLAINED and error > LARGE_ERROR
    return found | {
        "noise": min(float((rollouts.noise / rollouts.variance).sqrt()), 1.0),
        "motion": float(motion / spread),
        "horizon": float(rollouts.steps.sum(1).median()),
        "rollout_error": error,
        "still_error": float(rollouts.compare(rollouts.start[:, None]).mean().sqrt()),
        "sensitivity": _sensitivity(held, rollouts, trial) if puzzling else None,
        "explained": explained,
        "held_out": int(held.weight.sum()),
    }


def _sensitivity(held: Nodes, rollouts: Validation, trial: Model) -> float:
    """How far the rollouts move when their starts move by what smoothing took for noise."""
    residuals = (held.y - held.x)[held.valid]
    shifted = rollouts.start + residuals[thin(len(residuals), len(rollouts))]
    moves = rollouts.rollout(trial, shifted) - rollouts.paths(trial)
    return float(rollouts.compare(rollouts.targets + moves).mean().sqrt())
