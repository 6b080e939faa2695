"""Modules whose tensors get their sizes from a fit."""

import json
from inspect import get_annotations
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

KINDS: dict[str, type["Fitted"]] = {}  # by name: all that a saved state can ask to have built


class Fitted(nn.Module):
    """Holds what a subclass annotates, and is empty when built without it.

    ``Tensor`` attributes become buffers; ``bool``, ``int`` and ``float`` attributes stay plain
    numbers; other ``Fitted`` modules are its parts. All three travel in the ``state_dict``, which
    loads into an empty instance and gives it its parts, shapes and dtypes.

    >>> class Line(Fitted):
    ...     slope: Tensor
    ...     knots: int
    >>> empty = Line()
    >>> _ = empty.load_state_dict(Line(slope=torch.ones(2), knots=3).state_dict())
    >>> empty.slope, empty.knots
    (tensor([1., 1.]), 3)
    """

    trainable: ClassVar[tuple[str, ...]] = ()  # the tensors that `learnable=True` makes parameters

    def __init_subclass__(cls) -> None:
        KINDS[cls.__name__] = cls
        for name in _annotated(cls, Tensor):
            setattr(cls, name, _shortcut(name))

    def __init__(self, **values: Any) -> None:
        super().__init__()
        tensors = _annotated(type(self), Tensor)
        for name in tensors:
            self.register_buffer(name, _owned(values[name]) if values else torch.empty(0))
        for name in _annotated(type(self), bool, int, float):
            setattr(self, name, 0)
        for name, value in values.items():
            if name not in tensors:
                setattr(self, name, value)

    @torch.inference_mode(False)
    def unfreeze(self) -> None:
        """Turn the ``trainable`` tensors, here and in all parts, into parameters."""
        for part in self.modules():
            for name in getattr(part, "trainable", ()):
                if name in part._buffers:
                    setattr(part, name, nn.Parameter(getattr(part, name)))

    def _describe(self) -> dict[str, Any]:
        """All of the state that is not a tensor, as JSON values."""
        numbers = _annotated(type(self), bool, int, float)
        parts = {name: part for name, part in self.named_children() if isinstance(part, Fitted)}
        return {
            "numbers": {name: getattr(self, name) for name in numbers},
            "parts": {name: type(part).__name__ for name, part in parts.items()},
        }

    def _restore(self, description: dict[str, Any]) -> None:
        """Undo `_describe`. New parts are empty; their own state follows."""
        for name in _annotated(type(self), bool, int, float):
            setattr(self, name, description["numbers"][name])
        device = next(self.buffers(), torch.empty(0)).device
        for name, kind in description["parts"].items():
            if type(self._modules.get(name)) is not KINDS[kind]:
                self.add_module(name, KINDS[kind]().to(device))

    def get_extra_state(self) -> Tensor:
        # Bytes in a tensor, because safetensors and most users of a state_dict take nothing else.
        text = json.dumps(self._describe(), default=lambda scalar: scalar.item())
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        with torch.inference_mode(False):
            self._restore(json.loads(bytes(state.tolist())))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in _annotated(type(self), Tensor):
            if (new := state_dict.get(prefix + name)) is not None:
                self._resize(name, new)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    @torch.inference_mode(False)
    def _resize(self, name: str, like: Tensor) -> None:
        old = getattr(self, name)
        if (old.shape, old.dtype) == (like.shape, like.dtype):
            return
        room = torch.empty(like.shape, dtype=like.dtype, device=old.device)
        if isinstance(old, nn.Parameter):
            old.data, old.grad = room, None  # the same object, which an optimiser may hold
        else:
            setattr(self, name, room)


def _shortcut(name: str) -> property:
    """Reads a buffer directly: ``nn.Module`` finds it only after a failed look-up, slowly."""

    def read(module: nn.Module) -> Any:
        buffers = module._buffers
        return buffers[name] if name in buffers else module.__getattr__(name)

    return property(read)


def _annotated(cls: type, *kinds: type) -> tuple[str, ...]:
    """The attributes that ``cls`` and its fitted bases annotate as one of ``kinds``."""
    bases = [base for base in reversed(cls.__mro__) if issubclass(base, Fitted)]
    annotations = {name: kind for base in bases for name, kind in get_annotations(base).items()}
    return tuple(name for name, kind in annotations.items() if kind in kinds)


@torch.inference_mode(False)
def _owned(tensor: Tensor) -> Tensor:
    """A plain copy: a view would save its whole storage, an inference tensor break backward."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)
