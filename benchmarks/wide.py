"""Networks and grids: field errors, links, and how time and memory grow with the width."""

import time
from dataclasses import replace

import numpy as np
import peers
from cases import field_error, van_der_pol_chain
from measure import options, table, watch
from neural import as_field
from wide_cases import WIDE, Wide, excitable_sheet, lorenz96, sparse_network

import torchvf

SERIES = {
    "stack": lambda: (Wide(van_der_pol_chain(dim)) for dim in (10, 100, 1000, 4096)),
    "rings": lambda: (lorenz96(dim) for dim in (100, 400, 1600)),
    "networks": lambda: (sparse_network(dim) for dim in (50, 200, 800)),
    "sheets": lambda: (excitable_sheet(side) for side in (16, 32, 64)),
}


def probes(wide: Wide, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Those of the case, or for the widest ones the states of a few fresh trajectories."""
    if wide.case.starts(np.random.default_rng(0), 1).shape[1] <= 1024:
        return wide.case.probes(seed)
    x = replace(wide.case, n=10, m=50, noise=0).train(2**32 + seed)[0]
    return x.reshape(-1, x.shape[2]), wide.case.f(x).reshape(-1, x.shape[2])


def link_scores(field: torchvf.Field, sources: np.ndarray) -> dict:
    number = {name: i for i, name in enumerate(field.layout.names)}
    links = field.links()
    found = set(zip(links.target.map(number), links.source.map(number), strict=True))
    true = {(i, j) for i, row in enumerate(sources.tolist()) for j in row}
    return {"precision": len(found & true) / len(found), "recall": len(found & true) / len(true)}


def fit(name: str, wide: Wide, train: tuple, points: tuple) -> dict:
    start = time.process_time()
    with watch() as usage:
        field = getattr(torchvf, name)().fit(torchvf.Trajectories(*train, **wide.declared))
    row = {"columns": field.dim, "fit, s": time.process_time() - start, "added MB": usage.megabytes}
    row |= {"field error": field_error(as_field(field), *points), "verdict": field.report.finding}
    row["in envelope"] = float(field.in_envelope(points[0]).double().mean())
    return row | (link_scores(field, wide.sources) if wide.sources is not None else {})


def main() -> None:
    parser = options(__doc__, [*WIDE, *SERIES], default=list(WIDE))
    parser.add_argument("--peers", nargs="*", choices=["kernel", "sindy"], default=[])
    args = parser.parse_args()
    rows = {name: [] for name in [*args.fields, *args.peers]}
    for case in args.cases:
        for wide in SERIES[case]() if case in SERIES else [WIDE[case]]:
            train, points = wide.case.train(args.seed), probes(wide, args.seed)
            for name in args.fields:
                rows[name].append({"case": case} | fit(name, wide, train, points))
            for name in args.peers:
                errors = [field_error(f, *points) for _, f, _ in getattr(peers, name)(*train)]
                rows[name].append({"case": case, "field error": min(errors, default=None)})
    for name, found in rows.items():
        table(name, found)


if __name__ == "__main__":
    main()
