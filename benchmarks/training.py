"""Training runs for docs/benchmarks.md: cold, warm and regularised."""

import argparse
import logging
import warnings
from pathlib import Path
from time import perf_counter as clock

import lightning
import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.signal import savgol_filter
from torchdiffeq import odeint

import torchvf
from torchvf import systems

FIGURE = Path("training.png")
RUNS = {
    "cold": {"warm_start": False},
    "regularised": {"warm_start": False, "regularization": 1.0},
    "warm": {"warm_start": True},
}
COLLOCATION_STEPS = 4000
COLLOCATION_WINDOWS = (11, 21, 41)


@torch.no_grad()
def rollout_error(net, truth, t):
    """The mean over clean trajectories of the RMS error over their spread; at most 1 each."""
    paths = odeint(net, truth[:, 0], t, method="rk4").transpose(0, 1)
    errors = ((paths - truth).square().mean((1, 2)) / truth.var((0, 1)).mean()).sqrt()
    return float(errors.nan_to_num(1).clamp(max=1).mean())


class Curve(lightning.Callback):
    """Seconds and held-out error after each epoch. The clock stops while the error is taken."""

    def __init__(self, truth, t, head_start=0.0):
        self.truth, self.t, self.points = truth, t, []
        self.start = clock() - head_start

    def mark(self, net):
        pause = clock()
        self.points.append((pause - self.start, rollout_error(net, self.truth, self.t)))
        self.start += clock() - pause

    def on_train_start(self, _, model):
        self.mark(model.net)

    on_train_epoch_end = on_train_start

    def on_fit_end(self, _, model):
        self.mark(model.net)


def train(data, run, epochs, seed=0, callbacks=()):
    torch.manual_seed(seed)
    model = torchvf.NeuralODE(**RUNS[run])
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    ).fit(model, datamodule=data)
    return model


def collocation(y, t, field, window, curve):
    """Adam on Savitzky-Golay derivatives. The field only gives the network its scales."""
    torch.manual_seed(0)
    net = torchvf.MLP(field)
    x, v = (
        torch.from_numpy(savgol_filter(y, window, 4, order, float(t[1]), 1)).flatten(0, 1)
        for order in (0, 1)
    )
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, COLLOCATION_STEPS)
    for step in range(1, COLLOCATION_STEPS + 1):
        rows = torch.randint(len(x), (512,))
        optimizer.zero_grad()
        (net(x[rows]) - v[rows]).square().mean().backward()
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            curve.mark(net)
    return curve


def figure():
    system = systems.van_der_pol()
    y, t, _ = system.sample(100, 100, noise=0.05)
    truth = system.sample(50, 100, noise=0, seed=1).y
    train(torchvf.TrajectoryDataModule(y[:10], t, batches=1), "cold", 1)  # loads all the code
    data, start = torchvf.TrajectoryDataModule(y, t), clock()
    data.setup()
    fitting = clock() - start
    data.windows("train"), data.windows("validation")
    curves = {}
    for run, epochs in (("cold", 40), ("regularised", 40), ("warm", 8)):
        curves[run] = Curve(truth, t, 0 if run == "cold" else fitting)
        train(data, run, epochs, callbacks=[curves[run]])
    tried = [collocation(y, t, data.field, w, Curve(truth, t)) for w in COLLOCATION_WINDOWS]
    curves["collocation"] = min(tried, key=lambda curve: curve.points[-1][1])

    canvas, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for name, curve in curves.items():
        seconds, errors = np.array(curve.points).T
        axes.loglog(seconds[errors < 0.9], errors[errors < 0.9], ".-", label=name)
        print(name, *(f"{errors[i]:.2%} at {seconds[i]:.1f} s" for i in (0, -1)), sep="; ")
    axes.set(
        xlabel="wall-clock time on one thread (s)", ylabel="rollout error on fresh trajectories"
    )
    axes.legend()
    FIGURE.parent.mkdir(exist_ok=True)
    canvas.savefig(FIGURE, dpi=130)


def scarce():
    system = systems.van_der_pol()
    truth, times, _ = system.sample(50, 100, noise=0, seed=100)
    for seed in range(10):
        y, t, _ = system.sample(4, 30, noise=0.05, seed=seed)
        data = torchvf.TrajectoryDataModule(y, t, batch_size=32, seed=seed)
        models = {run: train(data, run, 12, seed) for run in ("cold", "regularised")}
        errors = (f"{run} {rollout_error(m.net, truth, times):.1%}" for run, m in models.items())
        print(f"seed {seed}:", *errors, flush=True)


def cycle(path, t):
    """The amplitude and period of the first column, over the second half of a path."""
    x, t = path[len(t) // 2 :, 0].numpy(), t[len(t) // 2 :].numpy()
    rises = t[1:][np.diff(np.sign(x - x.mean())) > 0]
    return np.ptp(x) / 2, np.diff(rises).mean() if len(rises) > 1 else np.nan


def relaxation():
    system, later = systems.fitzhugh_nagumo(), torch.linspace(0, 90, 1801, dtype=torch.float64)
    for seed in range(5):
        y, t, x0 = system.sample(1, 600, noise=0.05, seed=seed, duration=90)
        model = train(torchvf.TrajectoryDataModule(y, t, seed=seed), "warm", 4, seed)
        with torch.no_grad():
            found = cycle(odeint(model.net, x0[0], later, method="rk4"), later)
        amplitude, period = np.divide(found, cycle(system.solve(x0[0], later), later)) - 1
        print(f"seed {seed}: amplitude {amplitude:+.1%}, period {period:+.1%}", flush=True)


if __name__ == "__main__":
    studies = {study.__name__: study for study in (figure, scarce, relaxation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    studies[arguments.study]()
