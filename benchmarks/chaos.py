"""The same comparison on chaotic systems from the dysts package, at noise from 0 to 20%.

Each has 20 trajectories of 5 periods at 50 samples a period; rollouts last one period.
"""

import warnings
from dataclasses import replace

import numpy as np
from accuracy import PEERS, print_leads, run
from cases import Case, rk4
from measure import options

SYSTEMS = (
    *("Aizawa", "Chen", "Dadras", "Halvorsen", "HyperLu", "Lorenz84", "Rossler", "Rucklidge"),
    *("Chua", "GlycolyticOscillation", "SaltonSea", "Thomas"),  # these four are not polynomial
)
NOISES = (0.0, 0.01, 0.05, 0.2)
PERIOD = 2.0  # time is rescaled to this, which gives the cases' solver 200 steps a period


def chaotic(name: str) -> Case:
    with warnings.catch_warnings(action="ignore"):  # that Numba is missing
        from dysts import flows

    system = getattr(flows, name)()

    def f(x: np.ndarray) -> np.ndarray:
        return np.stack(system.rhs(x, 0.0), -1) * (system.period / PERIOD)

    attractor = rk4(f, system.ic[None], np.linspace(0, 100 * PERIOD, 5001), 4)[0]
    return Case(f, lambda rng, n: rng.choice(attractor, n), 5 * PERIOD, 20, 250, 0, PERIOD)


def main() -> None:
    parser = options(__doc__, SYSTEMS)
    parser.add_argument("--noise", nargs="+", type=float, help="default: each level in turn")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["knn", "kernel", "sindy"])
    args = parser.parse_args()
    cases = {}
    for name in args.cases:
        case = chaotic(name)
        for noise in args.noise or [NOISES[SYSTEMS.index(name) % len(NOISES)]]:
            cases[f"{name} {noise:.0%}"] = replace(case, noise=noise)
    print_leads(run(cases, [*args.fields, *args.peers], args.seed))


if __name__ == "__main__":
    main()
