"""The Kalman recursions, against the joint Gaussian written out in full."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from torchvf.inference.statespace import Linearised, StateSpace
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.kalman import Gaussian, Kalman, reduced_sensor


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 999), st.booleans())
def test_means_covariance_and_likelihood_match_dense_algebra(length, rank, seed, reduce):
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator).double()

    steps, shifts, root = draw(length - 1, rank, rank), draw(length, rank), draw(rank, rank)
    seen, identity = draw(length, 4) > -0.5, torch.eye(rank).double()
    y, views = draw(length, 4) * seen, draw(4, rank) * seen[..., None]
    sensor, reading = views, y
    if reduce:
        sensor, reading = reduced_sensor(views.mT @ views, (y[:, None] @ views)[:, 0])
    process = (root @ root.T).expand(1, length - 1, -1, -1)
    kalman = Kalman(Gaussian(shifts[:1], identity[None]), steps[None], process, sensor[None])

    links = torch.eye(length * rank).double()
    links[rank:, : (length - 1) * rank] -= torch.block_diag(*steps, identity[:0, :0])
    spread = links.inverse()
    mean = spread @ shifts.flatten()
    prior = spread @ torch.block_diag(identity, *process[0]) @ spread.T
    observe = torch.block_diag(*views)[seen.flatten()]
    total, miss = observe @ prior @ observe.T + torch.eye(len(observe)), y[seen] - observe @ mean
    gain = prior @ observe.T @ total.inverse()

    close, data = {"atol": 1e-5, "rtol": 1e-5}, (reading[None], shifts[None, 1:])
    means, last = mean + gain @ miss, (prior - gain @ observe @ prior)[-rank:, -rank:]
    squares = kalman.innovations(data[0], data[1][..., None]).square().sum()
    cost = squares + kalman.volume[0] + y.square().sum() - reading.square().sum()
    assert_close(kalman.smooth(*data).flatten(), means, **close)
    assert_close(kalman.predict(*data)[1][0, -1], means[-rank:], **close)
    assert_close(kalman.last_covariance[0], last, **close)
    assert_close(cost, miss @ total.inverse() @ miss + total.logdet(), **close)


def test_a_step_of_a_linear_process_has_its_exact_mean_and_covariance():
    matrix, kicks = torch.tensor([[[0.0, 1], [-4, -0.4]], [[0, 0], [0, 0.25]]]).double()
    chart, x = Chart(), torch.ones(1, 2, 2).double()
    chart.rate, t = torch.ones(()), torch.tensor([[0, 0.2]]).double()
    model = StateSpace(chart, lambda x: x @ matrix.T, x[0, 0], 0.0, lambda x: kicks.expand(1, 2, 2))
    flow = Linearised(model, Nodes(t, x[..., 0], x, x, x, x, x[..., :0], t[:, 0])).flow

    moves = (matrix * torch.linspace(0, 0.2, 201)[:, None, None]).matrix_exp()
    exact = torch.trapezoid(moves @ kicks @ moves.mT, dx=0.001, dim=0)
    assert_close(flow.transition[0, 0], moves[-1], atol=1e-4, rtol=0)
    assert_close(model.process(flow)[0, 0], exact, atol=1e-5, rtol=0.01)
