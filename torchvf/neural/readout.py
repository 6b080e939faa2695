"""Solving a network's last linear layer in closed form, where its output is affine in it."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from torchvf.neural.scaling import layer_inputs
from torchvf.neural.tube import Targets
from torchvf.numerics.regression import Moments, Ridge

MAX_SIDE = 2048  # of the layer: beyond it the solve costs more than the descent before it
TRUST = 0.5  # of the weights' norm: a larger change buys its digits with weights that cancel

Predict = Callable[[Targets], Tensor]  # the network's velocities (N, D) at the targets


@torch.no_grad()
def solve_readout(net: nn.Module, predict: Predict, targets: Targets, weights: Tensor) -> None:
    """Move the last layer's free parameters, if that lowers ``weights @ targets.errors``."""
    layer, features, velocities = _last_linear(net, predict, targets)
    if layer is None:
        return
    parts = [(layer.weight, features), (layer.bias, torch.ones_like(features[:, :1]))]
    free = [(p, basis) for p, basis in parts if isinstance(p, nn.Parameter) and p.requires_grad]
    response = _float64(_response(layer, predict, targets) * targets.weight[0])
    if not (free and response.any() and response.isfinite().all()):
        return
    errors, sets = targets.errors(velocities), targets.off.long()
    rows = _float64(weights / errors / sets.bincount(minlength=2))[sets.cpu(), None].sqrt()
    design = _float64(torch.cat([basis for _, basis in free], 1)) * rows
    misses = _float64((targets.v - velocities) * targets.weight) * rows
    misses = misses @ torch.linalg.pinv(response)  # as changes of the layer's outputs
    change = _modest_regression(design, misses, TRUST * float(layer.weight.norm()))

    before = [p.clone() for p, _ in free]
    for (p, _), part in zip(free, change.split([b.shape[1] for _, b in free], 1), strict=True):
        p.add_(part.reshape(p.shape).to(p))
    if not weights @ (targets.errors(predict(targets)) - errors) < 0:  # so it was not affine
        for (p, _), old in zip(free, before, strict=True):
            p.copy_(old)


@torch.no_grad()
def output_scales(net: nn.Module, predict: Predict, probe: Targets) -> Tensor | None:
    """``(D,)``: how far the last linear layer moves each column, if it is seen to move them all."""
    layer, _, _ = _last_linear(net, predict, probe)
    if layer is None:
        return None
    scales = _response(layer, predict, probe).norm(dim=0)
    return scales if (scales > 0).all() and scales.isfinite().all() else None


def _modest_regression(design: Tensor, misses: Tensor, limit: float) -> Tensor:
    """Coefficients ``(K, H)`` under the lightest ridge that keeps their norm near ``limit``.

    Coefficients that are no larger than their own effect cancel nothing, and are allowed on top.
    """
    ridge = Ridge.solve(Moments.of(design, misses, len(design)))
    limit += 3 * float(misses.norm() / design.square().mean(1).sum().sqrt())
    for prior in ridge.prior.max() * torch.logspace(0, -12, 37):
        change = ridge._replace(prior=ridge.prior.minimum(prior)).shrinkage * ridge.cross
        if change.norm() <= limit:
            break
    return (ridge.axes @ change).T


def _float64(values: Tensor) -> Tensor:
    return values.cpu().double()  # not every accelerator has float64


def _last_linear(
    net: nn.Module, predict: Predict, targets: Targets
) -> tuple[nn.Linear | None, Tensor, Tensor]:
    """The last layer if it is linear and reads each row once, its inputs, and the velocities."""
    seen, velocities = layer_inputs(net, lambda: predict(targets))
    layer, features = seen.popitem() if seen else (None, velocities[:0])
    fits = isinstance(layer, nn.Linear) and max(layer.weight.shape) <= MAX_SIDE
    return layer if fits and len(features) == len(velocities) else None, features, velocities


def _response(layer: nn.Linear, predict: Predict, targets: Targets) -> Tensor:
    """``(K, D)``: the change in velocity when each of the layer's outputs goes from 0 to 1."""
    size = layer.out_features
    outputs = cycle(torch.eye(size + 1, size).to(layer.weight))

    def replace(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        chosen = torch.stack([next(outputs) for _ in range(len(output))]).view_as(output)
        return chosen + 0 * output  # a network may differentiate it

    with layer.register_forward_hook(replace, prepend=True):
        velocities = predict(targets.rows(torch.zeros(size + 1, dtype=torch.long)))
    return velocities[:-1] - velocities[-1]
