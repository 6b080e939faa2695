"""The time and peak memory of every interface, and the share of the matrix-multiply rate."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import neural
import numpy as np
import torch
from cases import CASES, Case
from measure import options, seconds, table, watch
from torch.profiler import profile
from torchdiffeq import odeint

import torchvf
from torchvf.numerics.neighbors import nearest

PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"}
SIDE = 2048  # of the matrices that measure the machine's rate
COMMAND_RUNS = 3  # the fastest counts, so that files are in the cache


def interfaces(name: str, case: Case, seed: int, folder: Path) -> dict[str, Callable]:
    (y, t), x = case.train(seed), torch.from_numpy(case.probes(seed)[0])
    futures, times = map(torch.from_numpy, case.futures(seed))
    field, path, half = (
        getattr(torchvf, name)().fit(y, t),
        folder / "field.safetensors",
        len(t) // 2,
    )
    net, windows = neural.Network(y, t), futures[:, :6].float().transpose(0, 1)
    optimizer, regularizer = torch.optim.Adam(net.parameters()), torchvf.FieldRegularizer(field)

    def training_step() -> None:
        optimizer.zero_grad()
        guess = odeint(lambda _, x: net(x), windows[0], times[:6].float(), method="rk4")
        ((guess - windows).square().mean() + regularizer(net)).backward()
        optimizer.step()

    return {
        "fit": lambda: getattr(torchvf, name)().fit(y, t),
        "query, one point": lambda: field(x[0]),
        "query, 2,000 points": lambda: field(x),
        "Jacobian, 100 points": lambda: field.jacobian(x[:100]),
        "rollout, 50 starts": lambda: field.rollout(futures[:, 0], times),
        "forecast, 4 histories": lambda: field.forecast(y[:4, :half], t[:half], t[half:][:50]),
        "warm start": lambda: torchvf.warm_start(neural.Network(y, t), field),
        "regularised training step": training_step,
        "save": lambda: field.save(path),
        "load": lambda: torchvf.load(path),
    }


def cost(work: Callable) -> str:
    with watch() as usage:
        work()
    return f"{1e3 * seconds(work):,.4g} ms, {usage.megabytes:.0f} MB"


def command(*arguments: object) -> dict:
    runs = []
    for _ in range(COMMAND_RUNS):
        line = [sys.executable, *map(str, arguments)]
        with (
            subprocess.Popen(line, stdout=subprocess.DEVNULL) as process,
            watch(process.pid) as use,
        ):
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # leaves it there to watch
        if process.returncode:
            raise SystemExit(f"failed: {line}")
        runs.append({"s": use.seconds, "peak MB": use.megabytes})
    return min(runs, key=lambda run: run["s"])


def commands(cases: list[str], fields: list[str], seed: int, folder: Path) -> list[dict]:
    data, saved, points = (folder / name for name in ("data.npz", "f.safetensors", "points.npy"))
    rows = [
        {"command": code} | command("-c", code)
        for code in ("import torch", "import torchvf", "import torchvf; torchvf.SmoothField")
    ]
    rows.append({"command": "torchvf --help"} | command("-m", "torchvf", "--help"))
    for case in cases:
        y, t = CASES[case].train(seed)
        np.savez(data, y=y, t=t)
        np.save(points, CASES[case].probes(seed)[0])
        for kind in (name.removesuffix("Field").lower() for name in fields):
            for line in (("fit", data, "--field", kind, "-o", saved), ("predict", saved, points)):
                label = f"torchvf {line[0]}, {kind}, {case}"
                rows.append({"command": label} | command("-m", "torchvf", *line))
    return rows


def multiply_rate(dtype: torch.dtype) -> float:
    square = torch.rand(SIDE, SIDE, dtype=dtype)
    return 2 * SIDE**3 / seconds(lambda: square @ square)


def rate_shares(work: Callable, rate: float) -> dict:
    with profile(with_flops=True) as trace:
        work()
    products = [event for event in trace.key_averages() if event.key in PRODUCTS]
    flops = sum(event.flops for event in products)
    inside, whole = sum(event.cpu_time_total for event in products) / 1e6, seconds(work)
    return {
        "time in matrix products, %": 100 * inside / whole,
        "their share of the rate, %": 100 * flops / inside / rate,
        "share over the whole call, %": 100 * flops / whole / rate,
    }


def search_share(width: int, k: int) -> dict:
    queries, points = torch.randn(20_000, width), torch.randn(1000, width)
    taken = seconds(lambda: nearest(queries, points, k, centred=True))
    share = 2 * queries.numel() * len(points) / taken / multiply_rate(torch.float32)
    label = f"search, {k} of 1,000 points in {width} coordinates (float32)"
    return {"work": label, "share over the whole call, %": 100 * share}


def main() -> None:
    args = options(__doc__, default=["van-der-pol-2", "place-cells-256"]).parse_args()
    rate, shares = multiply_rate(torch.float64), []
    with tempfile.TemporaryDirectory() as folder:
        for name in args.fields:
            rows: dict[str, dict] = {}
            for case in args.cases:
                works = interfaces(name, CASES[case], args.seed, Path(folder))
                for label, work in works.items():
                    rows.setdefault(label, {"work": label})[case] = cost(work)
                for label in ("fit", "query, 2,000 points"):
                    shares.append(
                        {"work": f"{name} {label}, {case}"} | rate_shares(works[label], rate)
                    )
            table(f"{name}: time, and memory added at the peak", list(rows.values()))
        table("Commands", commands(args.cases, args.fields, args.seed, Path(folder)))
    shares += [search_share(32, 1), search_share(32, 6)]
    table(
        f"Share of this machine's matrix-multiply rate ({rate / 1e9:.0f} GFLOP/s in float64)",
        shares,
    )


if __name__ == "__main__":
    main()
