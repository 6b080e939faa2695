"""Simulated systems whose true field is known, for trials, tests and benchmarks.

>>> y, t, x0 = van_der_pol().sample(20, 50, noise=0.05, seed=0)
>>> y.shape, t.shape, x0.shape
(torch.Size([20, 50, 2]), torch.Size([50]), torch.Size([20, 2]))
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, inf
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchvf.numerics.stepping import rk4_step

MAX_STEP = 0.01  # at this step, Runge-Kutta's error is far below that of any fit
Starts = Callable[[np.random.Generator, int], np.ndarray]


class Sample(NamedTuple):
    """Observations ``y`` (n, m, D), their times ``t`` (m,) and the exact starts ``x0`` (n, D)."""

    y: Tensor
    t: Tensor
    x0: Tensor


@dataclass(frozen=True)
class System:
    """An ODE, a distribution of starts and a usual duration.

    ``equations`` takes the D coordinates and then the inputs, each as one array, and returns the
    D velocities. ``starts(rng, n)`` draws an (n, D) array.

    >>> decay = System(lambda x: [-x], lambda rng, n: rng.random((n, 1)), 1.0, ("x",))
    >>> decay.field([2.0])
    tensor([-2.], dtype=torch.float64)
    """

    equations: Callable[..., list[Tensor]]
    starts: Starts
    duration: float
    names: tuple[str, ...]
    input_names: tuple[str, ...] = ()

    @property
    def dim(self) -> int:
        return len(self.names)

    def field(self, x: Tensor | ArrayLike, u: Tensor | ArrayLike | None = None) -> Tensor:
        """The true velocity (..., D) at states ``x`` (..., D), under inputs ``u`` (..., U)."""
        columns = _columns(x, self.names, "x")
        if u is not None or self.input_names:
            columns += _columns(u, self.input_names, "u")
        return torch.stack(self.equations(*torch.broadcast_tensors(*columns)), -1)

    def solve(
        self,
        x0: Tensor | ArrayLike,
        t: Tensor | ArrayLike,
        u: Callable[[Tensor], Tensor] | Tensor | ArrayLike | None = None,
    ) -> Tensor:
        """Clean trajectories (..., m, D) from ``x0`` (..., D), at the times ``t`` (m,).

        ``u`` is constant (..., U), or a function from one time to the inputs (..., U).
        """

        def f(x: Tensor, time: Tensor) -> Tensor:
            return self.field(x, u(time) if callable(u) else u)

        x, times = _tensor(x0), _tensor(t)
        states = [x]
        for start, span in zip(times, times.diff().tolist(), strict=False):
            steps = max(ceil(abs(span) / MAX_STEP), 1)
            h = span / steps
            for time in start + h * torch.arange(steps, dtype=times.dtype):
                x = rk4_step(f, x, x.new_tensor(h), (time, time + h / 2, time + h))
            states.append(x)
        return torch.stack(states, -2)

    def sample(
        self,
        n: int = 100,
        m: int = 100,
        *,
        noise: float = 0.05,
        seed: int = 0,
        duration: float | None = None,
        u: Callable[[Tensor], Tensor] | Tensor | ArrayLike | None = None,
    ) -> Sample:
        """``n`` float64 trajectories of ``m`` evenly spaced samples, with Gaussian noise.

        ``noise`` is its standard deviation as a share of the clean data's RMS spread. One seed
        gives the same starts at every noise level. ``u`` is as in :meth:`solve`.
        """
        duration = self.duration if duration is None else duration
        if n < 1 or m < 2 or not 0 <= noise < inf or not 0 < duration < inf:
            raise ValueError(
                "expected n >= 1, m >= 2, a finite noise >= 0 and a finite duration > 0; "
                f"got n={n}, m={m}, noise={noise} and duration={duration}"
            )
        rng = np.random.default_rng(seed)
        x0, t = _tensor(self.starts(rng, n)), torch.linspace(0, duration, m, dtype=torch.float64)
        y = self.solve(x0, t, u)
        sigma = noise * y.var((0, 1), correction=0).mean().sqrt()
        return Sample(y + sigma * _tensor(rng.standard_normal(y.shape)), t, x0)


def van_der_pol(dim: int = 2, mu: float = 1.0) -> System:
    """``dim / 2`` Van der Pol oscillators side by side, with starts on one segment."""
    if dim < 2 or dim % 2:
        raise ValueError(f"expected an even dim >= 2, as each oscillator is a pair; got {dim}")

    def equations(*x: Tensor) -> list[Tensor]:
        p, q = torch.stack(x[0::2]), torch.stack(x[1::2])
        return list(torch.stack([q, mu * (1 - p**2) * q - p], 1).flatten(0, 1))

    a, b = np.random.default_rng(dim).uniform(-2, 2, (2, dim))
    starts = _segment([-1, -1], [1, 1]) if dim == 2 else _segment(a, (a + b) / 2)
    names = [f"{c}{i if dim > 2 else ''}" for i in range(dim // 2) for c in "xv"]
    return System(equations, starts, 4.0, tuple(names))


def lotka_volterra() -> System:
    """Prey and predators on closed orbits about (1, 1), with starts on a segment."""
    return System(
        lambda prey, predator: [prey * (1 - predator), predator * (prey - 1)],
        _segment([0.4, 0.4], [0.9, 0.9]),
        10.0,
        ("prey", "predator"),
    )


def pendulum(damping: float = 0.2) -> System:
    """A damped pendulum, ``θ'' = −2 sin θ − damping θ'``."""
    return System(
        lambda angle, rate: [rate, -2 * angle.sin() - damping * rate],
        _box([-2, -1.5], [2, 1.5]),
        8.0,
        ("angle", "rate"),
    )


def lorenz() -> System:
    """Lorenz's chaotic system at its classic parameters, with starts on the attractor."""

    def starts(rng: np.random.Generator, n: int) -> np.ndarray:
        return system.solve(rng.normal([0, 0, 25], 5, (n, 3)), [0.0, 5.0])[:, -1].numpy()

    system = System(
        lambda x, y, z: [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z],
        starts,
        2.0,
        ("x", "y", "z"),
    )
    return system


def fitzhugh_nagumo() -> System:
    """A spiking neuron: a relaxation oscillator with a period of about 9."""
    return System(
        lambda v, w: [3 * (v - v**3 / 3 + w), -(v - 0.2 + 0.2 * w) / 3],
        _box([-2, -1], [2, 1]),
        18.0,
        ("voltage", "recovery"),
    )


def duffing(damping: float = 0.3) -> System:
    """A hardening spring driven by a force, ``x'' = −x − x³ − damping x' + u``.

    >>> duffing().sample(3, 20, u=lambda t: t.sin()[None]).y.shape
    torch.Size([3, 20, 2])
    """
    return System(
        lambda x, v, force: [v, force - x - x**3 - damping * v],
        _box([-1, -1], [1, 1]),
        10.0,
        ("x", "v"),
        ("force",),
    )


def hopf() -> System:
    """The Hopf normal form. Its input is the parameter ``μ``; for μ > 0 the cycle has radius √μ.

    >>> hopf().sample(2, 20, u=[[-0.2], [0.5]]).y.shape
    torch.Size([2, 20, 2])
    """

    def equations(x: Tensor, y: Tensor, mu: Tensor) -> list[Tensor]:
        growth = mu - x**2 - y**2
        return [growth * x - y, growth * y + x]

    return System(equations, _box([-1, -1], [1, 1]), 8.0, ("x", "y"), ("mu",))


def _segment(a: ArrayLike, b: ArrayLike) -> Starts:
    return lambda rng, n: np.add(a, rng.random((n, 1)) * np.subtract(b, a))


def _box(low: list[float], high: list[float]) -> Starts:
    return lambda rng, n: rng.uniform(low, high, (n, len(low)))


def _tensor(values: Tensor | ArrayLike) -> Tensor:
    if isinstance(values, Tensor) and values.is_floating_point():
        return values
    return torch.as_tensor(values, dtype=torch.float64)


def _columns(values: Tensor | ArrayLike | None, names: tuple[str, ...], what: str) -> list[Tensor]:
    array = None if values is None else torch.atleast_1d(_tensor(values))
    if array is None or array.shape[-1] != len(names):
        got = "none" if array is None else f"shape {tuple(array.shape)}"
        raise ValueError(f"expected {what} of shape (..., {len(names)}), for {names}; got {got}")
    return list(array.unbind(-1))
