"""What a field answers at a state. Rollouts, forecasts and equations are built on this alone."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict
from numbers import Integral
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from torchvf.data.layout import Layout
from torchvf.fields.queries import RowFunction, as_inputs, as_states, flattened, map_rows
from torchvf.fields.report import Report
from torchvf.model.chart import Chart, Scales
from torchvf.model.envelope import Envelope
from torchvf.model.fitted import Fitted
from torchvf.model.observation import Observation
from torchvf.model.timing import Timing

Members = Callable[[Tensor, Tensor | None, Tensor], Tensor]  # of states, inputs and members (B,)


class Pointwise(Fitted):
    """The half of `Field` that follows no path: queries at states, and the fit behind them."""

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
            root = self._kicks(x, u)
            root = x.new_zeros(*x.shape, 1) if root is None else root
            return _nan_like(x, torch.bmm(root, root.mT))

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

    def sample(
        self, n: int, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """``n`` denoised states ``(n, D)`` on the data, and the inputs ``(n, U)`` there, if any."""
        self._fitted()
        return self.envelope.sample(self.chart, n, generator)

    def _velocity(self, x: Tensor, u: Tensor | None, pull: bool) -> Tensor:
        """Velocities ``(B, D)`` at states ``(B, D)`` and inputs ``(B, U)`` of the field's dtype."""
        raise NotImplementedError

    def _kicks(self, x: Tensor, u: Tensor | None) -> Tensor | None:
        """``g`` ``(B, D, r)``, for arguments as in `_velocity`; ``None`` without a diffusion."""
        return None

    def _jacobian(self, x: Tensor, u: Tensor | None, pull: bool) -> Tensor:
        # Rows are independent, so the derivative of their sum holds each row's own.
        return torch.func.jacrev(lambda x: self._velocity(x, u, pull).sum(0))(x).transpose(0, 1)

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
