"""The contract that every field keeps."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from torchvf.data.layout import Layout
from torchvf.data.trajectories import Trajectories, as_trajectories
from torchvf.data.writing import PathName
from torchvf.equations.reading import read_equations
from torchvf.equations.result import Equations
from torchvf.fields import rollout, simulation, storage
from torchvf.fields.forecasting import denoising
from torchvf.fields.forecasting.forecast import Forecast, forecast
from torchvf.fields.links import links
from torchvf.fields.queries import RowFunction, as_inputs, as_states, flattened, map_rows
from torchvf.fields.report import Report
from torchvf.model.chart import Chart, Scales
from torchvf.model.envelope import Envelope
from torchvf.model.fitted import Fitted
from torchvf.model.observation import Observation
from torchvf.model.timing import Timing

if TYPE_CHECKING:
    import pandas as pd

Members = Callable[[Tensor, Tensor | None, Tensor], Tensor]  # of states, inputs and members (B,)


class Field(Fitted):
    """A vector field ``x' = f(x)``, or ``f(x, u)``, with the region in which data support it.

    States are ``(..., D)`` tensors or arrays in the data's units, and results have their dtype and
    device. A subclass gives `_velocity` and installs each fit with `_adopt`.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.lotka_volterra().sample(20, 60, noise=0.02)
    >>> field = torchvf.KNNField().fit(y, t)
    >>> field.in_envelope([[0.6, 0.6], [9.0, 9.0]]), field.rollout(y[:3, 0], t).shape
    (tensor([ True, False]), torch.Size([3, 60, 2]))
    >>> field.forecast(y[0, :20], t[:20], t[20:]).upper.shape, field.report.finding
    (torch.Size([40, 2]), 'good')
    """

    chart: Chart
    envelope: Envelope
    chunk_rows: ClassVar[int] = 1024  # rows computed at once: their work arrays stay in cache

    def __init__(self, *, seed: int = 0, learnable: bool = False) -> None:
        super().__init__()
        if not isinstance(seed, Integral):
            raise TypeError(f"seed must be an integer, got {seed!r}")
        if not 0 <= int(seed) < 2**63:
            raise ValueError(f"seed must lie between 0 and 2**63 - 1, got {seed}")
        self.seed: int = int(seed)
        self.learnable: bool = bool(learnable)
        self._fit: tuple[Layout, Report] | None = None

    @property
    def layout(self) -> Layout:
        """The names, periods and embedding of the columns that the field was fitted on."""
        return self._fitted()[0]

    @property
    def report(self) -> Report:
        """What the fit found and chose, and a verdict."""
        return self._fitted()[1]

    @property
    def dim(self) -> int:
        """The width ``D`` of a state."""
        return len(self.layout.names)

    @property
    def scales(self) -> Scales:
        """The centre, extent, noise and time scales of the fitted data."""
        self._fitted()
        sizes = (getattr(self.chart, name) for name in Scales._fields[:-1])
        return Scales._make([*sizes, self.envelope.dimension])

    @property
    def timing(self) -> Timing | None:
        """Which inputs are ``held``, and their ``delay``; ``None`` if all ramp and act at once."""
        return next((part for part in self.modules() if isinstance(part, Timing)), None)

    @property
    def sensors(self) -> Observation | None:
        """The ``limits`` and ``feedthrough`` of the readings, for a fit with ``hidden``."""
        return next((part for part in self.modules() if isinstance(part, Observation)), None)

    def forward(self, t: Any = None, x: Any = None, *, u: Any = None, pull: bool = True) -> Tensor:
        """Velocities ``(..., D)``, called as ``field(x)`` or ``field(t, x)``; ``t`` is ignored.

        ``pull=False`` leaves out the pull toward the data, which is zero on them.
        """
        u = as_inputs(u, self.layout.input_names)
        x, in_kind = flattened(t if x is None else x, self.layout.grid)
        return in_kind(self._map(lambda x, u: self._velocity(x, u, pull), x, u))

    def jacobian(self, x: Any, *, u: Any = None, pull: bool = True) -> Tensor:
        """The derivative ``(..., D, D)`` of ``field(x)``: entry ``i, j`` is ``∂f_i/∂x_j``."""

        def jacobian(x: Tensor, u: Tensor | None) -> Tensor:
            return _nan_like(x, self._jacobian(x, u, pull))

        return self._map(jacobian, x, as_inputs(u, self.layout.input_names), cost=self.dim)

    def diffusion(self, x: Any, u: Any = None) -> Tensor:
        """``g gᵀ`` ``(..., D, D)`` of ``dx = f dt + g dW`` (Itô); zero if the data show none."""

        def square(x: Tensor, u: Tensor | None) -> Tensor:
            return _nan_like(x, simulation.diffusion(self, x, u))

        return self._map(square, x, as_inputs(u, self.layout.input_names), cost=self.dim)

    def stretch(self, x: Any) -> Tensor:
        """``(..., D)``: a usual change at ``x`` over `scales`; 1 unless a column spans decades."""
        return self._map(lambda x, _: (self.chart.unit(x) / self.chart.scale).expand_as(x), x)

    def tangent(self, x: Any) -> Tensor:
        """Orthonormal directions ``(..., D, d)`` in which the data extend near ``x``."""
        return self._map(lambda x, _: _nan_like(x, self.envelope.tangent(self.chart, x)), x)

    def in_envelope(self, x: Any, *, u: Any = None) -> Tensor:
        """Whether there are data at ``x``, as ``(...,)`` booleans; under ``u``, if it is given."""

        def contains(x: Tensor, u: Tensor | None) -> Tensor:
            return self.envelope.contains(self.chart, x, u) & x.isfinite().all(-1)

        return self._map(contains, x, u if u is None else as_inputs(u, self.layout.input_names))

    def std(self, x: Any, *, u: Any = None) -> Tensor:
        """The standard error ``(..., D)`` of ``field(x)``; by default under the data's inputs."""
        u = u if u is None else as_inputs(u, self.layout.input_names)
        x, in_kind = flattened(x, self.layout.grid)
        return in_kind(self._map(lambda x, u: _nan_like(x, self._std(x, u)), x, u))

    def draws(self, n: int, seed: int = 0) -> list[Self]:
        """``n`` fields from the posterior. What they disagree on, the data leave open."""
        self._fitted()
        if isinstance(n, bool) or not isinstance(n, Integral) or n < 1:
            raise ValueError(f"expected a positive whole number of draws, got {n!r}")
        drawn = self._draw(n, torch.Generator().manual_seed(seed))
        if not drawn:
            raise ValueError(
                f"this {type(self).__name__} has no posterior to draw from, as networks and fields "
                "saved by version 0.1 have none: fit a SmoothField or KNNField again"
            )
        shared = {id(part): part for part in (self._fit, *self.buffers())}
        copies = [deepcopy(self, dict(shared)) for _ in range(n)]
        for name, values in drawn.items():
            path, _, attribute = name.rpartition(".")
            for copy, value in zip(copies, values, strict=True):
                setattr(copy.get_submodule(path), attribute, value.contiguous().clone())
        return copies

    def equations(self, *, time_unit: str | None = None) -> Equations:
        """The shortest equations that the data support, with standard errors. Print them.

        For data on dates, ``time_unit`` is s, min, h, day or year; by default a natural one.
        """
        return read_equations(self, time_unit)

    def links(self) -> "pd.DataFrame":
        """Who drives whom: a row for each ``source``, a column or input, of each other ``target``.

        ``slope`` and ``rms_slope`` are the mean and RMS of ``∂f_target/∂source`` on the data.
        ``strength`` is that RMS times the source's deviation, over the target's RMS velocity.
        """
        self._fitted()
        return links(self)

    def sample(
        self, n: int, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """``n`` denoised states ``(n, D)`` on the data, and the inputs ``(n, U)`` there, if any."""
        self._fitted()
        return self.envelope.sample(self.chart, n, generator)

    def rollout(
        self,
        x0: Any,
        t: Any,
        *,
        u: Any = None,
        pull: bool = True,
        tolerance: float = rollout.TOLERANCE,
        max_steps: int = rollout.MAX_STEPS,
    ) -> Tensor:
        """Trajectories ``(..., m, D)`` that are at ``x0`` ``(..., D)`` at the first of the times.

        ``t`` is ``(m,)`` or ``(..., m)``, rising or falling. ``u`` is constant ``(..., U)``, or
        ``(..., m, U)`` and follows the fit's `timing`. Each row takes its own steps, with an error
        under ``tolerance`` times the data's spread in each. A row that blows up or would need over
        ``max_steps`` is NaN from there on, and is named in a ``RuntimeWarning``. Gradients reach
        ``x0``, ``t``, ``u`` and the parameters.

        For feedback, ``u`` is a function ``u(t, x)`` of a float64 time and of states shaped like
        ``x0``. The rows then step together, and no step crosses one of the times.
        """
        x0, in_kind = flattened(x0, self.layout.grid)
        given = (lambda t, x: u(t, in_kind(x))) if callable(u) else u
        return in_kind(rollout.rollout(self, x0, t, given, pull, tolerance, max_steps))

    def simulate(self, x0: Any, t: Any, u: Any = None, seed: int = 0) -> Tensor:
        """Sample paths under the `diffusion`, with arguments and result as in `rollout`.

        Each row has its own kicks, so repeat a start for several paths from it. The paths are
        states, without the sensors' noise. With no diffusion they are the rollouts.
        """
        x0, in_kind = flattened(x0, self.layout.grid)
        return in_kind(simulation.simulate(self, x0, t, u, seed))

    def forecast(
        self,
        y: Any,
        t: Any = None,
        future: Any = None,
        *,
        u: Any = None,
        future_u: Any = None,
        with_noise: bool = False,
        axes: str = "ntd",
    ) -> Forecast:
        """Continue noisy histories ``y`` to the times ``future``, ``(k,)`` or ``(n, k)``.

        ``future`` is on the clock of ``t``, and takes its place after a `Trajectories`.
        ``future_u`` is ``(n, U)`` or ``(n, k, U)``; constant inputs carry on by themselves. The
        band is for the true state, or, ``with_noise``, for a measurement of it.
        """
        t, future = (None, t) if future is None and isinstance(y, Trajectories) else (t, future)
        if future is None:
            raise TypeError("forecast() needs the times to forecast: forecast(y, t, future)")
        with torch.no_grad():
            return forecast(self, self._histories(y, t, u, axes), future, future_u, with_noise)

    @torch.no_grad()
    def denoise(
        self, y: Any, t: Any = None, *, u: Any = None, axes: str = "ntd", full: bool = False
    ) -> Tensor | list[Tensor]:
        """The states that best explain ``y`` under the field, in its shape, with gaps filled.

        ``full`` gives the whole state, with its delayed or hidden columns.
        """
        return denoising.denoise(self, self._histories(y, t, u, axes), full)

    @torch.no_grad()
    def score(
        self,
        y: Any,
        t: Any = None,
        *,
        u: Any = None,
        horizon: float | None = None,
        axes: str = "ntd",
    ) -> float:
        """The error of rollouts along test trajectories, from starts denoised on their first tenth.

        It is the mean over trajectories of the RMS error, as a share of the spread of the fitted
        data, and includes the noise in ``y``. Lower is better; a rollout counts as 1 at worst.
        ``horizon`` starts afresh after that much time, as a chaotic system needs.
        """
        return denoising.score(self, self._histories(y, t, u, axes), horizon)

    def save(self, path: PathName) -> None:
        """Write the field for `torchvf.load`. An earlier file stays whole until the new one is."""
        self._fitted()
        storage.save(self, path)

    def _velocity(self, x: Tensor, u: Tensor | None, pull: bool) -> Tensor:
        """Velocities ``(B, D)`` at states ``(B, D)`` and inputs ``(B, U)`` of the field's dtype."""
        raise NotImplementedError

    def _kicks(self, x: Tensor, u: Tensor | None) -> Tensor | None:
        """``g`` ``(B, D, r)``, for arguments as in `_velocity`; ``None`` without a diffusion."""
        return None

    def _jacobian(self, x: Tensor, u: Tensor | None, pull: bool) -> Tensor:
        # Rows are independent, so the derivative of their sum holds each row's own.
        return torch.func.jacrev(lambda x: self._velocity(x, u, pull).sum(0))(x).transpose(0, 1)

    def _histories(self, y: Any, t: Any, u: Any, axes: str) -> Trajectories:
        return as_trajectories(y, t, u, axes, self.layout.measured.grid)

    def _std(self, x: Tensor, u: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _draw(self, count: int, generator: torch.Generator) -> dict[str, Tensor]:
        """As `Model.draw`; empty where there is no posterior."""
        return {}

    def _ensemble(self, pairs: int, generator: torch.Generator) -> Members | None:
        """The fit, ``pairs`` draws and their mirror images in one call, given a posterior."""
        return None

    def _adopt(self, layout: Layout, report: Report, **parts: nn.Module) -> None:
        """Install a finished fit in place of the earlier one."""
        self._modules.clear()
        for name, part in parts.items():
            self.add_module(name, part.train(self.training))
        self._fit = layout, report

    def _fitted(self) -> tuple[Layout, Report]:
        if self._fit is None:
            raise RuntimeError(
                f"this {type(self).__name__} is not fitted: call fit(y, t) or load a saved one"
            )
        return self._fit

    def _map(self, function: RowFunction, x: Any, u: Tensor | None = None, cost: int = 1) -> Tensor:
        """Apply ``function`` to a user's states; one row costs as much as ``cost`` velocities."""
        x = flattened(x, self.layout.grid)[0]
        x, rows = as_states(x, self.layout.names), max(self.chunk_rows // cost, 1)
        return map_rows(function, x, u, self.chart.centre, rows)

    def _describe(self) -> dict[str, Any]:
        fit = self._fit and {"layout": self.layout.to_dict(), "report": asdict(self.report)}
        return super()._describe() | {"fit": fit}

    def _restore(self, description: dict[str, Any]) -> None:
        super()._restore(description)
        fit = description["fit"]
        self._fit = fit and (Layout.from_dict(fit["layout"]), Report(**fit["report"]))


def _nan_like(x: Tensor, result: Tensor) -> Tensor:
    """``result`` (B, ...) with NaN in the rows in which ``x`` (B, D) has one."""
    return result.masked_fill(x.isnan().any(-1).view(-1, *[1] * (result.ndim - 1)), torch.nan)
