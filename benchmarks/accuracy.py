"""Field and rollout errors of torchvf's defaults, against peers that are tuned on the truth.

A lead is the best rival's error over ours. For seed 0, peers that are not run come from
peers.jsonl; fit times are compared only with the peers that are run.
"""

import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence

import more_peers
import neural
import numpy as np
import peers
import torch
from cases import CASES, Case, field_error, rollout_error
from measure import options, stored_peers, table
from peers import Candidates

import torchvf

Method = Callable[[np.ndarray, np.ndarray], Candidates]
FINALISTS = 12  # settings, the best by field error, that are also rolled out
PEERS: dict[str, Method] = {
    "knn": peers.knn,
    "faiss-knn": more_peers.faiss_knn,
    "kernel": peers.kernel,
    "sindy": peers.sindy,
    "weak-sindy": more_peers.weak_sindy,
    "collocation": neural.collocation,
    "neural-ode": neural.neural_ode,
}
RIVALS = {
    "KNNField": ["knn", "faiss-knn"],
    "SmoothField": list(PEERS),
    "warm_start": ["collocation", "neural-ode"],
}
PACERS = {"KNNField": "knn", "SmoothField": "kernel", "warm_start": "neural-ode"}  # for fit times


def ours(name: str) -> Method:
    """A field with its defaults, or the peers' own network warm-started from a `SmoothField`."""

    def fit(y: np.ndarray, t: np.ndarray) -> Candidates:
        torch.manual_seed(0)
        start = time.perf_counter()
        if name == "warm_start":
            model = neural.Network(y, t)
            torchvf.warm_start(model, torchvf.SmoothField().fit(y, t))
        else:
            model = getattr(torchvf, name)().fit(y, t)
        yield "defaults", neural.as_field(model), time.perf_counter() - start

    return fit


def score(method: Method, train: tuple, probes: tuple, futures: tuple) -> dict | None:
    """The lowest field error among a method's settings, and the lowest rollout error."""
    start, best = time.perf_counter(), []
    for setting, field, fit in method(*train):
        best.append((field_error(field, *probes), setting, field, fit))
        best = sorted(best, key=lambda row: row[0])[:FINALISTS]
    grid = time.perf_counter() - start
    if not best:
        return None
    error, setting, _, fit = best[0]
    rollout = min(rollout_error(row[2], *futures) for row in best)
    return {"field": error, "rollout": rollout, "fit": fit, "grid": grid, "setting": setting}


def run(cases: Mapping[str, Case], methods: Sequence[str], seed: int) -> list[dict]:
    """One row for each case and method, also written to stderr in the form of peers.jsonl."""
    rows = []
    for name, case in cases.items():
        data = case.train(seed), case.probes(seed), case.futures(seed)
        for method in methods:
            if row := score(PEERS.get(method) or ours(method), *data):
                row = {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in row.items()}
                rows.append({"case": name, "method": method} | row)
                print(json.dumps(rows[-1]), file=sys.stderr, flush=True)
    return rows


def print_leads(fresh: list[dict], stored: Sequence[dict] = ()) -> None:
    timed = {(row["case"], row["method"]): row["grid"] for row in fresh}
    known = {(row["case"], row["method"]): row for row in (*stored, *fresh)}
    for name, rivals in RIVALS.items():
        lines = []
        for row in (row for row in fresh if row["method"] == name):
            case = row["case"]
            line, others = {"case": case}, [known[case, p] for p in rivals if (case, p) in known]
            for error in ("field", "rollout"):
                line[error] = row[error]
                if others:
                    best = min(others, key=lambda other, error=error: other[error])
                    line[f"{error}: best rival"] = f"{best['method']} {best[error]:.3g}"
                    line[f"{error} lead"] = best[error] / row[error]
            line["fit, s"] = row["fit"]
            if grid := timed.get((case, PACERS[name])):
                line[f"{PACERS[name]} grid over fit"] = grid / row["fit"]
            lines.append(line)
        table(name, lines, mean=True)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[], help="to run afresh")
    parser.add_argument("--warm-start", action="store_true", help="score warm_start too")
    args = parser.parse_args()
    methods = [*args.fields, *["warm_start"] * args.warm_start, *args.peers]
    rows = run({name: CASES[name] for name in args.cases}, methods, args.seed)
    print_leads(rows, stored_peers() if args.seed == 0 else [])


if __name__ == "__main__":
    main()
