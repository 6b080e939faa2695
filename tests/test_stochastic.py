"""Noise in the dynamics: the drift, the diffusion, and what is built on them."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import torchvf
from torchvf import KNNField, SmoothField, systems


def sample(f, g, x0, step, count, parts=4, seed=0):
    """Paths ``(n, count, D)`` of ``dx = f dt + g dW`` with diagonal ``g``, by Heun's rule."""
    rng, x, h, path = np.random.default_rng(seed), np.array(x0, float), step / parts, []
    for _ in range(count):
        path.append(x)
        for _ in range(parts):
            kick = g(x) * h**0.5 * rng.standard_normal(x.shape)
            x = x + h * f(x + (h * f(x) + kick) / 2) + kick
    return np.stack(path, 1)


def noisy(x, sigma, seed=1):
    return x + sigma * np.random.default_rng(seed).standard_normal(x.shape)


def miss(guess, truth):
    return np.linalg.norm(np.asarray(guess) - truth) / np.linalg.norm(truth)


def relaxation(n=20, count=400, width=1, seed=0):
    starts = np.random.default_rng(seed + 9).normal(0, 0.7, (n, width))
    return sample(np.negative, np.ones_like, starts, 0.2, count, seed=seed)


@pytest.fixture(scope="module")
def relaxing():
    return SmoothField().fit(noisy(relaxation(), 0.3), 0.2)


def test_a_relaxation_gives_its_drift_and_both_noises(relaxing):
    assert relaxing.jacobian([0.3]).item() == pytest.approx(-1, abs=0.12)
    assert relaxing.diffusion([0.3]).item() == pytest.approx(1, abs=0.12)
    assert relaxing.scales.noise.item() == pytest.approx(0.3, abs=0.03)
    assert 0.01 < relaxing.std([0.7]).item() < 0.1


def test_neighbours_find_it_too():
    field = KNNField().fit(noisy(relaxation(), 0.3), 0.2)
    assert field([0.7]).item() == pytest.approx(-0.7, abs=0.1)
    assert field.diffusion([0.7]).item() == pytest.approx(1, abs=0.12)


def test_simulated_paths_have_the_fitted_law(relaxing):
    paths = relaxing.simulate(torch.ones(4000, 1).double(), [0.0, 0.5, 4.0])[..., 0]
    rate, kicks = -relaxing.jacobian([0.0]).item(), relaxing.diffusion([0.0]).item()
    assert paths[:, 1].mean() == pytest.approx(relaxing.rollout([1.0], [0, 0.5])[1, 0], abs=0.03)
    assert paths[:, 2].var() == pytest.approx(kicks / (2 * rate), rel=0.08)


def test_a_simulation_depends_on_its_seed_alone(relaxing):
    state, t = torch.get_rng_state(), np.arange(5.0)
    first, again, other = (relaxing.simulate([0.0], t, seed=seed) for seed in (1, 1, 2))
    assert first.shape == (5, 1) and first.equal(again) and not first.equal(other)
    assert state.equal(torch.get_rng_state())


@pytest.mark.parametrize(
    ("t", "seed", "message"),
    [([1, 0], 0, "must rise"), ([0, 1e9], 0, "past the limit"), ([0, 1], 0.5, "whole number")],
)
def test_a_simulation_refuses_what_it_cannot_do(relaxing, t, seed, message):
    with pytest.raises(ValueError, match=message):
        relaxing.simulate([0.0], t, seed=seed)


def test_the_diffusion_is_saved(relaxing, tmp_path):
    relaxing.save(tmp_path / "field.safetensors")
    loaded = torchvf.load(tmp_path / "field.safetensors")
    assert loaded.simulate([0.5], [0, 1, 2]).equal(relaxing.simulate([0.5], [0, 1, 2]))


@pytest.mark.parametrize(("size", "memory"), [(0.05, 0.0), (0.6, 0.0), (0.07, 0.9)])
def test_noise_in_the_sensors_is_no_diffusion(size, memory):
    x, t, x0 = systems.van_der_pol().sample(20, 200, noise=0, duration=10)
    noise = lfilter([(1 - memory**2) ** 0.5], [1, -memory], noisy(np.zeros(x.shape), size), axis=1)
    field = SmoothField().fit(x.numpy() + noise, t)
    assert not field.diffusion(x0).any()
    assert field.simulate(x0, t[:5]).equal(field.rollout(x0, t[:5]))


def test_forecasts_follow_the_law_of_the_process(relaxing):
    x = relaxation(100, 34, seed=3)
    t = 0.2 * np.arange(34)
    forecast = relaxing.forecast(noisy(x[:, :20], 0.3), t[:20], t[20:])
    inside = (forecast.lower.numpy() < x[:, 20:]) & (x[:, 20:] < forecast.upper.numpy())
    assert 0.92 < inside.mean() < 0.98 and inside[:, 0].mean() > 0.9
    assert (forecast.upper - forecast.lower)[:, -1].mean() == pytest.approx(2.77, rel=0.12)
    assert forecast.mean[:, -1].abs().mean() < 0.08


def test_denoising_is_as_good_as_the_true_smoother(relaxing):
    x = relaxation(10, 100, seed=3)
    y, t = noisy(x, 0.3), 0.2 * np.arange(100)
    prior = 0.5 * np.exp(-abs(t - t[:, None]))
    best = prior @ np.linalg.solve(prior + 0.09 * np.eye(100), y)
    assert miss(relaxing.denoise(y, t), x) < 1.03 * miss(best, x)
