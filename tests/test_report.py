"""The verdict tells the truth about data whose nature is known."""

import numpy as np
import pytest

import torchvf
from torchvf.fields.report import Report

Y, T, _ = torchvf.systems.van_der_pol().sample(30, 100, duration=12)
NOISE = np.random.default_rng(0).normal(size=(30, 100, 2))
CASES = {
    "full state": (Y, "good", "A good fit"),
    "with columns of noise": (np.concatenate([Y, NOISE], 2), "good", "A good fit"),
    "one monotone column": (NOISE[:, :1, :1] * np.exp(-T.numpy()[:, None] / 3), "good", "good"),
    "one oscillating column": (Y[..., :1], "incomplete", "not a full state; fit on data.embed()"),
    "random walk": (NOISE.cumsum(1), "incomplete", "Do not trust"),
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
