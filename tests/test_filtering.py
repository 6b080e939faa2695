"""The Kalman recursions, against the joint Gaussian written out in full."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from torchvf.numerics.filtering import Chain, Gaussian, filter_chain, smooth_chain


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 999))
def test_means_covariance_and_likelihood_match_dense_algebra(length, rank, seed):
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator).double()

    steps, shifts, root, view = (
        draw(length - 1, rank, rank),
        draw(length, rank),
        draw(rank, rank),
        draw(4, rank),
    )
    y, seen, identity = draw(length, 4), draw(length, 4) > -0.5, torch.eye(rank).double()
    chain = Chain(
        Gaussian(shifts[:1], identity[None]),
        steps[None],
        shifts[None, 1:],
        root @ root.T,
        torch.full((1, length - 1), 0.3).double(),
        ((view.T * seen[:, None]) @ view)[None],
        ((y * seen) @ view)[None],
    )

    links = torch.eye(length * rank).double()
    links[rank:, : (length - 1) * rank] -= torch.block_diag(*steps, identity[:0, :0])
    spread = links.inverse()
    mean = spread @ shifts.flatten()
    prior = spread @ torch.block_diag(identity, *[0.3 * root @ root.T] * (length - 1)) @ spread.T
    observe = torch.block_diag(*[view] * length)[seen.flatten()]
    total, miss = observe @ prior @ observe.T + torch.eye(len(observe)), y[seen] - observe @ mean
    gain = prior @ observe.T @ total.inverse()

    means, last = smooth_chain(chain)
    cost = y[seen].square().sum() + sum(step.misfit + step.volume for step in filter_chain(chain))
    assert_close(means.flatten(), mean + gain @ miss, atol=1e-5, rtol=1e-5)
    assert_close(last[0], (prior - gain @ observe @ prior)[-rank:, -rank:], atol=1e-5, rtol=1e-5)
    assert_close(cost[0], miss @ total.inverse() @ miss + total.logdet(), atol=1e-5, rtol=1e-5)
