"""Fit a drift and a diffusion to a particle in a double well, and hand both to torchsde."""

import torch
import torchsde

import torchvf


class DoubleWell:
    noise_type, sde_type = "diagonal", "ito"

    def f(self, t, x):
        return x - x**3

    def g(self, t, x):
        return torch.full_like(x, 0.6)


class Fitted:
    """Any root of the diffusion will do for ``g``. This one allows a singular matrix."""

    noise_type, sde_type = "general", "ito"

    def __init__(self, field):
        self.field = field

    def f(self, t, x):
        return self.field(x)

    def g(self, t, x):
        variances, axes = torch.linalg.eigh(self.field.diffusion(x))
        return axes * variances.clamp(min=0).sqrt()[:, None]


def solve(sde, x0, t):
    """Paths ``(n, m, D)``; torchsde puts time first."""
    return torchsde.sdeint(sde, x0, t, method="euler", dt=0.05).transpose(0, 1)


torch.manual_seed(0)
t = torch.linspace(0, 10, 101, dtype=torch.float64)
x0 = torch.linspace(-1.2, 1.2, 200, dtype=torch.float64)[:, None]
x = solve(DoubleWell(), x0, t)
field = torchvf.SmoothField().fit(x + 0.05 * torch.randn_like(x), t)
print(f"diffusion at the barrier: {field.diffusion([0.0]).item():.2f}, true 0.36")

for name, paths in {
    "data": x,
    "torchsde": solve(Fitted(field), x0, t),
    "simulate": field.simulate(x0, t),
}.items():
    print(f"{name}: {(paths[:, -1] * x0 < 0).double().mean():.0%} end in the other well")
