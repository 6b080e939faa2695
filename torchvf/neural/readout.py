"""Solving a network's last linear layer in closed form, where its output is affine in it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from torchvf.neural.tube import Lessons

MAX_FEATURES = 2048  # a wider layer's normal equations cost more than the descent before them
MAX_OUTPUTS = 4096  # each is probed once
LOG_RIDGES = (-4, -10, 13)  # shares of the features' mean square, heaviest first
SLACK = 1.15  # times the least error: what a heavier ridge may cost ...
ACCURATE = 2e-4  # ... plus this share of the speed, which is below any field's own error

Predict = Callable[[Lessons], Tensor]  # the network's velocities (N, D) at the lessons


@torch.no_grad()
def solve_readout(net: nn.Module, predict: Predict, lessons: Lessons) -> None:
    """Move the last layer's free parameters to the least squares, if that lowers the loss."""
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
    misses = _float64((lessons.v - velocities) * lessons.weight)
    response = _float64(_response(layer, predict, lessons)) * columns
    mixing = response @ response.T
    mixing.diagonal().add_(1e-10 * mixing.diagonal().mean() + 1e-300)
    change = torch.linalg.solve_ex(mixing, response @ _tame_regression(design, misses)).result

    before = [p.clone() for p, _ in free]
    for (p, _), part in zip(free, change.split([b.shape[1] for _, b in free], 1), strict=True):
        p.add_(part.reshape(p.shape).to(p))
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


def _tame_regression(design: Tensor, misses: Tensor) -> Tensor:
    """Coefficients ``(D, H)`` under the heaviest ridge that costs little accuracy.

    A lighter one would buy its last digits with large weights that cancel, which fine-tune badly.
    """
    strengths, axes = torch.linalg.eigh((design.T @ design).nan_to_num())
    cross = misses.T @ design @ axes
    ridges = torch.logspace(*LOG_RIDGES, dtype=torch.float64)[:, None] * strengths.mean() + 1e-100
    gains = (strengths + 2 * ridges) / (strengths + ridges) ** 2 @ cross.square().sum(0)
    errors = (misses.square().sum() - gains).clamp(min=0) / misses.numel()
    enough = errors <= SLACK**2 * errors.min() + ACCURATE**2
    return cross / (strengths + ridges[enough.int().argmax()]) @ axes.T


def _float64(values: Tensor) -> Tensor:
    return values.cpu().double()  # not every accelerator has float64


def linear_inputs(
    net: nn.Module, run: Callable[[], Tensor]
) -> tuple[dict[nn.Linear, Tensor], Tensor]:
    """All rows that each linear layer is given, in the order of last use, and ``run()``."""
    seen: dict[nn.Linear, list[Tensor]] = {}

    def record(layer: nn.Linear, arguments: tuple[Tensor, ...]) -> None:
        seen[layer] = [*seen.pop(layer, []), arguments[0].reshape(-1, layer.in_features)]

    with ExitStack() as hooks:
        for layer in net.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(record))
        result = run()
    return {layer: torch.cat(rows) for layer, rows in seen.items()}, result


def _last_linear(
    net: nn.Module, predict: Predict, lessons: Lessons
) -> tuple[nn.Linear | None, Tensor, Tensor]:
    """The linear layer that runs last, what it was given, and the network's velocities."""
    seen, velocities = linear_inputs(net, lambda: predict(lessons))
    layer, features = seen.popitem() if seen else (None, velocities[:0])
    return layer, features, velocities


def _response(layer: nn.Linear, predict: Predict, lessons: Lessons) -> Tensor:
    """``(K, D)``: the change in velocity when each of the layer's outputs goes from 0 to 1."""
    size = layer.out_features
    outputs = iter(torch.eye(size + 1, size).to(layer.weight))

    def replace(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return torch.stack([next(outputs) for _ in range(len(output))]).view_as(output)

    with layer.register_forward_hook(replace):
        velocities = predict(lessons.rows(torch.zeros(size + 1, dtype=torch.long)))
    return velocities[:-1] - velocities[-1]
