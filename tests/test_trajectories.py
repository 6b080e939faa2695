"""Arrays of every shape and times of every kind become the same flat trajectories."""

import datetime as dt
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from torchvf import KNNField, Trajectories, systems
from torchvf.data.layout import Layout
from torchvf.data.trajectories import as_trajectories

T = np.arange(40) / 8
Y = np.stack([np.c_[np.cos(T + k), (k + 1) * np.sin(T + k)] for k in range(3)])
FLAT = Y.reshape(-1, 2)


@pytest.mark.parametrize(
    ("y", "t", "axes"),
    [
        (Y, T, "ntd"),
        (Y, 1 / 8, "ntd"),
        (Y, np.tile(T, (3, 1)), "ntd"),
        (Y.tolist(), T.tolist(), "ntd"),
        (list(Y), [T] * 3, "ntd"),
        (torch.tensor(Y, requires_grad=True), torch.tensor(T), "ntd"),
        (Y.astype(">f8"), T[:, None], "ntd"),
        (Y.transpose(0, 2, 1), T, "ndt"),
        (list(Y.transpose(0, 2, 1)), T, "ndt"),
        (Y.transpose(1, 0, 2), np.tile(T, (3, 1)).T, "tnd"),
        (Y[:, ::-1], T[::-1], "ntd"),
    ],
)
def test_every_form_gives_the_same_rows_and_comes_back_as_given(y, t, axes):
    data = Trajectories(y, t, axes=axes)
    assert_array_equal(data.y, FLAT)
    assert_array_equal(data.t, np.tile(T, 3))
    assert data.offsets.tolist() == [0, 40, 80, 120]
    assert_array_equal(
        np.array(list(data.restore(data.y))), y.detach() if torch.is_tensor(y) else y
    )


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(1, 12), min_size=2, max_size=5), st.integers(0, 100))
def test_ragged_shuffled_and_repeated_samples_are_sorted_and_merged(lengths, seed):
    rng = np.random.default_rng(seed)
    t = [rng.integers(0, 9, m) for m in lengths]
    data = Trajectories([np.c_[own, own + k] for k, own in enumerate(t)], t)
    assert_array_equal(data.t, np.concatenate([np.unique(own) for own in t]))
    assert_array_equal(data.y[:, 0], data.t)
    for k, restored in enumerate(data.restore(data.y)):
        assert_array_equal(restored[:, 1], t[k] + k)


def test_repeated_times_average_the_cells_that_are_there():
    data = Trajectories([[1.0, np.nan], [3.0, 5.0], [7.0, np.nan]], [0, 0, 1])
    assert_array_equal(data.y, [[2, 5], [7, np.nan]])


def test_noisy_replicates_are_merged_but_different_runs_are_refused():
    noise = np.random.default_rng(0).normal(0, 0.05, (80, 2))
    assert len(Trajectories(np.tile(Y[0], (2, 1)) + noise, np.tile(T, 2)).t) == 40
    with pytest.raises(ValueError, match="several runs"):
        Trajectories(FLAT, np.tile(T, 3))
    with pytest.raises(ValueError, match="several runs"):
        Trajectories(Y.transpose(1, 0, 2).reshape(-1, 2), np.repeat(T, 3))


DAYS = pd.date_range("2024-03-09", periods=3, tz="UTC")


@pytest.mark.parametrize(
    "t",
    [
        DAYS,
        DAYS.tz_convert("America/New_York"),  # across a change of the clocks
        DAYS - DAYS[0],
        np.datetime64("2024-01-01") + np.arange(3),
        [dt.date(2024, 2, 28) + dt.timedelta(k) for k in range(3)],
        dt.timedelta(days=1),
    ],
)
def test_dates_and_durations_become_seconds(t):
    data = Trajectories(np.arange(3), t)
    assert data.t.diff().tolist() == [86400, 86400]
    assert data.layout.time_unit == "s"


def test_epoch_seconds_keep_their_steps_beside_float32_values():
    data = Trajectories(Y.astype(np.float32), 1.7e9 + T)
    assert data.y.dtype == torch.float32
    assert_array_equal(data.t[:40].diff(), np.diff(T))


def test_padding_and_masks_are_missing_values():
    y, t = Y.copy(), np.tile(T, (3, 1))
    y[1, 30:] = t[1, 30:] = np.nan
    data = Trajectories(y, t)
    assert data.lengths.tolist() == [40, 30, 40]
    assert_array_equal(data.restore(data.y), y)
    assert_array_equal(Trajectories(np.ma.masked_equal([1, -9, 3], -9), 1).y[:, 0], [1, np.nan, 3])


def test_clean_input_is_not_copied_and_other_input_is_not_changed(tmp_path):
    np.save(tmp_path / "y.npy", Y)
    mapped = np.load(tmp_path / "y.npy", mmap_mode="r")
    assert np.shares_memory(Trajectories(mapped, T).without_glitches().y.numpy(), mapped)
    y = Y.copy()
    Trajectories(y, T, periods={0: 1.5, 1: 4})
    assert_array_equal(y, Y)


def test_angles_are_unwrapped_within_each_trajectory_and_across_missing_values():
    angle = np.stack([40 * T * 8, 350 - 25 * T * 8])
    angle[0, 9] = np.nan
    data = Trajectories(angle % 360, T, names=["phase"], periods={"phase": 360}, axes="nt")
    assert_allclose(data.y[:, 0], angle.ravel())
    assert Trajectories([359.0, 1.0], [0, 0], periods={0: 360}).y.item() == 360


@pytest.mark.parametrize(
    ("u", "expected"),
    [
        (Y[..., :1], FLAT[:, :1]),
        (Y[..., 0], FLAT[:, :1]),
        (list(Y), FLAT),
        (T, np.tile(T, 3)[:, None]),
        (Y[0], np.tile(Y[0], (3, 1))),
        ([5, 6, 7], np.repeat([[5], [6], [7]], 40, 0)),
        (Y[:, 0], np.repeat(Y[:, 0], 40, 0)),
        (Y[:, :1], np.repeat(Y[:, 0], 40, 0)),
        (2.0, np.full((120, 1), 2)),
    ],
)
def test_inputs_vary_in_time_or_are_constant_for_each_trajectory(u, expected):
    assert_array_equal(Trajectories(Y, T, u).u, expected)


def test_missing_inputs_are_interpolated_in_time_order():
    assert Trajectories(np.zeros(3), [4, 1, 0], [8, np.nan, 0]).u[:, 0].tolist() == [0, 2, 8]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Y.transpose(0, 2, 1), T), "axes='ndt'"),
        ((Y.transpose(0, 2, 1), 0.1), "axes='ndt'"),
        ((Y.transpose(1, 0, 2), T), "axes='tnd'"),
        ((Y.transpose(1, 0, 2), 0.1), "axes='tnd'"),
        ((Y[0].T, T), "axes='dt'"),
        (([Y[0].T, Y[1, :9].T], 0.1), "axes='ndt'"),
        ((list(Y[0]), T), "stack the states"),
        (([Y[0], Y[1, :9]], [T, T[:8]]), "trajectory 1 has 9 samples and 8 times"),
        ((Y[None], T), "shape"),
        (([], 1), "empty"),
        ((Y, None), "t is missing"),
        ((Y, 2**60 + np.arange(40)), "subtract the first"),
        (([pd.DataFrame(Y[0], columns=list(c)) for c in ("ab", "ba")], T), "same order"),
        ((Y, -1), "positive"),
        ((Y, (1.7e9 + 50 * T).astype(np.float32)), "float64"),
        ((Y, np.where(T == 1, np.nan, T)), "sample 8 has values"),
        ((np.where(Y == 1, np.inf, Y), T), "infinite in column 'y1' at sample 0"),
        ((Y * [1, np.nan], T), "'y2' of y is all NaN"),
        ((Y * 1j, T), "complex"),
        (("runs.csv", 1), "from_file"),
        ((Y, T, np.zeros(7)), "u must give"),
        ((Y[:, :3], T[:3], np.zeros(3)), "could hold"),
        ((Y, T, None, ["a", "a"]), "more than once"),
        ((Y, T, None, None, {2: 1.0}), "periods names"),
        ((np.broadcast_to(0.0, (10**5, 10**5, 2)), 1), "past the limit"),
    ],
)
def test_bad_input_names_the_cause(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Trajectories(*arguments)


@pytest.mark.parametrize("n", [1, 3, 20])
def test_a_split_puts_each_sample_on_one_side(n):
    data = Trajectories(np.arange(n * 100).reshape(n, 100, 1), np.arange(100))
    kept, held = data.split(0.2, seed=1)
    assert sorted(torch.cat([kept.y, held.y])[:, 0].tolist()) == list(range(n * 100))
    assert 0.1 < len(held.y) / len(data.y) < 0.3
    assert all((piece.diff(dim=0) == 1).all() for piece in kept.restore(kept.y))
    assert n < 10 or (held.lengths == 100).all()


def test_only_exact_copies_are_dropped():
    near = Y[0].copy()
    near[5] += 1e-9
    assert_array_equal(Trajectories([*Y, Y[1], near], T).distinct().y, np.r_[FLAT, near])
    assert len(Trajectories([Y[0], Y[0]], [T, 2 * T]).distinct()) == 2
    assert len(Trajectories([Y[0], Y[0]], T, u=[1, 2]).distinct()) == 2


def test_data_for_a_field_are_matched_by_name():
    layout = Trajectories(Y, T, names=["a", "b"]).layout
    assert_array_equal(Trajectories(Y[..., ::-1], T, names=["b", "a"]).conform(layout).y, FLAT)
    assert_array_equal(Trajectories(Y, T).conform(layout).y, FLAT)
    with pytest.raises(ValueError, match="expected the columns 'a', 'b'"):
        Trajectories(Y, T, names=["a", "c"]).conform(layout)
    with pytest.raises(ValueError, match="leave out t"):
        as_trajectories(Trajectories(Y, T), T)


def test_a_layout_survives_json():
    layout = Trajectories(Y, T, [1, 2, 3], periods={1: 20.0}).embed(2, 0.25).layout
    assert Layout.from_dict(json.loads(json.dumps(layout.to_dict()))) == layout


def test_a_date_is_not_a_step():
    with pytest.raises(ValueError, match="one positive length of time, got 2024-01-01"):
        Trajectories(np.zeros(5), np.datetime64("2024-01-01"))


MOVIES = np.arange(3 * 40 * 24.0).reshape(3, 40, 2, 3, 4)


@pytest.mark.parametrize(
    ("y", "grid", "axes"),
    [
        (MOVIES, (2, 3, 4), "ntd"),
        (MOVIES.reshape(3, 40, 24), (2, 3, 4), "ntd"),
        (MOVIES.reshape(3, 40, 24), (24,), "ntd"),
        (MOVIES.reshape(3, 40, 1, 24), (24,), "ntd"),
        (MOVIES.reshape(3, 40, 6, 4), (1, 6, 4), "ntd"),
        (list(MOVIES), (2, 3, 4), "ntd"),
        (np.moveaxis(MOVIES, 1, -1), (2, 3, 4), "ndt"),
    ],
)
def test_a_grid_is_stored_flat_and_comes_back_as_given(y, grid, axes):
    data = Trajectories(y, T, grid=grid, axes=axes)
    assert data.layout.grid == (grid if len(grid) > 1 else (1, 24))
    assert_array_equal(data.y, MOVIES.reshape(-1, 24))
    assert_array_equal(np.array(list(data.restore(data.y))), y)
    assert Layout.from_dict(json.loads(json.dumps(data.layout.to_dict()))) == data.layout


def test_a_grid_survives_selection_delays_and_conforming():
    data = Trajectories(MOVIES, T, grid=(2, 3, 4))
    part = data.select([1, 2]).select([1])
    assert_array_equal(part.restore(part.y), MOVIES[2:])
    assert {part.layout.grid for part in data.split(0.2)} == {(2, 3, 4)}
    delayed = data.embed(2, 0.25).layout
    assert delayed.grid == (4, 3, 4)
    assert Trajectories(MOVIES[0].reshape(40, 24), T).conform(delayed).layout == delayed
    with pytest.raises(ValueError, match="the field has"):
        Trajectories(MOVIES.reshape(3, 40, 24), T, grid=(2, 4, 3)).conform(data.layout)
    for y, grid in [(MOVIES, (2, 4, 3)), (Y, (3,)), (Y, (2, 0)), (MOVIES, None)]:
        with pytest.raises(ValueError, match="grid"):
            Trajectories(y, T, grid=grid)


def test_hidden_columns_are_padded_with_nan():
    layout = replace(Trajectories(Y, T).layout, names=("b", "a", "h1"), hidden=1)
    data = Trajectories(Y, T, names=["a", "b"]).conform(layout, partial=True)
    assert (layout.observed, data.layout) == (("b", "a"), layout)
    assert_array_equal(data.y, np.c_[FLAT[:, ::-1], np.full(120, np.nan)])


def test_a_field_takes_the_axes_that_the_error_suggests():
    y, t, _ = systems.pendulum().sample(12, 30)
    turned, plain = y.transpose(1, 2), KNNField().fit(y[3:], t, validation=y[:3])
    with pytest.raises(ValueError, match="axes='ndt'"):
        KNNField().fit(turned, t)
    field = KNNField().fit(turned[3:], t, validation=turned[:3], axes="ndt")
    assert field(y).equal(plain(y))
    assert field.denoise(turned[:1], t, axes="ndt").equal(plain.denoise(y[:1], t).transpose(1, 2))
