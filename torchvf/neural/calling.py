"""Calling a user's network as its signature says: ``net(x)`` or ``net(t, x)``, with ``u=``."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from torchvf.data.layout import listed
from torchvf.fields.base import Field
from torchvf.model.convention import convention, takes_time
from torchvf.model.fitted import Fitted

SHAPE = "state_shape"  # the attribute in which a network on a grid keeps the shape that it takes


def placement(net: nn.Module) -> tuple[torch.device, torch.dtype | None]:
    """Where a network wants its states. Our own modules centre them before they round them."""
    tensors = chain(net.parameters(), net.buffers())
    like = next((part for part in tensors if part.is_floating_point()), torch.empty(0))
    return like.device, None if isinstance(net, Fitted) else like.dtype


def call(net: nn.Module, t: Tensor, x: Tensor, u: Tensor | None) -> Tensor:
    """Velocities like ``x`` ``(B, D)``, at one time ``()`` or at each row's own ``(B,)``."""
    if not (t.ndim and takes_time(net)):
        return _forward_tracked(net, t, x, u).to(x)

    def row(t: Tensor, x: Tensor, u: Tensor | None) -> Tensor:  # one time, as torchdiffeq gives
        return call(net, t, x[None], None if u is None else u[None])[0]

    return torch.vmap(row, (0, 0, None if u is None else 0), randomness="different")(t, x, u)


def _forward(net: nn.Module, t: Tensor, x: Tensor, u: Tensor | None) -> Any:
    place, time_at = placement(net), convention(net).time_at
    shape = getattr(net, SHAPE, ())
    arguments = [x.to(*place).unflatten(-1, shape) if shape else x.to(*place)]
    if time_at is not None:
        arguments.insert(time_at, t.to(*place))
    inputs = {} if u is None else {"u": u.to(*place)}
    result = net(*arguments, **inputs)
    is_shaped = shape and isinstance(result, Tensor) and result.shape[x.ndim - 1 :] == shape
    return result.flatten(x.ndim - 1) if is_shaped else result


def _forward_tracked(net: nn.Module, t: Tensor, x: Tensor, u: Tensor | None) -> Any:
    """`_forward`, also for a network that differentiates its states, as a Hamiltonian one does."""
    tracked = torch.is_grad_enabled()
    try:
        result = _forward(net, t, x, u)
    except RuntimeError:
        if tracked and x.requires_grad:
            raise
        with torch.inference_mode(False), torch.enable_grad():
            t, x, u = t.clone(), x.detach().clone(), u if u is None else u.clone()
            result = _forward(net, t, x.requires_grad_(), u)
    return result if tracked or not isinstance(result, Tensor) else result.detach()


def check_network(net: nn.Module, field: Field) -> None:
    """Refuse a network that does not map the field's states to velocities.

    On a grid it is offered shaped states first, and from then on gets those that it took.
    """
    grid, errors = None if isinstance(net, Fitted) else field.layout.grid, []
    for shape in [grid, *[grid[1:]] * (grid[0] == 1), ()] if grid else [()]:
        if grid or hasattr(net, SHAPE):
            setattr(net, SHAPE, shape)
        try:
            return _check_shape(net, field, shape or (field.dim,))
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _check_shape(net: nn.Module, field: Field, shape: tuple[int, ...]) -> None:
    x, u = field.sample(2 + (field.dim == 2), torch.Generator())  # never a square batch
    if not convention(net).inputs and u is not None:
        raise ValueError(
            f"the data have the inputs {listed(field.layout.input_names)}, so the network's "
            "forward needs an argument named u, as in forward(self, x, u)"
        )
    sizes = ", ".join(map(str, shape))
    wanted = f"the data have {field.dim} columns, so the network must map (B, {sizes})"
    try:
        with torch.no_grad(), evaluating(net):
            result = _forward_tracked(net, field.scales.span.mean(), x, u)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"{wanted} to that shape, but it failed: {error}") from error
    if not isinstance(result, Tensor) or result.shape != x.shape:
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"{wanted} to that shape, but {(len(x), *shape)} gave {got}")


def reads_time(net: nn.Module, field: Field) -> bool:
    """Whether the time matters to it: most networks only take one because torchdiffeq gives it."""
    if not takes_time(net):
        return False
    x, u = field.sample(2, torch.Generator())
    first, last = field.scales.span
    with torch.no_grad(), evaluating(net):
        found = [call(net, t, x, u) for t in (first, (first + last) / 2, last, last * torch.nan)]
    return not all(velocities.equal(found[0]) for velocities in found)


@contextmanager
def evaluating(net: nn.Module) -> Iterator[None]:
    """Eval mode for the block; afterwards each module has the mode that it had."""
    modes = {module: module.training for module in net.modules()}
    net.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
