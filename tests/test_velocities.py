"""Fields from measured velocities at scattered states."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import torchvf
from torchvf import KNNField, SmoothField, systems

both = pytest.mark.parametrize("kind", [SmoothField, KNNField])


def scattered(f, count=800, width=2, noise=0.1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = 4 * torch.rand(count, width, generator=generator).double() - 2
    return x, f(x) + noise * f(x).std() * torch.randn(x.shape, generator=generator)


def swirl(x):
    return torch.stack([torch.sin(x[:, 0] * x[:, 1]), torch.exp(-x.square().sum(1)) - x[:, 0]], 1)


@both
@pytest.mark.parametrize("f", [systems.van_der_pol().field, swirl])
def test_the_field_is_far_better_than_one_measurement_and_knows_its_error(kind, f):
    field, (x, v) = kind().fit_velocities(*scattered(f)), scattered(f, noise=0, seed=1)
    assert (field(x) - v).norm() < 0.045 * v.norm()
    assert ((field(x) - v).abs() < 2 * field.std(x)).double().mean() > 0.8
    assert field.in_envelope(x).double().mean() > 0.95 and not field.in_envelope([5.0, 5.0])
    assert field.report.explained > 0.97


def test_a_sparse_law_is_found_in_many_columns():
    f = systems.van_der_pol(14).field
    field, (x, v) = SmoothField().fit_velocities(*scattered(f, 800, 14)), scattered(f, 99, 14, 0, 1)
    assert (field(x) - v).norm() < 0.03 * v.norm()


@both
def test_names_inputs_units_and_what_users_do_next(kind, tmp_path):
    xu, v = scattered(
        lambda z: torch.stack([z[:, 1], z[:, 2] - z[:, 0], z[:, 2]], 1), 1000, 3, 0.02
    )
    x, u = pd.DataFrame(1e3 * xu[:, :2] + 7, columns=["a", "b"]), pd.DataFrame({"push": xu[:, 2]})
    v = pd.DataFrame(1e3 * v[:, [1, 0]].numpy(), columns=["b", "a"])
    kind().fit_velocities(x, v, u).save(tmp_path / "field")
    field, t = torchvf.load(tmp_path / "field"), torch.linspace(0, 3, 30).double()
    assert (field.layout.names, field.layout.input_names) == (("a", "b"), ("push",))
    orbit = 1e3 * torch.stack([0.5 + t.cos(), -t.sin()], 1) + 7
    assert_close(field.rollout(orbit[0], t, u=[0.5]), orbit, atol=40, rtol=0)
    ahead = field.forecast(orbit[:20], t[:20], t[20:], u=0.5)
    assert_close(ahead.mean, orbit[20:], atol=40, rtol=0)


@both
def test_velocities_that_are_noise_are_not_explained(kind):
    x, v = scattered(torch.neg)[0], scattered(torch.neg, seed=1)[1]
    assert kind().fit_velocities(x, v).report.explained < 0.05


def test_bad_rows_and_shapes_are_named():
    x, v = (part.numpy() for part in scattered(torch.neg, 60))
    v[3, 1] = np.nan
    with pytest.warns(UserWarning, match="left out 1 of 60 rows"):
        assert KNNField().fit_velocities(x, v).report.samples == 59
    for given, message in [
        ((x, v[1:]), "one shape"),
        ((x.T, v.T), "first axis"),
        ((x, v, [1]), "u"),
    ]:
        with pytest.raises(ValueError, match=message):
            KNNField().fit_velocities(*given)
    with pytest.raises(ValueError, match="refine=False"):
        KNNField(refine=False).fit_velocities(x, x)
