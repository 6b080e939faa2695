"""The contract that every field keeps."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories, as_trajectories
from torchvf.data.writing import PathName
from torchvf.fields import rollout, simulation, storage
from torchvf.fields.equations.reading import read_equations
from torchvf.fields.equations.result import Equations
from torchvf.fields.forecasting import denoising
from torchvf.fields.forecasting.forecast import Forecast, forecast
from torchvf.fields.links import links
from torchvf.fields.pointwise import Pointwise
from torchvf.fields.queries import flattened

if TYPE_CHECKING:
    import pandas as pd


class Field(Pointwise):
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

    def _histories(self, y: Any, t: Any, u: Any, axes: str) -> Trajectories:
        return as_trajectories(y, t, u, axes, self.layout.measured.grid)
