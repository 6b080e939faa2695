"""Glitches go; noise, counts and real spikes stay."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from torchvf import Trajectories

T = np.arange(2000) / 20
WAVE = np.c_[np.sin(T), 1e6 * np.cos(T)]


def removed(y, t=T):
    data = Trajectories(y, t)
    return np.argwhere((data.without_glitches().y.isnan() & ~data.y.isnan()).numpy()).tolist()


@pytest.mark.parametrize("noise", [0, 0.02])
def test_glitches_are_found_at_the_ends_in_pairs_and_beside_gaps(noise):
    y = WAVE + noise * np.random.default_rng(0).normal(size=WAVE.shape) * [1, 1e6]
    cells = [[0, 0], [300, 1], [700, 0], [702, 0], [1000, 0], [1500, 1], [1999, 1]]
    for row, column in cells:
        y[row, column] += 2 * 1e6**column
    y[1001:1004], y[1500, 1] = np.nan, 1e30
    before = y.copy()
    assert removed(y) == cells
    assert_array_equal(y, before)


@pytest.mark.parametrize("rate", [0.01, 0.3, 10])
def test_poisson_counts_stay_in_any_unit(rate):
    counts = np.random.default_rng(0).poisson(rate * np.exp(2 * np.sin(T)), (5, len(T))).T
    assert removed(counts) == removed(counts / 0.03 - 4) == []


def test_steps_corners_and_coarse_sampling_stay():
    assert removed(np.c_[np.sign(np.sin(T)), np.abs(np.sin(T)), np.sin(40 * T), T % 7]) == []


def test_a_spike_that_the_state_brings_about_stays():
    y = np.c_[np.sin(np.pi * T), np.cos(np.pi * T), np.arange(len(T)) % 40 == 7]
    y = y + np.random.default_rng(0).normal(0, 0.01, y.shape)
    y[1020, 2] = 1
    assert removed(y) == [[1020, 2]]


@pytest.mark.parametrize("length", [1, 8, 24, 200])
def test_white_noise_stays_however_short(length):
    assert len(removed(np.random.default_rng(0).normal(size=(length, 500)), 1)) <= 1
