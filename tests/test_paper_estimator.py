"""`KNNField(refine=False)` against the paper's three steps, written as plain loops."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchvf import KNNField, load, systems
from torchvf.estimators.knn.calibration import calibrated
from torchvf.estimators.knn.paper import Grid, Settings, fit_paper_model


def by_loops(y, t, x0, queries, split, k1, k2, k, r):
    n, m, _ = y.shape
    first, second = (range(n // 2), range(n // 2, n)) if split else (range(n), range(n))

    def flow(i, j):
        starts = sorted(first, key=lambda other: np.sum((x0[other] - x0[i]) ** 2))[:k1]
        times = sorted(range(m), key=lambda other: abs(other - j))[:k2]
        return np.mean([y[a, b] for a in sorted(starts) for b in sorted(times)], axis=0)

    def derivative(i, j):
        total = 0
        for lag in range(1, k + 1):
            weight = 6 * lag**2 / (k * (k + 1) * (2 * k + 1))
            total += weight * (y[i, j + lag] - y[i, j - lag]) / (t[j + lag] - t[j - lag])
        return total

    flows = {i: {j: flow(i, j) for j in range(k, m - k)} for i in second}
    field = []
    for x in queries:
        offers = []
        for i in second:
            distance, j = min((np.sum((state - x) ** 2), j) for j, state in flows[i].items())
            offers.append((distance, i, j))
        field.append(np.mean([derivative(i, j) for _, i, j in sorted(offers)[:r]], axis=0))
    return np.array(field)


@pytest.fixture(scope="module")
def sample():
    return systems.van_der_pol(4).sample(14, 25, seed=1)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.booleans(),
    st.builds(Settings, *(st.integers(1, most) for most in (7, 25, 12, 7))),
    st.sampled_from([0.0, 1e4]),
    st.sampled_from([3, 12]),
)
def test_the_three_steps_match_plain_loops(sample, split, chosen, offset, count):
    y, t, x0 = sample.y + offset, sample.t, sample.x0 + offset
    queries = y[:count, ::9].flatten(0, 1)[::3] + 0.1
    found = fit_paper_model(Grid(y, x0, float(t[1])), chosen, split)(queries)
    expected = by_loops(y.numpy(), t.numpy(), x0.numpy(), queries.numpy(), split, *chosen)
    np.testing.assert_allclose(found, expected, atol=1e-8)


@pytest.mark.parametrize(("split", "exact_starts"), [(True, True), (False, False)])
def test_the_public_field_is_those_steps_and_nothing_more(sample, tmp_path, split, exact_starts):
    y, t, x0 = sample
    field = KNNField(
        refine=False, split=split, flow_neighbors=4, flow_window=5, lags=6, neighbors=3
    ).fit(y, t, x0=x0 if exact_starts else None)
    field.save(tmp_path / "paper.safetensors")
    queries = torch.cat([y[:, 12], 10 * y[:, 3]])  # on the data, and far from them
    starts = x0 if exact_starts else y[:, 0]
    expected = by_loops(y.numpy(), t.numpy(), starts.numpy(), queries.numpy(), split, 4, 5, 6, 3)
    np.testing.assert_allclose(load(tmp_path / "paper.safetensors")(queries), expected, atol=1e-10)


def test_neighbours_are_distinct_trajectories_not_the_nearest_samples():
    t = torch.arange(20.0)
    slow, fast = torch.stack([0.001 * t, 0 * t], 1), torch.stack([t, 5 + 0 * t], 1)
    field = KNNField(refine=False, flow_neighbors=1, flow_window=1, lags=1, neighbors=2)
    field.fit(torch.stack([slow, fast]), t)
    assert field([0.01, 0]).tolist() == pytest.approx([0.5005, 0])
    assert field.report.finding == "unjudged"


def test_settings_grow_as_the_calibration_says():
    grid = Grid(torch.empty(4096, 4096, 0), torch.empty(4096, 0), 1.0)  # h1 = 1 / 64, h = 1 / 16
    assert calibrated(grid, False, 1, (1, 1.01, 1, 1)) == (64, 65, 256, 256)
    assert calibrated(grid, True, 1, (1e-9, 1e9, 1e9, 1)) == (1, 4096, 2047, 128)


@pytest.mark.parametrize(
    ("system", "b"), [(systems.van_der_pol(20), 1), (systems.pendulum(), 2)], ids=["line", "box"]
)
def test_settings_left_out_are_tuned_from_noisy_starts(system, b):
    y, t, _ = system.sample(60, 60)
    field = KNNField(refine=False).fit(y, t)
    x = system.sample(20, 60, noise=0, seed=1).y[:, 5:-5]
    assert field.report.settings["start_dimension"] == b
    assert (field(x) - system.field(x)).norm() < 0.15 * system.field(x).norm()


def test_data_without_one_even_grid_point_to_the_default_mode(sample):
    y, t, _ = sample
    gappy = y.clone()
    gappy[0, 3, 0] = torch.nan
    for data in [(y, t**2), (gappy, t), ([y[0], y[1, :9]], 0.1), (y, t, torch.ones(14, 1))]:
        with pytest.raises(ValueError, match=r"Use KNNField\(\)"):
            KNNField(refine=False).fit(*data)


@pytest.mark.parametrize(
    ("options", "x0", "error", "message"),
    [
        ({"refine": False, "lags": 13}, None, ValueError, "lags=13 is more than the 12"),
        ({"refine": False, "split": True, "neighbors": 8}, None, ValueError, "more than the 7"),
        ({"refine": False, "lags": 2.5}, None, TypeError, "positive integer"),
        ({"refine": False}, np.zeros((13, 4)), ValueError, r"x0 of shape \(14, 4\)"),
        ({"neighbors": 0}, None, ValueError, "positive integer"),
        ({"neighbors": 10**6}, None, ValueError, "at most 1024"),
        ({"lags": 2}, None, ValueError, "pass refine=False"),
        ({}, np.zeros((14, 4)), ValueError, "x0 belongs to refine=False"),
    ],
)
def test_impossible_settings_are_named(sample, options, x0, error, message):
    with pytest.raises(error, match=message):
        KNNField(**options).fit(sample.y, sample.t, x0=x0)


@pytest.mark.parametrize("width", [2, 330])
def test_its_error_bars_do_not_depend_on_the_origin_at_any_width(width):
    y, t, x0 = systems.van_der_pol(width).sample(15, 20, noise=0.02)
    near, far = (KNNField(refine=False).fit(y + s, t, x0=x0 + s) for s in (0, 50))
    torch.testing.assert_close(far.std(y[0] + 50), near.std(y[0]), rtol=0.05, atol=0)
