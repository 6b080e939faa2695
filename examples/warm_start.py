"""A warm start: your network learns the field with no ODE solves, and your own loop goes on."""

import sys

import torch
from torch import nn
from torchdiffeq import odeint

import torchvf

torch.manual_seed(0)
system = torchvf.systems.van_der_pol()
y, t, _ = system.sample(60, 100, noise=0.03)
field = torchvf.SmoothField().fit(y, t)

net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
x = system.sample(20, 20, noise=0.0, seed=1).y.float()


def report(stage):
    print(f"error {stage}: {(net(x) - system.field(x)).norm() / system.field(x).norm():.1%}")


report("at first")
torchvf.warm_start(net, field)
report("after the warm start")

optimiser = torch.optim.Adam(net.parameters(), lr=1e-3)
windows = y.float().unfold(1, 10, 1).flatten(0, 1).permute(2, 0, 1)  # time first, as odeint has it
for _ in range(5 if "--quick" in sys.argv else 200):
    batch = windows[:, torch.randint(windows.shape[1], (64,))]
    paths = odeint(lambda _, x: net(x), batch[0], t[:10].float(), method="rk4")
    optimiser.zero_grad()
    (paths - batch).square().mean().backward()
    optimiser.step()
report("after Adam on noisy windows")
