"""A filter for each column by itself, where the state is too wide for one over all."""

import torch
from torch import Tensor

from torchvf.estimators.stochastic.result import Tracks
from torchvf.inference.integral import Basis, at
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.kalman import Gaussian, Kalman

ROUNDS = 3  # in which the columns hand their filtered states to one another


def tracks(nodes: Nodes, chart: Chart, drift: Basis, noise: Tensor, kicks: Tensor) -> Tracks:
    """For sensors with the deviations ``noise`` and a diffusion with the diagonal ``kicks``."""

    def apart(values: Tensor) -> Tensor:
        return values.mT.flatten(0, 1)[..., None]

    def together(values: Tensor) -> Tensor:
        return values.reshape(len(nodes), -1, values.shape[1]).mT

    def velocity(x: Tensor, u: Tensor) -> Tensor:
        return at(drift, torch.cat([chart.lift(x), u], 2))

    sensor = apart((nodes.weight[..., None] * nodes.seen).sqrt() / noise)
    process, reading = apart(nodes.steps * kicks)[..., None], sensor * apart(nodes.y)
    start = Gaussian(apart(nodes.y)[:, 0], torch.ones_like(process[:, 0]))
    kalman = Kalman(start, torch.ones_like(process), process, sensor[..., None])
    x = nodes.y
    for _ in range(ROUNDS):
        middle = x[:, :-1] + nodes.steps / 2 * velocity(x[:, :-1], nodes.u[:, :-1])
        forcing = apart(nodes.steps * velocity(middle, nodes.middle_inputs))
        predicted, x = map(together, kalman.predict(reading, forcing))
    variance = together(torch.stack(kalman.predicted, 1))
    return Tracks(predicted, variance, x, together(kalman.smooth(reading, forcing)))
