"""Modules whose tensors get their sizes from a fit."""

from inspect import get_annotations
from typing import ClassVar

import torch
from torch import Tensor, nn


class Fitted(nn.Module):
    """Holds the tensors that a subclass annotates as ``Tensor``; empty when built without them."""

    trainable: ClassVar[tuple[str, ...]] = ()  # the tensors that `learnable=True` makes parameters

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, kind in get_annotations(type(self)).items():
            if kind is Tensor:
                self.register_buffer(name, tensors[name] if tensors else torch.empty(0))
