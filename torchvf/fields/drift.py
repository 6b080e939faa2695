"""A model's velocity with the pull toward the data, in working coordinates."""

import torch
from torch import Tensor

from torchvf.fields.chart import Chart
from torchvf.fields.envelope import Envelope
from torchvf.fields.fitted import Fitted

FENCE_RATE = 8.0  # times the data's own rate: firm, yet not stiff for a solver


class Model(Fitted):
    """What an estimator fits: velocities ``(B, K)`` from features and scaled inputs ``(B, F + U)``.

    With ``pull``, a model may add a contraction onto the surface that the data lie on.
    """

    def forward(self, arguments: Tensor, pull: bool) -> Tensor:
        raise NotImplementedError


def drift(
    chart: Chart, envelope: Envelope, model: Model, w: Tensor, u: Tensor | None, pull: bool
) -> Tensor:
    """Beyond the fence the model is read at the fence, so it stays bounded and the pull wins."""
    features = chart.lift(w)
    shift = envelope.fence.shift(features) if pull else None
    if shift is not None:
        features = features + shift
    velocity = model.forward(features if u is None else torch.cat([features, u], 1), pull)
    if shift is None:
        return velocity
    return velocity + FENCE_RATE * chart.rate * chart.lower(w, shift)
