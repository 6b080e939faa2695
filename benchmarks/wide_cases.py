"""Networks and grids whose motion fills many dimensions, so that only structure can learn them."""

from dataclasses import dataclass, field

import numpy as np
from cases import CASES, Case, Field, rk4


@dataclass(frozen=True)
class Wide:
    case: Case
    declared: dict = field(default_factory=dict)  # what a user would tell `Trajectories`
    sources: np.ndarray | None = None  # (D, k) the other columns that drive each one


def others(dim: int, count: int, rng: np.random.Generator) -> np.ndarray:
    return (np.arange(dim)[:, None] + rng.integers(1, dim, (dim, count))) % dim


def settled(f: Field, draw, time: float):
    return lambda rng, n: rk4(f, draw(rng, n), np.array([0.0, time]), round(100 * time))[:, -1]


def laplacian(a: np.ndarray, axes: int, edge: str = "wrap") -> np.ndarray:
    padded = np.pad(a, [(0, 0)] * (a.ndim - axes) + [(1, 1)] * axes, edge)
    sides = (np.roll(padded, shift, -1 - axis) for shift in (-1, 1) for axis in range(axes))
    return sum(sides)[(..., *[slice(1, -1)] * axes)] - 2 * axes * a


def blurred(rng: np.random.Generator, shape: tuple, axes: int, edge: str = "wrap") -> np.ndarray:
    a = rng.normal(0, 2, shape)
    for _ in range(6):
        a = a + 0.4 / axes * laplacian(a, axes, edge)
    return a


def lorenz96(dim: int) -> Wide:
    def f(x: np.ndarray) -> np.ndarray:
        return (np.roll(x, -1, -1) - np.roll(x, 2, -1)) * np.roll(x, 1, -1) - x + 8

    starts = settled(f, lambda rng, n: rng.normal(2, 3, (n, dim)), 2.0)
    sources = (np.arange(dim)[:, None] + [1, -1, -2]) % dim
    return Wide(Case(f, starts, 5, 8, 200, 0.05, horizon=0.5), sources=sources)


def sparse_network(dim: int) -> Wide:
    """Each unit hears three others, through a saturating response."""
    rng = np.random.default_rng(4)
    sources = others(dim, 3, rng)
    weights = rng.choice([-1, 1], (dim, 3)) * rng.uniform(0.8, 1.8, (dim, 3))

    def f(x: np.ndarray) -> np.ndarray:
        return np.tanh((weights * x[..., sources]).sum(-1)) - 0.5 * x

    case = Case(f, lambda rng, n: rng.standard_normal((n, dim)), 5, 100, 60, 0.05)
    return Wide(case, sources=sources)


def excitable_sheet(side: int) -> Wide:
    """Two species on a periodic grid."""
    grid = 2, side, side

    def f(x: np.ndarray) -> np.ndarray:
        u, v = np.moveaxis(x.reshape(*x.shape[:-1], *grid), -3, 0)
        du = 0.5 * laplacian(u, 2) + np.tanh(2 * u) - u - v
        return np.stack([du, 0.1 * laplacian(v, 2) + 0.3 * (u - 0.5 * v)], -3).reshape(x.shape)

    case = Case(f, lambda rng, n: blurred(rng, (n, *grid), 2).reshape(n, -1), 10, 10, 100, 0.05)
    return Wide(case, {"grid": grid})


def kuramoto_sivashinsky(sites: int, spectral: bool) -> Wide:
    """With central differences, or with spectral derivatives, for which no stencil is exact."""
    k = 2 * np.pi * np.fft.rfftfreq(sites, 0.8)
    first, second = (k, k**2) if spectral else (np.sin(0.8 * k) / 0.8, (np.sin(0.4 * k) / 0.4) ** 2)

    def f(u: np.ndarray) -> np.ndarray:
        waves = (second - second**2) * np.fft.rfft(u) - 0.5j * first * np.fft.rfft(u**2)
        return np.fft.irfft(waves, sites)

    def draw(rng: np.random.Generator, n: int) -> np.ndarray:
        u = blurred(rng, (n, sites), 1)
        return u - u.mean(1, keepdims=True)

    return Wide(Case(f, settled(f, draw, 20.0), 40, 10, 200, 0.05, 10), {"grid": (1, sites)})


def coupled_phases(dim: int) -> Wide:
    """Kuramoto oscillators at their own frequencies, each drawn to three others."""
    rng = np.random.default_rng(5)
    sources, frequencies = others(dim, 3, rng), rng.normal(0, 1, dim)

    def f(x: np.ndarray) -> np.ndarray:
        return frequencies + 0.4 * np.sin(x[..., sources] - x[..., None]).sum(-1)

    case = Case(f, lambda rng, n: rng.uniform(-np.pi, np.pi, (n, dim)), 6, 40, 100, 0.02)
    return Wide(case, {"periods": dict.fromkeys(range(dim), 2 * np.pi)}, sources)


def gene_network(dim: int) -> Wide:
    """Each gene needs an activator and lacks a repressor, through Hill functions."""
    rng = np.random.default_rng(6)
    sources, halves = others(dim, 2, rng), rng.uniform(0.7, 1.3, (dim, 2))
    gains, decays = rng.uniform(3, 5, dim), rng.uniform(0.7, 1.3, dim)

    def f(x: np.ndarray) -> np.ndarray:
        bound = 1 - 1 / (1 + (x[..., sources] / halves) ** 2)
        return 0.2 + gains * bound[..., 0] * (1 - bound[..., 1]) - decays * x

    case = Case(f, lambda rng, n: rng.uniform(0, 3, (n, dim)), 4, 200, 60, 0.05)
    return Wide(case, sources=sources)


def brusselator(side: int) -> Wide:
    """Reaction and diffusion in a cube with no flux through its walls."""
    grid = 2, side, side, side

    def f(x: np.ndarray) -> np.ndarray:
        u, v = np.moveaxis(x.reshape(*x.shape[:-1], *grid), -4, 0)
        du = 0.2 * laplacian(u, 3, "edge") + 1 - 3.6 * u + u**2 * v
        dv = 0.4 * laplacian(v, 3, "edge") + 2.6 * u - u**2 * v
        return np.stack([du, dv], -4).reshape(x.shape)

    def starts(rng: np.random.Generator, n: int) -> np.ndarray:
        ripples = np.exp(0.8 * blurred(rng, (n, *grid), 3, "edge"))
        return (np.array([1.0, 2.6])[:, None, None, None] * ripples).reshape(n, -1)

    return Wide(Case(f, starts, 8, 6, 100, 0.05), {"grid": grid})


def dense_network(dim: int, summed_first: bool) -> Wide:
    """Every unit hears all others: ``tanh(W x)`` or ``W tanh(x)``."""
    weights = 1.8 * np.random.default_rng(7).standard_normal((dim, dim)) / np.sqrt(dim)

    def f(x: np.ndarray) -> np.ndarray:
        return (np.tanh(x @ weights) if summed_first else np.tanh(x) @ weights) - x

    return Wide(Case(f, lambda rng, n: rng.standard_normal((n, dim)), 6, 100, 100, 0.05))


def wilson_cowan(dim: int) -> Wide:
    """Rates that saturate twice: in a sum of four others, and as their own pool runs out."""
    rng = np.random.default_rng(8)
    sources, weights = others(dim, 4, rng), rng.choice([-1, 1], (dim, 4)) * 4.0

    def f(x: np.ndarray) -> np.ndarray:
        return 2 * (1 - x) / (1 + np.exp(-(weights * (x[..., sources] - 0.4)).sum(-1))) - x

    return Wide(Case(f, lambda rng, n: rng.random((n, dim)), 3, 150, 60, 0.05), sources=sources)


def pendulum_chain(count: int) -> Wide:
    """Sine-Gordon on a ring: all angles, then all rates. The periods are not declared."""

    def f(x: np.ndarray) -> np.ndarray:
        angle, rate = x[..., :count], x[..., count:]
        return np.concatenate([rate, laplacian(angle, 1) - 2 * np.sin(angle) - 0.1 * rate], -1)

    return Wide(Case(f, lambda rng, n: rng.standard_normal((n, 2 * count)), 8, 30, 100, 0.05))


def burgers(sites: int) -> Wide:
    """Between walls that are held at one and at zero."""

    def f(u: np.ndarray) -> np.ndarray:
        wide = np.concatenate([np.ones_like(u[..., :1]), u, np.zeros_like(u[..., :1])], -1)
        left, right = wide[..., :-2], wide[..., 2:]
        return 0.6 * (left - 2 * u + right) - u * (right - left) / 2

    case = Case(f, lambda rng, n: blurred(rng, (n, sites), 1), 8, 20, 100, 0.05)
    return Wide(case, {"grid": (1, sites)})


WIDE = {
    "lorenz96-40": lorenz96(40),
    "lorenz96-400": lorenz96(400),
    "sparse-network-50": sparse_network(50),
    "sparse-network-500": sparse_network(500),
    "excitable-sheet-512": excitable_sheet(16),
    "kuramoto-sivashinsky-64": kuramoto_sivashinsky(64, spectral=False),
    "kuramoto-spectral-64": kuramoto_sivashinsky(64, spectral=True),
    "coupled-phases-60": coupled_phases(60),
    "gene-network-50": gene_network(50),
    "brusselator-1024": brusselator(8),
    "allen-cahn-128": Wide(CASES["allen-cahn-128"], {"grid": (1, 128)}),
    "dense-rates-24": dense_network(24, summed_first=False),
    "dense-sums-24": dense_network(24, summed_first=True),
    "wilson-cowan-40": wilson_cowan(40),
    "pendulum-chain-32": pendulum_chain(16),
    "burgers-64": burgers(64),
}
