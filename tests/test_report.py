"""The verdict tells the truth about data whose nature is known."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.linalg import expm
from scipy.signal import lfilter

import torchvf
from torchvf.fields.report import Report
from torchvf.inference.preparation import prepare
from torchvf.inference.residuals import transient_error
from torchvf.model.envelope import Envelope
from torchvf.numerics.glitches import find_glitches

Y, T, _ = torchvf.systems.van_der_pol().sample(30, 100, duration=12)
NOISE = np.random.default_rng(0).normal(size=(30, 100, 2))
CASES = {
    "full state": (Y, "good", "A good fit"),
    "with columns of noise": (np.concatenate([Y, NOISE], 2), "good", "A good fit"),
    "one monotone column": (NOISE[:, :1, :1] * np.exp(-T.numpy()[:, None] / 3), "good", "good"),
    "one oscillating column": (Y[..., :1], "incomplete", "not a full state; fit on data.embed()"),
    "random walk": (NOISE.cumsum(1), "incomplete", "Do not trust"),
    "kicked": (lfilter([1], [1, -0.7], NOISE, 1)[..., :1], "good", "The dynamics are noisy"),
    "pure noise": (NOISE, "noise", "no dynamics"),
    "noisy rest": (NOISE[:, :1] + 0.02 * NOISE, "at rest", "at rest"),
    "constant": (np.ones_like(NOISE), "at rest", "at rest"),
    "pairs of samples": (Y.reshape(-1, 2, 2), "unjudged", "longer trajectories"),
    "a few samples": (Y[:1, :9], "unjudged", "Too little data"),
}


@pytest.mark.parametrize("estimator", ["KNNField", "SmoothField"])
@pytest.mark.parametrize("case", CASES)
def test_the_verdict_fits_the_data(estimator, case):
    y, finding, words = CASES[case]
    report = getattr(torchvf, estimator)().fit(y, T[: y.shape[1]]).report
    assert report.finding == finding
    assert words in report.verdict
    assert "nan" not in str(report)
    assert max(map(len, str(report).splitlines())) <= 88


def test_the_figures_are_right():
    report = torchvf.KNNField().fit(Y, T).report
    assert (report.trajectories, report.samples, report.columns) == (30, 3000, 2)
    assert report.sample_noise == pytest.approx(0.05, rel=0.15)
    assert report.noise < report.rollout_error < 0.1 * report.still_error
    assert f"{report.rollout_error:.1%}" in str(report)


def test_chaos_is_not_held_against_an_accurate_field():
    y, t, _ = torchvf.systems.lorenz().sample(4, 1000, duration=20)
    report = torchvf.SmoothField().fit(y, t).report
    assert report.finding == "good"
    assert "as in chaos" in report.verdict


@pytest.mark.parametrize(("sensitivity", "finding"), [(0.85, "rough"), (0.3, "incomplete")])
def test_rollouts_that_chaos_has_scattered_do_not_condemn_a_field(sensitivity, finding):
    sizes = {"trajectories": 20, "samples": 5000, "columns": 3, "components": 3, "held_out": 1000}
    errors = {"noise": 0.05, "rollout_error": 1.15, "still_error": 1.45, "explained": 0.92}
    report = Report("SmoothField", motion=1.0, sensitivity=sensitivity, **sizes, **errors)
    assert report.finding == finding
    assert replace(report, chaotic=False).finding == "incomplete"
    assert "chaos" not in replace(report, chaotic=False).verdict


def test_orbits_that_only_shear_are_not_called_chaotic():
    y, t, _ = torchvf.systems.lotka_volterra().sample(6, 200, noise=0.15, duration=40)
    report = torchvf.KNNField().fit(y, t).report
    assert report.sensitivity is not None
    assert report.chaotic is False


def test_motion_before_a_long_rest_is_judged():
    t = 0.05 * np.arange(1200)
    x = expm(np.array([[0, 1], [-4, -1]]) * t[:, None, None])[..., 0]
    y = x + 0.01 * NOISE.reshape(-1, 2)[:1200]
    assert torchvf.SmoothField().fit(y, t).report.finding == "good"


def test_a_fast_transient_is_no_glitch_and_shows_where_it_is_missed():
    t, rates = np.linspace(0, 2, 100), np.array([0.5, 60])
    x = np.random.default_rng(0).uniform(-1, 1, (30, 1, 2)) * np.exp(-t[:, None] * rates)
    data = torchvf.Trajectories(x + 0.003 * NOISE, t)
    assert not len(find_glitches(data.y, data.t, data.offsets))
    prepared = prepare(data, None, 0)
    chart, envelope = prepared.chart, Envelope.around(prepared.nodes, prepared.chart)

    def missed(limit):
        def velocity(w, _):
            return chart.encode_change(-chart.decode(w) * torch.tensor(rates)).clamp(-limit, limit)

        return transient_error(prepared, SimpleNamespace(forward=velocity), envelope)

    assert missed(np.inf) < 0.02
    good = torchvf.KNNField().fit(Y, T).report
    assert "brief transient" in replace(good, transient_error=missed(30)).verdict


def test_a_faint_unseen_mode_is_given_away_by_an_autoregression():
    t, phases = 0.1 * np.arange(400), np.arange(4)[:, None]
    x = np.stack([np.cos(t + phases) + 0.08 * np.cos(3.3 * t + 2 * phases), -np.sin(t + phases)], 2)
    report = torchvf.KNNField().fit(x + 0.003 * NOISE[:16].reshape(x.shape), t).report
    assert report.finding == "rough"
    assert "autoregression" in report.verdict
    assert "hidden=True" in report.verdict


def test_a_driven_system_is_judged_on_a_long_free_run():
    t = 0.1 * np.arange(1500)
    u = np.sin(0.23 * t) + np.sin(0.61 * t)
    upper = lfilter([0.03], [1, -0.97], u)
    x = np.stack([upper, lfilter([0.03], [1, -0.97], upper)], 1) + 0.002 * NOISE[:15].reshape(-1, 2)
    whole, part = (torchvf.KNNField().fit(y, t, u[:, None]).report for y in (x, x[:, 1]))
    assert whole.free_run_error < part.free_run_error / 3
    assert part.finding != "good"
    assert "--hidden" in part.verdict
    assert replace(whole, free_run_error=0.9).finding == "incomplete"


@pytest.mark.parametrize(
    ("done", "advice"),
    [({"delays": 2}, "embed"), ({"hidden": 1}, "hidden"), ({"inputs": 1}, "unrecorded")],
)
def test_it_never_advises_what_was_just_done(done, advice):
    errors = {"noise": 0.05, "rollout_error": 1.1, "still_error": 1.4, "explained": 0.2}
    report = Report("SmoothField", 5, 500, 2, 2, motion=1.0, held_out=100, **errors)
    assert advice in report.verdict
    assert advice not in replace(report, **done).verdict


def test_it_names_what_was_filled_left_out_or_wraps():
    t = np.linspace(0, 6, 100)
    starts = np.random.default_rng(0).uniform([-3, -4], [3, 4], (12, 2))
    y = torchvf.systems.pendulum().solve(starts, t).numpy() + 0.02 * NOISE[:12]
    y[..., 0] = np.degrees(y[..., 0]) % 360
    y[:3, :, 1], y[5, 50, 1] = np.nan, 40
    data = torchvf.Trajectories(np.r_[y, y[-4:]], t, names=["angle", "rate"])
    report = torchvf.KNNField().fit(data).report
    assert "periods={'angle': 360}" in report.verdict
    for words in (
        "missing and are filled, in 'rate'",
        "glitches",
        "25% of the traj",
        "25% of the sam",
    ):
        assert words in " ".join(report.notes)
    declared = torchvf.Trajectories(y, t, periods={0: 360})
    assert not torchvf.KNNField().fit(declared).report.angles


@pytest.mark.parametrize(("share", "finding"), [(1, "good"), (0, "incomplete")])
def test_measured_velocities_get_a_verdict_of_their_own(share, finding):
    x, noise = Y[:, ::5].flatten(0, 1), torch.tensor(NOISE[:, ::5]).flatten(0, 1)
    v = share * torchvf.systems.van_der_pol().field(x) + 0.05 * noise
    report = torchvf.SmoothField().fit_velocities(x, v).report
    assert report.finding == finding
    assert "600 points" in str(report)
    assert "rollouts" not in report.verdict
