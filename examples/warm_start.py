"""A warm start: a network of your own learns the field in about a second, with no ODE solves."""

import torch
from torch import nn

import torchvf

torch.manual_seed(0)
system = torchvf.systems.van_der_pol()
y, t, _ = system.sample(60, 100, noise=0.03)
field = torchvf.SmoothField().fit(y, t)

net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
x = system.sample(20, 20, noise=0.0, seed=1).y.float()
truth = system.field(x)
print(f"error before: {(net(x) - truth).norm() / truth.norm():.1%}")
torchvf.warm_start(net, field)
print(f"error after:  {(net(x) - truth).norm() / truth.norm():.1%}")
