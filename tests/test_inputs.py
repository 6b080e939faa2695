"""Inputs that are held, ramped or late are found so, and act so in rollouts and forecasts."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy.signal import lsim
from torch.testing import assert_close

import torchvf
from torchvf import KNNField, SmoothField

STEP = 0.1


def respond(u, held, lag=0, gain=(0, 1)):
    """``x'' + x' + x = u`` from rest, exactly."""
    acting = np.r_[[u[0]] * lag, u[: len(u) - lag]]
    plant = [[0, 1.0], [-1, -1]], np.array(gain)[:, None], np.eye(2), np.zeros((2, 1))
    return lsim(plant, acting, STEP * np.arange(len(u)), interp=not held)[1]


def signal(kind, seed, count=1500):
    rng = np.random.default_rng(seed)
    if kind == "waves":
        return np.sin(np.outer(STEP * np.arange(count), rng.uniform(0.2, 6, 12))).sum(1) / 2
    dwell = {"steps": 100, "bits": 3, "white": 1}[kind]
    return np.repeat(rng.choice([0, 1, 2, 3.0], count // dwell + 1), dwell)[:count]


def noisy(x):
    return x + 0.02 * x.std(0) * np.random.default_rng(0).standard_normal(x.shape)


@cache
def fitted(kind, held, lag):
    u = signal(kind, 0)
    return SmoothField().fit(noisy(respond(u, held, lag)), STEP, u=u[:, None])


@pytest.mark.parametrize(
    ("kind", "held", "lag"),
    [
        ("steps", True, 0),
        ("steps", True, 12),
        ("bits", True, 2),
        ("white", True, 0),
        ("white", False, 0),
        ("waves", False, 0),
        ("waves", True, 0),
        ("waves", False, 7),
    ],
)
def test_the_timing_is_found_and_followed(kind, held, lag):
    field, u = fitted(kind, held, lag), signal(kind, 1, 260)
    timing, x, t = field.timing, torch.tensor(respond(u, held, lag)), STEP * np.arange(260)
    found = (bool(timing.held), round(float(timing.delay) / STEP)) if timing else (False, 0)
    assert found == (held, lag)
    assert (field.rollout(x[0], t, u=u[:, None], pull=False) - x).std() < 0.02 * x.std()


@pytest.mark.parametrize("kind", [SmoothField, KNNField])
def test_a_step_test_gives_the_steady_state_between_its_levels(kind):
    u = signal("steps", 2, 2000)
    field = kind().fit(noisy(respond(u, True)), STEP, u=u[:, None])
    end = field.rollout([1.0, 0.0], [0.0, 20.0], u=[1.5])[-1, 0]
    assert end == pytest.approx(1.5, abs=0.02 if kind is SmoothField else 0.1)


def test_a_delay_reaches_from_the_history_into_the_forecast(tmp_path):
    fitted("steps", True, 12).save(tmp_path / "field")
    field, u, t = torchvf.load(tmp_path / "field"), np.repeat([1.0, 2.0], 55), STEP * np.arange(110)
    x, u = torch.tensor(respond(u, True, 12)), u[:, None]
    ahead = field.forecast(x[:60], t[:60], t[60:], u=u[:60], future_u=u[60:])
    assert_close(ahead.mean, x[60:], atol=0.02, rtol=0)
    assert_close(field.denoise(x, t, u=u), x, atol=0.02, rtol=0)
    assert field.score(x, t, u=u) < 0.02
    coarse = field.rollout(x[0], t[[0, 55, 109]], u=u[[0, 55, 109]])
    assert_close(coarse, x[[0, 55, 109]], atol=0.02, rtol=0)
    back = field.rollout(x[75], t[50:76][::-1].copy(), u=u[50:76][::-1].copy(), pull=False)
    assert_close(back[-1], x[50], atol=0.05, rtol=0)
    with pytest.raises(ValueError, match="delays"):
        field.rollout(x[0], t, u=lambda t, x: x[:1])


def test_each_input_has_its_own_timing():
    u = np.stack([signal("bits", 0), signal("waves", 0)], 1)
    x = respond(u[:, 0], True, 3) + respond(u[:, 1], False, gain=(1, 0))
    field, t = SmoothField().fit(noisy(x), STEP, u=u), STEP * np.arange(200)
    assert field.report.settings["held_inputs"] == ["u1"]
    assert field.report.settings["input_delays"] == pytest.approx([0.3, 0])
    assert (field.rollout(x[0], t, u=u[:200]) - torch.tensor(x[:200])).std() < 0.02 * x.std()
