"""Forty textbook systems of one to four dimensions, half of them not polynomial.

The search for equations was developed on `DEVELOPMENT` alone. `UNSEEN` is the other half.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy
from scipy.integrate import solve_ivp


@dataclass(frozen=True)
class System:
    text: str  # right-hand sides in x, y, z and w, between semicolons
    start: list[float]
    other_start: list[float]
    duration: float

    @property
    def names(self) -> list[str]:
        return list("xyzw"[: len(self.start)])

    @cached_property
    def expressions(self) -> list[sympy.Expr]:
        return [sympy.sympify(part) for part in self.text.split(";")]

    @property
    def is_polynomial(self) -> bool:
        return all(each.is_polynomial(*sympy.symbols(self.names)) for each in self.expressions)

    @cached_property
    def _field(self):
        # The solver cannot step over a jump, so dry friction rises within a small speed.
        steep = {"sign": lambda x: np.tanh(1e3 * x)}
        return sympy.lambdify(sympy.symbols(self.names), self.expressions, [steep, "numpy"])

    def solve(self, start: list[float] | np.ndarray, t: np.ndarray) -> np.ndarray:
        options = {"t_eval": t, "rtol": 1e-9, "atol": 1e-10}
        return solve_ivp(lambda _, x: self._field(*x), t[[0, -1]], start, "LSODA", **options).y.T

    def one(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """One trajectory of 500 samples with 3% multiplicative noise, and its times."""
        t = np.linspace(0, self.duration, 500)
        y = self.solve(self.start, t)
        return y * (1 + 0.03 * np.random.default_rng(seed).standard_normal(y.shape)), t

    def ten(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Ten of 200 samples from the box between the starts; noise is 5% of a column's spread."""
        rng, t = np.random.default_rng(seed), np.linspace(0, self.duration, 200)
        low, high = np.sort([self.start, self.other_start], 0)
        y = np.stack([self.solve(x, t) for x in rng.uniform(low, high, (10, len(low)))])
        return y + 0.05 * y.std((0, 1)) * rng.standard_normal(y.shape), t


# fmt: off
DEVELOPMENT = {
    "growth": System("0.23*x", [4.8], [0.9], 10),
    "logistic": System("0.8*x - 0.011*x**2", [6], [95], 10),
    "allee": System("-0.42*x + 0.224*x**2 - 0.028*x**3", [3.3], [2.0], 40),
    "damped-oscillator": System("y; -4.5*x - 0.43*y", [0.6, 0.1], [-0.3, 2.0], 10),
    "lotka-volterra": System("1.8*x - 1.4*x*y; -3*y + 0.4*x*y", [8, 3.2], [3, 0.8], 10),
    "van-der-pol": System("y; -x + 1.3*y - 1.3*x**2*y", [2.2, 0], [0.1, 3.0], 15),
    "brusselator": System("1 - 4*x + x**2*y; 3*x - x**2*y", [0.7, 1.4], [2.0, 4.0], 15),
    "sir": System("-0.4*x*y; 0.4*x*y - 0.31*y", [7.2, 0.1], [4.0, 1.5], 10),
    "lorenz": System("-10*x + 10*y; 28*x - y - x*z; x*y - 2.667*z", [2, 8, 12], [-9, -3, 31], 4),
    "seir": System(
        "-1.9*x*z; 1.9*x*z - 0.6*y; 0.6*y - 0.35*z; 0.35*z",
        [0.95, 0.03, 0.02, 0.0], [0.6, 0.25, 0.1, 0.1], 25,
    ),
    "gompertz": System("1.2*x - 0.4*x*log(x)", [0.6], [32], 12),
    "michaelis-menten": System("-1.5*x/(2.0 + x)", [9], [14], 12),
    "gene-switch": System("0.1 - 0.55*x + 1.6*x**2/(1.7 + x**2)", [0.75], [4.0], 25),
    "phase-lock": System("0.65 - 1.1*sin(x)", [-3.4], [2.2], 12),
    "pendulum": System("y; -2.4*sin(x) - 0.2*y", [2.6, 0], [-1.0, 2.2], 15),
    "quadratic-drag": System("y; -3.0*x - 0.35*y*Abs(y)", [2.0, 0], [-0.5, 5.0], 15),
    "toggle-switch": System(
        "-x + 4.0/(1.0 + y**2); -y + 3.0/(1.0 + x**2)", [0.2, 0.9], [3.0, 4.0], 12
    ),
    "holling": System(
        "x - 0.2*x**2 - 1.2*x*y/(1.0 + x); -0.4*y + 0.7*x*y/(1.0 + x)", [3.0, 0.6], [1.0, 2.5], 45
    ),
    "coupled-phases": System(
        "1.3 - 0.35*sin(x - y); 0.4 + 0.25*sin(x - y)", [-4.0, -1.0], [1.0, -3.0], 12
    ),
    "goodwin": System(
        "-0.4*x + 2.0/(1.0 + z**4); x - 0.5*y; 0.6*y - 0.7*z", [0.1, 0.2, 0.3], [2.5, 1.0, 2.0], 25
    ),
}
UNSEEN = {
    "charging": System("0.58 - 0.36*x", [8.0], [0.2], 10),
    "falling": System("9.81 - 0.0021*x**2", [0.5], [95], 18),
    "landau": System("0.7*x - 0.3*x**3", [0.1], [-2.4], 10),
    "duffing": System("y; x - x**3 - 0.25*y", [1.9, 0.4], [-0.5, 1.2], 15),
    "competition": System("3*x - x**2 - 2*x*y; 2*y - x*y - y**2", [0.1, 0.25], [2.5, 1.0], 8),
    "fitzhugh-nagumo": System(
        "0.5 + x - 0.333*x**3 - y; 0.056 + 0.08*x - 0.064*y", [-1.0, 1.0], [1.5, -0.4], 80
    ),
    "selkov": System(
        "-x + 0.08*y + x**2*y; 0.6 - 0.08*y - x**2*y", [0.3, 0.6], [1.5, 2.0], 30
    ),
    "rossler": System("-y - z; x + 0.2*y; 0.2 - 5.7*z + x*z", [2, -8, 0.1], [-5, 3, 1.0], 20),
    "rigid-body": System("-0.8*y*z; 1.3*x*z; -0.5*x*y", [1.0, 0.2, 1.1], [0.4, 1.3, 0.6], 15),
    "two-springs": System(
        "z; w; -3.0*x + 1.2*y - 0.2*z; 0.8*x - 1.9*y", [1, 0, 0, 0.3], [-0.5, 1.2, 1.0, -0.6], 20
    ),
    "budworm": System("0.55*x - 0.05*x**2 - x**2/(1.0 + x**2)", [2.8], [0.2], 30),
    "diode": System("1.5 - 0.2*exp(1.3*x)", [-3.0], [2.6], 6),
    "draining": System("0.3 - 0.5*sqrt(x)", [9.0], [0.05], 18),
    "dry-friction": System("y; -2.0*x - 0.15*sign(y)", [2.5, 0], [-1.0, 4.0], 16),
    "rotating-hoop": System(
        "y; -1.0*sin(x) + 1.1*sin(2*x) - 0.15*y", [2.6, 0], [-0.4, 1.5], 20
    ),
    "toda": System("y; 1.0 - exp(x) - 0.1*y", [1.8, 0], [-1.0, 3.0], 20),
    "chemostat": System(
        "1.5 - 0.3*x - 1.6*x*y/(1.2 + x); -0.3*y + 0.8*x*y/(1.2 + x)", [5.0, 0.1], [0.5, 3.5], 25
    ),
    "glider": System("-sin(y) - 0.1*x**2; x - cos(y)/x", [1.5, 0.3], [1.1, -0.7], 15),
    "enzyme-chain": System(
        "-2.0*x/(1.5 + x); 2.0*x/(1.5 + x) - 0.6*y; 0.6*y - 0.2*z", [8, 0.1, 0.1], [4, 3, 5], 14
    ),
    "coupled-pendulums": System(
        "z; w; -2.0*sin(x) - 0.5*x + 0.5*y; -3.0*sin(y) + 0.5*x - 0.5*y",
        [2.0, -0.3, 0, 0], [-0.8, 1.4, 0.6, -0.8], 20,
    ),
}
# fmt: on
SYSTEMS = DEVELOPMENT | UNSEEN
