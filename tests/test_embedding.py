"""Delay coordinates hold the right values, and their number follows the system."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from torchvf import Trajectories

T = np.arange(1500) / 10


def test_delayed_values_come_from_the_same_trajectory():
    data = Trajectories([np.arange(6), 10 + np.arange(5), np.zeros(2)], 0.5).embed(3, lag=1.0)
    assert_array_equal(data.y, [[4, 2, 0], [5, 3, 1], [14, 12, 10]])
    assert data.t.tolist() == [2, 2.5, 2]
    assert data.layout.observed == ("y1",)
    assert_array_equal(data.restore(data.y)[1][:, 0], [np.nan] * 4 + [14])


def test_uneven_times_are_interpolated_but_gaps_are_not():
    t = np.r_[np.cumsum(np.random.default_rng(0).uniform(0.5, 1.5, 20)), 100, 101, 102]
    data = Trajectories(3 * t, t).embed(2, lag=1.5)
    assert_allclose(data.y[:, 1], np.where(np.isin(data.t, [100, 101]), np.nan, 3 * data.t - 4.5))


def test_a_short_history_keeps_what_it_has():
    layout = Trajectories(T, 1).embed(3, lag=1).layout
    partial = Trajectories([5, 6], 1).conform(layout, partial=True)
    assert_array_equal(partial.y, [[5, np.nan, np.nan], [6, 5, np.nan]])
    with pytest.raises(ValueError, match="spans 2"):
        Trajectories([5, 6], 1).conform(layout)


@pytest.mark.parametrize(
    ("y", "fewest", "most"),
    [
        (np.c_[np.sin(T), np.cos(T)], 1, 1),
        (np.sin(T)[:, None], 2, 3),
        ((np.sin(T) + np.sin(2.3 * T))[:, None], 4, 8),
    ],
)
def test_the_number_of_delays_follows_the_hidden_dimension(y, fewest, most):
    noisy = y + np.random.default_rng(0).normal(0, 0.01, y.shape)
    chosen = Trajectories(noisy, T).embed().layout.embedding
    rescaled = Trajectories(1e6 * noisy + 1e9, T / 1000).embed().layout.embedding
    assert fewest <= chosen.delays == rescaled.delays <= most
    assert rescaled.lag == pytest.approx(chosen.lag / 1000)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"delays": 0}, "whole"), ({"lag": -1}, "positive"), ({"delays": 900}, "spans"), ({}, "few")],
)
def test_an_impossible_embedding_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Trajectories(np.sin(T[:15]), 1).embed(**options)


def test_a_lag_counted_in_samples_is_refused():
    data = Trajectories(T, np.timedelta64(1, "D"))
    assert data.embed(2, lag=np.timedelta64(3, "D")).y[0].tolist() == [T[3], T[0]]
    with pytest.raises(ValueError, match="not a number of samples"):
        data.embed(2, lag=3)
