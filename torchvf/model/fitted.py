"""Modules whose tensors get their sizes from a fit."""

import json
from collections.abc import Callable
from inspect import get_annotations
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from torchvf.model.formats import FORMAT, migrate

KINDS: dict[str, type["Fitted"]] = {}  # by tag: all that a saved state can ask to have built


class Fitted(nn.Module):
    """Holds what a subclass annotates, and is empty when built without it.

    ``Tensor`` attributes become buffers; ``bool``, ``int`` and ``float`` attributes stay plain
    numbers; other ``Fitted`` modules are its parts. All three travel in the ``state_dict``, which
    loads into an empty instance and gives it its parts, shapes and dtypes.

    A saved state knows a part by its class's ``tag``, which with the attributes' names is part of
    the format. Classes and modules can be renamed freely.

    >>> class Line(Fitted):
    ...     slope: Tensor
    ...     knots: int
    >>> empty = Line()
    >>> _ = empty.load_state_dict(Line(slope=torch.ones(2), knots=3).state_dict())
    >>> empty.slope, empty.knots
    (tensor([1., 1.]), 3)
    """

    tag: ClassVar[str] = ""

    def __init_subclass__(cls, tag: str = "") -> None:
        if tag:
            KINDS[tag], cls.tag = cls, tag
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a parent's ``.to()``, but not into half precision, which no fit survives."""

        def convert(tensor: Tensor) -> Tensor:
            new = fn(tensor)
            halved = new.dtype != tensor.dtype and new.dtype.itemsize < 4
            return tensor.to(new.device) if halved else new

        return super()._apply(convert, recurse)

    def _describe(self) -> dict[str, Any]:
        """All of the state that is not a tensor, as JSON values."""
        numbers = _annotated(type(self), bool, int, float)
        parts = {name: part for name, part in self.named_children() if isinstance(part, Fitted)}
        return {
            "format": FORMAT,
            "numbers": {name: getattr(self, name) for name in numbers},
            "parts": {name: part.tag for name, part in parts.items()},
        }

    def _restore(self, description: dict[str, Any]) -> None:
        """Undo `_describe`. New parts are empty; their own state follows."""
        for name in _annotated(type(self), bool, int, float):
            setattr(self, name, description["numbers"][name])
        device = next(self.buffers(), torch.empty(0)).device
        for name, part in list(self.named_children()):
            if isinstance(part, Fitted) and name not in description["parts"]:  # of an earlier fit
                delattr(self, name)
        for name, tag in description["parts"].items():
            if tag and not isinstance(self._modules.get(name), KINDS[tag]):
                self.add_module(name, KINDS[tag]().to(device))

    def get_extra_state(self) -> Tensor:
        return _packed(self._describe())

    def set_extra_state(self, state: Tensor) -> None:
        with torch.inference_mode(False):
            self._restore(_unpacked(state))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (key := prefix + "_extra_state") in state_dict:  # torch hands us a copy to change
            description = _unpacked(state_dict[key])
            migrate(self.tag, description, state_dict, prefix)
            state_dict[key] = _packed(description)
        for name in _annotated(type(self), Tensor):
            if (new := state_dict.get(prefix + name)) is not None:
                self._resize(name, new)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    @torch.inference_mode(False)
    def _resize(self, name: str, like: Tensor, device: torch.device | None = None) -> None:
        """Make room for ``like`` in new memory, since draws share the old."""
        old = getattr(self, name)
        room = torch.empty(like.shape, dtype=like.dtype, device=device or old.device)
        if isinstance(old, nn.Parameter):
            old.data, old.grad = room, None  # the same object, which an optimiser may hold
        else:
            setattr(self, name, room)


def _packed(description: dict[str, Any]) -> Tensor:
    """JSON in a tensor, because safetensors and most users of a state_dict take nothing else."""
    text = json.dumps(description, default=lambda scalar: scalar.item())
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def _unpacked(state: Tensor) -> dict[str, Any]:
    return json.loads(bytes(state.tolist()))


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
