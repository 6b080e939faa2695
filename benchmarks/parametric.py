"""Known equations with unknown parameters: how often they are found, and how honest the errors are.

    python benchmarks/parametric.py [--cases NAME ...] [--seeds 10] [--ones]
    python benchmarks/parametric.py --pendulum FILE

A seed counts if every parameter is within three of its own standard errors of the truth.
"""

import argparse
import time
from dataclasses import dataclass

import numpy as np
from scipy.integrate import solve_ivp

import torchvf
from torchvf.model.formula import ARITHMETIC, parse

NUMPY = ARITHMETIC | {"^": np.power} | {n: getattr(np, n) for n in ("sin", "cos", "exp", "sqrt")}


@dataclass(frozen=True)
class Case:
    model: dict[str, str]
    truth: dict[str, float]
    start: list[float]
    measured: list[str]
    duration: float
    samples: int
    noise: float | list[float]

    def data(self, seed: int) -> torchvf.Trajectories:
        formulas, t = [parse(text) for text in self.model.values()], self.times

        def velocity(_: float, x: np.ndarray) -> list[float]:
            values = self.truth | dict(zip(self.model, x, strict=True))
            return [formula(values, NUMPY) for formula in formulas]

        x = solve_ivp(velocity, t[[0, -1]], self.start, "LSODA", t, rtol=1e-10, atol=1e-12).y.T
        y = x[:, [list(self.model).index(name) for name in self.measured]]
        y = y + self.noise * np.random.default_rng(seed).standard_normal(y.shape)
        return torchvf.Trajectories(y, t, names=self.measured)

    @property
    def times(self) -> np.ndarray:
        return np.linspace(0, self.duration, self.samples)


LORENZ = {"x": "sigma*(y - x)", "y": "x*(rho - z) - y", "z": "x*y - beta*z"}
CHAOS = {"sigma": 10, "rho": 28, "beta": 8 / 3}
SIR = {"S": "-beta*S*I", "I": "beta*S*I - gamma*I", "R": "gamma*I"}
CASES = {
    "lorenz-x": Case(LORENZ, CHAOS, [-5, -7, 20], ["x"], 20, 1001, 0.4),
    "fitzhugh-nagumo": Case(
        {"V": "c*(V - V^3/3 + R)", "R": "-(V - a + b*R)/c"},
        {"a": 0.2, "b": 0.2, "c": 3},
        [-1, 1],
        ["V", "R"],
        20,
        41,
        0.2,
    ),
    "sir": Case(SIR, {"beta": 0.5, "gamma": 0.1}, [0.99, 0.01, 0], ["I"], 60, 61, 0.01),
    "sir-counts": Case(SIR, {"beta": 3e-5, "gamma": 0.1}, [9980, 20, 0], ["I"], 100, 101, 60),
    "lorenz-y": Case(LORENZ, CHAOS, [-5, -7, 20], ["y"], 20, 1001, 0.4),
    "lorenz-z": Case(LORENZ, CHAOS, [-5, -7, 20], ["z"], 20, 1001, 0.4),
    "fitzhugh-nagumo-v": Case(
        {"V": "c*(V - V^3/3 + R)", "R": "-(V - a + b*R)/c"},
        {"a": 0.2, "b": 0.2, "c": 3},
        [-1, 1],
        ["V"],
        20,
        41,
        0.2,
    ),
    "pendulum-angle": Case(
        {"theta": "omega", "omega": "a*sin(theta) - c*omega"},
        {"a": -60, "c": 0.3},
        [2.5, 0],
        ["theta"],
        8,
        400,
        0.05,
    ),
    "hares": Case(
        {"H": "a*H - b*H*L", "L": "c*H*L - d*L"},
        {"a": 0.55, "b": 0.028, "c": 0.024, "d": 0.8},
        [33, 6],
        ["H", "L"],
        20,
        21,
        3,
    ),
    "enzyme": Case({"s": "-v*s/(K + s)"}, {"v": 2e-6, "K": 3e-4}, [1e-3], ["s"], 1200, 40, 1e-5),
    "roessler-x": Case(
        {"x": "-y - z", "y": "x + a*y", "z": "b + z*(x - c)"},
        {"a": 0.2, "b": 0.2, "c": 5.7},
        [1, -6, 0],
        ["x"],
        100,
        1000,
        0.1,
    ),
    "van-der-pol-x": Case(
        {"x": "v", "v": "mu*(1 - x^2)*v - k*x"}, {"mu": 4, "k": 2}, [2, 0], ["x"], 30, 300, 0.1
    ),
    "brusselator-x": Case(
        {"x": "a - (b + 1)*x + x^2*y", "y": "b*x - x^2*y"},
        {"a": 1, "b": 3},
        [1, 1],
        ["x"],
        30,
        150,
        0.1,
    ),
    "oral-dose": Case(
        {"c": "ka*g - ke*c", "g": "-ka*g"}, {"ka": 1.5, "ke": 0.08}, [0, 10], ["c"], 24, 49, 0.2
    ),
    "hill": Case(
        {"p": "a/(1 + q^n) - p", "q": "k*(p - q)"},
        {"a": 8, "n": 3, "k": 0.3},
        [0.2, 0.1],
        ["p", "q"],
        15,
        100,
        [0.1, 0.03],
    ),
    "seir": Case(
        {"S": "-b*S*I", "E": "b*S*I - E/3", "I": "E/3 - g*I"},
        {"b": 0.6, "g": 0.15},
        [0.99, 0.005, 0.005],
        ["I"],
        80,
        81,
        0.005,
    ),
    "hindmarsh-rose-x": Case(
        {"x": "y - x^3 + b*x^2 - z + 3", "y": "1 - d*x^2 - y", "z": "r*(4*(x + 1.6) - z)"},
        {"b": 3, "d": 5, "r": 0.01},
        [-1, -4, 2],
        ["x"],
        200,
        1000,
        0.05,
    ),
    "monod": Case(
        {"x": "mu*s/(K + s)*x", "s": "-mu*s/(K + s)*x/Y"},
        {"mu": 0.4, "K": 3, "Y": 0.5},
        [0.1, 20],
        ["x", "s"],
        18,
        30,
        [0.15, 0.3],
    ),
    "duffing-x": Case(
        {"x": "v", "v": "a*x - b*x^3 - c*v"},
        {"a": 400, "b": 4e6, "c": 1.5},
        [0.022, 0],
        ["x"],
        3,
        400,
        5e-4,
    ),
    "cooling": Case({"T": "-k*(T - room)"}, {"k": 0.002, "room": 293}, [360], ["T"], 1500, 60, 0.5),
}


# Angles p and q from upright, with friction in both joints, over the coupling m₂ l₁ l₂.
UPPER = "(g1*sin(p) - sin(p - q)*w^2 - k1*v - k2*(v - w))"
LOWER = "(g2*sin(q) + sin(p - q)*v^2 + k2*(v - w))"
DOUBLE_PENDULUM = {
    "p": "v",
    "q": "w",
    "v": f"(C*{UPPER} - cos(p - q)*{LOWER})/(A*C - cos(p - q)^2)",
    "w": f"(A*{LOWER} - cos(p - q)*{UPPER})/(A*C - cos(p - q)^2)",
}


def pendulum(path: str) -> None:
    """Rollouts of 88 samples on five held-out pieces of a recording, thinned tenfold."""
    file = np.load(path)
    y, ids = file["y"].astype(float), file["trajectory"]
    y = np.stack([y[ids == i][: np.bincount(ids).min() : 10] for i in np.unique(ids)])
    t, out = np.arange(y.shape[1]) * 10 * (file["t"][1] - file["t"][0]), [3, 8, 13, 18, 23]
    tests = y[out, : y.shape[1] // 88 * 88].reshape(-1, 88, 4)
    for field in (torchvf.ParametricField(DOUBLE_PENDULUM), torchvf.SmoothField()):
        began = time.process_time()
        field.fit(np.delete(y, out, 0), t)
        seconds = time.process_time() - began
        misses = field.rollout(tests[:, 0], t[:88]).numpy() - tests
        error = np.sqrt(np.square(misses).mean((1, 2)) / tests.var((0, 1)).mean()).mean()
        print(f"{type(field).__name__:18} rollout error {error:.4f}; {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--ones", action="store_true", help="pass first guesses of 1")
    parser.add_argument("--pendulum", metavar="FILE", help="an .npz with y, t and trajectory")
    arguments = parser.parse_args()
    if arguments.pendulum:
        pendulum(arguments.pendulum)
        return
    for name in arguments.cases:
        case, scores, errors, seconds = CASES[name], [], [], 0.0
        start = dict.fromkeys(case.truth, 1.0) if arguments.ones else None
        for seed in range(arguments.seeds):
            data, began = case.data(seed), time.process_time()
            found = torchvf.ParametricField(case.model, start).fit(data).estimates
            seconds += time.process_time() - began
            scores.append([(found[k][0] - value) / found[k][1] for k, value in case.truth.items()])
            errors.append([found[k][1] / abs(value) for k, value in case.truth.items()])
        within = (np.abs(scores) < 3).all(1).sum()
        print(
            f"{name:18} {within} of {arguments.seeds}; "
            f"RMS z {np.sqrt(np.square(scores).mean()):.2f}; "
            f"median relative std {np.median(errors):.2%}; {seconds / arguments.seeds:.1f} s a fit",
            flush=True,
        )


if __name__ == "__main__":
    main()
