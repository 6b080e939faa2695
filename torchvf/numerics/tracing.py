"""Whether a shortcut that tracers and transforms cannot follow is open."""

import torch
from torch import Tensor


def may_branch(values: Tensor) -> bool:
    """Whether Python can look at values: not while tracing, and not where that stalls a GPU."""
    tracing = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return values.is_cpu and not tracing
