"""Whether a field can be trusted: its error bars, its envelope, long rollouts and solver work."""

from dataclasses import replace

import numpy as np
import torch
from cases import CASES, Case, segment
from measure import options, table
from torchdiffeq import odeint

import torchvf

SPANS = 20  # length of the long rollouts, in training spans
ROLLOUTS = 20
WIDE = 20  # columns from which a random direction leaves the data's surface
RING = replace(CASES["lotka-volterra-2"], starts=segment([0.4, 0.4], [0.6, 0.6]))
HOLE = 0.15  # half the side of a square about (1, 1), well inside the ring's smallest orbit


def percent(flags: torch.Tensor) -> float:
    return 100 * float(flags.double().mean())


def evaluations(f, starts: torch.Tensor, duration: float) -> int:
    calls, t = [], torch.tensor([0.0, duration], dtype=torch.float64)
    for start in starts:
        odeint(lambda time, x: calls.append(time) or f(x), start[None], t, rtol=1e-5)
    return len(calls)


@torch.no_grad()
def judge(name: str, case: Case, seed: int) -> dict:
    y, t = case.train(seed)
    field, rng = getattr(torchvf, name)().fit(y, t), np.random.default_rng(seed)
    x, v = map(torch.from_numpy, case.probes(seed))
    spread = x.var(0).sum().sqrt()
    row = {
        "within 1.96 std, %": percent((field(x) - v).abs() <= 1.96 * field.std(x)),
        "probes in envelope, %": percent(field.in_envelope(x)),
    }
    if case is RING:
        off = 1 + rng.uniform(-HOLE, HOLE, x.shape)
        row["off-data points in envelope, %"] = percent(field.in_envelope(off))
    elif x.shape[1] >= WIDE:
        away = torch.nn.functional.normalize(torch.from_numpy(rng.standard_normal(x.shape)))
        row["off-data points in envelope, %"] = percent(field.in_envelope(x + spread / 2 * away))
    paths = field.rollout(y[:ROLLOUTS, 0], np.linspace(0, SPANS * case.T, 10 * SPANS + 1))[:, 1:]
    gaps = torch.cdist(paths.flatten(0, 1), x).amin(1).nan_to_num(torch.inf) / spread
    row["long rollouts: median distance"] = float(gaps.median())
    row["largest distance"] = float(gaps.max())
    if case.lift is None:  # otherwise the true field is known only on the data's surface
        starts, duration = torch.from_numpy(case.futures(seed)[0][:3, 0]), case.horizon or case.T
        true = evaluations(lambda x: torch.from_numpy(case.f(x.numpy())), starts, duration)
        row["odeint evaluations over the true field's"] = (
            evaluations(field, starts, duration) / true
        )
    return row


def main() -> None:
    cases = CASES | {"ring": RING}
    args = options(__doc__, cases).parse_args()
    for name in args.fields:
        rows = [{"case": case} | judge(name, cases[case], args.seed) for case in args.cases]
        table(f"{name} (distances are to the nearest probe, over the data's spread)", rows)


if __name__ == "__main__":
    main()
