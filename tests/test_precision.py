"""Fields in larger models: under a tracer, autocast and lowered matrix products."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

import torchvf
from torchvf.numerics import neighbors

Y, T, _ = torchvf.systems.pendulum().sample(20, 40, noise=0.02)
ON, OFF = Y[:5, 5], 5 * Y[:, :60].flatten(0, 1).repeat(2, 1)


@pytest.fixture(scope="module", params=["SmoothField", "KNNField"])
def field(request):
    return getattr(torchvf, request.param)().fit(Y, T)


@contextmanager
def rounded_products():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


MODES = [rounded_products, lambda: torch.autocast("cpu", torch.bfloat16)]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_made_on_the_data_is_right_off_them(field):
    assert_close(torch.jit.trace(field, ON)(OFF), field(OFF))
    assert_close(torch.jit.trace(field, OFF)(ON), field(ON))
    with pytest.raises(TypeError, match="chooses its steps"):
        torch.jit.trace(lambda x: field.rollout(x, T[:3]), ON)


@pytest.mark.parametrize("mode", MODES)
def test_lowered_precision_leaves_a_float32_field_alone(field, mode):
    single, x = copy.deepcopy(field).float(), OFF.float() / 4

    def answers():
        return single(x), single.std(x), single.jacobian(x[:9]), single.rollout(x[:3], T[:5])

    with mode():
        found = answers()
    assert_close(found, answers(), atol=0, rtol=0)


@pytest.mark.parametrize("mode", MODES)
def test_lowered_precision_leaves_the_search_alone(mode, monkeypatch):
    monkeypatch.setattr(neighbors, "USE_FAISS", False)
    queries, points = torch.randn(2, 500, 40, generator=torch.Generator().manual_seed(0))
    with mode():
        found = neighbors.nearest(queries, points, 3)
    assert found.equal(neighbors.nearest(queries, points, 3))
