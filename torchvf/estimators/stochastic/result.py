"""What a fit of drift and diffusion hands on."""

from typing import Any, NamedTuple

from torch import Tensor

from torchvf.inference.preparation import Prepared
from torchvf.model.diffusion import Diffusion
from torchvf.model.smooth import SmoothModel


class Tracks(NamedTuple):
    """The states of some windows, each ``(W, L, K)``."""

    predicted: Tensor  # from the earlier samples
    variance: Tensor  # of those
    filtered: Tensor  # from a node's own sample too
    smoothed: Tensor  # from all


class Kicked(NamedTuple):
    """All in working coordinates."""

    prepared: Prepared  # with the sensors' noise and the drift's rate; states are smoothed
    model: SmoothModel
    trial: SmoothModel  # fitted without the held-out windows
    diffusion: Diffusion
    settings: dict[str, Any]
    predicted: Tensor  # (W, L, K) each held-out node from the earlier ones, by the trial
    variance: Tensor  # (W, L, K) that kicks and sensors give the misses of those
    tracks: Tracks  # of ``prepared.nodes``
