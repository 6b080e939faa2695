"""Error bars hold where a fit's assumptions do not."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import torchvf
from torchvf import systems
from torchvf.inference.residuals import redundancy

TOGGLE = systems.System(
    lambda a, b: [3 / (1 + b**2) - a, 3 / (1 + a**2) - b],
    lambda rng, n: rng.uniform(0.1, 4, (n, 2)),
    5.0,
    ("a", "b"),
)


def covered(field, system, x):
    return float(((field(x) - system.field(x)).abs() < 1.96 * field.std(x)).double().mean())


@pytest.mark.parametrize("memory", [0.0, 0.5, 0.8])
def test_redundancy_is_the_variance_of_a_mean_over_that_of_white_noise(memory):
    noise = lfilter([1], [1, -memory], np.random.default_rng(0).normal(size=(40, 200, 2)), 1)
    padded = torch.constant_pad_nd(torch.tensor(noise), (0, 0, 0, 50))
    assert redundancy(padded) == pytest.approx((1 + memory) / (1 - memory), rel=0.1)


def test_filtered_noise_widens_the_band():
    system = systems.pendulum()
    x, t, _ = system.sample(12, 60, noise=0)
    noise = lfilter([0.6], [1, -0.8], np.random.default_rng(0).normal(size=x.shape), 1)
    assert covered(torchvf.SmoothField().fit(x.numpy() + 0.05 * noise, t), system, x) > 0.85


def test_std_and_draws_count_the_doubt_about_the_terms(tmp_path):
    y, t, x0 = TOGGLE.sample(4, 40, noise=0.08)
    torchvf.SmoothField().fit(y, t).save(tmp_path / "field.safetensors")
    field, x = torchvf.load(tmp_path / "field.safetensors"), TOGGLE.solve(x0, t)[:, ::3]
    spread = torch.stack([draw(x) for draw in field.draws(300)]).std(0)
    assert (spread / field.std(x)).median() == pytest.approx(1, abs=0.1)
    wide, velocity, share = field.std(x), field(x), covered(field, TOGGLE, x)
    del field.model.omitted
    assert (wide / field.std(x)).mean() > 1.05
    assert share > covered(field, TOGGLE, x)
    assert field(x).equal(velocity)


def test_an_exact_law_keeps_tight_error_bars():
    system = systems.van_der_pol()
    y, t, x0 = system.sample(20, 80, noise=0.03)
    field, x = torchvf.SmoothField().fit(y, t), system.solve(x0, t)
    assert field.std(x).norm() < 0.008 * system.field(x).norm()
    assert covered(field, system, x) > 0.9


def test_a_history_far_from_the_data_gets_a_band_wider_than_they_are():
    system = systems.van_der_pol()
    y, t, _ = system.sample(1, 100, noise=0.02, duration=1)
    other = system.solve(-3 * y[0, 0] / y[0, 0].norm(), 4 * t)
    ahead = torchvf.KNNField().fit(y, t).forecast(other[:20], 4 * t[:20], 4 * t[20:])
    assert ((ahead.lower < other[20:]) & (other[20:] < ahead.upper)).double().mean() > 0.8
