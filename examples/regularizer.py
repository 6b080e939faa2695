"""A regulariser in a plain loop: short rollouts fit the data, and the field steadies the net."""

import sys

import torch
from torch import nn
from torchdiffeq import odeint

import torchvf

STEPS, WINDOW = 10 if "--quick" in sys.argv else 400, 6

torch.manual_seed(0)
system = torchvf.systems.pendulum()
y, t, _ = system.sample(20, 60, noise=0.05)
penalty = torchvf.FieldRegularizer(torchvf.SmoothField().fit(y, t))

net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 2)).double()
optimiser = torch.optim.Adam(net.parameters(), lr=0.01)
windows = y.unfold(1, WINDOW, 1).flatten(0, 1).permute(2, 0, 1)  # time first, as odeint has it
for _ in range(STEPS):
    batch = windows[:, torch.randint(windows.shape[1], (64,))]
    paths = odeint(lambda _, x: net(x), batch[0], t[:WINDOW], method="rk4")
    loss = (paths - batch).square().mean() + penalty(net)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

x = system.sample(20, 20, noise=0.0, seed=1).y
print(f"error of the network: {(net(x) - system.field(x)).norm() / system.field(x).norm():.1%}")
