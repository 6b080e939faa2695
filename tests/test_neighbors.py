"""Neighbour search and k-means, on FAISS and in plain torch."""

import faiss
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchvf.numerics import neighbors
from torchvf.numerics.dimension import intrinsic_dimension
from torchvf.numerics.neighbors import kmeans, nearest


@pytest.fixture(params=[True, False], ids=["faiss", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setattr(neighbors, "USE_FAISS", request.param and neighbors.USE_FAISS)


def cloud(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def exact(queries, points, k):
    return (queries[:, None] - points[..., None, :, :]).square().sum(-1).argsort(-1)[..., :k]


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e6, 1), (0, 1e-30), (0, 1e30)])
def test_offsets_and_scales_do_not_change_the_neighbours(backend, offset, scale):
    queries, points = cloud(300, 5), cloud(200, 5, seed=1)
    found = nearest(queries * scale + offset, points * scale + offset, 3)
    assert torch.equal(found, exact(queries, points, 3))


@pytest.mark.parametrize("count", [0, 2, 20])
def test_groups_are_searched_one_by_one(backend, count):
    queries, points = cloud(count, 3), cloud(4, 30, 3, seed=1)
    assert torch.equal(nearest(queries, points, 2), exact(queries, points, 2))


def test_bad_queries_get_valid_indices_and_leave_other_rows_alone(backend):
    queries, points = cloud(20, 2), cloud(4, 2, seed=1)
    queries[:3, 0] = torch.tensor([torch.nan, torch.inf, 1e300], dtype=torch.float64)
    found = nearest(queries, points, 10)
    assert found.min() >= 0
    assert torch.equal(found[3:], exact(queries[3:], points, 4))


def test_a_wrong_width_is_named():
    with pytest.raises(ValueError, match=r"queries \(1, 3\), points \(4, 2\)"):
        nearest(cloud(1, 3), cloud(4, 2), 1)


def test_search_works_under_vmap_and_compile():
    queries, points = cloud(3, 5, 2), cloud(3, 9, 2, seed=1)
    shared = torch.vmap(lambda q: nearest(q, points, 2))(queries)
    assert torch.equal(shared, torch.stack([exact(q, points, 2) for q in queries]))
    own = torch.vmap(lambda q, p: nearest(q, p, 2))(queries, points)
    assert torch.equal(own, shared.diagonal().movedim(-1, 0))
    compiled = torch.compile(nearest, fullgraph=True, backend="eager")
    assert torch.equal(compiled(queries[0], points[0], 2), own[0])


def test_faiss_is_left_as_it_was_and_stays_silent(capfd):
    before = faiss.cvar.distance_compute_blas_threshold
    kmeans(cloud(50, 2), 20, seed=-1)
    assert faiss.cvar.distance_compute_blas_threshold == before
    assert capfd.readouterr() == ("", "")


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 60), st.integers(1, 80), st.integers(1, 4), st.integers(0, 2**40))
def test_centres_are_the_means_of_clusters_that_are_never_empty(count, k, copies, seed):
    points = (cloud(count, 2) + 1e5).repeat(copies, 1)
    centres, labels = kmeans(points, k, seed)
    assert 1 <= len(centres) <= min(k, count)
    means = torch.stack([points[labels == i].mean(0) for i in range(len(centres))])
    torch.testing.assert_close(centres, means, rtol=0, atol=1e-8)
    assert torch.equal(labels, kmeans(points, k, seed)[1])


def test_a_small_far_cluster_gets_its_own_centre(backend):
    points = torch.cat([cloud(900, 2), 0.1 * cloud(5, 2) + 30])
    labels = kmeans(points, 20, seed=0)[1]
    assert not torch.isin(labels[900:], labels[:900]).any()


def test_the_approximate_index_clusters_as_tightly_as_a_flat_search(monkeypatch):
    points = cloud(6000, 3) @ cloud(3, 56, seed=1)

    def distortion():
        centres, labels = kmeans(points, 2500, seed=0, iterations=0)
        return (points - centres[labels]).square().mean()

    approximate = distortion()
    monkeypatch.setattr(neighbors, "INDEX_FROM", torch.inf)
    assert approximate < 1.02 * distortion()


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_dimension_is_found_through_noise(dimension):
    points = cloud(256, dimension) @ cloud(dimension, 60, seed=1) + 0.3 * cloud(256, 60, seed=2)
    assert intrinsic_dimension(points, 64, 0.15, noise=0.3) == dimension
