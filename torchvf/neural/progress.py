"""Which weights of a run to keep, and when to slow down or stop, by held-out rollouts."""

from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor

from torchvf.fields.base import Field
from torchvf.inference.choice import clearly_better
from torchvf.neural.batches import Batch

MIN_GAIN = 1e-3  # a smaller share of the error is no progress
SLOWDOWN = 0.3  # of the learning rate, each time that progress stalls
MAX_STALLS = 3


@dataclass
class Progress:
    """Tensors and numbers only, so that a checkpoint holding them loads with ``weights_only``."""

    baseline: Tensor | None = None  # each rollout's error at a start that is worth keeping
    kept: dict[str, Any] | None = None  # the best weights
    kept_error: float = inf
    lowest: float = inf  # since training began, whether or not it was kept
    waited: int = 0
    stalls: int = 0

    def improves(self, errors: Tensor, independent: int) -> bool:
        """Whether these rollouts beat the kept ones, and the baseline by more than luck."""
        if not errors.mean() < self.kept_error:
            return False
        if self.baseline is None or self.baseline.shape != errors.shape:  # resumed on other data
            return True
        return clearly_better(self.baseline.to(errors) - errors, independent)

    def wait(self, error: float, patience: int) -> None:
        self.waited = 0 if error < (1 - MIN_GAIN) * self.lowest else self.waited + 1
        self.lowest = min(self.lowest, error)
        if self.waited >= patience:
            self.waited, self.stalls = 0, self.stalls + 1

    @property
    def pace(self) -> float:
        return SLOWDOWN**self.stalls

    @property
    def finished(self) -> bool:
        return self.stalls >= MAX_STALLS


def rollout_errors(misses: Tensor, batch: Batch) -> Tensor:
    """The RMS miss of each rollout that has a start and observations; a blow-up counts as 1."""
    seen = batch.y[:, 1:].isfinite() & batch.start.isfinite().all(1)[:, None, None]
    squares = torch.where(seen, misses.square().nan_to_num(inf), 0).sum((1, 2))
    return (squares / seen.sum((1, 2)))[seen.flatten(1).any(1)].sqrt().clamp(max=1)


def findings(misses: Tensor, batch: Batch, base: Field) -> dict[str, Any]:
    """The entries of a `Report`, over the horizon and in the measure of the one of ``base``."""
    scale, elapsed = base.scales.extent.to(misses), batch.t[:, 1:] - batch.t[:, :1]
    horizon = min(base.report.horizon or inf, float(elapsed.nan_to_num().max()))
    batch = batch._replace(y=batch.y.clone())
    batch.y[:, 2:][elapsed[:, 1:] > horizon] = torch.nan
    states = base.sample(1000, torch.Generator().manual_seed(0))[0].to(scale) / scale
    noise = (base.scales.noise.to(scale) / scale).square().sum()
    spread = ((states.var(0).clamp(max=1).sum() + noise) / base.dim).sqrt().clamp(min=1e-3)
    still = (batch.y[:, 1:] - batch.start[:, None]) / scale

    def error(misses: Tensor) -> float:
        return float(rollout_errors(misses, batch).square().mean().sqrt() / spread)

    return {
        "horizon": horizon,
        "rollout_error": error(misses),
        "still_error": error(still),
        "noise": base.report.sample_noise or 0.0,
        "held_out": int(batch.y[:, 1:].isfinite().any(2).sum()),
    }
