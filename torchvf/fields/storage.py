"""Fields as safetensors files: tensors and JSON, so that loading one never runs code."""

import json
import zlib
from inspect import signature
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode

import torchvf
from torchvf.data.writing import PathName, replacing
from torchvf.fields.pointwise import Pointwise
from torchvf.model.formats import FORMAT, check_format

# The only classes that a file can name, by their public names, which never change.
ESTIMATORS = ("KNNField", "SmoothField", "ParametricField", "NetworkField", "ResidualField")

FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.eye, torch.rand, torch.randn}
COPIES = 4  # of its saved tensors that a field may build: room for them, a cast, and caches
SPARE_VALUES = 1 << 20  # for what a field builds and does not save
LEAST_VALUES = 256  # that any tensor counts as, for its Python objects


def save(field: Pointwise, path: PathName) -> None:
    """See `Field.save`."""
    kind = type(field)
    if kind.__name__ not in ESTIMATORS or kind is not getattr(torchvf, kind.__name__):
        raise TypeError(f"save() takes one of {ESTIMATORS}; keep a {kind.__name__}'s state_dict")
    plain = vars(field).keys() & signature(kind).parameters  # modules travel in the state
    settings = {name: getattr(field, name) for name in sorted(plain)}
    state = field.state_dict()
    metadata = {
        "torchvf": str(FORMAT),
        "estimator": kind.__name__,
        "settings": json.dumps(settings, default=lambda scalar: scalar.item()),
        "checksum": _checksum(state),
    }
    with replacing(path) as draft:
        draft.write_bytes(safetensors.torch.save(state, metadata))


def load(path: PathName) -> Any:
    """The field that ``field.save(path)`` wrote, on the CPU.

    A truncated, foreign or newer file gives a ``ValueError`` that says which it is.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_origin(metadata, path)
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or is not a file written by field.save() ({error})"
        ) from error
    if metadata.get("checksum") != _checksum(state):
        raise ValueError(f"{path} is damaged: its tensors do not match their checksum")
    try:
        kind = getattr(torchvf, metadata["estimator"])
        with _Allowance(state):
            field = kind(**json.loads(metadata["settings"]))
            field.load_state_dict(state)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} holds a damaged field; fit it again ({cause:.200})") from error
    return field


class _Allowance(TorchFunctionMode):
    """Refuses, before they exist, tensors of sizes that the saved ones cannot account for."""

    def __init__(self, state: dict[str, Tensor]) -> None:
        super().__init__()
        saved = sum(max(tensor.numel(), LEAST_VALUES) for tensor in state.values())
        self.left = COPIES * saved + SPARE_VALUES

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in FACTORIES:
            self.left -= max(func(*args, **kwargs | {"device": "meta"}).numel(), LEAST_VALUES)
            if self.left < 0:
                raise ValueError("it claims sizes far beyond those of its tensors")
        return func(*args, **kwargs)


def _check_origin(metadata: dict[str, str], path: PathName) -> None:
    if "torchvf" in metadata:
        check_format(metadata["torchvf"], path)
    if "torchvf" not in metadata or metadata.get("estimator") not in ESTIMATORS:
        raise ValueError(f"{path} holds tensors, but is not a file written by field.save()")


def _checksum(state: dict[str, Tensor]) -> str:
    total = 0
    for name in sorted(state):
        total = zlib.crc32(state[name].flatten().view(torch.uint8).numpy(force=True).data, total)
    return f"{total:08x}"
