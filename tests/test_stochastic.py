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


def test_simulated_paths_have_the_fitted_law(relaxing):
    paths = relaxing.simulate(torch.ones(4000, 1).double(), [0.0, 0.5, 4.0])[..., 0]
    rate, kicks = -relaxing.jacobian([0.0]).item(), relaxing.diffusion([0.0]).item()
    assert paths[:, 1].mean() == pytest.approx(
        relaxing.rollout([1.0], [0, 0.5])[1].item(), abs=0.03
    )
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


@pytest.mark.parametrize(("size", "memory"), [(0.6, 0.0), (0.07, 0.9)])
def test_noise_in_the_sensors_is_no_diffusion(size, memory):
    x, t, x0 = systems.van_der_pol().sample(20, 200, noise=0, duration=10)
    noise = lfilter([(1 - memory**2) ** 0.5], [1, -memory], noisy(np.zeros(x.shape), size), axis=1)
    field = SmoothField().fit(x.numpy() + noise, t)
    assert not field.diffusion(x0).any()
    assert field.simulate(x0, t[:5]).equal(field.rollout(x0, t[:5]))


def test_forecasts_follow_the_law_of_the_process(relaxing):
    x = relaxation(60, 34, seed=3)
    t = 0.2 * np.arange(34)
    forecast = relaxing.forecast(noisy(x[:, :20], 0.3), t[:20], t[20:])
    inside = (forecast.lower.numpy() < x[:, 20:]) & (x[:, 20:] < forecast.upper.numpy())
    assert 0.92 < inside.mean() < 0.98 and inside[:, 0].mean() > 0.85
    assert (forecast.upper - forecast.lower)[:, -1].mean() == pytest.approx(2.77, rel=0.12)
    assert forecast.mean[:, -1].abs().mean() < 0.08


def test_denoising_is_as_good_as_the_true_smoother(relaxing):
    x = relaxation(10, 100, seed=3)
    y, t = noisy(x, 0.3), 0.2 * np.arange(100)
    prior = 0.5 * np.exp(-abs(t - t[:, None]))
    best = prior @ np.linalg.solve(prior + 0.09 * np.eye(100), y)
    assert miss(relaxing.denoise(y, t), x) < 1.03 * miss(best, x)


def spring(x):
    return np.stack([x[..., 1], -4 * x[..., 0] - 0.5 * x[..., 1]], -1)


def test_a_forced_resonator_keeps_its_damping_under_uneven_times_and_missing_cells():
    rng = np.random.default_rng(0)
    x = sample(spring, lambda x: np.array([0, 1.0]), np.zeros((20, 2)), 0.05, 600, parts=1)
    rows = np.sort(rng.random((20, 600)).argsort(1)[:, :150], 1)
    y = noisy(np.take_along_axis(x, rows[..., None], 1), 0.1)
    y[rng.random(y.shape) < 0.15] = np.nan
    field = KNNField().fit(y, 0.05 * rows)
    assert field.jacobian([0.0, 0.0]).trace() == pytest.approx(-0.5, abs=0.15)
    assert miss(field(x[0]), spring(x[0])) < 0.05
    assert miss(field.diffusion([0.0, 0.0]), np.diag([0, 1.0])) < 0.15


def test_the_diffusion_follows_the_state_and_the_drift_an_input():
    level = np.linspace(1, 2, 30)[:, None]
    x = sample(lambda x: x * (level - x), lambda x: 0.3 * x, level, 0.15, 200)
    field = SmoothField().fit(noisy(x, 0.04), 0.15, level)
    probes = np.array([[0.9], [1.5], [2.2]])
    assert miss(field.diffusion(probes, [1.5])[..., 0], (0.3 * probes) ** 2) < 0.15
    assert miss(field(probes, u=[1.5]), probes * (1.5 - probes)) < 0.15
    ends = field.simulate(np.ones((200, 1)), [0, 8], u=[2.0])[:, 1]
    assert ends.mean() == pytest.approx(2, abs=0.15)
    steered = field.simulate(np.ones((200, 1)), [0, 8], u=lambda t, x: 0 * x + 2)[:, 1]
    torch.testing.assert_close(steered, ends)


def test_an_angle_that_slips():
    def tilt(x):
        return 0.6 - np.sin(x)

    x = sample(tilt, lambda x: 0.8, np.zeros((20, 1)), 0.2, 300)
    data = torchvf.Trajectories(noisy(x, 0.1) % (2 * np.pi), 0.2, periods={0: 2 * np.pi})
    field = SmoothField().fit(data)
    assert miss(field(x[0]), tilt(x[0])) < 0.15
    assert field.diffusion([1.0]).item() == pytest.approx(0.64, rel=0.12)


def test_several_sensors_of_a_plane():
    mixing = np.random.default_rng(0).standard_normal((2, 6))
    x = sample(spring, lambda x: np.array([0.3, 1.0]), np.zeros((12, 2)), 0.1, 200, parts=2)
    field = SmoothField().fit(noisy(x @ mixing, 0.3), 0.1)
    states, expected = x[0] @ mixing, mixing.T @ np.diag([0.09, 1.0]) @ mixing
    assert miss(field(states), spring(x[0]) @ mixing) < 0.1
    assert miss(field.diffusion(states[0]), expected) < 0.15
    assert field.scales.noise.mean() == pytest.approx(0.3, rel=0.05)
    assert miss(field.draws(1)[0](states), spring(x[0]) @ mixing) < 0.2


def test_many_columns_with_kicks_of_their_own():
    def chain(x):
        return np.roll(x, 1, -1) - 1.5 * x

    x = sample(chain, np.ones_like, np.zeros((30, 10)), 0.2, 150, parts=2)
    field = KNNField().fit(noisy(x, 0.1), 0.2)
    assert miss(field(x[0]), chain(x[0])) < 0.16
    assert miss(field.diffusion(x[0, 0]), np.eye(10)) < 0.15


def test_dense_samples_under_heavy_noise():
    kicks = 0.005**0.5 * np.random.default_rng(0).standard_normal((4, 40_000, 1))
    field = SmoothField().fit(noisy(lfilter([1], [1, -0.995], kicks, axis=1), 0.7), 0.005)
    assert field([0.7]).item() == pytest.approx(-0.7, abs=0.13)
    assert field.diffusion([0.0]).item() == pytest.approx(1, abs=0.15)
    assert field.scales.noise.item() == pytest.approx(0.7, rel=0.03)
