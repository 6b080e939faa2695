"""What a fit found and chose, and a verdict on it in plain words."""

import math
import textwrap
from dataclasses import dataclass, field
from typing import Any, Literal

WIDTH = 88  # columns of printed reports and equations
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
SURE = 0.12  # most error of the field over its size in a good fit: twice that is seldom reached ...
UNSURE = 0.6  # ... and the least at which it cannot be told from no field
SHEAR = 0.5  # of having no field: the most error that noisy starts excuse without chaos
OUTDONE = 0.5  # an autoregression that leaves this share of the field's error knows more ...
MATTERS = 0.05  # ... which counts where that error is this much of the spread
OUTDONE_UNDER_KICKS = 0.85  # the same share where both errors hold the noise
FAINT_KICKS = 0.01  # of the spread, in a rollout: less may be the fit's own error
KICK_LUCK = 1.35  # a few held-out stretches can be kicked this much farther than is usual

Finding = Literal["good", "rough", "incomplete", "noise", "at rest", "unjudged"]
OPENINGS = {
    "incomplete": "Do not trust this field: it predicts little of how the data move.",
    "noise": "The data show no dynamics: they look like pure noise about fixed values, or are "
    "sampled too slowly for one sample to say anything about the next.",
    "at rest": "The data show no dynamics: each trajectory is at rest, within its noise. They say "
    "nothing about how the system would move if disturbed.",
    "unjudged": "Too little data to judge: not enough could be held out to test the field. Treat "
    "it as a sketch, and record more or longer trajectories.",
}


@dataclass(frozen=True)
class Report:
    """What a fit found and chose. Print it, read ``verdict``, or branch on ``finding``.

    Errors and noise are RMS shares of the data's spread, with each column on its own scale.
    ``None`` stands for what could not be measured, as when the data are too few to hold any out.
    """

    estimator: str
    trajectories: int  # zero for measured velocities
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
    inputs: int = 0
    hidden: int = 0
    chaotic: bool | None = None  # whether the field's own errors keep growing, if in question
    doubt: float | None = None  # the field's standard error on the data, over its size
    transient_error: float | None = None  # what the fastest steps alone add to that
    kick_error: float | None = None  # in the rollouts, from noise in the dynamics, if there is any
    short_error: float | None = None  # of a short prediction; without kicks, beyond the noise ...
    linear_error: float | None = None  # ... and of the same by a linear autoregression
    free_run_error: float | None = None  # of long runs under inputs that vary, beyond any kicks
    angles: dict[str, float] = field(default_factory=dict)  # undeclared, with likely periods
    notes: list[str] = field(default_factory=list)  # on what was left out, filled or changed

    @property
    def excess_error(self) -> float:
        """The part of the rollout error that noise in targets, starts and dynamics leaves."""
        kicks = KICK_LUCK * min(self.kick_error or 0.0, self.still_error or 0.0)
        return self._beyond_noise(self.rollout_error, kicks)

    @property
    def finding(self) -> Finding:
        """The verdict in a word."""
        if self.held_out < MIN_HELD_OUT or (self.trajectories and self.rollout_error is None):
            return "unjudged"
        lawful, motion, noise = self._is_lawful, self.motion or 0.0, self.sample_noise or 0.0
        is_still = motion < MIN_MOTION or (not lawful and motion < min(noise, NOISE_MOTION))
        if is_still and self.trajectories:
            return "noise" if noise > MOSTLY_NOISE else "at rest"
        if self._is_useless:
            return "incomplete"
        return "rough" if self._faults() or not lawful else "good"

    @property
    def verdict(self) -> str:
        """How far the field can be trusted, and what to try where it cannot."""
        finding = self.finding
        sentences = [OPENINGS.get(finding, "")]
        if finding == "good":
            sentences = [f"A good fit: {self._merit()}. Trust the field inside its envelope."]
        elif finding == "rough":
            faults = "; ".join(self._faults()) or "it explains under half of the held-out velocity"
            sentences = [f"A rough fit: the field gives the main motion, but {faults}."]
        if self._is_kicked:
            sentences.append(
                "The dynamics are noisy: the field is their drift, and paths scatter about it as "
                "diffusion() and simulate() show."
            )
        if self._is_chaotic and finding in ("good", "rough"):
            sentences.append(
                "Small errors in a start grow, as in chaos, so long forecasts will stray."
            )
        for name, period in self.angles.items():
            sentences.append(
                f"Column {name!r} wraps around like an angle; if it is one, declare it with "
                f"periods={{{name!r}: {period:.7g}}}, or --periods on the command line."
            )
        if finding in ("rough", "incomplete") and not self.angles:
            sentences.append(self._advice())
        return " ".join(sentences)

    @property
    def _is_lawful(self) -> bool:
        """Whether the state sets much of its own velocity; under kicks, any sure part of it."""
        if self.kick_error is not None:
            return (self.doubt or 0.0) < UNSURE
        return (self.explained or 0.0) >= MIN_EXPLAINED

    @property
    def _is_kicked(self) -> bool:
        return (self.kick_error or 0.0) > FAINT_KICKS

    @property
    def _is_chaotic(self) -> bool:
        return self.chaotic is not False and (self.sensitivity or 0.0) > SENSITIVE * self.noise

    @property
    def _baseline(self) -> float:
        """Without a field one can stand still, or guess the mean and be off by the spread."""
        return min(self.still_error or 1.0, 1.0)

    @property
    def _is_outdone(self) -> bool:
        """Whether the past says more of the future than the state does."""
        if self.short_error is None or self.linear_error is None:
            return False
        if self._is_kicked:
            return self.linear_error < OUTDONE_UNDER_KICKS * self.short_error
        return self.short_error > MATTERS and self.linear_error < OUTDONE * self.short_error

    @property
    def _is_useless(self) -> bool:
        if not self._is_lawful and (self.kick_error is not None or not self.trajectories):
            return True
        error = self.excess_error if self._is_lawful else self.rollout_error or 0.0
        if self._is_chaotic and (self.sensitivity or 0.0) > SATURATED * (self.rollout_error or 0.0):
            return False
        return error > USEFUL * self._baseline or self._free_run_excess > USEFUL

    @property
    def _free_run_excess(self) -> float:
        return 0.0 if self._is_chaotic else self._beyond_noise(self.free_run_error)

    def _beyond_noise(self, error: float | None, kicks: float = 0.0) -> float:
        """Noise in a start may grow without bound only in a field that is chaotic."""
        start = max(self.sensitivity or 0.0, self.noise)
        start = start if self._is_chaotic else min(start, max(self.noise, SHEAR * self._baseline))
        allowed = self.noise**2 + start**2 + kicks**2
        return math.sqrt(max((error or 0.0) ** 2 - allowed, 0.0))

    def _faults(self) -> list[str]:
        """What keeps the fit from being good."""
        doubt, transient = self.doubt or 0.0, self.transient_error or 0.0
        faults = {
            "held-out rollouts drift from the data by more than the noise explains": (
                self.excess_error > GOOD * self._baseline
            ),
            f"a long free run is off by {_percent(self.free_run_error or 0.0)} of the spread": (
                self._free_run_excess > GOOD
            ),
            "a linear autoregression predicts the data better": self._is_outdone,
            "it misses the fastest motion, such as a brief transient": transient > SURE,
            f"the data leave it uncertain by {doubt:.0%} of its size": doubt > SURE,
        }
        return [text for text, is_true in faults.items() if is_true]

    def _merit(self) -> str:
        if not self.trajectories:
            return "it predicts the held-out velocities"
        if self._is_kicked:
            return "held-out predictions are as close as the noise allows"
        runs = "and a long free run " * (self.free_run_error is not None and not self._is_chaotic)
        return f"held-out rollouts {runs}follow the data"

    def _advice(self) -> str:
        """The likeliest cause of a poor fit, with a remedy that has not been tried."""
        unrecorded = f"{'A further' if self.inputs else 'An unrecorded'} input"
        strays = self.excess_error > GOOD * self._baseline or self._free_run_excess > GOOD
        if not self.trajectories:
            return "Measure more points, or any quantity that the velocities also depend on."
        if not (strays or self._is_outdone) and (self._is_lawful or self.kick_error is not None):
            is_fast = (self.transient_error or 0.0) > SURE
            return (
                "Sample that motion faster." if is_fast else "Record more or longer trajectories."
            )
        if "parameters" in self.settings:
            more = "" if "rest_kernels" in self.settings else ", or pass rest=True (--rest)"
            return f"The given equations may lack a term or a state. Give `start`{more}."
        if self.hidden:
            return f"{unrecorded} or too few samples can cause that."
        remedy = "use SmoothField(hidden=True) (--hidden on the command line)"
        if self.delays > 1:
            remedy = f"give the measured columns, without delays, and {remedy}"
        elif not self.inputs:
            remedy = f"fit on data.embed() (--delays), or {remedy}"
        cause = "Most likely the columns are not a full state"
        if self.finding == "rough" and (not self._is_outdone or (self.doubt or 0.0) > SURE):
            cause = "Few or noisy trajectories do that. The columns may also not be a full state"
        elif self.columns == 1 and not self.inputs:
            cause = "One column that oscillates is not a full state"
        elif (self.sample_noise or 0.0) > MOSTLY_NOISE:
            cause = (
                "Most of their variation is noise, or is faster than the sampling. The columns may "
                "also not be a full state"
            )
        return f"{cause}; {remedy}. {unrecorded} looks the same."

    def __str__(self) -> str:
        plural = "y" if self.trajectories == 1 else "ies"
        lines = {
            "Data": f"{self.samples:,} samples in {self.trajectories:,} trajector{plural}"
            if self.trajectories
            else f"{self.samples:,} points with measured velocities",
            "Columns": f"{self.columns:,}, spanning {self.components} above the noise",
            "Notes": " ".join(self.notes),
            "Noise": self.sample_noise is not None
            and f"{_percent(self.sample_noise)} of the spread",
            "Rollouts": self._rollouts(),
            "Velocity": self.explained is not None
            and f"{max(self.explained, 0):.1%} of its held-out mean square is explained",
            "Free run": self.free_run_error is not None
            and f"off by {_percent(self.free_run_error)} of the spread under the recorded inputs",
            "Field": self.doubt is not None
            and f"its standard error is {_percent(self.doubt)} of its size",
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
        noise = math.hypot(self.noise, self.kick_error or 0.0)
        return (
            f"off by {_percent(self.rollout_error)} of the spread over a time of "
            f"{self.horizon:.3g} on held-out data; noise alone gives {_percent(noise)}, "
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
