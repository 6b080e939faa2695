"""Fixed points, periods and exponents of fits at 3% noise: the worst error over some seeds."""

import argparse
from math import inf, pi

import torch
from measure import FIELDS, table

import torchvf
from torchvf import systems

NOISE = 0.03
WING = 72**0.5
TRUE_POINTS = {
    "lotka_volterra": [[1, 1], [0, 0]],
    "pendulum": [[0, 0], [pi, 0], [-pi, 0]],
    "van_der_pol": [[0, 0]],
    "lorenz": [[0, 0, 0], [WING, WING, 27], [-WING, -WING, 27]],
}
MATCH = 0.15  # of the data's spread: a point further from every true one is spurious


def nearest(found: list, state: list[float]):
    return min(found, key=lambda item: (item.point - torch.tensor(state)).norm())


def centre_error(field, found: list) -> float:
    item = nearest(found, [1, 1])
    return float((item.point - 1).abs().max()) if item.kind == "centre" else inf


def eigenvalue_error(field, found: list) -> float:
    true = complex(-0.1, 1.99**0.5)
    return float((nearest(found, [0, 0]).eigenvalues - true).abs().min() / abs(true))


def period_error(field, found: list) -> float:
    cycle = torchvf.limit_cycle(field)
    return abs(cycle.period / 6.66329 - 1) if cycle else inf


def exponent_error(field, found: list) -> float:
    starts, _ = field.sample(32, torch.Generator().manual_seed(0))
    return abs(float(torchvf.lyapunov_exponents(field, starts, 50)[:, 0].nanmean()) / 0.906 - 1)


CASES = {  # the system, the duration of its trajectories, and the measure
    "Lotka-Volterra's centre": ("lotka_volterra", 10, centre_error),
    "Pendulum's eigenvalues": ("pendulum", 8, eigenvalue_error),
    "Van der Pol's period": ("van_der_pol", 12, period_error),
    "The same, from runs that end short of the cycle": ("van_der_pol", 4, period_error),
    "Lorenz's largest exponent": ("lorenz", 2, exponent_error),
}


def trial(case: str, estimator: str, seed: int) -> tuple[float, int]:
    """The error, and the number of spurious fixed points."""
    name, duration, measure = CASES[case]
    y, t, _ = getattr(systems, name)().sample(noise=NOISE, seed=seed, duration=duration)
    field = getattr(torchvf, estimator)().fit(y, t)
    found, true = torchvf.fixed_points(field), torch.tensor(TRUE_POINTS[name])
    closest = [int((item.point - true).norm(dim=1).argmin()) for item in found]
    reach = MATCH * y.var((0, 1)).sum().sqrt()
    matched = {
        i for i, item in zip(closest, found, strict=True) if (item.point - true[i]).norm() < reach
    }
    return measure(field, found), len(found) - len(matched)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds, rows = range(parser.parse_args().seeds), []
    for case in CASES:
        for estimator in FIELDS:
            errors, spurious = zip(*(trial(case, estimator, seed) for seed in seeds), strict=True)
            each = ", ".join(f"{error:.2%}" for error in errors)
            row = {"quantity": case, "field": estimator, "worst error": f"{max(errors):.2%}"}
            rows.append(row | {"each seed": each, "spurious points": str(sum(spurious))})
    table("Analysis", rows)


if __name__ == "__main__":
    main()
