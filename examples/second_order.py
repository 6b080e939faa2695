"""A second-order neural ODE from positions alone: the field finds the rate, and teaches it."""

import torch
from torch import nn

import torchvf


class SecondOrder(nn.Module):
    """``x'' = net(x, x')``."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, state):
        return torch.cat([state[..., 1:], self.net(state)], -1)


torch.manual_seed(0)
system = torchvf.systems.van_der_pol()
y, t, _ = system.sample(12, 40, noise=0.02, duration=8)
field = torchvf.SmoothField(hidden=1).fit(y[..., :1], t)
print("the state:", field.layout.names)

net = torchvf.warm_start(SecondOrder(), field)
x = system.sample(20, 20, noise=0.0, duration=8, seed=1).y.float()
print(f"off the true field by {(net(x) - system.field(x)).norm() / system.field(x).norm():.1%}")
