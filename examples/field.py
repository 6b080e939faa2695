"""A field alone: fit it, query it, roll it out, and see where the system rests."""

import torch

import torchvf

system = torchvf.systems.van_der_pol()
y, t, _ = system.sample(60, 100, noise=0.03, duration=8)  # y is (60, 100, 2), and t is (100,)
field = torchvf.SmoothField().fit(y, t)
print(field.report)

x = torch.tensor([1.0, 0.5])
print("velocity", field(x), "±", field.std(x), "against the true", system.field(x))
print("ten time units later", field.rollout(x, [0.0, 10.0])[-1])
for found in torchvf.fixed_points(field):
    print(found.kind, "at", found.point, "with eigenvalues", found.eigenvalues)
print(f"period {torchvf.limit_cycle(field).period:.3f}")
