"""Fitting across the ranks of ``torch.distributed``, each of which holds one shard of the data."""

from collections.abc import Callable
from io import BytesIO
from typing import Any, TypeVar

import torch
from torch import distributed

from torchvf.data.trajectories import Trajectories
from torchvf.inference.integral import Sums
from torchvf.inference.scaling import CHUNK_CELLS, CHUNK_ROWS, Blocks
from torchvf.model.nodes import Nodes
from torchvf.numerics.regression import Moments

Value = TypeVar("Value")


def is_sharded() -> bool:
    """Whether this process is one of several in a process group."""
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )


def gathered(value: Value) -> list[Value]:
    """Every rank's value."""
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def is_first() -> bool:
    return distributed.get_rank() == 0


def of_first_rank(value: Any, device: torch.device) -> Any:
    """The first rank's value, with its tensors on this rank's ``device``."""
    file = BytesIO()
    torch.save(value if is_first() else None, file)
    sent = [file.getvalue()]
    distributed.broadcast_object_list(sent, src=0)
    return torch.load(BytesIO(sent[0]), device, weights_only=False)  # as torch's collectives do


def pooled_sample(shard: Trajectories, seed: int) -> Trajectories:
    """One chunk's worth of trajectories from all shards, the same on every rank."""
    rows = min(CHUNK_ROWS, CHUNK_CELLS // shard.dim) / distributed.get_world_size()
    blocks = Blocks.of(shard, seed).split(rows)[0]
    samples = gathered(shard.pieces(blocks.starts, blocks.stops))
    if any(sample.layout != shard.layout for sample in samples):
        names = [sample.names for sample in samples]
        raise ValueError(f"expected the same columns and inputs on every rank, got {names}")

    def joined(name: str) -> torch.Tensor:
        return torch.cat([getattr(sample, name).to(shard.y.device) for sample in samples])

    offsets = torch.cat([shard.offsets[:1], joined("lengths").cumsum(0)])
    u = None if shard.u is None else joined("u")
    return Trajectories.from_flat(joined("y"), joined("t"), offsets, u, shard.layout)


def over_ranks(own: Sums) -> Sums:
    """Sums over every rank's shard, from sums over this rank's."""

    def sums(of: Callable[[Nodes], Moments]) -> Moments:
        moments = own(of)
        needs_gpu = distributed.get_backend() == distributed.Backend.NCCL
        device = torch.cuda.current_device() if needs_gpu else moments.gram.device
        parts = [part.to(device).contiguous() for part in vars(moments).values()]
        for part in parts:
            distributed.all_reduce(part)
        return Moments(*(part.to(moments.gram.device) for part in parts))

    return sums
