"""Experiment 1: estimated and true fields, inside the envelope and outside it."""

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.colors import LogNorm
from paper_common import DPI, ESTIMATORS, UNSPLIT, options, simulate

from torchvf import systems

CASES = {  # each system, and the corners of its picture
    "Van der Pol": (systems.van_der_pol(), (-3.0, -3.5), (3.0, 3.5)),
    "Lotka-Volterra": (systems.lotka_volterra(), (0.0, 0.0), (3.6, 3.6)),
}
ARROW_STRIDE = 5

arguments = options(__doc__, "paper-fields.png")
size, points = (20, 20) if arguments.quick else (100, 70)
figure, axes = pyplot.subplots(len(CASES), len(UNSPLIT), figsize=(12, 7), layout="constrained")

for row, (title, (system, low, high)) in zip(axes, CASES.items(), strict=True):
    problem = simulate(system, size, size, arguments.seed)
    ticks = [np.linspace(a, b, points) for a, b in zip(low, high, strict=True)]
    grid = torch.from_numpy(np.stack(np.meshgrid(*ticks), -1))
    truth, speed = system.field(grid), problem.truth.norm(dim=1).mean()
    for ax, name in zip(row, UNSPLIT, strict=True):
        field = ESTIMATORS[name](problem)
        estimate, inside = field(grid, pull=False), field.in_envelope(grid)
        errors = (estimate - truth).norm(dim=-1) / speed
        mesh = ax.pcolormesh(*ticks, errors.numpy(), norm=LogNorm(1e-3, 3), cmap="YlOrRd")
        ax.contour(*ticks, inside.double().numpy(), [0.5], colors="black", linewidths=1)
        some = (slice(2, None, ARROW_STRIDE),) * 2
        for velocity, colour in ((truth, "0.6"), (estimate, "navy")):
            directions = torch.nn.functional.normalize(velocity[some], dim=-1)
            arrows = np.dstack([grid[some], directions]).T
            ax.quiver(*arrows, angles="xy", color=colour, scale=20)
        ax.set(title=f"{title}: {name}", xlabel=system.names[0], ylabel=system.names[1])
        on, off = problem.error(field), errors[~inside].mean()
        print(f"{title:15}{name:12} inside {on:7.2%}, outside {off:7.1%}")

figure.colorbar(mesh, ax=axes, label="error / mean speed", extend="both", shrink=0.7)
figure.savefig(arguments.output, dpi=DPI)
