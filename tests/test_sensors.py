"""Sensors as they are: holds, copies, constants, and noise that grows with the value."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter
from torch.testing import assert_close

import torchvf
from torchvf import Trajectories, systems
from torchvf.inference.sensors import Sensors

VDP = systems.van_der_pol()
Y, T, X0 = VDP.sample(12, 100, noise=0.03, duration=8)
X = VDP.solve(X0, T)
NOISE = torch.randn(X.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
BLOOMS = systems.System(
    systems.lotka_volterra().equations,
    lambda rng, n: rng.uniform([0.01, 0.5], [0.3, 0.6], (n, 2)),
    20.0,
    ("prey", "predator"),
)
BLOOM, DAYS, _ = BLOOMS.sample(12, 100, noise=0)
COUNTED = BLOOM * (0.05 * NOISE).exp()


def error(found, truth):
    return float((found - truth).norm() / truth.norm())


def logged(x):
    """With a constant first, and with the first column again in other units, sign reversed."""
    return torch.cat([torch.full_like(x[..., :1], 7), x, 3 - 2.54 * x[..., :1]], -1)


@cache
def fitted(kind, warped, spare):
    y, t = (COUNTED, DAYS) if warped else (Y, T)
    return getattr(torchvf, kind)().fit(logged(y) if spare else y, t)


@pytest.mark.parametrize("warped", [False, True])
@pytest.mark.parametrize("kind", ["KNNField", "SmoothField"])
def test_a_constant_and_a_copy_change_nothing(kind, warped, tmp_path):
    plain, (y, t) = fitted(kind, warped, False), (COUNTED, DAYS) if warped else (Y, T)
    fitted(kind, warped, True).save(tmp_path / "field.safetensors")
    field, y, t = torchvf.load(tmp_path / "field.safetensors"), y[:2, :40], t[:40]
    assert_close(field(logged(y)), logged(plain(y)) - logged(0 * y), rtol=1e-4, atol=1e-6)
    assert_close(field.std(logged(y))[..., 1:3], plain.std(y), rtol=1e-4, atol=1e-6)
    assert error(field.denoise(logged(y), t), logged(plain.denoise(y, t))) < 2e-3
    ahead = field.forecast(logged(y[:, :30]), t[:30], t[30:])
    assert error(ahead.mean, logged(plain.forecast(y[:, :30], t[:30], t[30:]).mean)) < 5e-3
    assert (ahead.lower <= ahead.upper).all()


def test_an_angle_may_follow_a_constant_column():
    y = torch.cat([torch.ones_like(Y[..., :1]), Y], -1)
    field = torchvf.KNNField().fit(Trajectories(y, T, periods={1: 20.0}))
    turned = y[0] + torch.tensor([0, 20.0, 0])
    for f in field, torchvf.ResidualField(field):
        assert_close(f(turned), f(y[0]))
    assert error(field(y)[..., 1:], VDP.field(y[..., 1:])) < 0.1


def test_a_column_that_parts_from_its_twin_late_in_large_data_is_kept():
    y = np.random.default_rng(0).normal(size=(400, 100, 1)).repeat(3, 2)
    y[..., 2] = 0
    for run in range(0, 400, 133):
        parted = y.copy()
        parted[run, 50:, 1:] += 1
        assert len(Sensors.of(Trajectories(parted, 1.0)).kept) == 3


@pytest.mark.parametrize("kind", ["KNNField", "SmoothField"])
def test_values_that_span_decades_are_followed_from_their_smallest(kind):
    field = fitted(kind, True, False)
    assert (field.rollout(BLOOM[:, 0], DAYS) / BLOOM).log().std() < (0.3 if "KNN" in kind else 0.03)
    ahead = field.forecast(COUNTED[:, :30], DAYS[:30], DAYS[30:])
    assert (ahead.lower > 0).all()
    assert ((ahead.lower < BLOOM[:, 30:]) & (BLOOM[:, 30:] < ahead.upper)).double().mean() > 0.85
    assert (field.denoise(COUNTED, DAYS) / BLOOM).log().std() < 0.04
    assert ((field(BLOOM) - BLOOMS.field(BLOOM)).abs() < 2 * field.std(BLOOM)).double().mean() > 0.8


def test_all_that_reads_a_warped_chart_answers_in_the_users_units():
    field, x = fitted("SmoothField", True, True), logged(BLOOM[0])
    truth = torch.vmap(torch.func.jacrev(BLOOMS.field))(BLOOM[0])
    assert error(fitted("SmoothField", True, False).jacobian(BLOOM[0]), truth) < 0.02
    along = field.tangent(x) @ (field.tangent(x).mT @ field(x)[..., None])
    assert error(along[..., 0], field(x)) < 0.05
    assert field.in_envelope(x).all()
    assert (field.sample(100)[0][:, 1:3] > 0).all()
    table = field.equations().table.set_index(["column", "term"]).coefficient
    assert table["y3"].to_dict() == pytest.approx({"y3": -1, "y2*y3": 1}, abs=0.02)
    net = torchvf.MLP(field)
    assert net(x).shape == x.shape
    assert (net(x)[:, 0] == 0).all()


def test_noise_in_proportion_to_the_value_is_weighed():
    field = torchvf.SmoothField().fit(X * (1 + 0.1 * NOISE), T)
    assert error(field(X), VDP.field(X)) < 0.01
    small, large = field.chart.noise_factor(torch.tensor([[0.3, 0.3], [2.0, 2.0]]).double())
    assert (large > 5 * small).all()
    assert "noise_law" not in fitted("SmoothField", False, False).chart._modules


@pytest.mark.parametrize("phase", [0, 3])
def test_a_held_column_counts_only_when_it_is_updated(phase):
    y = Y.clone()
    y[..., 1] = Y[:, (torch.arange(100) + phase) // 5 * 5 - phase, 1]
    field = torchvf.SmoothField().fit(y, T)
    assert error(field(X), VDP.field(X)) < 0.02
    assert error(field.denoise(y, T), X) < 0.02


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.floats(0.01, 0.3))
def test_rounding_saturation_counts_and_steps_are_neither_holds_nor_decades(seed, step):
    rng, x = np.random.default_rng(seed), Y[..., 0].numpy()
    columns = [
        np.round(x / step) * step,
        x.clip(-step, 1),
        rng.poisson(np.exp(3 * x) * step / 10).clip(max=60),
        rng.normal(size=(12, 10)).repeat(10, 1),
        rng.exponential(size=x.shape) * (rng.random(x.shape) < step),
    ]
    sensors = Sensors.of(Trajectories(np.stack(columns, 2), T))
    assert not len(sensors.held)
    assert sensors.warp is None or not sensors.warp.gain[:4].any()


def test_a_kicked_population_over_decades_has_its_drift_in_its_own_units():
    """``d log x = −0.5 log x dt + 1.5 dW``, so Itô's term is a large part of the drift."""
    noise = np.random.default_rng(0).normal(size=8000)
    logs = lfilter([1.5 * (1 - np.exp(-0.1)) ** 0.5], [1, -np.exp(-0.05)], noise)
    field, x = torchvf.SmoothField().fit(np.exp(logs), 0.1), torch.tensor([[0.1], [1.0]]).double()
    assert field.chart.is_warped
    assert_close(field(x), x * (1.125 - 0.5 * x.log()), rtol=0.15, atol=0)
    assert_close(field.diffusion(x)[..., 0], 2.25 * x**2, rtol=0.15, atol=0)
    assert (field.simulate(x, np.arange(20.0)) > 0).all()
