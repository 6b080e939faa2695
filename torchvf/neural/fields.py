"""Networks as fields: on their own, or added to a fitted field."""

from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

import torchvf.estimators.knn.field  # a saved state names the class of its base field
import torchvf.estimators.parametric.field
import torchvf.estimators.smooth.field  # noqa: F401
from torchvf.fields.base import Field
from torchvf.fields.queries import flattened
from torchvf.model.chart import Chart
from torchvf.model.envelope import Envelope
from torchvf.model.fitted import Fitted
from torchvf.neural.calling import call, check_network, reads_time
from torchvf.neural.mlp import MLP, build_empty


class NetworkField(Field, tag="network-field"):
    """A network with the envelope and standard errors of the fitted field ``base``.

    The pull is the envelope's fence; ``pull=False`` gives the bare network. A network that takes
    the time is read in the middle of the data's span, unless it is called as ``field(t, x)``.
    """

    base: Field
    net: nn.Module

    @property
    def chart(self) -> Chart:  # type: ignore[override]
        return self.base.chart

    @property
    def envelope(self) -> Envelope:  # type: ignore[override]
        return self.base.envelope

    @property
    def is_attached(self) -> bool:
        return self._fit is not None

    @cached_property
    def _is_timed(self) -> bool:
        return reads_time(self.net, self.base)

    def attach(self, base: Field) -> None:
        """Take ``base`` as the field beneath the network, which must suit its data."""
        check_field(base)
        build_empty(self.net, base)
        check_network(self.net, base)
        self.base, self._fit = base, (base.layout, base.report)
        self.judge()

    def judge(self, **found: Any) -> None:
        """Report these held-out figures; without any, the network is unjudged."""
        found = found or {"rollout_error": None}
        report = replace(self.base.report, estimator=type(self).__name__, settings={}, **found)
        self._fit = self.layout, report

    def forward(self, t: Any = None, x: Any = None, *, u: Any = None, pull: bool = True) -> Tensor:
        if x is None or t is None:
            return super().forward(t, x, u=u, pull=pull)
        x, in_kind = flattened(x, self.layout.grid)
        return in_kind(self._map(lambda x, u: self._at(torch.as_tensor(t), x, u, pull), x, u))

    def save(self, path: Any) -> None:
        if not isinstance(self.net, Fitted):
            raise TypeError(
                f"a file of tensors cannot rebuild a {type(self.net).__name__}; only a field made "
                "of torchvf.MLP has save(). Keep the state_dict or the checkpoint instead"
            )
        super().save(path)

    def drive(self, t: Tensor, x: Tensor, u: Tensor | None) -> Tensor:
        """What training integrates: velocities ``(B, D)`` at times ``()`` or ``(B,)``."""
        return self._call(self.net, t, self._wrapped(x), u)

    def _call(self, net: nn.Module, t: Tensor, x: Tensor, u: Tensor | None) -> Tensor:
        return call(net, t if not t.ndim or self._is_timed else t[0], x, u)

    def _std(self, x: Tensor, u: Tensor | None) -> Tensor:
        return self.base.std(x, u=u)

    def _kicks(self, x: Tensor, u: Tensor | None) -> Tensor | None:
        return self.base._kicks(x, u)

    def _velocity(self, x: Tensor, u: Tensor | None, pull: bool) -> Tensor:
        return self._at(self.chart.span.mean(), x, u, pull)

    def _at(self, t: Tensor, x: Tensor, u: Tensor | None, pull: bool) -> Tensor:
        chart = self.chart
        w = chart.encode(x)
        outside = self.envelope.fence.outside(chart.lift(w)) if pull else None
        if outside is None:
            return self.drive(t, x, u)
        read = chart.unwarped(chart.warped(x) + chart.decode_change(chart.lower(w, outside.shift)))
        velocity = self.drive(t, read, u)
        pulled = outside.pull(chart, w, chart.encode_change(velocity, x))
        return velocity + chart.decode_change(pulled, x)

    def _wrapped(self, x: Tensor) -> Tensor:
        """Angles within half a turn of their centre, as a user's network need not repeat."""
        chart = self.chart
        if not chart.angles.numel():
            return x
        periods = 2 * torch.pi * chart.scale[columns := chart.angle_columns]
        turns = ((x - chart.centre)[:, columns] / periods).round()
        return x.index_add(1, columns, (-turns * periods).to(x))


class ResidualField(NetworkField, tag="residual-field"):
    """``field`` plus what ``net`` has learnt since this was made, so it equals the field at first.

    The network's first output is taken off by a frozen copy, which leaves its weights as they were
    given. ``net`` defaults to an `MLP`. The field stays fixed unless it is ``learnable``.

    >>> y, t, _ = torchvf.systems.van_der_pol().sample(20, 40)
    >>> field = torchvf.KNNField().fit(y, t)
    >>> ResidualField(field)(y[0]).equal(field(y[0]))
    True
    """

    initial: nn.Module

    def __init__(self, field: Field | None = None, net: nn.Module | None = None) -> None:
        super().__init__()
        self.net = MLP() if net is None else net
        self.initial = deepcopy(self.net).requires_grad_(False)
        if field is not None:
            self.attach(field)

    def attach(self, base: Field) -> None:
        super().attach(base)
        self.initial = deepcopy(self.net).requires_grad_(False)

    def drive(self, t: Tensor, x: Tensor, u: Tensor | None) -> Tensor:
        like = self.chart.centre
        return self._at(t, x.to(like), None if u is None else u.to(like), True).to(x)

    def _at(self, t: Tensor, x: Tensor, u: Tensor | None, pull: bool) -> Tensor:
        wrapped = self._wrapped(x)
        learnt = self._call(self.net, t, wrapped, u) - self._call(self.initial, t, wrapped, u)
        return self.base(x, u=u, pull=pull) + learnt

    def _restore(self, description: dict[str, Any]) -> None:
        super()._restore(description)
        self.initial.register_load_state_dict_post_hook(_freeze)


def _freeze(module: nn.Module, _: object) -> None:
    module.requires_grad_(False)


def check_field(field: Any) -> None:
    if not isinstance(field, Field):
        raise TypeError(f"expected a fitted field, such as SmoothField, got {type(field).__name__}")
    field.layout  # noqa: B018  # refuses an unfitted one
