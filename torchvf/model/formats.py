"""The version of saved state, and the migrations that bring an earlier one up to it.

Every `Fitted` module saves a description that holds its format. On loading, the migrations from
that format on rewrite the description, so files, ``state_dict``s and checkpoints share one path.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FORMAT = 2  # goes up whenever a release could misread the state of the next

Description = dict[str, Any]
# Changes, in place, a module's description and the state whose keys for it begin with the prefix.
Migration = Callable[[str, Description, dict[str, Tensor], str], None]

TAGS_OF_FORMAT_1 = {  # which named the classes
    "Chart": "chart",
    "Envelope": "envelope",
    "Fence": "fence",
    "Kernels": "kernels",
    "KNNField": "knn-field",
    "MLP": "mlp",
    "NetworkField": "network-field",
    "Offers": "paper-model",
    "Patches": "patches",
    "ResidualField": "residual-field",
    "SmoothField": "smooth-field",
    "SmoothModel": "smooth-model",
    "Surface": "surface",
    "Trend": "trend",
}
CONSTANTS_OF_FORMAT_1 = {  # which were in the source
    "envelope": {"ball": 6, "patch": 40, "input_margin": 0.1},
    "fence": {"barrier": 0.3, "read_within": 2.5, "pull": 0.7, "sharpness": 4.0}
    | {"sure_error": 0.0, "sure_within": 0.0},
    "patches": {"blended": 6, "reach": 4.0},
}


def _from_1(tag: str, description: Description, state: dict[str, Tensor], prefix: str) -> None:
    named = description["parts"].items()  # a user's own class is the user's to build
    description["parts"] = {n: TAGS_OF_FORMAT_1.get(kind, "") for n, kind in named}
    description["numbers"] |= CONSTANTS_OF_FORMAT_1.get(tag, {})
    if tag in ("knn-field", "smooth-field"):  # training changed the coefficients themselves
        state[prefix + "change"] = torch.empty(0)


MIGRATIONS: dict[int, Migration] = {1: _from_1}  # from each format to the next


def check_format(version: object, source: object) -> None:
    if str(version) not in map(str, range(1, FORMAT + 1)):
        raise ValueError(
            f"{source} has format {version!r} and this release reads formats up to {FORMAT}: "
            "it was written by a newer release, so upgrade or fit the field again"
        )


def migrate(tag: str, description: Description, state: dict[str, Tensor], prefix: str) -> None:
    """Bring one module's saved state up to `FORMAT`, in place."""
    version = description.get("format", 1)
    check_format(version, "this state")
    for earlier in range(version, FORMAT):
        MIGRATIONS[earlier](tag, description, state, prefix)
