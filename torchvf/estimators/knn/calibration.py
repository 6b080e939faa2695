"""Settings for the paper's estimator: its calibration, with constants from held-out data."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from torchvf.data.arrays import as_tensor
from torchvf.data.trajectories import Trajectories
from torchvf.estimators.base import Estimate, Estimator
from torchvf.estimators.knn.cells import common_filter
from torchvf.estimators.knn.paper import Grid, PaperModel, Settings, fit_paper_model
from torchvf.fields.report import Report
from torchvf.inference.preparation import Denoiser, Prepared
from torchvf.inference.validation import Validation
from torchvf.model.chart import Chart
from torchvf.model.drift import Model
from torchvf.model.posterior import LocalErrors
from torchvf.numerics.differences import filtered
from torchvf.numerics.dimension import intrinsic_dimension
from torchvf.numerics.windows import is_held_out, thin

Constants = tuple[float, ...]  # one for each of the settings

# Constants of one smooth several times too much, and far more on runs of many periods.
FIRST_GUESSES = [(0.25, 0.5 / 2**i, 0.25 / 2**i, 0.5) for i in range(9)]
SWEEPS = 2  # of the search, which doubles or halves one constant at a time
TUNING_TRAJECTORIES = 256  # the calibration carries the constants from these to all of them
PROBES = 512  # held-out states at which settings are compared
ERROR_LENGTH = 0.1  # of the data's extent: about the gap between neighbouring trajectories
MIN_ERROR = 0.1  # share of the held-out squared error that is never put down to noise
GRID_TOLERANCE = 1e-2  # of a step: room for times that were rounded or stored in float32
START_SHARE = 8  # a denoised start is the mean of the first 1 / 8 of a trajectory
START_SAMPLE = 256  # with more starts, a patch would shrink into the noise
MIN_EXTENT = 0.15  # of a patch's largest variance: thinner directions are curvature
DEFAULT_MODE = "Use KNNField(), which takes such data"


def calibrated(grid: Grid, split: bool, b: float, constants: Constants) -> Settings:
    """The paper's rates for starts of dimension ``b``, kept within what the data hold."""
    limits, (n, m, _) = grid.limits(split), grid.y.shape
    h1, h = (n * m) ** (-1 / (3 + b)), (n * m) ** (-1 / (5 + b))
    rates = limits.flow_neighbors * h1**b, m * h1, m * h, limits.neighbors * h**b
    k1, k2, k, r = (c * rate for c, rate in zip(constants, rates, strict=True))
    wanted = round(k1), 2 * int(k2 / 2) + 1, round(k), round(r)  # an odd window is centred
    return Settings(*(min(max(value, 1), most) for value, most in zip(wanted, limits, strict=True)))


def as_grid(data: Trajectories, x0: Any) -> Grid:
    """``data`` on their shared even grid, or an error that says why they have none."""
    if data.u is not None or data.periods:
        raise ValueError(f"refine=False has no inputs u and no periodic columns. {DEFAULT_MODE}")
    n, m = len(data), int(data.lengths[0])
    if (data.lengths != m).any() or data.y.isnan().any():
        problem = "missing values" if (data.lengths == m).all() else "unequal lengths"
        raise ValueError(f"refine=False needs one full grid, got {problem}. {DEFAULT_MODE}")
    if m < 3:
        raise ValueError(f"too few samples: refine=False needs 3 in each trajectory, got {m}")
    steps = data.t.view(n, m).diff()
    step = float(steps.mean())
    if (steps - step).abs().max() > GRID_TOLERANCE * step:
        raise ValueError(
            f"refine=False needs one shared, even time grid, got steps from {steps.min():.4g} to "
            f"{steps.max():.4g}. {DEFAULT_MODE}"
        )
    y = data.y.double().reshape(n, m, -1)
    starts = y[:, 0] if x0 is None else as_tensor(x0, "x0").to(y)
    if starts.shape != y[:, 0].shape or not starts.isfinite().all():
        raise ValueError(
            f"expected finite x0 of shape {(n, data.dim)}, one start for each trajectory, "
            f"got shape {tuple(starts.shape)} with {int((~starts.isfinite()).sum())} not finite"
        )
    return Grid(y, starts, step)


class PaperFit(Estimator):
    """One fit of the paper's estimator inside the shared chart, envelope and report."""

    _may_change_columns = False

    def __init__(
        self, grid: Grid, split: bool, given: Mapping[str, int], b: float | None, seed: int
    ) -> None:
        super().__init__(seed=seed)
        if split and len(grid.y) < 2:
            raise ValueError("split=True needs at least 2 trajectories, got 1")
        for name, most in grid.limits(split)._asdict().items():
            if given.get(name, 0) > most:
                raise ValueError(
                    f"{name}={given[name]} is more than the {most} that {len(grid.y)} trajectories "
                    f"of {grid.y.shape[1]} samples hold with split={split}; leave it out to tune it"
                )
        self.grid, self.split, self.given, self.b = grid, split, given, b
        self.kept, self.judged = grid, True

    def run(self, data: Trajectories, validation: Any) -> Report:
        """Fit, holding out whole trajectories: the estimator has no use for parts of them."""
        if validation is None:
            held = is_held_out(torch.arange(len(data)))
            self.judged = bool(held.any())
            self.kept = self.grid.select(~held)
            validation = data.select(held) if self.judged else data
        report = replace(self.fit(data, validation=validation).report, estimator="KNNField")
        self.model = cast(_OnChart, self.model).model
        if self.judged:
            return report
        return replace(report, rollout_error=None, still_error=None, explained=None, held_out=0)

    def _estimate(self, prepared: Prepared, rollouts: Validation) -> Estimate:
        chart = prepared.chart
        b = self.b or _start_dimension(self.grid, float(chart.noise.square().mean().sqrt()))
        constants = self._tune(prepared, b) if self.judged else FIRST_GUESSES[1]
        settings = self._settings(self.grid, b, constants)
        model = fit_paper_model(self.grid, settings, self.split)
        trial = fit_paper_model(self.kept, self._settings(self.kept, b, constants), self.split)
        x, v, noise = _probes(prepared)
        misses = chart.encode(chart.centre + trial(x) - v).square().mean(0)
        model.posterior = LocalErrors(
            errors=(misses - noise).maximum(MIN_ERROR * misses).sqrt()[None],
            length=misses.new_tensor(ERROR_LENGTH),
            outputs=chart.decode_change(torch.eye(len(misses)).to(misses)),
        )
        chosen = settings._asdict() | {"split": self.split, "start_dimension": b}
        return Estimate(
            _OnChart(model=model, chart=chart), _OnChart(model=trial, chart=chart), chosen
        )

    def _settings(self, grid: Grid, b: float, constants: Constants) -> Settings:
        settings = calibrated(grid, self.split, b, constants)._replace(**self.given)
        return Settings(*map(min, settings, grid.limits(self.split)))

    def _tune(self, prepared: Prepared, b: float) -> Constants:
        grid = self.kept.select(thin(len(self.kept.y), TUNING_TRAJECTORIES))
        x, v, _ = _probes(prepared)

        @cache
        def error(settings: Settings) -> float:
            return float((fit_paper_model(grid, settings, self.split)(x) - v).square().sum())

        return _descend(lambda constants: error(self._settings(grid, b, constants)))


class _OnChart(Model):
    """The estimator in working coordinates, for the report and the error bars."""

    model: PaperModel
    chart: Chart

    def forward(self, arguments: Tensor, pull: bool) -> Tensor:
        return self.chart.encode(self.chart.centre + self.model(self.chart.decode(arguments)))

    @property
    def has_posterior(self) -> bool:
        return self.model.has_posterior

    def variance(self, arguments: Tensor) -> Tensor:
        return self.model.variance(arguments)


def _descend(error: Callable[[Constants], float]) -> Constants:
    best: Constants = min(FIRST_GUESSES, key=error)
    for i in SWEEPS * list(range(len(best))):
        for factor in (0.5, 2):
            while error(trial := (*best[:i], best[i] * factor, *best[i + 1 :])) < error(best):
                best = trial
    return best


def _probes(prepared: Prepared) -> tuple[Tensor, Tensor, Tensor]:
    """Held-out states and velocities in the data's units, and the working variance of those."""
    held, chart = prepared.held, prepared.chart
    generator = torch.Generator().manual_seed(0)
    white = (
        torch.randn(held.t.shape, generator=generator).to(held.t) / held.weight.clamp(min=1).sqrt()
    )
    both = torch.cat([held.y, white[..., None]], 2)
    slopes = filtered(
        held.t, held.weight, both, common_filter(prepared, cast(Denoiser, prepared.denoiser))
    )[1][held.valid]
    rows = torch.randperm(len(slopes), generator=generator)[:PROBES]
    variance = slopes[:, -1].square().mean() * prepared.noise**2
    return chart.decode(held.x[held.valid][rows]), chart.decode_change(slopes[rows, :-1]), variance


def _start_dimension(grid: Grid, noise: float) -> int:
    """The flow carries the starts to a set of equal dimension, so early samples may be averaged."""
    samples = max(grid.y.shape[1] // START_SHARE, 1)
    starts = grid.y[thin(len(grid.y), START_SAMPLE), :samples].mean(1)
    return intrinsic_dimension(starts, max(len(starts) // 4, 8), MIN_EXTENT, noise / samples**0.5)
