"""How often the 95% intervals of eigenvalues and periods cover the truth, on small noisy fits."""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from measure import FIELDS, table

import torchvf
from torchvf import systems

NOISE = 0.05
Estimates = Iterator[tuple[str, float, float]]  # a quantity, its miss and its standard error


def spiral(field, true: complex) -> Estimates:
    found = min(torchvf.fixed_points(field), key=lambda item: item.point.norm(), default=None)
    value, std = (found.eigenvalues[0], found.eigenvalues_std[0]) if found else [torch.nan * 1j] * 2
    yield "growth rate", float(value.real - true.real), float(std.real)
    yield "frequency", float(value.imag - true.imag), float(std.imag)


def pendulum(field) -> Estimates:
    yield from spiral(field, complex(-0.1, 1.99**0.5))


def van_der_pol(field) -> Estimates:
    yield from spiral(field, complex(0.5, 0.75**0.5))
    cycle = torchvf.limit_cycle(field)
    yield "period", *((cycle.period - 6.663287, cycle.period_std) if cycle else [torch.nan] * 2)


CASES = {"pendulum": (pendulum, 50, 8), "van_der_pol": (van_der_pol, 80, 12)}  # samples, duration


def rows(case: str, estimator: str, seeds: range) -> Iterator[dict]:
    """A fit that finds no point or no cycle counts as a miss."""
    (measure, samples, duration), found = CASES[case], defaultdict(list)
    for seed in seeds:
        y, t, _ = getattr(systems, case)().sample(
            10, samples, noise=NOISE, seed=seed, duration=duration
        )
        for quantity, *estimate in measure(getattr(torchvf, estimator)().fit(y, t)):
            found[quantity].append(estimate)
    for quantity, estimates in found.items():
        miss, std = np.array(estimates).T
        yield {
            "system": case,
            "quantity": quantity,
            "field": estimator,
            "covered": f"{np.mean(abs(miss) < 1.96 * std):.0%}",
            "not found": int(np.isnan(miss).sum()),
            "mean miss": float(np.nanmean(miss)),
            "RMS miss": float(np.nanmean(miss**2) ** 0.5),
            "median standard error": float(np.nanmedian(std)),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--fields", nargs="+", choices=FIELDS, default=list(FIELDS))
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    warnings.simplefilter("ignore", UserWarning)
    found = [row for case in given.cases for f in given.fields for row in rows(case, f, seeds)]
    table("Intervals", found)


if __name__ == "__main__":
    main()
