"""Hidden variables: free runs of driven systems, a saddle from one sensor, and latent spirals.

With ``--data``, also the measured systems in that folder: ``silverbox.npz``,
``cascaded_tanks.csv``, ``sloshing.npz`` and ``mocap35.npz``. No test record chooses anything.
"""

import argparse
import runpy
import time
from pathlib import Path

import numpy as np
from measure import table
from scipy.optimize import least_squares
from scipy.signal import butter, cheby1, lfilter, tf2ss

import torchvf

HISTORY = 50  # samples of a test's output that a model may see
TRAIN, TEST = 4000, 2000


def simulate(f, x, u, step, parts, held=False):
    path, h = [np.array(x, float)], step / parts
    for now, then in zip(u[:-1], u[:-1] if held else u[1:], strict=True):
        x = path[-1]
        for first, middle, last in np.linspace(now, then, 2 * parts + 1)[
            np.arange(0, 2 * parts, 2)[:, None] + np.arange(3)
        ]:
            a = f(x, first)
            b = f(x + h / 2 * a, middle)
            c = f(x + h / 2 * b, middle)
            x = x + h / 6 * (a + 2 * b + 2 * c + f(x + h * c, last))
        path.append(x)
    return np.array(path)


def band_limited(rng, length, corner):
    u = lfilter(*butter(4, corner), rng.standard_normal(length + 200))[200:]
    return u / u.std()


def motor(rng, length):
    """A stage with dry friction, whose position integrates its input."""

    def f(x, u):
        return np.array([x[1], 2 * u - x[1] - 0.8 * np.tanh(x[1] / 0.03)])

    u = band_limited(rng, length, 0.08)
    return u, simulate(f, [0, 0], u, 0.05, 3)[:, 0], 0.05, 0.002


def filters(rng, length):
    """Two third-order filters around an uneven clip."""
    a, b, c, _ = tf2ss(*cheby1(3, 0.5, 1.0, analog=True))
    d, e, g, _ = tf2ss(*butter(3, 1.3, analog=True))

    def f(x, u):
        clipped = np.clip(c[0] @ x[:3], -1.0, 0.4)
        return np.r_[a @ x[:3] + b[:, 0] * u, d @ x[3:] + e[:, 0] * clipped]

    u = band_limited(rng, length, 0.25)
    return u, simulate(f, np.zeros(6), u, 0.4, 2)[:, 3:] @ g[0], 0.4, 0.01


def hysteresis(rng, length):
    """A mass on a Bouc-Wen spring."""

    def f(x, u):
        y, v, z = x
        yielding = 800 * abs(v) * z - 1100 * v * abs(z)
        return np.array([v, (u - 10 * v - 5e4 * y - z) / 2, 5e4 * v - yielding])

    u = 50 * band_limited(rng, length, 0.3)
    return u, simulate(f, np.zeros(3), u, 1 / 750, 3)[:, 0], 1 / 750, 0.01


def dead_time(rng, length):
    """A heater under held steps that act 12 samples late, with a loss that grows as a square."""

    def f(x, u):
        return np.array([(x[1] - x[0]) / 2 - 0.1 * x[0] ** 2, 3 * u**2 - x[1]])

    u = np.repeat(rng.uniform(0, 1, length), rng.integers(5, 60, length))[:length]
    return u, simulate(f, [1, 1], np.r_[[u[0]] * 12, u[:-12]], 0.2, 1, True)[:, 0], 0.2, 0.01


def record(system, rng, length):
    u, y, step, noise = system(rng, length)
    return np.c_[u, y + noise * y.std() * rng.standard_normal(length)], step


def linear_error(train, test):
    """The least test error of output-error models of orders 1 to 8, with any dead time of ours."""

    def misses(values, rows, lag):
        b, a = np.split(values[1:], [len(values) // 2])
        u = np.r_[[rows[0, 0]] * lag, rows[: len(rows) - lag, 0]]
        run = lfilter(b, np.r_[1, a], u) + values[0]
        return np.nan_to_num(run - rows[:, 1]).clip(-1e3, 1e3)[HISTORY:]

    sizes, errors = train.std(0), []
    for lag in (0, 12):
        values = np.array([0, 0.1, 0, -0.9])
        for _ in range(8):
            fit = least_squares(misses, values, args=(train / sizes, lag), max_nfev=60)
            errors.append(np.sqrt(np.mean(misses(fit.x, test / sizes, lag) ** 2)))
            b, a = np.split(fit.x[1:], [len(values) // 2])  # a further pole, and a zero on it
            values = np.r_[fit.x[0], np.convolve(b, [1, -0.5]), np.convolve([1, *a], [1, -0.5])[1:]]
    return min(errors) * sizes[1]


def fitted(*data, **options):
    start = time.process_time()
    field = torchvf.SmoothField(hidden=True).fit(*data, **options)
    return field, {"hidden": field.layout.hidden, "fit seconds": time.process_time() - start}


def free_run(field, test, step):
    u, y, t, k = test[:, :1], test[:, 1:], step * np.arange(len(test)), HISTORY
    ahead = field.forecast(y[:k], t[:k], t[k:], u=u[:k], future_u=u[k:], with_noise=True)
    covered = (ahead.lower.numpy() <= y[k:]) & (y[k:] <= ahead.upper.numpy())
    return {"error": np.sqrt(np.mean((ahead.mean.numpy() - y[k:]) ** 2)), "covered": covered.mean()}


def driven(system, seed):
    rng = np.random.default_rng(seed)
    (train, step), (test, _) = (record(system, rng, length) for length in (TRAIN, TEST))
    field, row = fitted(train[:, 1:], step, train[:, :1])
    row |= free_run(field, test, step)
    return row | {"over linear": row["error"] / linear_error(train, test)}


def saddle(seed):
    """Twelve runs of a double well's position under 5% noise; the worse eigenvalue's error."""

    def f(x, _):
        return np.array([x[1], x[0] - x[0] ** 3 - 0.25 * x[1]])

    rng = np.random.default_rng(seed)
    y = simulate(f, rng.uniform(-1.8, 1.8, (2, 12)), np.zeros(150), 0.1, 1)[:, 0].T[..., None]
    field, row = fitted(y + 0.05 * y.std() * rng.standard_normal(y.shape), 0.1)
    saddles = [found for found in torchvf.fixed_points(field) if found.kind == "saddle"]
    if len(saddles) != 1 or field.dim != 2:
        return row | {"error": np.inf}
    truth = np.sort(np.roots([1, 0.25, -1]))
    return row | {"error": np.abs(np.sort(saddles[0].eigenvalues.real.numpy()) / truth - 1).max()}


def spirals(seed, seconds=40.0):
    """The errors of `examples/latent.py` on the stretch and beyond it."""
    error = runpy.run_path(str(Path(__file__).parents[1] / "examples/latent.py"))["error"]
    errors = [*error(False, seconds, seed=seed), *error(True, seconds, seed=seed)]
    return dict(zip(("cold", "cold beyond", "warm", "warm beyond"), errors, strict=True))


def silverbox(folder):
    data = np.load(folder / "silverbox.npz")
    rows, step = np.c_[data["u"], data["y"]].astype(float), float(data["t"])
    field, row = fitted(rows[40650:105712, 1:], step, rows[40650:105712, :1])
    tests = {"multisine": rows[105712:127400], "arrow": rows[100:40575]}
    runs = {name: free_run(field, test, step) for name, test in tests.items()}
    return row | {f"{name} {key}": run[key] for name, run in runs.items() for key in run}


def tanks(folder):
    rows = np.loadtxt(folder / "cascaded_tanks.csv", delimiter=",", skiprows=1, usecols=range(4))
    field, row = fitted(rows[:, 2:3], 4.0, rows[:, :1])
    return row | free_run(field, rows[:, [1, 3]], 4.0)


def sloshing(folder):
    """Run 1 from its first second: the mean distance over the largest norm."""
    data = np.load(folder / "sloshing.npz")
    runs = [data["y"][data["trajectory"] == i].astype(float) for i in range(3)]
    step = float(data["t"][1] - data["t"][0])
    field, row = fitted(runs[::2], step)
    y, t = runs[1], step * np.arange(len(runs[1]))
    ahead = field.forecast(y[t < 1], t[t < 1], t[t >= 1]).mean.numpy()
    return row | {"error": np.abs(ahead - y[t >= 1]).mean() / np.abs(y[t >= 1]).max()}


def walking(folder):
    """The four test walks from their first three frames: the mean squared error."""
    y, t = np.load(folder / "mocap35.npz")["y"].reshape(23, 300, 50), np.arange(300) / 120
    field, row = fitted(y[:19], t)
    ahead = field.forecast(y[19:, :3], t[:3], t[3:]).mean.numpy()
    return row | {"error": np.mean((ahead - y[19:, 3:]) ** 2)}


DRIVEN = {system.__name__: system for system in (motor, filters, hysteresis, dead_time)}
MEASURED = {case.__name__: case for case in (silverbox, tanks, sloshing, walking)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    simulated = [*DRIVEN, "saddle", "spirals"]
    parser.add_argument("--cases", nargs="+", choices=[*simulated, *MEASURED])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    for name in given.cases or [*simulated, *(MEASURED if given.data else ())]:
        if name in MEASURED:
            rows = [MEASURED[name](given.data or parser.error(f"{name} needs --data"))]
        elif name == "saddle":
            rows = [saddle(given.seed + i) for i in range(10)]
        else:
            rows = [driven(DRIVEN[name], given.seed) if name in DRIVEN else spirals(given.seed)]
        table(name, rows)
