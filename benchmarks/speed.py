"""Each peer's time over ours, for queries, rollouts and one fit. Above 1, we are faster.

A peer runs at its most accurate setting in peers.jsonl. For whole grids, see accuracy.py.
"""

import re
import warnings
from collections.abc import Callable
from functools import partial

import neural
import numpy as np
import peers
import pysindy
import torch
from cases import CASES, Field, rk4
from measure import options, seconds, stored_peers, table
from torchdiffeq import odeint

import torchvf

QUERY_PEERS = {"KNNField": "knn", "SmoothField": "kernel"}
TOLERANCE = 1e-5  # of every solver here, as it is the default of `rollout`
RUNAWAY = 10  # times the true trajectory's largest value
TRAINING_STEPS = 500  # the network's field must be realistic, as that sets its solver's steps


def pick(candidates: peers.Candidates, setting: str) -> Field:
    return next(field for name, field, _ in candidates if name == setting)


def sindy_fit(y: np.ndarray, t: np.ndarray, setting: str) -> pysindy.SINDy:
    length, order, degree, threshold = re.findall(r"[\d.]+", setting)
    x, v = peers.smooth(y, t, (int(length), int(order)))
    model = pysindy.SINDy(pysindy.STLSQ(float(threshold)), pysindy.PolynomialLibrary(int(degree)))
    with warnings.catch_warnings(action="ignore"):
        return model.fit(x, t=1.0, x_dot=v)


def stays_bounded(sindy: pysindy.SINDy, truth: np.ndarray, times: np.ndarray) -> bool:
    """Whether its rollout can be timed: a solver spends minutes on one that blows up."""
    limit = RUNAWAY * np.abs(truth).max()
    path = rk4(lambda x: np.asarray(sindy.predict(x.clip(-limit, limit))), truth[:1], times, 2)
    return bool(np.abs(path).max() < limit)


def trained_network(y: np.ndarray, t: np.ndarray) -> neural.Network:
    torch.manual_seed(0)
    net = neural.Network(y, t)
    x, v = (torch.tensor(a).float() for a in peers.smooth(y, t, peers.middling(len(t))))
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for rows in torch.randint(len(x), (TRAINING_STEPS, 512)):
        optimizer.zero_grad()
        ((net(x[rows]) - v[rows]) / net.speed).square().mean().backward()
        optimizer.step()
    return net


def compare(case: str, names: list[str], seed: int) -> dict[str, dict]:
    (y, t), x = CASES[case].train(seed), CASES[case].probes(seed)[0]
    futures, times = CASES[case].futures(seed)
    best = {row["method"]: row["setting"] for row in stored_peers() if row["case"] == case}
    net, starts, theirs = trained_network(y, t), torch.tensor(futures[:, 0]).float(), {}
    clock: Callable = torch.no_grad()(seconds)
    solver = {"rtol": TOLERANCE, "atol": TOLERANCE}
    theirs["50 rollouts: network"] = clock(
        lambda: odeint(lambda _, x: net(x), starts, torch.tensor(times), **solver)
    )
    if "sindy" in best:
        sindy = sindy_fit(y, t, best["sindy"])
        simulate = partial(sindy.simulate, futures[0, 0], times)
        if stays_bounded(sindy, futures[0], times):
            theirs["one rollout: SINDy"] = seconds(
                lambda: simulate(integrator_kws={"method": "LSODA"} | solver)
            )
            theirs["one rollout: SINDy's default tolerance"] = seconds(simulate)
        if y.shape[2] >= 20:
            theirs["fit: SINDy"] = seconds(lambda: sindy_fit(y, t, best["sindy"]))

    def ratios(name: str) -> dict:
        field, peer = getattr(torchvf, name)(), QUERY_PEERS[name]
        rival = pick(getattr(peers, peer)(y, t), best[peer])
        ours = {"fit": seconds(lambda: field.fit(y, t))}
        ours["one rollout"] = clock(lambda: field.rollout(futures[0, 0], times))
        ours["50 rollouts"] = clock(lambda: field.rollout(futures[:, 0], times))
        row = {"case": case}
        for label, q in (("one point", x[:1]), ("2,000 points", x)):
            own = clock(lambda q=q: field(q))
            row |= {
                f"{label}, ms": 1e3 * own,
                f"{label}: {peer}": clock(lambda q=q: rival(q)) / own,
            }
        return row | {work: time / ours[work.split(":")[0]] for work, time in theirs.items()}

    return {name: ratios(name) for name in names}


def main() -> None:
    args = options(__doc__).parse_args()
    rows = [compare(case, args.fields, args.seed) for case in args.cases]
    for name in args.fields:
        table(f"{name}: the peer's time over ours", [row[name] for row in rows], mean=True)


if __name__ == "__main__":
    main()
