"""Each messy form of a data set gives nearly the field that its clean form gives."""

import numpy as np
import pytest
import torch

import torchvf
from torchvf import Trajectories, systems

SYSTEM = systems.van_der_pol()
Y, T, X0 = (part.numpy() for part in SYSTEM.sample(30, 80, noise=0.03))
CLEAN = SYSTEM.solve(X0, T).numpy()
PROBES = torch.tensor(CLEAN[:, 2::5]).reshape(-1, 2)
CHANCE, NOISE = (
    np.random.default_rng(0).random(Y.shape),
    np.random.default_rng(1).normal(size=Y.shape),
)
KEPT = CHANCE[..., 0] < 0.7
GAPS = np.abs(np.arange(80) - np.linspace(8, 70, 30).round()[:, None]) < 5
LENGTHS = [1, 2, 5] + [80] * 30

VARIANTS = {  # y and t
    "ragged": ([Y[i % 30, -m:] for i, m in enumerate(LENGTHS)], [T[-m:] for m in LENGTHS]),
    "missing cells": (np.where(CHANCE < 0.3, np.nan, Y), T),
    "missing runs": (np.where(GAPS[..., None], np.nan, Y), T),
    "uneven": ([y[kept] for y, kept in zip(Y, KEPT, strict=True)], [T[kept] for kept in KEPT]),
    "times equal but for rounding": (Y[:, np.r_[:80, 40]], np.r_[T, T[40] + 1e-15]),
    "unequal noise": (CLEAN + (Y - CLEAN) * [0.1, 1.4], T),
    "no noise": (CLEAN, T),
    "glitches": (Y + (CHANCE < 0.01) * 5 * np.sign(NOISE), T),
    "constant column": (np.dstack([Y, np.full_like(KEPT, 7, float)]), T),
    "noise column": (np.dstack([Y, NOISE[..., 0]]), T),
}


@pytest.fixture(scope="module", params=["KNNField", "SmoothField"])
def estimator(request):
    return getattr(torchvf, request.param)


@pytest.fixture(scope="module")
def clean(estimator):
    return estimator().fit(Y, T)


def error(found, truth):
    return float((found - truth).norm() / truth.norm())


@pytest.mark.parametrize("name", VARIANTS)
def test_a_messy_form_is_nearly_as_accurate(estimator, clean, name):
    data, truth = Trajectories(*VARIANTS[name]), SYSTEM.field(PROBES)
    probes = torch.cat([PROBES, data.y[: len(PROBES), 2:]], 1)
    usual = max(error(clean(PROBES), truth), 0.0025)  # this sample's own error is luckily small
    assert error(estimator().fit(data)(probes)[:, :2], truth) < 2 * usual


def test_units_offsets_and_copies_do_not_change_the_field(estimator):
    unit, offset = torch.tensor([1e-3, 1e3]).double(), torch.tensor([50.0, -1e9]).double()
    y = torch.tensor(np.r_[Y, Y[:9]]) * unit + offset
    found = estimator().fit(y, 1.7e9 + 1e6 * T)(PROBES * unit + offset) * 1e6 / unit
    assert error(found, estimator().fit(Y + 1e4, T)(PROBES + 1e4)) < 1e-3


def test_a_few_visits_of_many_subjects_with_missing_cells(estimator, clean):
    rng = np.random.default_rng(0)
    y, t, _ = (part.numpy() for part in SYSTEM.sample(400, 100, noise=0.03))
    y[rng.random(y.shape) < 0.3] = np.nan
    visits = [rng.choice(100, rng.integers(5, 11), replace=False) for _ in y]
    field = estimator().fit(
        [own[at] for own, at in zip(y, visits, strict=True)], [t[at] for at in visits]
    )
    truth = SYSTEM.field(PROBES)
    assert error(field(PROBES), truth) < 2 * max(error(clean(PROBES), truth), 0.0025)


def test_a_system_at_rest_does_not_move(estimator):
    assert (estimator().fit(np.ones_like(Y), T)(torch.ones(2)) == 0).all()
    paths = estimator().fit(1 + 0.01 * NOISE, T).rollout(torch.ones(2), T)
    assert (paths - 1).abs().max() < 0.02


def test_wrapped_angles_give_a_periodic_field(estimator):
    system, t = systems.pendulum(), np.linspace(0, 6, 80)
    states = system.solve(np.random.default_rng(0).uniform([-3, -4], [3, 4], (30, 2)), t)
    y = states.numpy() + 0.03 * NOISE
    y[..., 0] %= 2 * np.pi
    field = estimator().fit(Trajectories(y, t, periods={0: 2 * np.pi}))
    assert error(field(states), system.field(states)) < 0.03


def test_a_forcing_that_was_never_seen(estimator):
    def sample(n, seed, noise):
        rates = torch.tensor(np.random.default_rng(seed).uniform(0.4, 2, (n, 1)))
        y, t, _ = systems.duffing().sample(
            n, 100, noise=noise, seed=seed, u=lambda t: (rates * t).sin() / 2
        )
        return y, t, (rates * t).sin()[..., None] / 2

    truth, t, u = sample(5, seed=1, noise=0)
    field = estimator().fit(*sample(30, seed=0, noise=0.03))
    assert error(field.rollout(truth[:, 0], t, u=u), truth) < 0.05


def test_a_parameter_between_those_seen(estimator):
    system, mu = systems.hopf(), np.repeat([0.0, 0.25, 0.5, 0.75], 12)[:, None]
    y, t, x0 = system.sample(48, 80, noise=0.03, u=mu)
    found = estimator().fit(y, t, mu).rollout(x0[:8], t, u=[0.37])
    assert error(found, system.solve(x0[:8], t, [0.37])) < 0.05


def test_one_measured_column_is_forecast_through_delays(estimator):
    t = np.arange(1500) / 10
    x = torch.tensor(np.exp(-t / 100) * np.sin(t))
    noisy = x.numpy() + np.random.default_rng(0).normal(0, 0.005, len(t))
    field = estimator().fit(Trajectories(noisy, t).embed())
    future = np.arange(400, 550)
    history = -x[330:400]  # another run of the same linear system
    assert error(field.forecast(history, t[330:400], t[future]).mean, -x[future]) < 0.05


def test_slowly_sampled_runs_count_beside_a_dense_one(estimator):
    dense = SYSTEM.sample(1, 3000, noise=0.03, seed=1)
    field = estimator().fit([dense.y[0], *Y], [dense.t, *[T] * len(Y)])
    assert error(field(PROBES), SYSTEM.field(PROBES)) < 0.04


def test_logarithmic_times_are_used_to_their_end(estimator):
    t = np.logspace(-3, 0.7, 60)
    y = torch.tensor(np.linspace(1, 2, 10)[:, None, None] * np.exp(-t / 2)[:, None])
    assert error(estimator().fit(y, t)(y), -y / 2) < 0.01


def test_wide_constant_data_do_not_move(estimator):
    assert (estimator().fit(np.ones((2, 10, 400)), 0.1)(torch.ones(400)) == 0).all()


def test_runs_without_one_column_do_not_spoil_the_others(estimator, clean):
    y, truth = np.r_[Y, Y[:15] * [1.01, np.nan]], SYSTEM.field(PROBES)
    assert error(estimator().fit(y, T)(PROBES), truth) < 2 * error(clean(PROBES), truth)


def test_a_column_that_leaves_no_whole_state_is_named(estimator):
    y = Y.copy()
    y[:15, :, 0] = y[15:, :, 1] = y[15, :, 0] = np.nan
    with pytest.raises(ValueError, match=r"column 'y1' is missing in 53.3%"):
        estimator().fit(y, T)


@pytest.mark.parametrize("validation", [(Y[:, :1], T[:1]), (Y, 1000 * T)])
def test_validation_data_without_a_step_are_refused(estimator, validation):
    with pytest.raises(ValueError, match="validation needs"):
        estimator().fit(Y, T, validation=validation)


def test_a_channel_that_is_dead_in_some_runs_is_filled_from_the_others(estimator):
    system = systems.van_der_pol(24)
    y, t, _ = system.sample(40, 80, noise=0.03)
    x, holed = system.sample(20, 20, noise=0, seed=1).y, y.clone()
    holed[::2, :, 3] = holed[1::4, :, 8] = torch.nan
    whole, filled = (estimator().fit(data, t)(x) for data in (y, holed))
    assert error(filled, system.field(x)) < max(0.03, 1.3 * error(whole, system.field(x)))


@pytest.mark.parametrize("fast", [50, 250])
def test_a_brief_transient_in_dense_clean_data_is_not_averaged_away(estimator, fast):
    t, rates = np.linspace(0, 4, 2000), np.array([0.5, fast])
    y = np.random.default_rng(0).uniform(-1, 1, (30, 1, 2)) * np.exp(-t[:, None] * rates)
    x = torch.tensor(y[:, :6])
    assert error(estimator().fit(y, t)(x), -x * torch.tensor(rates)) < 0.15
