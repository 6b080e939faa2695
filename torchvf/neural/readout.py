"""Solving a network's last linear layer in closed form, where its output is affine in it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchvf.neural.tube import Lessons

MAX_FEATURES = 2048  # a wider layer's normal equations cost more than the descent before them
MAX_OUTPUTS = 4096  # each is probed once

Predict = Callable[[Lessons], Tensor]  # the network's velocities (N, D) at the lessons


@torch.no_grad()
def solve_readout(net: nn.Module, predict: Predict, lessons: Lessons, ridge: float) -> None:
    """Move the last layer's free parameters to the least squares, if that lowers the loss.

    ``ridge``, a share of the features' mean square, keeps out large weights that cancel.
    """
    layer, features, velocities = _last_linear(net, predict, lessons)
    if layer is None or features.shape != (len(lessons.x), layer.in_features):
        return
    parts = [(layer.weight, features), (layer.bias, torch.ones_like(features[:, :1]))]
    free = [(p, basis) for p, basis in parts if isinstance(p, nn.Parameter) and p.requires_grad]
    if not free or layer.in_features > MAX_FEATURES or layer.out_features > MAX_OUTPUTS:
        return
    columns = _float64(lessons.weight.amax(0))
    rows = _float64(lessons.weight[:, :1]) / columns[0]
    design = _float64(torch.cat([basis for _, basis in free], 1)) * rows
    gram = design.T @ design
    gram.diagonal().add_(ridge * gram.diagonal().mean() + 1e-300)
    misses = _float64((lessons.v - velocities) * lessons.weight)
    change = torch.linalg.solve_ex(gram, design.T @ misses).result
    response = _float64(_response(layer, predict, lessons)) * columns
    mixing = response @ response.T
    mixing.diagonal().add_(1e-10 * mixing.diagonal().mean() + 1e-300)
    change = torch.linalg.solve_ex(mixing, response @ change.T).result

    before = [p.clone() for p, _ in free]
    for (p, _), part in zip(free, change.split([b.shape[1] for _, b in free], 1), strict=True):
        p += part.reshape(p.shape).to(p)
    if not lessons.loss(predict(lessons)) < lessons.loss(velocities):  # so it was not affine
        for (p, _), old in zip(free, before, strict=True):
            p.copy_(old)


@torch.no_grad()
def output_scales(net: nn.Module, predict: Predict, probe: Lessons) -> Tensor | None:
    """``(D,)``: how far the last linear layer moves each column, if it is seen to move them all."""
    layer, features, _ = _last_linear(net, predict, probe)
    if layer is None or len(features) != len(probe.x) or layer.out_features > MAX_OUTPUTS:
        return None
    scales = _response(layer, predict, probe).norm(dim=0)
    return scales if (scales > 0).all() and scales.isfinite().all() else None


def _float64(values: Tensor) -> Tensor:
    return values.cpu().double()  # not every accelerator has float64


def _last_linear(
    net: nn.Module, predict: Predict, lessons: Lessons
) -> tuple[nn.Linear | None, Tensor, Tensor]:
    """The linear layer that runs last, all that it was given, and the network's velocities."""
    seen: dict[nn.Linear, list[Tensor]] = {}

    def record(layer: nn.Linear, arguments: tuple[Tensor, ...]) -> None:
        seen[layer] = [*seen.pop(layer, []), arguments[0].reshape(-1, layer.in_features)]

    layers = [module for module in net.modules() if isinstance(module, nn.Linear)]
    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    try:
        velocities = predict(lessons)
    finally:
        for hook in hooks:
            hook.remove()
    last = next(reversed(seen), None)
    return last, velocities[:0] if last is None else torch.cat(seen[last]), velocities


def _response(layer: nn.Linear, predict: Predict, lessons: Lessons) -> Tensor:
    """``(K, D)``: the change in velocity when each of the layer's outputs goes from 0 to 1."""
    size = layer.out_features
    outputs = iter(torch.eye(size + 1, size).to(layer.weight))

    def replace(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return torch.stack([next(outputs) for _ in range(len(output))]).view_as(output)

    with layer.register_forward_hook(replace):
        velocities = predict(lessons.rows(torch.zeros(size + 1, dtype=torch.long)))
    return velocities[:-1] - velocities[-1]
