"""From a CSV to a phase portrait and a page of diagnostics. Pass your own file, or none."""

import sys

import numpy as np
import pandas as pd

import torchvf

path = sys.argv[1] if len(sys.argv) > 1 else "example-runs.csv"
if len(sys.argv) == 1:  # a row for each sample, with its run and its time
    y, t, _ = torchvf.systems.lotka_volterra().sample(30, 80, noise=0.03)
    table = {"run": np.repeat(range(30), 80), "time": np.tile(t, 30)}
    table |= {"prey": y[..., 0].flatten(), "predator": y[..., 1].flatten()}
    pd.DataFrame(table).to_csv(path, index=False)

data = torchvf.Trajectories.from_file(path)
fitted, held_out = data.split(0.2)
field = torchvf.SmoothField().fit(fitted)
print(data, field.report, sep="\n")

torchvf.plot.portrait(field, data).figure.savefig("example-portrait.png")
torchvf.plot.diagnostics(field, held_out)[0, 0].figure.savefig("example-diagnostics.png")
