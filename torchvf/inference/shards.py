"""Fitting across the ranks of ``torch.distributed``, each of which holds one shard of the data."""

from collections.abc import Callable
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


def of_first_rank(value: Value) -> Value:
    values = [value]
    distributed.broadcast_object_list(values, src=0)
    return values[0]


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
        parts = [part.contiguous() for part in vars(own(of)).values()]
        for part in parts:
            distributed.all_reduce(part)
        return Moments(*parts)

    return sums
