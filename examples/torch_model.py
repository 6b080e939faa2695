"""A field inside a larger torch model: an encoder learns to find the state that the field moves."""

import torch
from torch import nn

import torchvf


class Forecaster(nn.Module):
    """From the readings of eight sensors to the trajectory that follows."""

    def __init__(self, field: torchvf.Field) -> None:
        super().__init__()
        self.encoder = nn.Linear(8, field.dim)
        self.field = field  # frozen, unless it was made with learnable=True

    def forward(self, readings: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        return self.field.rollout(self.encoder(readings), t, tolerance=1e-3)


torch.manual_seed(0)
y, t, x0 = torchvf.systems.pendulum().sample(64, 40, noise=0.03, duration=2)
readings = x0.float() @ torch.randn(2, 8)

model = Forecaster(torchvf.SmoothField().fit(y, t))
optimiser = torch.optim.Adam(model.parameters(), lr=0.05, betas=(0.7, 0.999))
for step in range(31):
    loss = (model(readings, t) - y).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 10 == 0:
        print(f"step {step:2}: loss {loss.item():.4f}")
