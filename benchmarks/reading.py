"""The time that `Trajectories.from_file` takes on a large CSV, over that of `pandas.read_csv`.

python benchmarks/reading.py [MEGABYTES] [KIND ...]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from torchvf import Trajectories

SAMPLES, REPEATS = 20_000, 2  # in a run, and of each timing


def run_as_text(kind):
    """The header, and the rows of one run with RUN for its label."""
    t = np.arange(SAMPLES // (50 if kind == "wide" else 1)) / 100
    width = {"numbers": 8, "dates": 3, "wide": 1000}[kind]
    y = np.sin(t[:, None] + np.arange(width)) + np.random.default_rng(0).normal(
        0, 0.01, (len(t), 1)
    )
    table = pd.DataFrame(y.round(6) if kind == "dates" else y).add_prefix("x")
    table.insert(
        0, "time", pd.Timestamp("2024") + pd.to_timedelta(t, "s") if kind == "dates" else t
    )
    table.insert(0, "run", "site RUN" if kind == "dates" else "RUN")
    return table.to_csv(index=False).split("\n", 1)


def seconds(read):
    start = time.process_time()
    read()
    return time.process_time() - start


def measure(kind, megabytes, path):
    header, rows = run_as_text(kind)
    with path.open("w") as file:
        file.write(header + "\n")
        for run in range(round(megabytes * 1e6 / len(rows))):
            file.write(rows.replace("RUN", str(run)).replace("2024-", f"{1700 + run % 500}-"))
    pairs = [
        (seconds(lambda: Trajectories.from_file(path)), seconds(lambda: pd.read_csv(path)))
        for _ in range(REPEATS)
    ]
    ours, theirs = np.min(pairs, 0)
    size = path.stat().st_size / 1e6
    print(f"{kind}, {size:.0f} MB: {ours:.2f} s against {theirs:.2f} s, {ours / theirs:.2f} times")
    with path.open("a") as file:
        file.write(rows.split("\n")[1].replace("RUN", "-1") + "oops\n")
    try:
        Trajectories.from_file(path)
    except ValueError as error:
        print(" ", str(error).removeprefix(f"{path}: "))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for kind in sys.argv[2:] or ("numbers", "dates", "wide"):
            measure(kind, float(sys.argv[1]) if sys.argv[1:] else 500, Path(folder, "large.csv"))
