"""Fixed points, exponents, cycles and derivatives, on exact fields and on fitted ones."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import expm
from scipy.signal import lfilter

import torchvf
from torchvf import systems
from torchvf.analysis import support
from torchvf.analysis.stability import kind_of

VAN_DER_POL_PERIOD, LORENZ_EXPONENT = 6.66329, 0.906
PENDULUM = torch.tensor([-0.1 + 1.99**0.5 * 1j, -0.1 - 1.99**0.5 * 1j])


class Exact(torchvf.Field):
    """A known velocity on the envelope of a fit, with a pull of our choice."""

    def __init__(self, fitted, velocity, pull=None):
        super().__init__()
        self._adopt(fitted.layout, fitted.report, chart=fitted.chart, envelope=fitted.envelope)
        self.true, self.pull = velocity, pull

    def _std(self, x, u):
        return 1e-3 + (~self.in_envelope(x))[:, None] * torch.ones_like(x)

    def _velocity(self, x, u, pull):
        velocity = self.true(x) if u is None else self.true(x, u)
        return velocity + self.pull(x) if pull and self.pull else velocity


def boxed(equations, low, high, duration):
    def starts(rng, n):
        return rng.uniform(low, high, (n, len(low)))

    return systems.System(equations, starts, duration, tuple("xyz"[: len(low)]))


@cache
def fitted(name, estimator="KNNField", **options):
    y, t, _ = getattr(systems, name)().sample(60, 100, noise=0.03, **options)
    return getattr(torchvf, estimator)().fit(y, t)


def exact(system, n=30, **options):
    y, t, _ = system.sample(n, 50, noise=0.005, **options)
    return Exact(torchvf.KNNField().fit(y, t, options.get("u")), system.field)


def test_finds_both_wells_and_the_saddle_between_them():
    field = exact(boxed(lambda x, v: [v, x - x**3 - 0.4 * v], [-1.5, -1], [1.5, 1], 5))
    found = torchvf.fixed_points(field)
    assert [item.kind for item in found] == ["stable spiral", "saddle", "stable spiral"]
    points = torch.stack([item.point for item in found])
    assert np.allclose(points, [[-1, 0], [0, 0], [1, 0]], atol=1e-8)
    assert np.allclose(found[1].eigenvalues, np.roots([1, 0.4, -1])[::-1], atol=1e-4)


@pytest.mark.parametrize(
    ("matrix", "kind"),
    [
        ([[-1, 0], [0, -3]], "stable node"),
        ([[1, 1], [0, 2]], "unstable node"),
        ([[0.3, -1], [1, 0.3]], "unstable spiral"),
        ([[-0.01, -1], [1, -0.01]], "stable spiral"),
        ([[0, 1], [-2, 0]], "centre"),
        ([[0, 1], [1, 0]], "saddle"),
        ([[0, 0], [0, -1]], "degenerate"),
    ],
)
def test_names_the_kind_of_a_linear_field(matrix, kind):
    field = Exact(fitted("pendulum"), lambda x: x @ x.new_tensor(matrix).T)
    assert {item.kind for item in torchvf.fixed_points(field)} == {kind}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 4), st.floats(0, 2))
def test_a_kind_never_contradicts_its_eigenvalues(seed, dim, std):
    values = torch.linalg.eigvals(
        torch.from_numpy(np.random.default_rng(seed).normal(size=(dim, dim)))
    )
    kind = kind_of(values, torch.full_like(values, std * (1 + 1j)), 0.0)
    real, turning = values.real, values.imag.abs()
    slight = min(2 * std, 0.05 * values.abs().max()) + 1e-4 * values.abs().max()
    holds = {
        "stable": real.max() < 0,
        "unstable": real.min() > 0,
        "saddle": real.min() < 0 < real.max(),
        "spiral": turning.max() > 0,
        "node": turning.max() <= slight,
        "centre": real.max().abs() <= slight and turning[real.argmax()] > 0,
        "degenerate": real.abs().min() <= slight,
    }
    assert all(holds[word] for word in kind.split())


def linear_runs(matrix, starts, t, noise):
    x = np.stack([starts @ expm(np.array(matrix, float) * time).T for time in t], -2)
    return x + noise * np.random.default_rng(0).standard_normal(x.shape)


@pytest.mark.parametrize("estimator", ["KNNField", "SmoothField"])
def test_one_ring_down_ends_in_one_spiral(estimator):
    t = 0.05 * np.arange(400)
    y = linear_runs([[0, 1], [-4, -1]], np.array([1, 0]), t, 0.01)
    (found,) = torchvf.fixed_points(getattr(torchvf, estimator)().fit(y, t))
    assert found.kind == "stable spiral" and "±" in repr(found)
    assert np.allclose(found.eigenvalues, np.roots([1, 1, 4]), atol=0.03)


def test_a_system_of_many_dimensions_has_all_its_eigenvalues():
    rng, t = np.random.default_rng(1), 0.1 * np.arange(50)
    turning = rng.normal(size=(8, 8))
    matrix = (turning - turning.T) / 2 - 0.2 * np.eye(8)
    y = linear_runs(matrix, rng.normal(size=(30, 8)), t, 0.02)
    (found,) = torchvf.fixed_points(torchvf.SmoothField().fit(y, t))
    assert np.allclose(found.eigenvalues.real, -0.2, atol=0.01)
    frequencies = np.sort(np.linalg.eigvals(matrix).imag)
    assert np.allclose(found.eigenvalues.imag.sort().values, frequencies, atol=0.01)


@pytest.mark.parametrize("estimator", ["KNNField", "SmoothField"])
def test_a_randomly_kicked_relaxation_has_one_stable_point(estimator):
    y = lfilter([0.1], [1, -0.95], np.random.default_rng(0).standard_normal((4000, 2)), axis=0)
    (found,) = torchvf.fixed_points(getattr(torchvf, estimator)().fit(y, 0.1))
    assert found.kind.startswith("stable") and (found.point.abs() < 3 * found.point_std).all()
    assert np.allclose(found.eigenvalues, 10 * np.log(0.95), atol=0.2)


def test_a_saddle_under_random_gusts_is_a_saddle_in_delay_coordinates():
    rng, h, tip = np.random.default_rng(0), 0.0068, []
    x, v, gust = rng.uniform(-0.6, 0.6, 15), np.zeros(15), np.zeros(15)
    for _ in range(2000):
        tip.append(x)
        gust = gust - 5 * gust * h + 0.4 * np.sqrt(h) * rng.standard_normal(15)
        v = v + h * (0.644 * np.tanh(x / 0.115) - 1.6 * x + (0.4 - 0.8 * v**2) * v + gust)
        x = x + h * v
    data = torchvf.Trajectories(np.array(tip[::5]).T[..., None], 5 * h).embed(2, lag=10 * h)
    found = torchvf.fixed_points(torchvf.KNNField().fit(data))
    assert min(found, key=lambda item: item.point.norm()).kind == "saddle"


def test_a_saddle_in_delay_coordinates_is_a_saddle():
    wells = boxed(
        lambda x, v: [v, 0.644 * (x / 0.115).tanh() - 1.6 * x - 0.1 * v],
        [-0.6, -0.5],
        [0.6, 0.5],
        10,
    )
    y, t, _ = wells.sample(15, 300, noise=0.002)
    data = torchvf.Trajectories(y[..., :1], t).embed(2, lag=2 * float(t[1]))
    left, middle, right = torchvf.fixed_points(torchvf.KNNField().fit(data))
    assert middle.kind == "saddle" and left.point[0] < -0.3 < 0.3 < right.point[0]
    assert np.allclose(middle.eigenvalues, np.roots([1, 0.1, -4])[::-1], rtol=0.2)


def test_eigenvalues_on_a_surface_are_among_those_of_the_jacobian():
    field = Exact(fitted("lorenz"), systems.lorenz().field)
    wings = [item for item in torchvf.fixed_points(field) if item.point[2] > 1]
    assert [item.kind for item in wings] == 2 * ["unstable spiral"]
    for item in wings:
        assert np.allclose(item.point.abs(), [72**0.5, 72**0.5, 27], atol=0.01)
        assert np.allclose(item.eigenvalues, [0.094 + 10.1945j, 0.094 - 10.1945j], atol=0.005)


def test_linearised_errors_match_the_analysis_of_each_draw(monkeypatch):
    monkeypatch.setattr(support, "DRAWS", 3)
    y, t, _ = systems.van_der_pol().sample(6, 60, noise=0.05, duration=12)
    field = torchvf.SmoothField().fit(y, t)
    points, cycles = zip(
        *((*torchvf.fixed_points(f), torchvf.limit_cycle(f)) for f in [field, *field.draws(3)]),
        strict=True,
    )
    for found, name in (
        (points, "point"),
        (points, "eigenvalues"),
        (cycles, "period"),
        (cycles, "multipliers"),
    ):
        fit, *others = (np.asarray(getattr(item, name)) for item in found)
        std = np.asarray(getattr(found[0], f"{name}_std"))
        for part in np.real, np.imag:
            assert np.allclose(
                part(std), np.mean(part(others - fit) ** 2, 0) ** 0.5, rtol=0.1, atol=1e-8
            )


def test_the_work_on_many_columns_follows_the_surface():
    y, t, _ = systems.pendulum(0.5).sample(4, 50, noise=0.0)
    rng = np.random.default_rng(0)
    wide = y.numpy() @ rng.normal(size=(2, 1000)) + rng.normal(0, 0.01, (4, 50, 1000))
    field, rows = torchvf.KNNField().fit(wide, t), []
    field.register_forward_pre_hook(lambda _, arguments: rows.append(arguments[0].numel() // 1000))
    (found,) = torchvf.fixed_points(field)
    assert found.kind == "stable spiral" and sum(rows) < 2000


def test_the_ghost_of_a_fixed_point_is_not_one():
    field = Exact(fitted("pendulum"), lambda x: torch.stack([x[:, 0] ** 2 + 0.01, -x[:, 1]], 1))
    with pytest.warns(UserWarning, match="no zero was found"):
        assert torchvf.fixed_points(field) == []


@pytest.mark.parametrize("estimator", ["KNNField", "SmoothField"])
def test_finds_the_centre_that_lotka_volterra_orbits_surround(estimator):
    (found,) = torchvf.fixed_points(fitted("lotka_volterra", estimator))
    assert found.kind == "centre"
    assert np.allclose(found.point, [1, 1], rtol=0.02)


@pytest.mark.parametrize("estimator", ["KNNField", "SmoothField"])
def test_a_pendulum_has_its_eigenvalues_and_no_spurious_point(estimator):
    (rest,) = torchvf.fixed_points(fitted("pendulum", estimator))
    assert (rest.eigenvalues - PENDULUM).abs().max() < 0.05 * 2**0.5


def test_a_wide_hole_counts_only_where_the_field_is_known():
    circle = systems.System(lambda x, y: [-y, x], lambda _, n: np.ones((n, 2)), 7, ("x", "y"))
    field = exact(circle, n=5)
    with pytest.warns(UserWarning, match="only a guess"):
        found = torchvf.fixed_points(field)
    assert found == [] and "spread from them" in found.reason
    y, t, _ = circle.sample(5, 50, noise=0.005)
    (centre,) = torchvf.fixed_points(torchvf.SmoothField().fit(y, t))
    assert centre.kind == "centre" and not centre.in_envelope


def test_the_piecewise_constant_estimator_has_slopes_too():
    y, t, x0 = systems.pendulum(damping=1.0).sample(150, 40, noise=0.005, duration=3)
    paper = torchvf.KNNField(refine=False, flow_neighbors=1, flow_window=1, lags=1, neighbors=4)
    (found,) = torchvf.fixed_points(paper.fit(y, t, x0=x0))
    assert found.kind == "stable spiral" and found.point.norm() < 0.05
    assert abs(torchvf.divergence(paper, found.point) + 1) < 0.25


@pytest.mark.parametrize("transverse", [-3.0, 0.0, 0.5])
def test_only_the_directions_of_a_curved_surface_count(transverse):
    """Neither the pull nor the field's slope off the data may show up."""
    system = systems.van_der_pol()
    y, t, _ = system.sample(30, 100, noise=0.0, duration=12)

    def height(x):
        return torch.stack([x[..., 0] ** 2, x[..., 0] * x[..., 1]], -1) / 3

    def gap(x):
        return torch.cat([0 * x[:, :2], x[:, 2:] - height(x)], 1)

    def velocity(x):
        flat = system.field(x[:, :2])
        rise = (height(x[:, :2] + flat) - height(x[:, :2] - flat)) / 2
        return torch.cat([flat, rise], 1) + transverse * gap(x)

    envelope = torchvf.KNNField().fit(torch.cat([y, height(y)], -1), t)
    field = Exact(envelope, velocity, lambda x: -7 * gap(x))
    (found,) = torchvf.fixed_points(field)
    assert np.allclose(found.eigenvalues, np.roots([1, -1, 1]), atol=0.02)
    exponents = torchvf.lyapunov_exponents(field, [2.0, 0.0, 4 / 3, 0.0], 74.04)
    assert np.allclose(exponents, [0, -1.06], atol=0.03, rtol=0.08)


def test_a_fit_in_many_columns_keeps_the_two_eigenvalues_of_its_surface():
    y, t, _ = systems.pendulum().sample(60, 80, noise=0.0, duration=6)
    rng = np.random.default_rng(0)
    wide = np.sin(y.numpy() @ rng.normal(0, 0.4, (2, 20)) + rng.normal(size=20))
    field = torchvf.SmoothField().fit(wide + rng.normal(0, 0.01, wide.shape), t)
    (rest,) = (item for item in torchvf.fixed_points(field) if item.kind != "saddle")
    assert (rest.eigenvalues - PENDULUM).abs().max() < 0.1


def test_angles_and_units_do_not_matter():
    system = boxed(systems.pendulum().equations, [-3, -4], [3, 4], 6)
    y, t, _ = system.sample(60, 80, noise=0.002)
    y = torch.stack([y[..., 0].rad2deg() % 360, 1e-6 * y[..., 1]], -1)
    field = torchvf.KNNField().fit(torchvf.Trajectories(y, 1e3 * t, periods={0: 360}))
    found = {item.kind: item for item in torchvf.fixed_points(field)}
    assert len(torchvf.fixed_points(field)) == 2
    assert abs(found["saddle"].point[0] % 360 - 180) < 3
    assert (1e3 * found["stable spiral"].eigenvalues - PENDULUM).abs().max() < 0.07


def test_follows_a_hopf_bifurcation_in_its_input():
    field = exact(systems.hopf(), u=np.linspace(-0.4, 0.8, 30)[:, None])
    for mu, kind in ((-0.3, "stable spiral"), (0.5, "unstable spiral")):
        (found,) = torchvf.fixed_points(field, u=[mu])
        assert found.kind == kind
        assert np.allclose(found.eigenvalues, [mu + 1j, mu - 1j], atol=1e-4)
    cycle = torchvf.limit_cycle(field, u=0.5)
    assert cycle.period == pytest.approx(2 * np.pi, rel=1e-4)
    assert np.allclose(cycle.states.norm(dim=1), 0.5**0.5, atol=1e-3)
    assert np.allclose(cycle.multipliers, [1, np.exp(-2 * np.pi)], rtol=1e-3)
    assert np.isnan(cycle.period_std) and found.eigenvalues_std.isnan().all()
    with pytest.warns(UserWarning, match="comes to rest"):
        assert torchvf.limit_cycle(field, u=-0.3) is None
    assert np.allclose(torchvf.lyapunov_exponents(field, [0.7, 0], 40, u=0.5), [0, -1], atol=0.02)
    assert np.allclose(
        torchvf.divergence(field, [[0.0, 0], [0, 0]], u=[[0.1], [0.2]]), [0.2, 0.4], atol=1e-4
    )
    with pytest.raises(ValueError, match="pass u="):
        torchvf.fixed_points(field)
    with pytest.raises(ValueError, match="outside the range"):
        torchvf.fixed_points(field, u=5.0)


def test_noise_has_no_fixed_points():
    field = torchvf.KNNField().fit(np.random.default_rng(0).normal(size=(30, 50, 2)), 0.1)
    with pytest.warns(UserWarning, match="no dynamics"):
        assert torchvf.fixed_points(field) == []


def test_the_exact_lorenz_field_has_its_known_spectrum():
    field = Exact(fitted("lorenz"), systems.lorenz().field)
    starts, _ = field.sample(16, torch.Generator().manual_seed(0))
    exponents = torchvf.lyapunov_exponents(field, starts, 30, dimension=3)
    assert exponents.shape == (16, 3)
    assert np.allclose(exponents.mean(0), [LORENZ_EXPONENT, 0, -14.572], atol=0.06)
    assert np.allclose(exponents.sum(1), -41 / 3, atol=1e-3)


def test_a_fitted_lorenz_field_is_as_chaotic_as_the_true_one():
    field = fitted("lorenz", "SmoothField")
    starts, _ = field.sample(16, torch.Generator().manual_seed(0))
    exponents = torchvf.lyapunov_exponents(field, starts, 30).mean(0)
    assert exponents[0] == pytest.approx(LORENZ_EXPONENT, rel=0.1)


@pytest.mark.parametrize("estimator", ["KNNField", "SmoothField"])
def test_van_der_pol_has_its_period(estimator):
    cycle = torchvf.limit_cycle(fitted("van_der_pol", estimator, duration=12))
    assert abs(cycle.period - VAN_DER_POL_PERIOD) < 3 * cycle.period_std < 0.2
    assert cycle.multipliers[0] == 1 and 0.0004 < cycle.multipliers[1].real < 0.002  # 0.00086


def test_a_network_is_analysed_as_any_field():
    field, model = fitted("van_der_pol", "SmoothField", duration=12), torchvf.NeuralODE()
    model.attach(field)
    torchvf.warm_start(model.net, field)
    (found,) = torchvf.fixed_points(model.field)
    assert np.allclose(found.eigenvalues, np.roots([1, -1, 1]), atol=0.05)
    assert torchvf.limit_cycle(model.field).period == pytest.approx(VAN_DER_POL_PERIOD, rel=0.01)


def test_a_slowly_decaying_spiral_is_no_cycle():
    field = Exact(fitted("pendulum"), lambda x: x.flip(1) * x.new_tensor([1, -1]) - 0.002 * x)
    with pytest.warns(UserWarning, match="has not closed"):
        assert torchvf.limit_cycle(field, [1.0, 0.0]) is None


def test_an_orbit_that_only_the_pull_closes_is_no_cycle():
    spiral = boxed(lambda x, y: [0.1 * x - y, x + 0.1 * y], [-1, -1], [1, 1], 6)
    field = torchvf.KNNField().fit(*spiral.sample(40, 50, noise=0.01)[:2])
    with pytest.warns(UserWarning, match="only the pull"):
        assert torchvf.limit_cycle(field) is None


def test_a_rollout_that_rests_against_the_pull_has_no_exponents():
    growth = boxed(lambda x: [x], [0.5], [1], 1)
    field = torchvf.SmoothField().fit(*growth.sample(40, 50, noise=0.01)[:2])
    with pytest.warns(UserWarning, match="no fixed point"):
        assert torchvf.fixed_points(field) == []
    assert torchvf.lyapunov_exponents(field, [0.6], 1) == pytest.approx(1, abs=0.05)
    with pytest.raises(ValueError, match="leaves the data"):
        torchvf.lyapunov_exponents(field, [0.6], 20)


def test_a_start_that_leaves_the_data_does_not_take_the_others_with_it():
    drift = boxed(lambda x: [x * (x - 1)], [0.1], [1.2], 1)
    field = torchvf.SmoothField().fit(*drift.sample(60, 50, noise=0.005)[:2])
    with pytest.warns(RuntimeWarning, match="start 1 leaves"):
        stays, leaves = torchvf.lyapunov_exponents(field, [[0.1], [1.2]], 10)
    assert leaves.isnan() and stays == pytest.approx(-1, abs=0.1)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.floats(-20, 20), min_size=3, max_size=3))
def test_divergence_and_curl_of_the_lorenz_field_leave_out_the_pull(state):
    field, (x, y, z) = Exact(fitted("lorenz"), systems.lorenz().field, lambda x: -5 * x), state
    state = torch.tensor(state, dtype=torch.float64)
    assert torchvf.divergence(field, state) == pytest.approx(-41 / 3)
    assert np.allclose(torchvf.curl(field, state), [2 * x, -y, 18 - z], atol=1e-8)


def test_curl_in_a_plane_is_a_number_in_the_dtype_of_the_query():
    field = Exact(fitted("pendulum"), systems.pendulum().field)
    curl = torchvf.curl(field, torch.zeros(4, 5, 2))
    assert curl.dtype == torch.float32
    assert np.allclose(curl, np.full((4, 5), -3), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: torchvf.fixed_points(torchvf.KNNField()), RuntimeError, "not fitted"),
        (lambda _: torchvf.fixed_points(torch.nn.Linear(2, 2)), TypeError, "model.field"),
        (lambda f: torchvf.fixed_points(f, dimension=3), ValueError, "from 1 to 2"),
        (lambda f: torchvf.lyapunov_exponents(f, [1.0, 0], -1), ValueError, "positive"),
        (lambda f: torchvf.lyapunov_exponents(f, [1.0, 0], 1e9), ValueError, "too long"),
        (lambda f: torchvf.lyapunov_exponents(f, [np.nan, 0], 1), ValueError, "NaN"),
        (lambda f: torchvf.limit_cycle(f, torch.ones(3, 2)), ValueError, "one finite state"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(fitted("pendulum"))
