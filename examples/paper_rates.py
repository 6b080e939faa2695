"""Experiment 2: the error as trajectories (n) and samples in each (m) grow, together or alone."""

from functools import cache

import numpy as np
from matplotlib import pyplot
from paper_common import COLOURS, DPI, ESTIMATORS, UNSPLIT, options, print_row, simulate

from torchvf import systems

DIM, FIXED = 6, 20
BOUND = -2 / 6  # the paper's (n m)^(−1 / (5 + b)), for n = m and starts on a segment

arguments = options(__doc__, "paper-rates.png")
sizes, repeats = ([10, 20], 1) if arguments.quick else ([20, 40, 80, 160, 320], 3)
regimes = {
    "n = m": [(size, size) for size in sizes],
    f"m, with n = {FIXED}": [(FIXED, size) for size in sizes],
    f"n, with m = {FIXED}": [(size, FIXED) for size in sizes],
}


@cache
def mean_errors(n: int, m: int) -> np.ndarray:
    """Each estimator's error, averaged over the seeds."""
    seeds = range(arguments.seed, arguments.seed + repeats)
    problems = [simulate(systems.van_der_pol(DIM), n, m, seed) for seed in seeds]
    return np.mean([[p.error(ESTIMATORS[name](p)) for name in UNSPLIT] for p in problems], 0)


figure, axes = pyplot.subplots(1, 3, figsize=(12, 3.8), sharey=True, layout="constrained")
for ax, (regime, shapes) in zip(axes, regimes.items(), strict=True):
    print_row(regime, sizes, "d")
    curves = np.transpose([mean_errors(n, m) for n, m in shapes])
    for name, errors in zip(UNSPLIT, curves, strict=True):
        slope = np.polyfit(np.log(sizes), np.log(errors), 1)[0]
        print_row(f"{name} {slope:.2f}", errors)
        ax.loglog(sizes, errors, "o-", color=COLOURS[name], label=name)
    if ax is axes[0]:
        bound = curves[0, 0] * (np.array(sizes) / sizes[0]) ** BOUND
        ax.loglog(sizes, bound, "k:", label="slope of the bound")
    ax.set_xlabel(regime)
    ax.set_xticks(sizes, map(str, sizes))
    ax.set_xticks([], minor=True)

axes[0].set_ylabel("mean error / mean speed")
figure.legend(handles=axes[0].lines, loc="outside right center")
figure.savefig(arguments.output, dpi=DPI)
