"""What the paper's three experiments share. The settings are this project's, not the paper's."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import torchvf

NOISE = 0.03  # of the data's spread
PROBES = 40  # fresh trajectories on which the error is taken
DPI = 80


class Problem(NamedTuple):
    y: Tensor  # (n, m, D) noisy samples
    t: Tensor  # (m,)
    x0: Tensor  # (n, D) exact starts, which only the paper's estimator is given
    probes: Tensor  # (P, D) states on the envelope
    truth: Tensor  # (P, D) the true field there

    def error(self, field: Callable) -> float:
        """The mean error on the envelope, over the mean speed there."""
        misses = torch.as_tensor(field(self.probes)) - self.truth
        return float(misses.norm(dim=1).mean() / self.truth.norm(dim=1).mean())


ESTIMATORS: dict[str, Callable[[Problem], torchvf.Field]] = {
    "paper": lambda p: torchvf.KNNField(refine=False).fit(p.y, p.t, x0=p.x0),
    "paper, split": lambda p: torchvf.KNNField(refine=False, split=True).fit(p.y, p.t, x0=p.x0),
    "KNNField": lambda p: torchvf.KNNField().fit(p.y, p.t),
    "SmoothField": lambda p: torchvf.SmoothField().fit(p.y, p.t),
}
COLOURS = {name: f"C{i}" for i, name in enumerate(ESTIMATORS)}
UNSPLIT = [name for name in ESTIMATORS if "split" not in name]


def simulate(system: torchvf.systems.System, n: int, m: int, seed: int) -> Problem:
    y, t, x0 = system.sample(n, m, noise=NOISE, seed=seed)
    probes = system.sample(PROBES, 25, noise=0.0, seed=seed + 1000).y.flatten(0, 1)
    return Problem(y, t, x0, probes, system.field(probes))


def timed(fit: Callable, *arguments: object) -> tuple:
    """What ``fit`` returns, and the processor seconds that it took."""
    start = time.process_time()
    return fit(*arguments), time.process_time() - start


def options(doc: str, figure: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", type=Path, default=figure, help="default: %(default)s")
    return parser.parse_args()


def print_row(label: str, values: list[float], form: str = ".2%") -> None:
    print(f"{label:18}", *(f"{value:9{form}}" for value in values))
