"""Denoising, forecasts and scores, against the clean trajectories behind the noise."""

import numpy as np
import pytest
import torch
from scipy.signal import savgol_filter
from torch.testing import assert_close

import torchvf
from torchvf.fields.forecasting import assimilation

SYSTEM = torchvf.systems.van_der_pol()
TRAIN = SYSTEM.sample(80, 100, duration=8)
Y, T, X0 = SYSTEM.sample(24, 100, duration=8, seed=1)
CLEAN = SYSTEM.solve(X0, T)
NOISE = float((Y - CLEAN).std())


@pytest.fixture(scope="module")
def field():
    return torchvf.KNNField().fit(TRAIN.y, TRAIN.t)


def rms(values):
    return float(torch.as_tensor(values).square().mean().sqrt())


def coverage(forecast, truth):
    return float(((forecast.lower <= truth) & (truth <= forecast.upper)).double().mean())


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).double()


def test_denoising_beats_the_best_plain_smoother(field):
    plain = min(rms(savgol_filter(Y, size, 3, axis=1) - CLEAN.numpy()) for size in (7, 11, 15, 21))
    assert rms(field.denoise(Y, T) - CLEAN) < plain / 1.5


def test_denoising_adapts_to_other_noise_than_the_fits(field):
    assert rms(field.denoise(CLEAN, T) - CLEAN) < 0.1 * NOISE
    assert rms(field.denoise(CLEAN + 4 * (Y - CLEAN), T) - CLEAN) < 0.3 * 4 * NOISE


def test_a_field_from_clean_data_forecasts_noisy_histories():
    field = torchvf.KNNField().fit(SYSTEM.solve(TRAIN.x0, T), T)
    found = field.forecast(Y[:, :30], T[:30], T[30:50])
    assert rms(found.mean - CLEAN[:, 30:50]) < 0.6 * NOISE
    assert coverage(found, CLEAN[:, 30:50]) > 0.85


def test_a_history_that_the_field_does_not_explain_is_not_forced_onto_it(field):
    assert rms(field.denoise(Y.flip(1), T) - CLEAN.flip(1)) < 1.2 * NOISE


def test_cells_gaps_and_a_whole_column_are_filled(field):
    y = Y[:3].clone()
    y[0, randn(100, 2) > 0.5], y[1, 20:70], y[2, :, 1] = torch.nan, torch.nan, torch.nan
    errors = field.denoise(y, T) - CLEAN[:3]
    assert max(map(rms, errors)) < 0.7 * NOISE


def test_ragged_uneven_trajectories_come_back_in_their_shapes_and_do_not_mix(field):
    rows = [[50], [10, 40], randn(100).argsort()[:30].tolist(), list(range(100))]
    y, t = [Y[i, at].float() for i, at in enumerate(rows)], [T[at] for at in rows]
    found = field.denoise(y, t)
    assert [(a.shape, a.dtype) for a in found] == [(a.shape, a.dtype) for a in y]
    assert rms(found[2] - CLEAN[2, rows[2]]) < 0.6 * NOISE
    for i in range(4):
        assert_close(found[i], field.denoise(y[i], t[i]), atol=1e-4, rtol=0)


def test_a_long_trajectory_has_no_seams(field):
    t = torch.arange(700) * T[1]
    clean = field.rollout(X0[0], t)
    errors = field.denoise(clean + NOISE * randn(700, 2), t + 1.7e9) - clean
    assert rms(errors) < 0.3 * NOISE
    assert errors.abs().max() < 1.2 * NOISE


@pytest.mark.parametrize("length", [1, 3, 40])
def test_the_band_covers_the_truth_and_is_not_needlessly_wide(field, length):
    found = field.forecast(Y[:, :length], T[:length], T[length : length + 50])
    truth = CLEAN[:, length : length + 50]
    assert coverage(found, truth) > 0.85
    assert rms(found.upper - found.mean) < 3 * 2 * rms(found.mean - truth)


def test_a_history_beats_its_last_sample_and_the_noisy_band_covers_samples(field):
    found = field.forecast(Y[:, :40], T[:40], T[40:], with_noise=True)
    naive = field.rollout(Y[:, 39], T[39:])[:, 1:]
    assert rms(found.mean - CLEAN[:, 40:]) < 0.6 * rms(naive - CLEAN[:, 40:])
    assert 0.9 < coverage(found, Y[:, 40:]) < 0.995


def test_a_forecast_is_laid_out_like_its_history_and_ignores_the_others(field):
    batch = field.forecast(Y[:3, :9], T[:9], T[9:14])
    alone = field.forecast(Y[1, :9], T[:9], T[9:14])
    turned = field.forecast(torchvf.Trajectories(Y[:3, :9].mT, T[:9], axes="ndt"), T[9:14])
    assert_close((alone.mean, alone.upper), (batch.mean[1], batch.upper[1]), atol=1e-3, rtol=0)
    assert_close(turned.lower, batch.lower.mT)
    assert (batch.left_envelope_at.shape, alone.left_envelope_at.shape) == ((3,), ())


def test_it_says_when_it_leaves_the_envelope_and_the_band_opens():
    y, t, _ = SYSTEM.sample(60, 30, noise=0.01, duration=1)
    field = torchvf.KNNField().fit(y, t)
    future = torch.linspace(0.2, 4, 39).double()
    found = field.forecast(y[1, :5], t[:5], future)
    assert 0.8 < found.left_envelope_at < 3
    assert rms((found.upper - found.mean)[-1]) > 10 * rms((found.upper - found.mean)[0])
    assert field.forecast(y[1, :5], t[:5], future[:4]).left_envelope_at == torch.inf


def test_one_noisy_sample_of_many_columns_is_placed_on_the_data():
    centres = 1.5 * randn(256, 2)

    def lifted(x, seed):
        clean = (-(x[..., None, :] - centres).square().sum(-1) / 2).exp()
        return clean, clean + 0.05 * randn(*clean.shape, seed=seed)

    field = torchvf.KNNField().fit(lifted(SYSTEM.solve(TRAIN.x0[:40], T[:50]), 2)[1], T[:50])
    clean, y = lifted(CLEAN[:3, :30], 1)
    assert rms(field.denoise(y, T[:30]) - clean) < 0.2 * 0.05
    found = field.forecast(y[:, :1], T[:1], T[:6])
    assert rms(found.mean - clean[:, :6]) < 0.3 * 0.05


def test_an_embedded_field_takes_and_gives_the_measured_column():
    field = torchvf.KNNField().fit(torchvf.Trajectories(TRAIN.y[..., :1], T).embed(4, 4 * T[1]))
    y, clean = Y[0, :, 0], CLEAN[0, :, 0]
    assert rms(field.denoise(y, T) - clean) < 0.6 * NOISE
    found = field.forecast(y[:50], T[:50], T[50:])
    assert found.mean.shape == (50,)
    exact = field.rollout(clean[[49, 45, 41, 37]], T[49:])[1:, 0]
    assert rms(found.mean - clean[50:]) < 1.5 * rms(exact - clean[50:])
    assert field.score(Y[..., :1], T, horizon=4) < 0.2


def test_inputs_drive_the_history_and_the_future():
    system, phases = torchvf.systems.duffing(), torch.linspace(0, 6, 60).double()[:, None]
    y, t, x0 = system.sample(60, 80, noise=0.03, u=lambda t: (1.3 * t + phases).sin())
    u = (1.3 * t + phases).sin()[..., None]
    field = torchvf.KNNField().fit(y[4:], t, u[4:])
    clean = system.solve(x0[:4], t, lambda t: (1.3 * t + phases[:4]).sin())
    found = field.forecast(y[:4, :40], t[:40], t[40:], u=u[:4, :40], future_u=u[:4, 40:])
    assert rms(found.mean - clean[:, 40:]) < 0.05 * clean.std()
    assert field.score(y[:4], t, u=u[:4]) < 0.08 < field.score(y[:4], t, u=-u[:4])
    with pytest.raises(ValueError, match="future_u"):
        field.forecast(y[:4, :40], t[:40], t[40:], u=u[:4, :40])


def test_the_score_is_near_the_noise_for_the_right_system_and_high_for_another(field):
    assert 0.9 < field.score(Y, T, horizon=4) / (NOISE / CLEAN.std()) < 1.6
    misses = (field.rollout(X0, T) - CLEAN).square().mean((1, 2)).sqrt()
    assert field.score(CLEAN, T) == pytest.approx(float(misses.mean() / CLEAN.std()), rel=0.4)
    assert field.score(Y.flip(1), T) > 0.8


def test_bad_arguments_name_their_fault(field):
    with pytest.raises(ValueError, match="history's clock"):
        field.forecast(Y[0], T, T[:5])
    with pytest.raises(TypeError, match="times to forecast"):
        field.forecast(Y[0], T)
    with pytest.raises(ValueError, match="expected 2 columns"):
        field.denoise(Y[..., :1], T)
    with pytest.raises(ValueError, match="nothing to score"):
        field.score(Y[:, :1], T[:1])
    with pytest.raises(ValueError, match="positive"):
        field.score(Y, T, horizon=0)


def test_the_horizon_may_be_a_duration(field):
    assert field.score(Y, T, horizon=np.timedelta64(2, "s")) == field.score(Y, T, horizon=2)


def test_a_future_in_the_past_is_quoted_with_its_sign(field):
    with pytest.raises(ValueError, match="got times from -3"):
        field.forecast(Y, T, [-3.0, -2.0])


def test_a_band_survives_a_linearisation_that_overflows(field, monkeypatch):
    slopes = assimilation._slopes
    monkeypatch.setattr(assimilation, "_slopes", lambda *given: 1e6 * slopes(*given).abs())
    assert coverage(field.forecast(Y[:6, :30], T[:30], T[30:40]), CLEAN[:6, 30:40]) > 0.8


def test_a_forecast_that_the_fence_stops_has_left_the_data():
    t = np.linspace(0, 1, 30)
    y = np.random.default_rng(1).uniform(0.2, 1, (10, 1, 1)) * np.exp(t)[:, None]
    field = torchvf.SmoothField().fit(y + 0.01 * randn(*y.shape).numpy(), t)
    left = field.forecast(y[0], t, np.linspace(1, 4, 31)).left_envelope_at
    assert left == pytest.approx(np.log(y.max() / y[0, 0, 0]), abs=0.3)
