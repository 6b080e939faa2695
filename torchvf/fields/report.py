"""What a fit found and chose, and a verdict on it in plain words."""

import math
import textwrap
from dataclasses import dataclass, field
from typing import Any

WIDTH = 88  # columns of the printed report


@dataclass(frozen=True)
class Report:
    """What a fit found and chose. Print it, or read ``verdict``.

    Errors and noise are RMS shares of the data's spread. ``None`` stands for what could not be
    measured, as when the data are too few to hold any out.
    """

    estimator: str
    trajectories: int
    samples: int
    columns: int
    components: int  # principal directions that stand above the noise
    noise: float  # the rollout error that even the true field would show
    horizon: float | None = None  # length of the held-out rollouts, in the data's time unit
    rollout_error: float | None = None  # of those rollouts, against the observations
    still_error: float | None = None  # the same for a forecast that stays at its start
    explained: float | None = None  # share of the held-out velocity's mean square
    held_out: int = 0  # observations behind the three figures above
    settings: dict[str, Any] = field(default_factory=dict)  # JSON values: what was chosen

    @property
    def verdict(self) -> str:
        """How far the field can be trusted, and what to try where it cannot."""
        if self.rollout_error is None or not math.isfinite(self.rollout_error):
            return "Too little data to judge the fit."
        return f"Held-out rollouts are off by {self.rollout_error:.1%} of the data's spread."

    def __str__(self) -> str:
        return textwrap.fill(self.verdict, WIDTH)
