"""Experiment 3: error and fitting time against the dimension, beside SINDy. Needs pysindy."""

import warnings
from collections import defaultdict
from itertools import product
from math import comb

import numpy as np
import pysindy
from matplotlib import pyplot
from paper_common import COLOURS, DPI, ESTIMATORS, Problem, options, print_row, simulate, timed
from scipy.signal import savgol_filter
from sklearn.linear_model import LinearRegression

from torchvf import systems

MAX_COEFFICIENTS = 12_000  # of a SINDy model: larger ones take minutes for each setting


def smoothed(problem: Problem, window: int) -> list[np.ndarray]:
    """States and derivatives from local cubics."""
    y, step = problem.y.numpy(), float(problem.t[1] - problem.t[0])
    return [savgol_filter(y, window, 3, order, step, axis=1) for order in (0, 1)]


def fit_sindy(problem: Problem, degree: int, window: int, threshold: float):
    x, v = smoothed(problem, window)
    model = pysindy.SINDy(pysindy.STLSQ(threshold), pysindy.PolynomialLibrary(degree))
    with warnings.catch_warnings(action="ignore"):
        model.fit(list(x), t=1.0, x_dot=list(v))
    return lambda states: model.predict(states.numpy())


def fit_linear(problem: Problem):
    """What SINDy of degree 1 gives at threshold 0, in one solve that reaches any dimension."""
    x, v = (np.concatenate(part) for part in smoothed(problem, windows[-1]))
    model = LinearRegression().fit(x, v)
    return lambda states: model.predict(states.numpy())


def best_sindy(problem: Problem, degree: int) -> tuple[float, float]:
    """The error of the setting that is best on the truth, and the time of that one fit."""
    fits = (timed(fit_sindy, problem, degree, *setting) for setting in product(windows, thresholds))
    return min((problem.error(field), seconds) for field, seconds in fits)


arguments = options(__doc__, "paper-dimension.png")
if arguments.quick:
    dims, size, windows, thresholds = [2, 4], 20, [7], [0.1]
else:
    dims, size, windows, thresholds = (
        [2, 4, 10, 20, 50, 100, 300, 1000],
        100,
        [11, 21],
        [0, 0.02, 0.1],
    )

for fit in ESTIMATORS.values():  # the first fit pays for imports
    fit(simulate(systems.van_der_pol(), 10, 10, 0))
results = defaultdict(list)
for dim in dims:
    problem = simulate(systems.van_der_pol(dim), size, size, arguments.seed)
    for name, fit in (ESTIMATORS | {"least squares": fit_linear}).items():
        field, seconds = timed(fit, problem)
        results[name].append((dim, problem.error(field), seconds))
    for degree in (1, 2, 3):
        if dim * comb(dim + degree, degree) <= MAX_COEFFICIENTS:
            results[f"SINDy, degree {degree}"].append((dim, *best_sindy(problem, degree)))

figure, axes = pyplot.subplots(1, 2, figsize=(12, 4.2), layout="constrained")
for column, (title, form) in enumerate([("error / speed", ".2%"), ("seconds to fit", ".2f")]):
    print_row(title, dims, "d")
    for i, (name, rows) in enumerate(results.items()):
        x, values = [row[0] for row in rows], [row[1 + column] for row in rows]
        print_row(name, values, form)
        axes[column].loglog(
            x, values, "o-" if name in COLOURS else "s--", color=f"C{i}", label=name
        )
    axes[column].set(xlabel="dimension D", ylabel=title)
figure.legend(handles=axes[0].lines, loc="outside right center")
figure.savefig(arguments.output, dpi=DPI)
