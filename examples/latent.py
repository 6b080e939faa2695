"""A latent ODE on noisy spirals, started cold or from a field with hidden variables.

The task follows torchdiffeq's latent ODE demo: stretches of two spirals that turn in opposite
senses, an encoder that reads each backward, and a variational loss. The warm start teaches the
dynamics the field, the encoder the states that `denoise` infers, and the decoder their first
columns. Its time, the fit included, counts against its budget.
"""

import sys
import time

import torch
from torch import nn
from torchdiffeq import odeint

import torchvf

NOISE, STEP, LENGTH = 0.3, 6 * torch.pi / 499, 100
QUICK = "--quick" in sys.argv


def spirals(count, length, generator):
    """Noisy and true stretches ``(count, length, 2)``."""
    first = torch.randint(LENGTH, 500 - 2 * LENGTH, (count, 1), generator=generator)
    angle = STEP * (first + torch.arange(length))
    back = 6 * torch.pi + 1 - angle
    right = torch.polar(0.3 * angle, angle) + 5
    left = torch.polar(15 / back, back) - 5
    truth = torch.view_as_real(left.where(torch.rand(count, 1, generator=generator) < 0.5, right))
    return truth + NOISE * torch.randn(truth.shape, generator=generator), truth


class LatentODE(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.dynamics = nn.Sequential(
            nn.Linear(width, 20), nn.ELU(), nn.Linear(20, 20), nn.ELU(), nn.Linear(20, width)
        )
        self.reader, self.head = nn.RNN(2, 25, batch_first=True), nn.Linear(25, 2 * width)
        self.decoder = nn.Sequential(nn.Linear(width, 20), nn.ReLU(), nn.Linear(20, 2))

    def encode(self, y):
        """The mean and log variance of the first state."""
        return self.head(self.reader(y.flip(1))[1][0]).chunk(2, 1)

    def decode(self, start, length):
        t, steps = STEP * torch.arange(length), {"step_size": 5 * STEP, "interp": "cubic"}
        path = odeint(lambda _, z: self.dynamics(z), start, t, method="rk4", options=steps)
        return self.decoder(path.transpose(0, 1))

    def loss(self, y):
        mean, spread = self.encode(y)
        path = self.decode(mean + torch.randn_like(mean) * (spread / 2).exp(), y.shape[1])
        prior = mean.square() + spread.exp() - spread
        return ((path - y).square().sum() / NOISE**2 + prior.sum()) / (2 * len(y))


def descend(parameters, loss, rate, until):
    """Adam on batches until a time, with a rate that falls to zero."""
    optimizer, start = torch.optim.Adam(parameters), time.process_time()
    while (now := time.process_time()) < until:
        optimizer.param_groups[0]["lr"] = rate * (until - now) / (until - start)
        optimizer.zero_grad()
        loss().backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()


def batch(*tensors):
    rows = torch.randint(len(tensors[0]), (100,))
    return [tensor[rows] for tensor in tensors]


def warm_model(y, until):
    field = torchvf.SmoothField(hidden=1 if QUICK else True).fit(y, STEP)
    model, states = LatentODE(field.dim), field.denoise(y, STEP, full=True)
    torchvf.warm_start(model.dynamics, field, steps=20 if QUICK else 600)
    model.decoder = nn.Linear(field.dim, 2)
    nn.init.eye_(model.decoder.weight), nn.init.zeros_(model.decoder.bias)

    def loss():
        given, start = batch(y, states[:, 0])
        mean, spread = model.encode(given)
        return (mean - start).square().mean() + (spread + 7).square().mean() / 100

    encoder = [*model.reader.parameters(), *model.head.parameters()]
    descend(encoder, loss, 2e-2, (time.process_time() + until) / 2)
    return model


def error(warm, seconds, count=1000, seed=0, rate=None):
    """The RMS distance from the truth over new stretches, and as far again beyond them."""
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    y, (seen, truth) = spirals(count, LENGTH, generator)[0], spirals(200, 2 * LENGTH, generator)
    until = time.process_time() + seconds
    model = warm_model(y, until) if warm else LatentODE()
    descend(
        model.parameters(), lambda: model.loss(*batch(y)), rate or (1e-3 if warm else 1e-2), until
    )
    with torch.no_grad():
        path = model.decode(model.encode(seen[:, :LENGTH])[0], 2 * LENGTH)
    return [float(part.square().mean().sqrt()) for part in (path - truth).chunk(2, 1)]


if __name__ == "__main__":
    seconds, count = (0.1, 1) if QUICK else (40.0, 1000)
    for name in ("cold", "warm"):
        inside, beyond = error(name == "warm", seconds, count)
        print(f"{name}: off by {inside:.3f} on the stretch, and by {beyond:.3f} beyond it")
