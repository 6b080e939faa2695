"""Inputs ``u``, which vary in time or are constant for each trajectory, as flat rows."""

from typing import Any

import torch
from torch import Tensor

from torchvf.data.arrays import Form, as_batch, as_tensor, is_list


def flatten_inputs(u: Any, form: Form) -> Tensor:
    """The inputs ``(N, U)`` at each row, from values that vary in time or are constant."""
    lengths = form.lengths.tolist()
    if is_list(u) and (form.is_list or "n" in form.axes):
        items = [as_tensor(item, "u") for item in u]
        items = [item.T if item.ndim == 2 and "dt" in form.axes else item for item in items]
    else:
        items = _inputs_by_trajectory(as_tensor(u, "u"), form)
    if len(items) == len(lengths) and all(item.ndim <= 2 for item in items):
        varying = [item.shape[:1] == (m,) for item, m in zip(items, lengths, strict=True)]
        width = (-1, 1) if all(varying) else (1, -1)
        items = [item if item.ndim == 2 else item.reshape(width) for item in items]
        pairs = list(zip(items, lengths, strict=True))
        if all(len(item) in (1, m) and item.shape[1] == items[0].shape[1] for item, m in pairs):
            return torch.cat([item.expand(m, -1) for item, m in pairs])
    raise ValueError(
        f"u must give inputs for each sample, (n, m, U), or for each trajectory, (n, U), where "
        f"n = {len(lengths)} and the first m = {lengths[0]}; it has {len(items)} parts, "
        f"the first of shape {tuple(items[0].shape) if items else ()}"
    )


def _inputs_by_trajectory(u: Tensor, form: Form) -> list[Tensor]:
    n, m = len(form.lengths), form.lengths[0]
    if u.ndim == 3:
        return list(as_batch(u, form.axes) if len(form.axes) == 3 else u)
    if form.axes.replace("d", "") == "tn" and u.shape == (m, n):
        return list(u.T)
    if u.ndim == 0 or (n == 1 and len(u) != 1):
        return [u.T if u.ndim == 2 and "dt" in form.axes and u.shape[1] == m else u] * n
    shared = (form.lengths == len(u)).all() and u.shape != (n, m)
    if shared and len(u) == n > 1:
        raise ValueError(
            f"u of shape {tuple(u.shape)} could hold a value for each of the {n} trajectories or "
            f"for each of the {m} times; reshape it to (n, 1, U) or repeat it to (n, m, U)"
        )
    return [u] * n if shared else list(u)
