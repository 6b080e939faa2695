"""Whether error bars and verdicts hold, over many small fits: systems, sensors and sizes."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from cases import CASES, Case, box, lorenz, on_lorenz_attractor, pendulum, place_cells, rk4
from measure import FIELDS, table
from scipy.signal import lfilter

import torchvf

SIZES = ((1, 300), (5, 60), (25, 60))  # trajectories, and samples in each
SENSORS_PER_SIZE = 3  # each system and size meets this many kinds of sensor, in rotation
HISTORIES, HISTORY = 8, 0.4  # forecasts in each fit, and the share of a trajectory that they see
KICKS = 0.1  # of the spread, in the square root of the time in which the state moves by as much


def system(equations: Callable, starts: Callable, duration: float, **more) -> Case:
    def f(x: np.ndarray) -> np.ndarray:
        return np.stack(equations(*np.moveaxis(x, -1, 0)), -1)

    return Case(f, starts, duration, 0, 0, 0, **more)


def saturating_units(dim: int) -> Case:
    rng = np.random.default_rng(3)
    weights = 1.3 * rng.standard_normal((dim, dim)) * (rng.random((dim, dim)) < 4 / dim)
    return Case(lambda x: np.tanh(x) @ weights - x, box([-2] * dim, [2] * dim), 6, 0, 0, 0)


SWING = box([-2, -1.5], [2, 1.5])
SYSTEMS = {
    "van-der-pol": system(lambda x, v: [v, (1 - x**2) * v - x], SWING, 8),
    "ring-down": system(lambda x, v: [v, -4 * x - 0.6 * v], SWING, 8),
    "pendulum": Case(pendulum, SWING, 8, 0, 0, 0),
    "double-well": system(lambda x, v: [v, x - x**3 - 0.2 * v], SWING, 8),
    "neuron": system(
        lambda v, w: [3 * (v - v**3 / 3 + w), -(v - 0.2 + 0.2 * w) / 3], box([-2, -1], [2, 1]), 9
    ),
    "lorenz": Case(lorenz, on_lorenz_attractor, 1.5, 0, 0, 0),
    "prey": system(
        lambda x, y: [x * (1 - x / 4) - 2 * x * y / (1 + x), y * (x / (1 + x) - 0.4)],
        box([0.5, 0.3], [3, 1.2]),
        16,
    ),
    "toggle": system(
        lambda a, b: [3 / (1 + b**2) - a, 3 / (1 + a**2) - b], box([0.1, 0.1], [4, 4]), 5
    ),
    "epidemic": system(
        lambda s, i: [0.02 * (1 - s) - 2 * s * i, (2 * s - 0.7) * i],
        box([0.7, 0.001], [1, 0.01]),
        14,
    ),
    "growth": system(lambda x: [-x * np.log(np.abs(x))], box([0.01], [0.2]), 5),
    "repressilator": CASES["repressilator-6"],
    "saturating-24": saturating_units(24),
    "sensors-196": Case(pendulum, SWING, 6, 0, 0, 0, lift=place_cells(14)),
}


def white(share: float) -> Callable:
    return lambda x, rng: x + share * spread(x) * rng.standard_normal(x.shape)


def filtered(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noise = lfilter([0.6], [1, -0.8], rng.standard_normal((len(x), x.shape[1] + 20, x.shape[2])), 1)
    return x + 0.04 * spread(x) * noise[:, 20:]


def held(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    y = white(0.02)(x, rng)
    y[..., -1] = y[:, np.arange(y.shape[1]) // 3 * 3, -1]
    return y


def counted(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Poisson counts where the values are positive, and rounding where they are not."""
    quantum = spread(x) / 150
    if x.min() >= 0:
        return quantum * rng.poisson(x / quantum)
    return 30 * quantum * np.round(white(0.03)(x, rng) / (30 * quantum))


SENSORS = {
    "1%": white(0.01),
    "proportional": lambda x, rng: x * np.exp(0.05 * rng.standard_normal(x.shape)),
    "15%": white(0.15),
    "filtered": filtered,
    "5%": white(0.05),
    "held": held,
    "counts": counted,
    "kicks": white(0.02),
}


def spread(x: np.ndarray) -> float:
    return float(np.sqrt(x.var((0, 1)).mean()))


@dataclass(frozen=True)
class Trial:
    name: str
    sensor: str
    n: int
    m: int
    seed: int

    def record(self, n: int, m: int, duration: float, stream: int) -> tuple[np.ndarray, ...]:
        """Observations, their times, the true states, and the true field there."""
        case, rng = SYSTEMS[self.name], np.random.default_rng([self.seed, stream])
        t = np.linspace(0, duration, m)
        z = rk4(case.f, case.starts(rng, n), t, 8)
        if self.sensor == "kicks":
            size = KICKS * np.sqrt(t[1] * case.f(z).std() / spread(z)) * z.std((0, 1))
            means = z.mean((0, 1)) if z.min() > 0 else None  # such states must stay positive
            for j in range(1, m):
                z[:, j] = rk4(case.f, z[:, j - 1], t[:2], 8)[:, 1]
                kicks = size * rng.standard_normal(z[:, j].shape)
                z[:, j] += kicks if means is None else kicks * z[:, j] / means
        x, v = z, case.f(z)
        if case.lift:
            x, v = case.lift(z), (case.lift(z + 1e-6 * v) - case.lift(z - 1e-6 * v)) / 2e-6
        return SENSORS[self.sensor](x, rng), t, x, v

    def train(self) -> tuple[np.ndarray, ...]:
        return self.record(self.n, self.m, SYSTEMS[self.name].T * (2 if self.n == 1 else 1), 0)

    @torch.no_grad()
    def judge(self, field: torchvf.Field) -> dict:
        """The field is read on its own data, and on fresh states inside its envelope."""
        y, t, fresh, slopes = self.record(HISTORIES, 60, SYSTEMS[self.name].T, 1)
        inside, (x, v) = field.in_envelope(fresh).numpy(), self.train()[2:]
        x, v = (
            np.r_[a.reshape(-1, a.shape[2])[:: 1 + self.n // 8], b[inside]]
            for a, b in ((x, fresh), (v, slopes))
        )
        misses, now = field(x, pull=False).numpy() - v, int(HISTORY * len(t))
        ahead, truth = field.forecast(y[:, :now], t[:now], t[now:]), torch.tensor(fresh[:, now:])
        widths, errors = (ahead.upper - ahead.lower) / 2, (ahead.mean - truth).abs()
        return vars(self) | {
            "finding": field.report.finding,
            "error": float(np.linalg.norm(misses) / np.linalg.norm(v)),
            "field": float((np.abs(misses) <= 1.96 * field.std(x).numpy()).mean()),
            "forecast": float(((ahead.lower <= truth) & (truth <= ahead.upper)).double().mean()),
            "width": float(widths.median() / errors.median()),
        }


def trials(seed: int) -> Iterator[Trial]:
    sensors, turn = list(SENSORS), seed
    for name, (n, m), _ in product(SYSTEMS, SIZES, range(SENSORS_PER_SIZE)):
        turn += 1
        yield Trial(name, sensors[turn % len(sensors)], n, m, 1000 * seed + turn)


def summary(rows: list[dict]) -> dict:
    def percent(values: list) -> float | None:
        return 100 * float(np.mean(values)) if values else None

    good = [row["error"] > 0.2 for row in rows if row["finding"] == "good"]
    accurate = [row["finding"] == "good" for row in rows if row["error"] < 0.03]
    result: dict = {"fits": len(rows)}
    for band in ("field", "forecast"):
        result[f"{band} covered, %"] = percent([row[band] for row in rows])
        result[f"{band}: fits under 70%"] = sum(row[band] < 0.7 for row in rows)
    return result | {
        "half-width over error": float(np.nanmedian([row["width"] for row in rows])),
        "good, off by over 20%": f"{sum(good)} of {len(good)}",
        "within 3%, called good": f"{sum(accurate)} of {len(accurate)}",
    }


def tables(title: str, rows: list[dict]) -> None:
    groups = {"all": rows}
    for key in ("sensor", "n", "name"):
        for row in rows:
            groups.setdefault(f"{key} {row[key]}", []).append(row)
    table(title, [{"": name} | summary(group) for name, group in groups.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fields", nargs="*", choices=FIELDS, default=list(FIELDS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in args.fields:
        kind = getattr(torchvf, name)
        tables(name, [trial.judge(kind().fit(*trial.train()[:2])) for trial in trials(args.seed)])


if __name__ == "__main__":
    main()
