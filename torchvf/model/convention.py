"""How a user's module is called: ``net(x)`` or ``net(t, x)``, with ``u=``."""

from functools import cache
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import nn

from torchvf.data.layout import listed
from torchvf.model.fitted import Fitted

TIME_NAMES = ("t", "time")


class Convention(NamedTuple):
    """What a network's ``forward`` takes besides the states."""

    time_at: int | None  # the position of the time among its arguments
    inputs: bool


def convention(net: nn.Module) -> Convention:
    if not isinstance(net, nn.Module):
        raise TypeError(f"expected the network as an nn.Module, got {type(net).__name__}")
    if isinstance(net, torch.jit.ScriptModule):
        raise TypeError(
            "a TorchScript module hides its signature; pass the module that it came from"
        )
    if isinstance(net, Fitted):  # our own modules take any form; only a part may need the time
        timed = isinstance(getattr(net, "net", None), nn.Module) and takes_time(net.net)
        return Convention(0 if timed else None, True)
    kind: type = type(getattr(net, "_orig_mod", net))  # beneath torch.compile
    return _read_signature(kind)


def takes_time(net: Any) -> bool:
    return convention(net).time_at is not None


@cache
def _read_signature(kind: type[nn.Module]) -> Convention:
    _, *parameters = signature(kind.forward).parameters.values()
    placed = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.name != "u"]
    needed = [p.name for p in placed if p.default is p.empty]
    inputs = any(p.name == "u" for p in parameters)
    if len(needed) > 2:
        raise TypeError(
            f"expected a network called as net(x) or net(t, x), but {kind.__name__}.forward needs "
            f"{listed(needed)}; inputs go in an argument named u"
        )
    if len(needed) == 2:
        return Convention(int(needed[1] in TIME_NAMES), inputs)
    return Convention(0 if len(placed) > 1 and placed[0].name in TIME_NAMES else None, inputs)
