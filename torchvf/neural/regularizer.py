"""A penalty that keeps a network near a field, as far as the field can be trusted."""

import torch
from torch import Tensor, nn

from torchvf.fields.base import Field
from torchvf.neural.calling import call, check_network, placement
from torchvf.neural.fields import check_field
from torchvf.neural.tube import draw_targets, draw_time

POOL = 8192  # points at which the field is read once, so that a call costs one pass of the network
TUBE_WEIGHT = 0.1  # off the data the field needs the right sign, not the right digits
RADIUS = 0.3  # of the tube: wide, since scarce data leave gaps, and doubt lightens it as needed
DOUBT = 0.2  # of the typical speed: a standard error that halves a point's weight


class FieldRegularizer:
    """``penalty(net)``: the network's mean squared miss of ``field`` over its typical speed.

    Each call takes ``samples`` fresh points on and around the data. A miss is weighted by
    ``1 / (1 + (std / (0.2 speed))²)``, so it counts less where the field is uncertain.

    >>> import torchvf
    >>> y, t, _ = torchvf.systems.van_der_pol().sample(20, 40)
    >>> field = torchvf.KNNField().fit(y, t)
    >>> penalty = FieldRegularizer(field)
    >>> bool(penalty(field) < 1e-12 < penalty(torchvf.MLP(field)))
    True
    """

    def __init__(self, field: Field, samples: int = 256, *, seed: int = 0) -> None:
        check_field(field)
        if samples < 1:
            raise ValueError(f"expected samples >= 1, got {samples}")
        self.field, self.samples = field, samples
        self._generator = torch.Generator().manual_seed(seed)
        self._checked = 0  # the id of the last network that passed
        with torch.inference_mode(False), torch.no_grad():
            targets = draw_targets(field, POOL, self._generator, RADIUS)
            doubt = field.std(targets.x, u=targets.u) * targets.weight / DOUBT
            self._targets = targets._replace(weight=targets.weight * (1 + doubt**2).rsqrt())

    def __call__(self, net: nn.Module) -> Tensor:
        if id(net) != self._checked:
            check_network(net, self.field)
            self._checked = id(net)
        rows = torch.randint(POOL, (self.samples,), generator=self._generator)
        batch = self._targets.rows(rows).to(*placement(net))
        velocities = call(net, draw_time(self.field, self._generator), batch.x, batch.u)
        on, off = batch.errors(velocities).square()
        penalty = on + TUBE_WEIGHT * off
        return penalty.to(next(net.parameters(), penalty).dtype)
