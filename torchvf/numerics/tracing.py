"""The modes that torch may be in around a call: tracers, transforms and lowered precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


def is_recording() -> bool:
    """Whether a compiler or tracer is making a program of this call, to be run on other values."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def may_branch(values: Tensor) -> bool:
    """Whether Python can look at values: not while tracing, and not where that stalls a GPU."""
    return values.is_cpu and not (is_recording() or torch._C._are_functorch_transforms_active())


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Float32 products keep all their digits in the block, whatever autocast and TF32 are set to.

    Distances and kernel sums are differences of large terms, which three digits do not survive.
    """
    with torch.autocast(device.type, enabled=False), ExitStack() as stack:
        if _is_rounding(device.type):
            if torch.compiler.is_compiling():
                raise ValueError(
                    "a float32 field cannot be compiled with TF32 or bfloat16 matrix products, "
                    "which spoil its precision: keep it in float64, with field.double()"
                )
            backend = _products(device.type)
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


def _products(kind: str) -> Any:
    backend: Any = torch.backends.cuda if kind == "cuda" else torch.backends.mkldnn
    return backend.matmul


def _is_rounding(kind: str) -> bool:
    return _products(kind).fp32_precision in ("tf32", "bf16")


# What torch.compiler.assume_constant_result does; calling that would load the compiler.
_is_rounding._dynamo_marked_constant = True  # type: ignore[attr-defined]
