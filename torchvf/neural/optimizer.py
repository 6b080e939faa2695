"""`RotatedAdam` on a network's parameters, for the warm start and for training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchvf.numerics.descent import FLOOR, RotatedAdam


def groups_of(net: nn.Module) -> list[list[Tensor]]:
    """The free parameters, with a linear layer's weight and bias together."""
    free: dict[Tensor, list[Tensor]] = {p: [p] for p in net.parameters() if p.requires_grad}
    for layer in net.modules():
        if isinstance(layer, nn.Linear) and layer.weight in free and layer.bias in free:
            free[layer.weight] += free.pop(layer.bias)
    if not free:
        raise ValueError(
            "the network has no parameter that requires a gradient, so it cannot learn"
        )
    return list(free.values())


def descend(
    group: list[Tensor], gradients: list[Tensor], state: dict, rate: float, floor: float = FLOOR
) -> None:
    """One step of a group, taken side by side as one matrix. ``state`` starts empty."""
    rows = len(group[0]) if group[0].ndim > 1 else 1
    gradient = torch.cat([part.reshape(rows, -1) for part in gradients], 1)
    gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    direction = RotatedAdam(state).direction(gradient, floor)
    parts = direction.split([p.numel() // rows for p in group], 1)
    for parameter, part in zip(group, parts, strict=True):
        parameter.detach().add_(part.reshape(parameter.shape), alpha=-rate)


class Optimizer(torch.optim.Optimizer):
    """`descend` behind torch's interface. The warm start does without: this loads torch._dynamo."""

    def __init__(self, net: nn.Module, rate: float) -> None:
        super().__init__([{"params": group} for group in groups_of(net)], {"lr": rate})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            members = group["params"]
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in members]
            if all(gradient.isfinite().all() for gradient in gradients):
                descend(members, gradients, self.state[members[0]], group["lr"])
        return loss
