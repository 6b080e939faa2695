"""``torchvf demo``: the whole job, on a system whose true field is known."""

import time
from argparse import Namespace

import torchvf
from torchvf.cli.arguments import FIELDS
from torchvf.cli.plot import check_figure_target, save_portrait
from torchvf.systems import van_der_pol

TRAJECTORIES, SAMPLES, NOISE = 100, 100, 0.05


def run(arguments: Namespace) -> None:
    check_figure_target(arguments.output)
    system, seed = van_der_pol(), arguments.seed
    y, t, _ = system.sample(TRAJECTORIES, SAMPLES, noise=NOISE, seed=seed)
    data = torchvf.Trajectories(y, t, names=system.names)
    print(f"Simulated a Van der Pol oscillator with {NOISE:.0%} noise: {data.summary()}.")
    start = time.perf_counter()
    field = getattr(torchvf, FIELDS[arguments.field])(seed=seed).fit(data)
    print(f"Fitted in {time.perf_counter() - start:.1f} s.\n\n{field.report}\n")
    probes = system.sample(noise=0.0, seed=seed + 1).y
    truth = system.field(probes)
    error = (field(probes) - truth).norm() / truth.norm()
    print(f"On fresh trajectories, the field differs from the true one by {error:.2%}.")
    save_portrait(field, arguments.output, data)
    print(f"Wrote the phase portrait to {arguments.output}.")
