"""500 columns that follow two hidden ones. The field finds their surface and its dynamics."""

import torch

import torchvf

torch.manual_seed(0)
hidden, t, _ = torchvf.systems.van_der_pol().sample(30, 80, noise=0.0, duration=10)
y = torch.tanh(hidden @ torch.randn(2, 500).double() / 3 + torch.randn(500))
y += 0.05 * torch.randn_like(y)

field = torchvf.SmoothField().fit(y, t)
print(field.report)
print("directions of the data at one state:", field.tangent(y[0, 0]).shape[1])
for found in torchvf.fixed_points(field):
    print(found.kind, found.eigenvalues, "(the hidden system has 0.5 ± 0.866i)")
print(f"period {torchvf.limit_cycle(field).period:.2f} (the hidden system has 6.66)")
torchvf.plot.portrait(field).figure.savefig("example-high-dimension.png")
