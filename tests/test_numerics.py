"""The tensor functions under the estimators, against exact results and naive versions."""

from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchvf.numerics.binning import bin_labels, condense
from torchvf.numerics.coordinates import principal_axes, signal_axes
from torchvf.numerics.increments import Increments
from torchvf.numerics.regression import Moments, Ridge
from torchvf.numerics.smoothing import fill_missing, smooth, tune_on_runs, tune_smoother
from torchvf.numerics.stepping import rk4_step, stiffness
from torchvf.numerics.subsets import best_subset
from torchvf.numerics.windows import window_rows

quick = settings(max_examples=30, deadline=None, derandomize=True)


def normal(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape))


def uneven_times(*shape):
    return torch.tensor(np.random.default_rng(1).uniform(0.05, 0.15, shape)).cumsum(-1)


@quick
@given(st.lists(st.integers(2, 200), min_size=1, max_size=8), st.integers(2, 70))
def test_windows_hold_every_step_exactly_once(lengths, length):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    rows, valid = window_rows(offsets, length)
    ends = sorted(set(range(sum(lengths))) - set(offsets.tolist()))
    assert rows[:, 1:][valid[:, 1:]].tolist() == ends
    assert rows.shape[1] <= length


@quick
@given(st.lists(st.integers(1, 300), min_size=1, max_size=4), st.floats(0.1, 2))
def test_condensing_is_exact_on_a_line_and_keeps_every_sample(lengths, width):
    t = torch.cat([uneven_times(length) for length in lengths])
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    times, values, counts, runs = condense(
        t, 3 * t[:, None], offsets, bin_labels(t, offsets, width)
    )
    torch.testing.assert_close(values[:, 0], 3 * times)
    assert counts.cumsum(0)[runs[1:] - 1].tolist() == offsets[1:].tolist()


def test_condensing_takes_off_the_bias_of_curvature():
    t, offsets = torch.arange(400).double() / 50, torch.tensor([0, 400])
    times, values, *_ = condense(t, t.sin()[:, None], offsets, bin_labels(t, offsets, 0.3))
    assert (values[:, 0] - times.sin()).abs().max() < 4e-4  # plain means are 4e-3 off


@pytest.mark.parametrize("even", [True, False])
def test_each_column_gets_its_own_noise_level(even):
    t = torch.arange(4000).double() / 10 if even else uneven_times(4000)
    levels = torch.tensor([0.001, 0.03, 0.5]).double()
    y = t.sin()[:, None] + levels * normal(4000, 3)
    noise = tune_on_runs(t, y, torch.tensor([0, 4000]), 0.1).noise
    torch.testing.assert_close(noise, levels, rtol=0.1, atol=0)


def test_bursts_do_not_hide_the_noise():
    t = torch.arange(4000).double()
    y = 5 * (0.9 * t).sin() * (t / 10).sin().clamp(min=0) ** 12 + 0.02 * normal(4000)
    noise = tune_on_runs(t, y[:, None], torch.tensor([0, 4000]), 1.0).noise
    assert 0.01 < noise < 0.04


def test_smoothing_recovers_values_and_slopes_at_uneven_times():
    t, weight = uneven_times(20, 50), torch.ones(20, 50).double()
    y = t.sin()[..., None] + 0.05 * normal(20, 50, 1)
    value, slope, variance = smooth(t, weight, y, tune_smoother(t, weight, y, 0.1))
    error = (value[..., 0] - t.sin()).std()
    assert error < 0.02
    assert (slope[..., 0] - t.cos()).std() < 0.07
    assert 0.6 < variance.mean().sqrt() / error < 1.6


def test_filling_is_sure_of_short_gaps_and_unsure_of_long_ones():
    t, offsets = torch.arange(600).double() / 10, torch.tensor([0, 600])
    y = t.sin()[:, None] + 0.01 * normal(600, 1)
    y[50:53] = y[200:300] = torch.nan
    filled, variance = fill_missing(t, y, offsets, tune_on_runs(t, y, offsets, 0.1))
    torch.testing.assert_close(filled[50:53, 0], t[50:53].sin(), atol=0.03, rtol=0)
    assert variance[51].sqrt() < 0.03 < 0.3 < variance[250].sqrt()


def test_only_directions_above_the_noise_count_as_signal():
    assert (
        signal_axes(normal(3000, 3) @ normal(3, 60, seed=1) + normal(3000, 60, seed=2)).shape[1]
        == 3
    )


def test_principal_axes_of_wide_data_match_the_exact_ones():
    x = normal(200, 4) @ normal(4, 700, seed=1)
    torch.testing.assert_close(principal_axes(x, 4)[0], torch.linalg.svdvals(x)[:4] ** 2 / 200)


def test_the_integral_form_is_exact_for_a_cubic_velocity():
    t, weight = uneven_times(3, 12), torch.ones(3, 12).double()
    points = torch.stack([t, (t + t.roll(-1, 1)) / 2], 2).flatten(1)[:, :-1, None]
    increments = Increments(t, weight, 2.0)
    torch.testing.assert_close(
        increments.design(4 * points**3), increments.targets(t[..., None] ** 4)
    )


def test_the_integral_form_leaves_white_noise_white():
    t, weight = torch.arange(20).double().expand(4000, 20), torch.full((4000, 20), 4.0).double()
    residuals = Increments(t, weight, 0.0).targets(normal(4000, 20, 1) / 2).view(4000, 19)
    torch.testing.assert_close(residuals.T.cov(), torch.eye(19).double(), atol=0.08, rtol=0)


def test_marginal_likelihood_finds_the_prior_and_the_noise():
    design, sizes = normal(2000, 200), torch.tensor([0.0, 0.1, 3.0]).double()
    targets = design @ (normal(200, 3, seed=1) * sizes) + 0.5 * normal(2000, 3, seed=2)
    ridge = Ridge.solve(Moments.of(design, targets, 2000))
    torch.testing.assert_close(
        ridge.noise.sqrt(), torch.full((3,), 0.5).double(), rtol=0.05, atol=0
    )
    torch.testing.assert_close((ridge.prior * ridge.noise).sqrt(), sizes, rtol=0.25, atol=0.005)


@quick
@given(st.integers(0, 1000))
def test_the_subset_search_matches_an_exhaustive_one(seed):
    design = normal(100, 7, seed=seed) + 2 * normal(100, 1, seed=seed + 1)
    target = design[:, 1] - design[:, 4] + 0.3 * normal(100, seed=seed + 2)

    def cost(columns):
        part = design[:, list(columns)]
        residual = target - part @ torch.linalg.lstsq(part, target).solution
        return 100 * float(residual.square().sum().log()) + 9 * len(columns)

    best = min((c for size in range(1, 5) for c in combinations(range(7), size)), key=cost)
    moments = Moments.of(design, target[:, None], 100)
    chosen, found = best_subset(moments, 0, np.full(7, 9.0), [[], range(7)], 4)
    assert chosen == list(best)
    assert found == pytest.approx(cost(best))


def test_a_runge_kutta_step_follows_each_row_for_its_own_time():
    step, nothing = torch.tensor([[0.0], [0.1], [0.2]]).double(), [torch.empty(3, 0)] * 3
    end = rk4_step(lambda x, _: -x, torch.ones(3, 1).double(), step, nothing)
    torch.testing.assert_close(end, (-step).exp(), atol=3e-6, rtol=0)


def test_stiffness_is_the_fastest_rate():
    rates = torch.tensor([-1.0, -40.0, 2.0]).double()
    assert stiffness(lambda x: x * rates, normal(5, 3)) == pytest.approx(40, rel=0.01)


def test_the_subset_of_no_columns_is_empty():
    moments = Moments.of(normal(9, 0), torch.ones(9, 1).double(), 9)
    assert best_subset(moments, 0, np.zeros(0), [[]], 4) == ([], pytest.approx(9 * np.log(9)))
