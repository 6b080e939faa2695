"""Teaching a network in units of order one, whatever the units of its data.

The layers that read the data get standardised inputs, and the last layer a gain. Both are hooks
while the network learns, and are then folded into those layers' weights.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import log
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

USUAL = 3.0  # default weights suit sizes within this factor of one, so those are left alone
PROBES = 8  # random directions in which the output's sensitivity is measured

Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
Run = Callable[[], Tensor]  # a network's velocities on the data, over their typical size


class Units(NamedTuple):
    """Turns a layer ``g(x)`` into ``gain * g((x - centre) / spread)``, channel by channel."""

    layer: Layer
    centre: Tensor
    spread: Tensor
    gain: Tensor

    def hook(self, stack: ExitStack) -> None:
        layer = self.layer
        centre, spread, gain = (by_channel(layer, part) for part in self[1:])

        def standardise(_: nn.Module, given: tuple[Tensor, ...]) -> Tensor:
            return (given[0] - centre) / spread

        if centre.any() or (spread != 1).any():
            stack.enter_context(layer.register_forward_pre_hook(standardise))
        if (gain != 1).any():
            stack.enter_context(layer.register_forward_hook(lambda *seen: seen[-1] * gain))

    @torch.no_grad()
    def fold(self) -> None:
        """Change the weights so that the layer does by itself what it did with the hooks."""
        layer = self.layer
        centre, spread, gain = (by_channel(layer, part) for part in self[1:])
        layer.weight.mul_(gain[:, None] / spread)
        if layer.bias is not None:
            layer.bias.mul_(self.gain).sub_((layer.weight * centre).flatten(1).sum(1))

    def inverse(self) -> "Units":
        return Units(self.layer, -self.centre / self.spread, 1 / self.spread, 1 / self.gain)


@contextmanager
def in_own_units(
    net: nn.Module, run: Run, readers: dict[Layer, Tensor], fresh: bool
) -> Iterator[None]:
    """Standardise what the ``readers`` are given, and scale the last layer, within the block.

    The weights of a ``fresh`` network are taken to be meant for order one. Any other network
    computes at the start of the block what it did before.
    """
    applied: list[Units] = []
    with ExitStack() as hooks:

        def apply(units: Units) -> None:
            if not fresh:
                units.inverse().fold()
            units.hook(hooks)
            applied.append(units)

        for layer, rows in readers.items():
            apply(_standardising(layer, rows))
        seen, velocities = layer_inputs(net, run)
        for layer in set(list(seen)[-1:]) & set(free_layers(net)):
            apply(_amplifying(layer, seen[layer].detach(), velocities))
        yield
    for units in reversed(applied):
        units.fold()


def data_readers(net: nn.Module, run: Run) -> dict[Layer, Tensor]:
    """The free layers whose inputs depend on no free parameter, with those inputs."""
    seen, free = layer_inputs(net, run)[0], [p for p in net.parameters() if p.requires_grad]

    def is_data(rows: Tensor) -> bool:
        options: dict[str, Any] = {"retain_graph": True, "allow_unused": True}
        found = torch.autograd.grad(rows.sum(), free, **options) if rows.requires_grad else ()
        return all(gradient is None for gradient in found)

    used = [layer for layer in free_layers(net) if layer in seen]
    return {layer: seen[layer].detach() for layer in used if is_data(seen[layer])}


def is_scaled(rows: Tensor) -> bool:
    """Whether these inputs are, taken together, of the size that default weights suit."""
    spread, centre = torch.std_mean(rows, 0)
    return bool(_excess(spread.square().mean().sqrt()) == 1 and centre.abs().max() < USUAL)


def free_layers(net: nn.Module) -> list[Layer]:
    """Those whose weights may change, and are neither shared nor computed from others."""
    owners: Counter[Tensor] = Counter(p for part in net.modules() for p in part.parameters(False))

    def is_free(layer: Layer) -> bool:
        parts = [part for part in (layer.weight, layer.bias) if part is not None]
        alone = all(owners[part] == 1 and part.requires_grad for part in parts)
        return alone and getattr(layer, "groups", 1) == 1

    return [layer for layer in net.modules() if isinstance(layer, Layer) and is_free(layer)]


def layer_inputs(net: nn.Module, run: Run) -> tuple[dict[Any, Tensor], Tensor]:
    """All rows ``(N, channels)`` that each layer is given, in order of last use, and ``run()``."""
    seen: dict[Layer, list[Tensor]] = {}

    def record(layer: Layer, arguments: tuple[Tensor, ...]) -> None:
        rows = arguments[0].movedim(1 - layer.weight.ndim, -1)
        seen[layer] = [*seen.pop(layer, []), rows.reshape(-1, rows.shape[-1])]

    with ExitStack() as hooks:
        for layer in net.modules():
            if isinstance(layer, Layer):
                hooks.enter_context(layer.register_forward_pre_hook(record))
        result = run()
    return {layer: torch.cat(rows) for layer, rows in seen.items()}, result


def by_channel(layer: Layer, values: Tensor) -> Tensor:
    """One value for each channel, shaped to broadcast over a convolution's sites."""
    return values.view(-1, *[1] * (layer.weight.ndim - 2))


def _standardising(layer: Layer, rows: Tensor) -> Units:
    spread, centre = torch.std_mean(rows, 0)
    pads_with_zeros = not isinstance(layer, nn.Linear) and layer.padding_mode == "zeros"
    if layer.bias is None or pads_with_zeros:  # so a shift could not be folded in
        spread, centre = spread.hypot(centre), 0 * centre
    spread = torch.where(spread > 1e-6 * centre.abs(), spread, centre.abs())  # if constant
    centre = torch.where(centre.abs() > spread, centre, 0)
    return Units(layer, centre, _excess(spread), rows.new_ones(len(layer.weight)))


def _amplifying(layer: Layer, rows: Tensor, velocities: Tensor) -> Units:
    """The gain at which outputs of order one move the velocities by their own size."""
    generator, weight = torch.Generator().manual_seed(0), layer.weight
    probes = torch.randn(PROBES, *velocities.shape, generator=generator).to(velocities)
    options: dict[str, Any] = {"retain_graph": True, "materialize_grads": True}
    slopes = [torch.autograd.grad(velocities, weight, probe, **options)[0] for probe in probes]
    moved = torch.stack(slopes, 1).flatten(1).square().mean(1).sqrt()
    unit = (rows.square().mean() * velocities.numel() / len(weight)).sqrt()
    return Units(layer, 0 * rows[0], torch.ones_like(rows[0]), 1 / _excess(moved / unit))


def _excess(sizes: Tensor) -> Tensor:
    """The sizes that lie beyond the usual, and one for the others."""
    return torch.where(sizes.log().abs().nan_to_num(posinf=0) > log(USUAL), sizes, 1)
