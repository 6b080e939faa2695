"""What a fit found and chose, and a verdict on it in plain words."""

import math
import textwrap
from dataclasses import dataclass, field
from typing import Any, Literal

WIDTH = 88  # columns of the printed report
LABEL_WIDTH = 14
MIN_HELD_OUT = 12  # fewer observations cannot tell a fit from luck
SENSITIVE = 3.0  # growth of the noise in a rollout's start that is worth a word
SATURATED = 0.6  # share of a large error that noisy starts explain where chaos hides the rest
NOISE_MOTION = 0.25  # of the spread: smoothing can leave as much of pure noise
MIN_MOTION = 1e-4  # of the spread: less is rounding
MOSTLY_NOISE = 0.7  # of the spread: half of the variance
GOOD = 0.2  # most error beyond the noise, over that of no field at all, in a good fit ...
USEFUL = 0.7  # ... and in one that still explains half of the motion
MIN_EXPLAINED = 0.5  # a state that sets less of its own velocity is not the whole state

Finding = Literal["good", "rough", "incomplete", "noise", "at rest", "unjudged"]
DELAYS = "fit on data.embed(), or pass --delays on the command line"


@dataclass(frozen=True)
class Report:
    """What a fit found and chose. Print it, read ``verdict``, or branch on ``finding``.

    Errors and noise are RMS shares of the data's spread, with each column on its own scale.
    ``None`` stands for what could not be measured, as when the data are too few to hold any out.
    """

    estimator: str
    trajectories: int
    samples: int
    columns: int
    components: int  # principal directions that stand above the noise
    noise: float  # left in the targets of the held-out rollouts, which average dense samples
    horizon: float | None = None  # length of those rollouts, in the data's time unit
    rollout_error: float | None = None
    still_error: float | None = None  # of a forecast that stays at its start
    explained: float | None = None  # share of the held-out velocity's mean square
    held_out: int = 0  # observations behind the three figures above
    sample_noise: float | None = None  # in a single sample
    motion: float | None = None  # of the smoothed held-out states, away from their starts
    sensitivity: float | None = None  # of the rollouts to noise in their starts, if in question
    delays: int = 1
    settings: dict[str, Any] = field(default_factory=dict)  # JSON values: what was chosen

    @property
    def excess_error(self) -> float:
        """The part of the rollout error that noise in the targets and starts does not explain."""
        start = max(self.sensitivity or 0.0, self.noise)
        return math.sqrt(max((self.rollout_error or 0.0) ** 2 - self.noise**2 - start**2, 0.0))

    @property
    def finding(self) -> Finding:
        """The verdict in a word."""
        if self.rollout_error is None or self.still_error is None or self.held_out < MIN_HELD_OUT:
            return "unjudged"
        motion, noise = self.motion or 0.0, self.sample_noise or 0.0
        lawful = (self.explained or 0.0) >= MIN_EXPLAINED
        if motion < MIN_MOTION or (not lawful and motion < min(noise, NOISE_MOTION)):
            return "noise" if noise > MOSTLY_NOISE else "at rest"
        # Without a field one can stand still, or guess the mean and be off by the spread.
        baseline = min(self.still_error, 1.0)
        if (self.excess_error if lawful else self.rollout_error) > USEFUL * baseline:
            is_chaos = (self.sensitivity or 0.0) > SATURATED * self.rollout_error
            return "rough" if is_chaos else "incomplete"
        return "good" if lawful and self.excess_error <= GOOD * baseline else "rough"

    @property
    def verdict(self) -> str:
        """How far the field can be trusted, and what to try where it cannot."""
        remedy = "try more delays" if self.delays > 1 else DELAYS
        cause = "Most likely the columns are not a full state"
        if self.columns == 1:
            cause = "One column that oscillates is not a full state"
        elif (self.sample_noise or 0.0) > MOSTLY_NOISE:
            cause = (
                "Most of their variation is noise, or is faster than the sampling. The columns may "
                "also not be a full state"
            )
        caution = ""
        if (self.sensitivity or 0.0) > SENSITIVE * self.noise:
            caution = " Small errors in a start grow, as in chaos, so long forecasts will stray."
        return {
            "good": "A good fit: held-out rollouts follow the data. Trust the field inside its "
            f"envelope.{caution}",
            "rough": "A rough fit: the field gives the main motion, but held-out rollouts drift "
            "from the data by more than the noise explains. Chaos does that, and so do few or "
            f"noisy trajectories. If the columns may not be a full state, {remedy}.",
            "incomplete": "Do not trust this field: it predicts little of how the data move. "
            f"{cause}; {remedy}. An unrecorded input, random forcing or too few samples "
            "look the same.",
            "noise": "The data show no dynamics: they look like pure noise about fixed values, or "
            "are sampled too slowly for one sample to say anything about the next.",
            "at rest": "The data show no dynamics: each trajectory is at rest, within its noise. "
            "They say nothing about how the system would move if disturbed.",
            "unjudged": "Too little data to judge: not enough could be held out to test the field. "
            "Treat it as a sketch, and record more or longer trajectories.",
        }[self.finding]

    def __str__(self) -> str:
        plural = "y" if self.trajectories == 1 else "ies"
        lines = {
            "Data": f"{self.samples:,} samples in {self.trajectories:,} trajector{plural}",
            "Columns": f"{self.columns:,}, spanning {self.components} above the noise",
            "Noise": self.sample_noise is not None
            and f"{_percent(self.sample_noise)} of the spread",
            "Rollouts": self._rollouts(),
            "Velocity": self.explained is not None
            and f"{max(self.explained, 0):.1%} of its held-out mean square is explained",
            "Settings": ", ".join(
                f"{name}={_brief(value)}" for name, value in self.settings.items()
            ),
            "Verdict": self.verdict,
        }
        rows = [
            _row(label, text) for label, text in lines.items() if isinstance(text, str) and text
        ]
        return "\n".join([self.estimator, *rows])

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))  # what IPython and Jupyter show

    def _rollouts(self) -> str:
        if self.rollout_error is None or self.still_error is None:
            return ""
        return (
            f"off by {_percent(self.rollout_error)} of the spread over a time of "
            f"{self.horizon:.3g} on held-out data; noise alone gives {_percent(self.noise)}, "
            f"standing still {_percent(self.still_error)}"
        )


def _row(label: str, text: str) -> str:
    first = f"  {label}".ljust(LABEL_WIDTH)
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_on_hyphens=False,
    )


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def _brief(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_brief, value))}]"
    return f"{value:.3g}" if isinstance(value, float) else str(value)
