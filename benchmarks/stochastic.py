"""Systems with noise in the dynamics, ``dx = f dt + g dW``, seen through noisy sensors.

The peers' errors are stored in stochastic.jsonl. A lead is the best peer's error over ours, each
peer at its best setting.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement, product
from math import comb
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from cases import Field, Starts, box, field_error, lorenz, lotka_volterra, van_der_pol

Candidates = Iterator[tuple[str, Field, Field | None]]  # setting, drift, and g gᵀ (..., D, D)


@dataclass(frozen=True)
class Process:
    f: Field
    g: Field  # (..., d): the strength of each coordinate's own noise, in Itô's sense
    starts: Starts
    step: float
    n: int
    m: int
    noise: float  # of the sensors, as a share of the data's spread
    sensors: int = 0  # if any, this many random mixtures of the state are observed

    def _mixing(self, d: int) -> np.ndarray:
        return (
            np.random.default_rng(9).standard_normal((d, self.sensors))
            if self.sensors
            else np.eye(d)
        )

    def _simulate(self, rng: np.random.Generator) -> np.ndarray:
        x, substeps = self.starts(rng, self.n), int(np.ceil(self.step / 0.005))
        h, states = self.step / substeps, []
        for _ in range(self.m):
            states.append(x)
            for _ in range(substeps):
                kick = self.g(x) * np.sqrt(h) * rng.standard_normal(x.shape)
                x = x + h * self.f(x + (h * self.f(x) + kick) / 2) + kick
        return np.stack(states, 1)

    def train(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([seed, 0])
        x = self._simulate(rng)
        y = x @ self._mixing(x.shape[-1])
        sigma = self.noise * np.sqrt(y.var((0, 1)).mean())
        return y + sigma * rng.standard_normal(y.shape), self.step * np.arange(self.m)

    def probes(self, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """1,000 states of fresh runs, and the true drift and ``g gᵀ`` there."""
        rng = np.random.default_rng([seed, 1])
        x = rng.choice(np.concatenate(self._simulate(rng)), 1000)
        mixing = self._mixing(x.shape[-1])
        return (
            x @ mixing,
            self.f(x) @ mixing,
            np.einsum("bk,ki,kj->bij", self.g(x) ** 2, mixing, mixing),
        )


def even(*strengths: float) -> Field:
    return lambda x: np.broadcast_to(strengths, x.shape)


def resonator(x: np.ndarray) -> np.ndarray:
    return np.stack([x[..., 1], -4 * x[..., 0] - 0.4 * x[..., 1]], -1)


def wandering_cycle(x: np.ndarray) -> np.ndarray:
    return 0.3 * (1 - (x**2).sum(-1, keepdims=True)) * x + 0.94 * x[..., ::-1] * [-1, 1]


def gene_switch(x: np.ndarray) -> np.ndarray:
    return 0.3 + 2.6 * x**4 / (4 + x**4) - x


def crowded_prey(x: np.ndarray) -> np.ndarray:
    return lotka_volterra(x) - [0.15, 0] * x**2


def duffing(x: np.ndarray) -> np.ndarray:
    return np.stack([x[..., 1], x[..., 0] - x[..., 0] ** 3 - 0.5 * x[..., 1]], -1)


def fitzhugh(x: np.ndarray) -> np.ndarray:
    v, w = x[..., 0], x[..., 1]
    return np.stack([v - v**3 / 3 - w + 0.5, 0.2 * (v + 0.7 - 0.8 * w)], -1)


def toggle(x: np.ndarray) -> np.ndarray:
    return 2.5 / (1 + x[..., ::-1] ** 2) - x


# These have no stored sfi scores.
FURTHER: dict[str, Process] = {
    "duffing-2": Process(duffing, even(0, 0.5), box([-1, -1], [1, 1]), 0.1, 8, 1000, 0.1),
    "logistic-1": Process(
        lambda x: x * (1 - x), lambda x: 0.3 * x, box([0.2], [1.5]), 0.2, 20, 300, 0.15
    ),
    "fitzhugh-2": Process(fitzhugh, even(0.3, 0.1), box([-2, -0.5], [2, 1.5]), 0.2, 10, 600, 0.1),
    "toggle-2": Process(
        toggle, lambda x: 0.25 * np.sqrt(abs(x) + 0.1), box([0, 0], [3, 3]), 0.25, 30, 300, 0.1
    ),
}
PROCESSES: dict[str, Process] = {
    "relaxation-1": Process(lambda x: -x, even(1), box([-1], [1]), 0.05, 10, 2000, 0.2),
    "double-well-1": Process(lambda x: x - x**3, even(0.6), box([-1], [1]), 0.1, 10, 2000, 0.1),
    "gene-switch-1": Process(
        gene_switch, lambda x: 0.1 + 0.2 * abs(x), box([0], [3]), 0.25, 40, 400, 0.1
    ),
    "resonator-2": Process(
        resonator, even(0, 0.5), box([-0.3, -0.6], [0.3, 0.6]), 0.05, 4, 2000, 0.1
    ),
    "cycle-2-coarse": Process(
        wandering_cycle, even(0.2, 0.2), box([-1, -1], [1, 1]), 1, 6, 170, 0.25
    ),
    "prey-2": Process(crowded_prey, lambda x: 0.15 * x, box([0.5, 0.5], [2, 2]), 0.3, 30, 150, 0.1),
    "lorenz-3": Process(lorenz, even(2, 2, 2), box([-5, -5, 20], [5, 5, 30]), 0.02, 4, 2000, 0.05),
    "van-der-pol-40": Process(
        van_der_pol, even(0.2, 0.4), box([-2, -2], [2, 2]), 0.1, 20, 300, 0.3, 40
    ),
}


def monomials(x: np.ndarray, degree: int) -> np.ndarray:
    terms = (
        t for d in range(degree + 1) for t in combinations_with_replacement(range(x.shape[-1]), d)
    )
    return np.stack([x[..., list(term)].prod(-1) for term in terms], -1)


def _reduced(y: np.ndarray) -> tuple[Field, np.ndarray]:
    """Scaled coordinates, and the way back for changes. Wide data get the true rank, 2."""
    flat = y.reshape(-1, y.shape[-1])
    centre = flat.mean(0)
    axes = np.linalg.svd(flat - centre, False)[2][:2] if len(centre) > 6 else np.eye(len(centre))
    scale = ((flat - centre) @ axes.T).std(0)
    return (lambda x: (x - centre) @ axes.T / scale), scale[:, None] * axes


def moments(y: np.ndarray, t: np.ndarray) -> Candidates:
    """Polynomials fitted to increments and their squares (Kramers-Moyal, as in PyDaddy).

    Also with the trapezoid rule and the sample before as an instrument, which removes the bias from
    the sensors' noise, and with the squares corrected for that noise.
    """
    encode, back = _reduced(y)
    z, step = encode(y), t[1] - t[0]
    for degree, lag, robust in product((1, 2, 3, 5), (1, 2, 4), (False, True)):
        basis = monomials(z, degree)
        before, start, end = (
            b.reshape(-1, basis.shape[-1])
            for b in (basis[:, : -lag - 1], basis[:, 1:-lag], basis[:, lag + 1 :])
        )
        change = (z[:, lag + 1 :] - z[:, 1:-lag]).reshape(len(start), -1)
        design, instrument = ((start + end) / 2, before) if robust else (start, start)
        weights = np.linalg.lstsq(instrument.T @ design, instrument.T @ change / (lag * step))[0]
        rest = (change - lag * step * design @ weights).reshape(len(z), -1, z.shape[-1])
        now, later = (r.reshape(-1, z.shape[-1]) for r in (rest[:, :-lag], rest[:, lag:]))
        squares = now[:, :, None] * (now + 2 * robust * later)[:, None] / (lag * step)
        squares = ((squares + squares.transpose(0, 2, 1)) / 2).reshape(len(now), -1)
        for order in (0, 2):
            fit = np.linalg.lstsq(
                monomials(z[:, 1 : -2 * lag], order).reshape(len(now), -1), squares
            )[0]
            yield (
                f"degree={degree} lag={lag} robust={robust} order={order}",
                lambda x, d=degree, w=weights: monomials(encode(x), d) @ w @ back,
                lambda x, o=order, w=fit: (
                    back.T @ (monomials(encode(x), o) @ w).reshape(len(x), len(back), -1) @ back
                ),
            )


def sfi(y: np.ndarray, t: np.ndarray) -> Candidates:
    """StochasticForceInference 2: its linear estimator, then its noise-aware likelihood fit."""
    import SFI
    from SFI.bases import monomials_up_to

    encode, back = _reduced(y)
    z = encode(y)
    runs = SFI.TrajectoryCollection.from_arrays(X=z.transpose(1, 0, 2), dt=float(t[1] - t[0]))
    degrees = [d for d in (1, 2, 3, 5) if comb(len(back) + d, d) <= 20]
    for degree, likelihood in product(degrees, (False, True)):
        inference = SFI.OverdampedLangevinInference(runs)
        inference.compute_diffusion_constant()
        fit = inference.infer_force if likelihood else inference.infer_force_linear
        fit(monomials_up_to(order=degree, dim=len(back), rank="vector"))
        strength = back.T @ (2 * np.asarray(inference.diffusion_average)) @ back
        yield (
            f"degree={degree} likelihood={likelihood}",
            lambda x, i=inference: np.asarray(i.force_inferred(encode(x))) @ back,
            lambda x, s=strength: np.broadcast_to(s, (len(x), *s.shape)),
        )


def estimator(name: str) -> Callable[[np.ndarray, np.ndarray], Candidates]:
    def fit(y: np.ndarray, t: np.ndarray) -> Candidates:
        import torchvf

        field = getattr(torchvf, name)().fit(y, t)
        yield field.report.finding, lambda x: field(x).numpy(), lambda x: field.diffusion(x).numpy()

    return fit


OURS = {name: estimator(name) for name in ("SmoothField", "KNNField")}
METHODS = OURS | {"moments": moments, "sfi": sfi}


def score(process: Process, method: Callable[..., Candidates], seed: int) -> dict:
    """The lowest drift error among a method's settings, and the lowest diffusion error."""
    (x, drift, diffusion), (y, t) = process.probes(seed), process.train(seed)
    start = time.perf_counter()
    rows = [
        (field_error(f, x, drift), field_error(g, x, diffusion) if g else 1.0, s)
        for s, f, g in method(y, t)
    ]
    rows = [row for row in rows if np.isfinite(row[:2]).all()]
    figures = {
        "drift": min(rows)[0],
        "diffusion": min(row[1] for row in rows),
        "grid": time.perf_counter() - start,
    }
    return {name: float(f"{value:.3g}") for name, value in figures.items()} | {
        "setting": min(rows)[2]
    }


def leads(rows: list[dict], ours: str, measure: str) -> dict[str, float]:
    """For each case, the best peer's error over ours, each as a geometric mean over our seeds."""

    def error(case: str, method: str) -> float:
        seeds = {row["seed"] for row in rows if (row["case"], row["method"]) == (case, ours)}
        found = {
            r["seed"]: r[measure]
            for r in rows
            if (r["case"], r["method"]) == (case, method) and r["seed"] in seeds
        }
        return geometric_mean(found.values()) if found.keys() == seeds else np.inf

    peers = [method for method in METHODS if method not in OURS]
    cases = dict.fromkeys(row["case"] for row in rows if row["method"] == ours)
    return {case: min(error(case, peer) for peer in peers) / error(case, ours) for case in cases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=PROCESSES | FURTHER, default=list(PROCESSES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(OURS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()

    rows = [
        json.loads(line) for line in Path(__file__).with_suffix(".jsonl").read_text().splitlines()
    ]
    for seed, case, method in product(args.seeds, args.cases, args.methods):
        rows.append(
            {"case": case, "method": method, "seed": seed}
            | score((PROCESSES | FURTHER)[case], METHODS[method], seed)
        )
        print(json.dumps(rows[-1]), flush=True)
    for ours in OURS:
        if lead := leads(rows, ours, "drift"):
            worst, diffusion = (
                min(lead, key=lead.__getitem__),
                (r["diffusion"] for r in rows if r["method"] == ours),
            )
            mean = geometric_mean(lead.values())
            print(f"{ours} drift: lead {mean:.2f}x, worst {lead[worst]:.2f}x ({worst})")
            print(f"{ours} diffusion: error {geometric_mean(diffusion):.1%}")


if __name__ == "__main__":
    main()
