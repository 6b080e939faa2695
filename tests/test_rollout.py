"""Rollouts of fitted fields, and the forms in which users give states, times and inputs."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close
from torchdiffeq import odeint

import torchvf

SYSTEM, FORCED = torchvf.systems.lotka_volterra(), torchvf.systems.duffing()
Y, T, X0 = SYSTEM.sample(40, 80, noise=0.01)
FEW = T[:12]


@pytest.fixture(scope="module")
def field():
    return torchvf.KNNField().fit(torchvf.Trajectories(Y, T, names=SYSTEM.names))


@pytest.fixture(scope="module")
def forced():
    phases = torch.linspace(0, 6, 60).double()[:, None]
    y, t, _ = FORCED.sample(60, 80, noise=0.01, u=lambda t: (1.3 * t + phases).sin())
    return torchvf.KNNField().fit(y, t, (1.3 * t + phases).sin()[..., None])


def test_it_matches_odeint_and_the_truth(field):
    path = field.rollout(X0[:3], T[:40])
    reference = odeint(field, X0[:3], T[:40], rtol=1e-7, atol=1e-7).transpose(0, 1)
    assert_close(path, reference, atol=2e-3, rtol=0)
    assert_close(path, SYSTEM.solve(X0[:3], T[:40]), atol=0.05, rtol=0)


def test_epoch_times_dates_and_times_per_row_change_nothing(field):
    seconds = np.arange(4)
    expected = field.rollout(X0[:2], seconds)
    dates = np.datetime64("2020-01-01") + seconds.astype("timedelta64[s]")
    for t in (seconds + 1.7e9, dates, np.stack([seconds, seconds + 5])):
        assert_close(field.rollout(X0[:2], t), expected)


def test_falling_times_retrace_the_path(field):
    path = field.rollout(X0[:3], FEW)
    assert_close(field.rollout(path[:, -1], FEW.flip(0)), path.flip(1), atol=2e-3, rtol=0)


def test_the_pull_attracts_backward_in_time_too(field):
    assert field.rollout([9.0, 9.0], [0, -5])[-1].norm() < 4


def test_a_failed_row_is_named_and_spares_the_others(field):
    t = torch.stack([FEW, FEW * 1e9, FEW])
    with pytest.warns(RuntimeWarning, match="row 1 blew up or would need over"):
        paths = field.rollout(X0[:3], t)
    assert paths[1, 1:].isnan().all()
    assert_close(paths[::2], field.rollout(X0[:3:2], FEW))


def test_more_rows_than_one_chunk_keep_their_order(field, monkeypatch):
    expected = field.rollout(X0[:7], FEW), field(X0[:7])
    monkeypatch.setattr(type(field), "chunk_rows", 3)
    assert_close((field.rollout(X0[:7], FEW), field(X0[:7])), expected)


def test_a_frame_of_states_is_matched_by_name(field):
    frame = pd.DataFrame({"predator": X0[:, 1].numpy(), "prey": X0[:, 0].numpy()})
    assert field(frame).equal(field(X0))
    with pytest.raises(ValueError, match="expected the columns 'prey', 'predator'"):
        field(frame.rename(columns={"prey": "hare"}))


def test_an_unseen_forcing_is_followed(forced):
    t, x0 = torch.linspace(0, 5, 60).double(), torch.tensor([0.3, -0.2]).double()
    truth = FORCED.solve(x0, t, lambda t: 0.7 * (0.9 * t).cos()[None])
    assert_close(forced.rollout(x0, t, u=0.7 * (0.9 * t).cos()), truth, atol=0.06, rtol=0)


def test_constant_inputs_have_many_spellings(forced):
    x0, u = X0[:3] / 2, torch.tensor([0.1, -0.3, 0.4]).double()
    expected = torch.stack([forced.rollout(x, FEW, u=float(a)) for x, a in zip(x0, u, strict=True)])
    for given in (u, u[:, None], u[:, None, None], u[:, None].expand(3, len(FEW))):
        assert_close(forced.rollout(x0, FEW, u=given), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"t": 1.0}, "every time at which to report"),
        ({"t": []}, "shape"),
        ({"t": [0, 2, 1]}, "in order"),
        ({"t": [0, np.inf]}, "finite"),
        ({"u": None}, "pass u="),
        ({"u": [0.0, 0.1, 0.2]}, "each start or one for each time"),
        ({"u": np.zeros(5)}, "expected u of shape"),
        ({"u": np.nan}, "NaN"),
        ({"tolerance": 0}, "tolerance > 0"),
    ],
)
def test_bad_arguments_name_their_fault(forced, options, message):
    with pytest.raises(ValueError, match=message):
        forced.rollout(X0[:3], **{"t": [0, 1, 2], "u": 0.0} | options)


def test_the_gradient_in_time_is_that_of_odeint(field):
    pace = torch.tensor(1.0, requires_grad=True)
    paths = field.rollout(X0[0], pace * FEW), odeint(field, X0[0], pace * FEW, rtol=1e-6)
    assert_close(*(torch.autograd.grad(path.sum(), pace) for path in paths), atol=0, rtol=1e-2)


@pytest.mark.parametrize("t", [FEW + 1, (FEW + 1).flip(0)])
def test_feedback_matches_odeint_with_its_gradients(forced, t):
    gains = torch.tensor([0.2, 0.5, 0.8], dtype=torch.float64, requires_grad=True)

    def law(t, x):
        return 0.3 * t.sin() - gains * x[..., 1]

    def closed(t, x):
        return forced(x, u=law(t, x), pull=False)

    ours = forced.rollout(X0[:3] / 2, t, u=law, pull=False)
    theirs = odeint(closed, X0[:3] / 2, t, method="rk4").transpose(0, 1)
    assert_close(ours, theirs, atol=2e-3, rtol=0)
    slopes = (torch.autograd.grad(path.sum(), gains) for path in (ours, theirs))
    assert_close(*slopes, atol=0.02, rtol=0.02)


def test_feedback_takes_each_rows_own_times_and_spares_rows_beside_a_nan(forced):
    x0, t = torch.cat([X0[:2] / 2, X0[:1] * torch.nan]), FEW + torch.arange(3)[:, None]
    paths = forced.rollout(x0, t, u=lambda t, x: 0.5 * t.cos())
    assert_close(paths, forced.rollout(x0, t, u=0.5 * t.cos()), atol=2e-3, rtol=0, equal_nan=True)
    with pytest.raises(ValueError, match="one input for each state"):
        forced.rollout(x0, FEW, u=lambda t, x: x)
