"""A fit's time, memory and error as n, m and D grow, on stacked Van der Pol oscillators."""

import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from cases import field_error, van_der_pol_chain
from measure import options, table, watch
from neural import as_field

import torchvf
from torchvf.numerics import neighbors

SIZES = {  # n, m, D
    "base": (200, 200, 10),
    "10n": (2000, 200, 10),
    "10m": (200, 2000, 10),
    "10D": (200, 200, 100),
    "100n": (20_000, 200, 10),
    "100D": (200, 200, 1000),
    "long": (10_000, 1000, 10),
    "wide": (500, 200, 4096),
}
CHUNK = 2**23  # numbers simulated at once
CENTRES, POINTS, WIDTH = 8192, 200_000, 32  # of the clustering that uses the approximate index


def simulate(size: tuple[int, int, int], seed: int, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Noisy float32 trajectories, memory-mapped from ``path``, and their times."""
    n, m, dim = size
    y, rows = np.lib.format.open_memmap(path, "w+", np.float32, size), max(CHUNK // (m * dim), 1)
    for first in range(0, n, rows):
        case = replace(van_der_pol_chain(dim), n=min(rows, n - first), m=m)
        y[first : first + rows], t = case.train(seed * n + first)
    y.flush()
    return np.load(path, mmap_mode="r"), t


def fit(name: str, y: np.ndarray, t: np.ndarray) -> dict:
    with watch() as usage:
        field = getattr(torchvf, name)().fit(y, t)
    case = replace(van_der_pol_chain(y.shape[2]), n=40, m=50, noise=0)
    x = case.train(2**32)[0].reshape(-1, y.shape[2])
    return {
        "data, MB": y.nbytes / 1e6,
        "fit, s": usage.seconds,
        "added peak, MB": usage.megabytes,
        "field error": field_error(as_field(field), x, case.f(x)),
    }


def index_effect(seed: int) -> list[dict]:
    """k-means with and without the inverted file, on a curved three-dimensional set."""
    torch.manual_seed(seed)
    points, rows = (torch.randn(POINTS, 3) @ torch.randn(3, WIDTH)).sin(), []
    for label, threshold in (("inverted file", neighbors.INDEX_FROM), ("flat", torch.inf)):
        with patch.object(neighbors, "INDEX_FROM", threshold), watch() as usage:
            centres, labels = neighbors.kmeans(points, CENTRES, seed)
        error = float((points - centres[labels]).square().sum(1).mean().sqrt())
        rows.append({"search": label, "s": usage.seconds, "RMS distance to centre": f"{error:.4f}"})
    return rows


def main() -> None:
    args = options(__doc__, [*SIZES, "index"]).parse_args()
    rows = {name: [] for name in args.fields}
    for name in args.fields:  # the first fit loads libraries
        getattr(torchvf, name)().fit(*replace(van_der_pol_chain(10), n=20).train(0))
    for case in (case for case in args.cases if case in SIZES):
        with tempfile.TemporaryDirectory() as folder:
            y, t = simulate(SIZES[case], args.seed, Path(folder, "y.npy"))
            for name in args.fields:
                size = dict(zip("nmD", SIZES[case], strict=True))
                rows[name].append({"case": case} | size | fit(name, y, t))
    for name in args.fields:
        table(f"{name}, on memory-mapped float32 data", rows[name])
    if "index" in args.cases:
        title = f"{CENTRES:,} centres for {POINTS:,} points in {WIDTH} coordinates"
        table(title, index_effect(args.seed))


if __name__ == "__main__":
    main()
