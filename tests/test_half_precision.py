"""A fit and its tensors keep their digits where a model around them is in half precision."""

import torch

import torchvf

Y, T, _ = torchvf.systems.pendulum().sample(20, 40, noise=0.02)


def test_a_parents_half_precision_stops_at_the_field():
    field = torchvf.KNNField(learnable=True).fit(Y + 300, T)
    before = field(Y + 300)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), field).bfloat16().half()
    assert model[0].weight.dtype == torch.float16 and field(Y + 300).equal(before)
    assert model(Y.half()).dtype == torch.float16


def test_a_fit_under_autocast_is_the_same_fit():
    with torch.autocast("cpu", torch.bfloat16):
        field = torchvf.KNNField().fit(Y.float(), T)
    assert field(3 * Y).equal(torchvf.KNNField().fit(Y.float(), T)(3 * Y))
