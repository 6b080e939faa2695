"""Nearest neighbours and k-means. The only module that talks to FAISS."""

import sys
from math import isqrt
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvf.numerics.tracing import full_precision, may_branch

USE_FAISS = sys.platform != "darwin"  # there, its OpenMP runtime and torch's can crash together
BLOCK = 2**20  # numbers in one temporary: bounds memory, and stays near the cache
POINTS_PER_CENTRE = 48  # k-means trains on a sample; more points hardly move the centres
SEEDING_ROUNDS = 8  # k-means++ draws its centres in this many batches, not one by one
FEW_QUERIES = 8  # below this, neither a matrix product nor a call for each group pays
INDEX_FROM = 2**17  # centres times coordinates from which an inverted file beats a flat search
LISTS_PROBED = 6  # cells of the inverted file that a point looks in

_setting = Lock()


def nearest(queries: Tensor, points: Tensor, k: int, *, centred: bool = False) -> Tensor:
    """Indices (B, min(k, A)) of the ``points`` (A, r) nearest to ``queries`` (B, r), nearest first.

    The search ranks in float32, so near ties may swap: recompute distances by subtraction. A NaN,
    infinite or huge query gets valid but arbitrary indices. ``centred`` promises that the points
    lie about the origin at a moderate scale, which saves a pass over them. Groups of points
    (G, A, r) are each searched alone, and give (G, B, min(k, A)).

    >>> nearest(torch.tensor([[0.9]]), torch.tensor([[0.0], [1.0], [3.0]]), 2)
    tensor([[1, 0]])
    """
    if queries.shape[-1] != points.shape[-1] or points.shape[-2] < 1 or k < 1:
        raise ValueError(
            f"expected queries (B, r), points (A, r) and A, k >= 1; got queries "
            f"{tuple(queries.shape)}, points {tuple(points.shape)} and k={k}"
        )
    queries, points = queries.detach(), points.detach()
    if not centred:
        centre, scale = _frame(points.flatten(0, -2))
        queries, points = (queries - centre) / scale, (points - centre) / scale
    search = _search if may_branch(queries) else torch.ops.torchvf.nearest.default
    return search(queries, points, min(int(k), points.shape[-2]))


def kmeans(points: Tensor, k: int, seed: int, iterations: int = 4) -> tuple[Tensor, Tensor]:
    """At most ``k`` centres (k', r) of finite ``points`` (N, r), and each point's label (N,).

    Every centre is the mean of the points that bear its label, and no cluster is empty. Seeding
    favours far points, so thinly sampled regions get centres too. Time is linear in N.

    >>> centres, labels = kmeans(torch.tensor([[0.0], [1.0], [10.0]]), 2, seed=0)
    >>> centres[labels].flatten()
    tensor([ 0.5000,  0.5000, 10.0000])
    """
    rng = np.random.default_rng(seed % 2**64)
    rows = rng.choice(len(points), min(len(points), POINTS_PER_CENTRE * k), replace=False)
    sample = points.detach()[torch.from_numpy(rows)]
    centre, scale = _frame(sample)
    sample = ((sample - centre) / scale).float()
    centres = _seed(sample, k, rng)
    for _ in range(iterations):
        centres = _means(sample, _assign(sample, centres))[0]
    chunks = points.detach().split(max(8 * BLOCK // points.shape[1], 1))
    labels = torch.cat([_assign(((chunk - centre) / scale).float(), centres) for chunk in chunks])
    centres, occupied = _means(points.detach(), labels)
    return centres, (occupied.cumsum(0) - 1)[labels]


def _frame(points: Tensor) -> tuple[Tensor, Tensor]:
    """The shift and scale under which ``|x|² − 2x·y + |y|²`` keeps its digits in float32."""
    centre = points.mean(0)
    reach = (points - centre).abs().max()
    return centre, torch.where(reach > 0, reach, 1)


def _seed(points: Tensor, k: int, rng: np.random.Generator) -> Tensor:
    """Batched k-means++: draw points with odds that grow as their squared distance to the rest."""
    batches, drawn = [points[:1]], 1
    gaps = (points - points[0]).square().sum(1)
    while (room := min(k - drawn, int(gaps.count_nonzero()))) > 0:
        clocks = torch.from_numpy(rng.standard_exponential(len(points), np.float32))
        size = min(room, 2 * drawn, max(k // SEEDING_ROUNDS, 1))
        batch = points[(gaps / clocks.to(gaps.device).clamp(min=1e-20)).topk(size).indices]
        gaps = gaps.minimum((points - batch[_assign(points, batch)]).square().sum(1))
        batches.append(batch)
        drawn += size
    return torch.cat(batches)


def _means(points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of each label that occurs, and which labels do."""
    counts = labels.bincount()
    sums = points.new_zeros(len(counts), points.shape[1]).index_add_(0, labels, points)
    occupied = counts > 0
    return sums[occupied] / counts[occupied, None], occupied


def _assign(points: Tensor, centres: Tensor) -> Tensor:
    """The nearest centre to each point; among very many centres, nearly always the nearest."""
    many = centres.numel() >= INDEX_FROM and isqrt(len(centres)) > 8 * LISTS_PROBED
    if not (many and _on_faiss(points)):
        return _search(points, centres, 1)[:, 0]
    import faiss

    width, table = centres.shape[1], _array(centres)
    index = faiss.IndexIVFFlat(faiss.IndexFlatL2(width), width, 2 * isqrt(len(centres)))
    index.cp.min_points_per_centroid = 1  # or FAISS warns on stderr
    index.train(table)
    index.add(table)
    index.nprobe = LISTS_PROBED
    labels = torch.from_numpy(index.search(_array(points), 1)[1][:, 0])
    missed = labels < 0  # every list probed was empty
    labels[missed] = _search(points[missed], centres, 1)[:, 0]
    return labels


def _on_faiss(points: Tensor) -> bool:
    return USE_FAISS and points.is_cpu


def _array(values: Tensor) -> np.ndarray:
    return values.float().contiguous().numpy()


def _search(queries: Tensor, points: Tensor, k: int) -> Tensor:
    if not _on_faiss(points) or (points.ndim == 3 and len(queries) < FEW_QUERIES):
        return _search_in_torch(queries.float(), points.float(), k)
    if points.ndim == 3:
        queries = queries.float()
        return torch.stack([_search(queries, group, k) for group in points])
    import faiss

    # FAISS turns to matrix products only for very large batches, though they are 2 to 30 times
    # faster on small ones too. The threshold is global, so it is put back after the search.
    with _setting:
        threshold = faiss.cvar.distance_compute_blas_threshold
        faiss.cvar.distance_compute_blas_threshold = FEW_QUERIES * points.shape[1]
        try:
            indices = faiss.knn(_array(queries), _array(points), k)[1]
        finally:
            faiss.cvar.distance_compute_blas_threshold = threshold
    return torch.from_numpy(np.maximum(indices, 0, out=indices))  # -1 marks a NaN or huge query


def _search_in_torch(queries: Tensor, points: Tensor, k: int) -> Tensor:
    norms = points.square().sum(-1)[..., None, :]
    chunks = queries.split(max(BLOCK // norms.numel(), 1))
    ranks = ((-2 * chunk @ points.mT).add_(norms) for chunk in chunks)
    with full_precision(points.device):
        return torch.cat([rank.topk(k, largest=False).indices for rank in ranks], -2)


def _search_shape(queries: Tensor, points: Tensor, k: int) -> Tensor:
    return queries.new_empty((*points.shape[:-2], queries.shape[0], k), dtype=torch.int64)


def _search_batched(
    info: Any, axes: tuple[int | None, ...], queries: Tensor, points: Tensor, k: int
) -> tuple[Tensor, int]:
    search, size = torch.ops.torchvf.nearest.default, info.batch_size
    queries = queries.expand(size, -1, -1) if axes[0] is None else queries.movedim(axes[0], 0)
    if axes[1] is None:
        found = search(queries.flatten(0, 1), points, k).unflatten(-2, queries.shape[:2])
        return found, found.ndim - 3
    pairs = zip(queries, points.unbind(axes[1]), strict=True)
    return torch.stack([search(*pair, k) for pair in pairs]), 0


# As an operator, the search passes through vmap, jacrev, torch.compile and torch.export.
torch.library.define("torchvf::nearest", "(Tensor queries, Tensor points, int k) -> Tensor")
torch.library.impl("torchvf::nearest", "default", _search)
torch.library.register_fake("torchvf::nearest", _search_shape)
torch.library.register_vmap("torchvf::nearest", _search_batched)
