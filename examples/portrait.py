"""The picture in the README: noisy samples of a double well, and the field recovered from them."""

from matplotlib import pyplot

import torchvf

double_well = torchvf.systems.System(
    equations=lambda x, v: [v, x - x**3 - 0.25 * v],
    starts=lambda rng, n: rng.uniform([-1.7, -1.1], [1.7, 1.1], (n, 2)),
    duration=8.0,
    names=("position", "velocity"),
)
y, t, _ = double_well.sample(50, 60, noise=0.08)
data = torchvf.Trajectories(y, t, names=double_well.names)
field = torchvf.SmoothField().fit(data)

figure, (left, right) = pyplot.subplots(
    1, 2, figsize=(11, 4.6), sharex=True, sharey=True, layout="constrained"
)
left.plot(*y.permute(2, 1, 0), color="#e08a2e", linewidth=0.6, alpha=0.7)
left.set(title="Noisy trajectories", xlabel="position", ylabel="velocity")
torchvf.plot.portrait(field, data, ax=right).set(title="The recovered field", ylabel="")
figure.savefig("portrait.png", dpi=85)
