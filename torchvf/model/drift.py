"""A model's velocity with the pull toward the data, in working coordinates."""

from typing import Any

import torch
from torch import Tensor

from torchvf.model.chart import Chart
from torchvf.model.envelope import Envelope
from torchvf.model.fitted import Fitted


class Model(Fitted):
    """What an estimator fits: velocities ``(B, K)`` from features and scaled inputs ``(B, F + U)``.

    With ``pull``, a model may add a contraction onto the surface that the data lie on.
    """

    def forward(self, arguments: Tensor, pull: bool) -> Tensor:
        raise NotImplementedError

    def _restore(self, description: dict[str, Any]) -> None:
        for name in self._modules.keys() - description["parts"].keys():  # of an earlier fit
            delattr(self, name)
        super()._restore(description)


def drift(
    chart: Chart, envelope: Envelope, model: Model, w: Tensor, u: Tensor | None, pull: bool
) -> Tensor:
    """The velocity at ``w`` under scaled inputs ``u``; with ``pull``, kept near the data."""
    features = chart.lift(w)
    outside = envelope.fence.outside(features) if pull else None
    if outside is not None:
        features = features + outside.shift
    velocity = model.forward(features if u is None else torch.cat([features, u], 1), pull)
    return velocity if outside is None else velocity + outside.pull(chart, w, velocity)
