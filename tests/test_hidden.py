"""Fields with hidden variables, on systems whose whole state is known."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchvf
from torchvf import SmoothField, Trajectories
from torchvf.cli import main
from torchvf.estimators.hidden.rates import substituted
from torchvf.estimators.hidden.records import saturation
from torchvf.estimators.hidden.system import System
from torchvf.model.ridges import JointModel, Ridges
from torchvf.neural.batches import as_batch


def simulate(f, x0, u, step, parts=2):
    """States ``(m, ...)`` under inputs ``(m,)`` that are held."""
    path, h = [np.array(x0, float)], step / parts
    for now in u[:-1]:
        x = path[-1]
        for _ in range(parts):
            a = f(x, now)
            b = f(x + h / 2 * a, now)
            c = f(x + h / 2 * b, now)
            x = x + h / 6 * (a + 2 * b + 2 * c + f(x + h * c, now))
        path.append(x)
    return np.array(path)


def noisy(values, noise, seed=0):
    return values + noise * np.random.default_rng(seed).standard_normal(values.shape)


@pytest.fixture(scope="module")
def well():
    def f(x, _):
        return np.array([x[1], x[0] - x[0] ** 3 - 0.25 * x[1]])

    starts = np.random.default_rng(0).uniform(-1.8, 1.8, (2, 12))
    states = simulate(f, starts, np.zeros(40), 0.2).transpose(2, 0, 1)
    data = Trajectories(noisy(states[..., :1], 0.02), 0.2, names=["x"])
    return SmoothField(hidden=True).fit(data), data, states


def test_positions_alone_give_the_rate_and_the_saddle(well):
    field, _, _ = well
    assert field.layout.names == ("x", "x_rate") and field.report.finding == "good"
    x = torch.tensor([[0.3, -0.7], [-1.2, 0.4]], dtype=torch.float64)
    torch.testing.assert_close(field(x)[:, 0], x[:, 1])
    found = torch.linalg.eigvals(field.jacobian(0 * x[0])).real.sort().values
    assert found.tolist() == pytest.approx([-1.133, 0.883], rel=0.03)


def test_denoise_and_forecast_speak_of_the_measured_columns(well):
    field, data, states = well
    assert field.denoise(data).shape == (12, 40, 1)
    assert np.abs(field.denoise(data, full=True).numpy() - states).mean() < 0.02
    t, y = 0.2 * np.arange(40), data.y.view(12, 40, 1)
    ahead = field.forecast(y[:, :25], t[:25], t[25:])
    truth = torch.tensor(states[:, 25:, :1])
    assert (ahead.mean - truth).abs().median() < 0.02
    assert ((ahead.lower < truth) & (truth < ahead.upper)).double().mean() > 0.8


def test_a_saved_field_and_its_draws_agree_with_its_errors(well, tmp_path):
    field, _, _ = well
    field.save(tmp_path / "well.safetensors")
    loaded, (x, _) = torchvf.load(tmp_path / "well.safetensors"), field.sample(20)
    assert loaded.hidden is True and loaded.layout == field.layout
    assert torch.equal(loaded(x), field(x))
    spread = torch.stack([draw(x) for draw in loaded.draws(100)]).std(0)
    torch.testing.assert_close(spread, field.std(x), rtol=0.3, atol=1e-9)


def test_a_late_held_input_and_a_clipping_sensor_are_found():
    def run(seed, length):
        rng = np.random.default_rng(seed)
        u = np.repeat(rng.uniform(-1, 1, length), rng.integers(3, 12, length))[:length]
        x = simulate(f, [0, 0], np.r_[[u[0]] * 3, u[:-3]], 0.3)
        return noisy(x[:, :1], 0.005, seed).clip(max=0.6), u[:, None]

    def f(x, u):
        return np.array([x[1], u - x[0] - x[0] ** 3 - 0.6 * x[1]])

    (y, u), t = run(0, 400), 0.3 * np.arange(150)
    field = SmoothField(hidden=1).fit(y, 0.3, u)
    assert field.timing.held.all() and field.timing.delay.tolist() == pytest.approx([0.9])
    assert field.sensors.limits.tolist() == [[-np.inf], [0.6]]
    y, u = run(1, 150)
    ahead = field.forecast(y[:30], t[:30], t[30:], u=u[:30], future_u=u[30:], with_noise=True)
    assert np.sqrt(np.mean((ahead.mean.numpy() - y[30:]) ** 2)) < 0.01
    assert ahead.upper.max() == 0.6


def test_a_forecast_infers_what_differs_between_runs():
    def f(x, _):
        return np.array([x[1], -x[2] * x[0] - 0.1 * x[1], 0 * x[2]])

    rng = np.random.default_rng(0)
    starts = np.r_[rng.uniform(-1, 1, (2, 11)), [[*np.linspace(0.7, 1.4, 10), 1.25]]]
    states, t = simulate(f, starts, np.zeros(40), 0.3).transpose(2, 0, 1), 0.3 * np.arange(40)
    y = noisy(states[..., :2], 0.01)
    field = SmoothField(hidden=1).fit(y[:10], t)
    assert field.layout.names == ("y1", "y2", "c1")
    inferred = field.denoise(y, t, full=True)[:, 20, 2]
    assert abs(np.corrcoef(inferred, starts[2])[0, 1]) > 0.99
    ahead = field.forecast(y[10, :20], t[:20], t[20:]).mean
    assert np.abs(ahead.numpy() - states[10, 20:, :2]).max() < 0.05


def test_the_command_line_fits_hidden_variables(tmp_path, capsys):
    t = 0.3 * np.arange(60)
    table = np.c_[t, noisy(np.exp(-t / 10) * np.cos(t), 0.005)]
    np.savetxt(tmp_path / "swing.csv", table, delimiter=",", header="t,x", comments="")
    main(["fit", str(tmp_path / "swing.csv"), "--hidden", "-o", str(tmp_path / "f.safetensors")])
    assert "x_rate" in capsys.readouterr().out
    jacobian = torchvf.load(tmp_path / "f.safetensors").jacobian([0.0, 0.0])
    assert jacobian.flatten().tolist() == pytest.approx([0, 1, -1.01, -0.2], abs=0.02)


@pytest.mark.parametrize(
    ("hidden", "error"), [(-1, ValueError), (9, ValueError), (1.5, TypeError), ("yes", TypeError)]
)
def test_a_wrong_number_is_refused(hidden, error):
    with pytest.raises(error, match="hidden"):
        SmoothField(hidden=hidden)


def test_data_that_cannot_show_hidden_variables_are_refused():
    y = np.random.default_rng(0).standard_normal((30, 4, 1)).cumsum(1)
    with pytest.raises(ValueError, match="too short"):
        SmoothField(hidden=5).fit(y, 0.1)
    with pytest.raises(ValueError, match="delays"):
        SmoothField(hidden=True).fit(Trajectories(y, 0.1).embed(2, 0.1))
    with pytest.raises(ValueError, match="velocities"):
        SmoothField(hidden=True).fit_velocities(y[:, 0], y[:, 1])


@pytest.mark.parametrize("digits", [1, 2, 12])
def test_the_rounded_peaks_of_a_sine_are_no_saturation(digits):
    y = np.sin(0.1234 * np.arange(3000)).round(digits)
    assert saturation(Trajectories(y, 1.0)).isinf().all()
    assert saturation(Trajectories(y.clip(min=-0.7), 1.0)).tolist() == [[-0.7], [np.inf]]


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 1000))
def test_rescaling_widening_or_mixing_a_system_keeps_its_drift(seed):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    system = System.linear(normal(4, 2), 2.0, [0], 1).offering([((1, 2, 2), 1), ((2, 3), 0)])
    system = system.with_ridges(normal(4, 2), torch.tensor([True, False]), tuned=True)
    system, x, sizes = system.with_values(normal(len(system.values))), normal(5, 3), normal(2).exp()
    scaled = torch.cat([x[:, :2] / sizes, x[:, 2:]], 1)
    torch.testing.assert_close(system.rescaled(sizes).drift(scaled) * sizes, system.drift(x))
    wider = system.widened().drift(torch.cat([x[:, :2], normal(5, 1), x[:, 2:]], 1))
    torch.testing.assert_close(wider, torch.nn.functional.pad(system.drift(x), (0, 1)))
    mix = torch.cat([normal(2), torch.ones(1)])
    mixed = torch.stack([x[:, 0], mix[0] + x[:, :2] @ mix[1:], x[:, 2]], 1)
    found = substituted(system, 1, mix).drift(mixed)
    torch.testing.assert_close(found[:, 0], system.drift(x)[:, 0])
    torch.testing.assert_close(found[:, 1], system.drift(x) @ mix[1:])

    def summed(weights):
        ridges = Ridges(weights=weights, hinges=system.hinges, coefficients=x[:0])
        ridges.weights = weights
        return ridges.basis(x).sum(1)

    expected = torch.autograd.functional.jacobian(summed, system.weights)
    torch.testing.assert_close(system.ridges.slopes(x), expected)


def test_wide_runs_each_get_their_pace():
    rng, t = np.random.default_rng(0), 0.2 * np.arange(45)
    paces = np.r_[np.linspace(0.85, 1.15, 5), 1.12]
    phases = (paces[:, None] * t + rng.uniform(0, 6, (6, 1)))[..., None] * np.arange(1, 6)
    truth = np.concatenate([np.cos(phases), np.sin(phases)], -1) / np.tile(np.arange(1, 6), 2)
    y = noisy(truth, 0.005)
    field = SmoothField(hidden=True).fit(y[:5], t)
    assert field.layout.names[-1] == "log_pace"
    inferred = field.denoise(y, t, full=True)[:, 20, -1].exp()
    assert inferred.tolist() == pytest.approx(paces.tolist(), abs=0.02)
    ahead = field.forecast(y[5, :30], t[:30], t[30:]).mean.numpy()
    assert np.abs(ahead - truth[5, 30:]).mean() < 0.05


def test_a_neural_ode_takes_windows_of_measured_columns(well):
    field, data, states = well
    batch = as_batch((data.y.view(12, 40, 1), 0.2 * torch.arange(40.0)), field)
    assert batch.y[..., 1].isnan().all()
    assert np.abs(batch.start.numpy() - states[:, 0]).mean() < 0.03


def test_the_equations_of_a_trend_and_ridges_are_the_field(well):
    field, _, _ = well
    system = System.linear(torch.ones(3, 2).double(), 1.0, [0], 0)
    weights = torch.tensor([[0.2, -1.0], [1.5, 0.3], [0.0, 2.0]]).double()
    system = system.with_ridges(weights, torch.tensor([True, False]), tuned=True)
    system.table[-2:, 1] = 0.7
    other = deepcopy(field)
    other.model = JointModel(
        contraction=weights[0, :0],
        coefficient_errors=torch.ones(1, 5, 2).double(),
        weight_errors=weights[None],
        part0=system.trend,
        part1=system.ridges,
    )
    found = [
        float(e.subs(dict.fromkeys(e.free_symbols, 0.4))) for e in other.equations().expressions
    ]
    assert found == pytest.approx(other([0.4, 0.4], pull=False).tolist(), rel=1e-4)


def test_kicks_under_an_input_become_a_diffusion():
    rng = np.random.default_rng(0)
    u = np.repeat(rng.uniform(-1, 1, 100), 5)
    push = np.repeat(u, 4) + 0.08 / 0.1**0.5 * rng.standard_normal(2000)
    x = simulate(lambda x, u: np.array([x[1], u - x[0] - 0.5 * x[1]]), [0, 0], push, 0.1, 1)
    field = SmoothField(hidden=1).fit(noisy(x[::4, :1], 0.01), 0.4, u[:, None])
    assert float(field.diffusion([0.0, 0.0], u=[0.0])[1, 1].sqrt()) == pytest.approx(0.08, rel=0.25)
    assert field.jacobian([0.0, 0.0], u=[0.0])[1].tolist() == pytest.approx([-1, -0.5], abs=0.08)
