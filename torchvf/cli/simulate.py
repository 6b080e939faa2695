"""``torchvf simulate``."""

import warnings
from argparse import Namespace

import torch

from torchvf.cli import tables
from torchvf.cli.rollout import MAX_CELLS, as_columns, read_request
from torchvf.data.trajectories import Trajectories
from torchvf.fields.forecasting.forecast import last_states
from torchvf.fields.simulation import has_kicks


@torch.no_grad()
def run(arguments: Namespace) -> None:
    if (count := arguments.paths) < 1:
        raise ValueError(f"--paths must be at least 1, got {count}")
    field, (begin, labels, times, every, u) = read_request(arguments)
    if (cells := count * times.numel() * field.dim) > MAX_CELLS:
        raise ValueError(
            f"{cells:,} values are past the limit of {MAX_CELLS:,}; use fewer --paths or --samples"
        )
    if not has_kicks(field):
        warnings.warn("this field has no diffusion, so each path is its rollout", stacklevel=1)
    x = last_states(field, begin) if isinstance(begin, Trajectories) else begin
    x, times = (part.repeat_interleave(count, 0) for part in (x, times))
    paths = field.simulate(
        x, times, u if u is None else u.repeat_interleave(count, 0), arguments.seed
    )
    if count > 1:
        labels = [f"{label}/{path}" for label in labels for path in range(count)]
    parts = {"{}": paths[..., : len(field.layout.observed)]}
    tables.write_csv(as_columns(field.layout, labels, times, every, parts), arguments.output)
