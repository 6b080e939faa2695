"""What the scripts share: options, clocks, peak memory and Markdown tables."""

import argparse
import ctypes
import json
import mmap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean, median
from threading import Event, Thread
from types import SimpleNamespace

from cases import CASES

FIELDS = ("KNNField", "SmoothField")
BUDGET = 0.3  # seconds spent repeating one short measurement
MEMORY_INTERVAL = 0.002  # seconds between looks at the memory


def options(doc: str, cases: Iterable[str] = CASES, default=None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("--cases", nargs="+", choices=list(cases), default=default or list(cases))
    parser.add_argument("--fields", nargs="*", choices=FIELDS, default=list(FIELDS))
    parser.add_argument("--seed", type=int, default=0)
    return parser


def stored_peers() -> list[dict]:
    """The peers' rows for seed 0. Their errors hold on any machine, but their times do not."""
    lines = Path(__file__).with_name("peers.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def seconds(work: Callable[[], object]) -> float:
    """The median time of a call. The first one warms up, and counts only if it took a second."""
    times = []
    while sum(times[1:]) < BUDGET and sum(times) < 1:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times[1:] or times)


@contextmanager
def watch(pid: int | str = "self") -> Iterator[SimpleNamespace]:
    """The ``seconds`` that a block takes, and the ``megabytes`` that it adds at its peak (Linux).

    Pages of mapped files do not count. For another process, the figure is its whole peak.
    """

    def private() -> float:
        _, resident, shared = Path(f"/proc/{pid}/statm").read_text().split()[:3]
        return (int(resident) - int(shared)) * mmap.PAGESIZE / 1e6

    def sample() -> None:
        while not done.wait(MEMORY_INTERVAL):
            usage.megabytes = max(usage.megabytes, private() - before)

    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would hide the new peak
    usage, done = SimpleNamespace(seconds=0.0, megabytes=0.0), Event()
    before, sampler = private() if pid == "self" else 0, Thread(target=sample)
    sampler.start()
    start = time.perf_counter()
    try:
        yield usage
    finally:
        usage.seconds = time.perf_counter() - start
        done.set()
        sampler.join()


def table(title: str, rows: Sequence[dict], mean: bool = False) -> None:
    """Print rows as a Markdown table; with ``mean``, end on each column's geometric mean."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    if not columns:
        return
    if mean:
        values = {c: [row[c] for row in rows if isinstance(row.get(c), float)] for c in columns}
        means = {c: geometric_mean(found) for c, found in values.items() if found}
        rows = [*rows, {columns[0]: "geometric mean"} | means]
    lines = [columns, ["---"] * len(columns), *([_cell(r.get(c)) for c in columns] for r in rows)]
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)
