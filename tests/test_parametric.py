"""Known equations with unknown parameters."""

import copy
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import curve_fit
from torch import nn
from torch.testing import assert_close

import torchvf
from torchvf import ParametricField, Trajectories
from torchvf.cli import main

PENDULUM = {"theta": "omega", "omega": "a*sin(theta) - c*omega"}
TRUTH = {"a": -9.0, "c": 0.4}
T = np.linspace(0, 4, 50)
X = torch.tensor([[0.5, -1.0], [-1.0, 0.5], [9.0, 30.0]], dtype=torch.float64)


class Pendulum(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.c = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.ones(1))

    def forward(self, t, x):
        return torch.stack([x[:, 1], self.a * x[:, 0].sin() - self.c * x[:, 1]], 1)


def solved(velocity, starts, t, noise, seed=0):
    runs = [solve_ivp(velocity, t[[0, -1]], x, t_eval=t, rtol=1e-9, atol=1e-12).y.T for x in starts]
    return np.array(runs) + noise * np.random.default_rng(seed).standard_normal(np.shape(runs))


def swings(drag=0.0, seed=0):
    def velocity(_, x):
        return [x[1], -9 * np.sin(x[0]) - 0.4 * x[1] - drag * x[1] ** 3]

    return solved(velocity, [[2, 0], [-1, 2], [0.5, -3]], T, 0.02, seed)


def decay(noise=0.02):
    t = np.linspace(0, 3, 40)
    return 2 * np.exp(-1.5 * t) + noise * np.random.default_rng(0).standard_normal(40), t


@cache
def from_angle(kind="text"):
    model = PENDULUM if kind == "text" else Pendulum()
    return ParametricField(model).fit(Trajectories(swings()[..., :1], T, names=["theta"]))


def check(field, truth, precision=0.1):
    for name, true in truth.items():
        value, std = field.estimates[name]
        assert abs(value - true) < 3 * std < 3 * precision * abs(true), name


def test_a_state_without_a_column_is_hidden_and_forecasts_give_the_measured_one():
    field, y = from_angle(), swings(seed=1)[..., :1]
    check(field, TRUTH, 0.02)
    assert (field.layout.names, field.layout.hidden) == (("theta", "omega"), 1)
    assert (field.report.finding, field.report.notes) == ("good", [])
    assert (field.forecast(y[:, :25], T[:25], T[25:]).mean.numpy() - y[:, 25:]).std() < 0.04
    assert (field.denoise(y, T, full=True).numpy() - swings())[..., 1].std() < 0.06
    assert field.equations().constants == field.estimates


def test_values_and_errors_are_those_of_least_squares_on_the_solution():
    y, t = decay()
    (_, rate), covariance = curve_fit(lambda t, x0, k: x0 * np.exp(-k * t), t, y)
    value, std = ParametricField({"x": "-k*x"}).fit(y, t).estimates["k"]
    assert value == pytest.approx(rate, abs=0.2 * std)
    assert std == pytest.approx(covariance[1, 1] ** 0.5, rel=0.15)


@pytest.mark.parametrize(("people", "day"), [(1.0, 1.0), (1e6, 86_400.0)])
def test_an_epidemic_is_found_from_the_infected_in_any_units(people, day):
    t = np.arange(50.0)
    y = solved(lambda _, x: [-x[0] * x[1] / 2, x[1] * (x[0] / 2 - 0.1)], [[0.99, 0.01]], t, 0.005)
    model = {"S": "-beta*S*I", "I": "beta*S*I - gamma*I", "R": "gamma*I"}
    data = Trajectories(people * y[..., 1:], day * t, names=["I"])
    field = ParametricField(model, {"beta": 1, "gamma": 1}).fit(data)
    check(field, {"beta": 0.5 / people / day, "gamma": 0.1 / day})
    assert field.layout.names == ("I", "S", "R")
    assert "No equation reads 'R'" in str(field.report)


def test_a_few_counts_are_fitted_without_kicks_as_least_squares_would():
    def infected(t, beta, gamma, *first):
        return solved(
            lambda _, x: [-beta * x[0] * x[1], (beta * x[0] - gamma) * x[1]], [first], t, 0
        )

    t, truth = np.arange(14.0), [2e-3, 0.45, 800, 2]
    y = infected(t, *truth)[0, :, 1] * (1 + 0.15 * np.sin(t))
    nearest = curve_fit(lambda *given: infected(*given)[0, :, 1], t, y, truth)[0]
    field = ParametricField({"I": "(b*S - g)*I", "S": "-b*S*I"}).fit(y, t)
    for (value, std), expected in zip(field.estimates.values(), nearest, strict=False):
        assert value == pytest.approx(expected, abs=min(std / 2, expected / 5))
    assert "diffusion" not in field.report.settings


def test_parameters_that_only_count_together_are_named_and_draws_stay_sound():
    y, t = decay()
    field = ParametricField({"x": "-a*b*x + c"}).fit(y, t)
    assert "cannot tell 'a', 'b' apart" in field.report.notes[0]
    (a, a_std), (b, b_std), (_, c_std) = field.estimates.values()
    assert a * b == pytest.approx(1.5, rel=0.05)
    assert a_std == b_std == np.inf
    assert c_std < 0.05
    assert "inf" in str(field.equations())
    assert all(abs(draw([1.0]) + 1.5) < 0.15 for draw in field.draws(20))


def test_a_gain_on_a_hidden_state_cannot_be_told_from_its_scale():
    model = {"theta": "g*omega", "omega": PENDULUM["omega"]}
    field = ParametricField(model).fit(swings()[..., :1], T)
    assert "cannot tell 'g', 'a' apart" in field.report.notes[0]
    check(field, {"c": 0.4})


def test_a_rest_learns_a_missing_force_and_leaves_the_parameter_alone():
    y, model = swings(drag=0.03), {"theta": "omega", "omega": "a*sin(theta)"}
    bare, whole = (ParametricField(model, rest=rest).fit(y, T) for rest in (False, True))
    x = whole.sample(500, torch.Generator().manual_seed(0))[0]
    truth = -9 * x[:, 0].sin() - 0.4 * x[:, 1] - 0.03 * x[:, 1] ** 3
    errors = [(field(x)[:, 1] - truth).norm() / truth.norm() for field in (bare, whole)]
    assert errors[1] < 0.02 < 0.2 < errors[0]
    nearest = truth @ x[:, 0].sin() / x[:, 0].sin().square().sum()
    assert whole.estimates["a"][0] == pytest.approx(float(nearest), rel=0.02)
    assert whole.equations().rest[0] == 0 < whole.equations().rest[1]
    assert "rest=True" in str(bare.report)
    assert not bare.diffusion(x).any()


def test_a_whole_model_gets_no_rest():
    field = ParametricField(PENDULUM, rest=True).fit(swings(), T)
    assert field.equations().rest == [0, 0]
    check(field, TRUTH, 0.02)


def test_inputs_gaps_and_validation_data():
    t = np.linspace(0, 12, 120)
    u = np.sin(t) + np.sin(2.3 * t)
    y = solved(lambda s, x: 3 * np.interp(s, t, u) - 0.7 * x, [[0], [2]], t, 0.05)
    y[0, 40:50] = np.nan
    field = ParametricField({"x": "b*u - k*x"})
    field.fit(y[0], t, u[:, None], validation=Trajectories(y[1], t, u[:, None]))
    check(field, {"b": 3, "k": 0.7}, 0.02)
    assert field.report.finding == "good"


def test_noise_in_the_dynamics_becomes_a_diffusion():
    rng, x = np.random.default_rng(0), np.zeros((20, 60))
    for j in range(59):
        x[:, j + 1] = np.exp(-0.2) * x[:, j] + ((1 - np.exp(-0.4)) / 4) ** 0.5 * rng.normal(size=20)
    field = ParametricField({"x": "-k*x"}).fit((x + 0.1 * rng.normal(size=x.shape))[..., None], 0.1)
    check(field, {"k": 2}, 0.2)
    assert float(field.diffusion([0.0])) == pytest.approx(1, rel=0.25)


def test_a_module_gives_what_its_formulas_give():
    text, field = from_angle(), copy.deepcopy(from_angle("module"))
    for name, (value, std) in text.estimates.items():
        assert field.estimates[name] == pytest.approx((value, std), rel=0.05, abs=0.2 * std)
    assert field.module.a.item() == field.estimates["a"][0]
    assert field._source[0].a.item() == 1
    assert_close(field.std(X), text.std(X), rtol=0.1, atol=1e-3)
    assert_close(torch.vmap(torch.func.jacrev(field))(X), field.jacobian(X))
    assert not field.draws(1)[0](X).equal(field(X))
    assert field.forecast(swings()[:, :25, :1], T[:25], T[25:]).upper.isfinite().all()
    assert pickle.loads(pickle.dumps(field))(X).equal(field(X))
    assert_close(field.float()(X), from_angle("module")(X), rtol=1e-3, atol=1e-3)


def test_a_module_keeps_a_state_and_refuses_a_file(tmp_path):
    field, fresh = from_angle("module"), ParametricField(Pendulum())
    fresh.load_state_dict(field.state_dict())
    assert fresh(X).equal(field(X))
    assert fresh.estimates == field.estimates
    with pytest.raises(TypeError, match="state_dict"):
        field.save(tmp_path / "f")
    with pytest.raises(ValueError, match=r"ParametricField\(module\)"):
        ParametricField().load_state_dict(field.state_dict())


def test_a_modules_columns_are_matched_by_their_names():
    data = Trajectories(swings()[..., ::-1], T, names=["omega", "theta"])
    check(ParametricField(Pendulum(), states=["theta", "omega"]).fit(data), TRUTH, 0.02)


@pytest.mark.parametrize("kind", ["text", "module"])
def test_it_compiles_as_one_graph(kind):
    torch.compiler.reset()
    field = from_angle(kind)
    assert_close(torch.compile(field, fullgraph=True, backend="eager")(X), field(X))


def test_a_loaded_field_fits_again_and_teaches_a_network(tmp_path):
    from_angle().save(tmp_path / "f")
    field = torchvf.load(tmp_path / "f")
    assert field.estimates == from_angle().estimates
    net, x = torchvf.MLP(), field.fit(swings(), T).sample(100)[0]
    torchvf.warm_start(net, field)
    assert (net(x) - field(x)).norm() < 0.05 * field(x).norm()


@pytest.mark.parametrize(
    ("model", "start", "message"),
    [
        ("-k*x", None, "a formula for each state"),
        ({"x": "__import__('os')"}, None, "cannot read"),
        ({"x": "-k*x"}, {"kk": 1}, "is 'k' meant"),
        ({"x": "-k*x"}, {"k": np.nan}, "finite"),
        ({"x": "-k*x + sin(t)"}, None, "as an input"),
        ({"x": "-x"}, None, "no unknown parameter"),
        ({"z": "-k*z"}, None, "none for the columns 'x'"),
        ({"x": "k/(x - x)"}, None, "not finite"),
        (nn.Linear(1, 2), None, "map states"),
        (nn.Linear(1, 200), None, "may have 100 parameters"),
        (None, None, "no model"),
    ],
)
def test_a_bad_model_names_its_fault(model, start, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ParametricField(model, start).fit(Trajectories(*decay(), names=["x"]))


def test_the_command_line_takes_equations_or_a_file(tmp_path, capsys):
    y, t = decay()
    data, model, field = (str(tmp_path / name) for name in ("d.csv", "model.txt", "f.safetensors"))
    pd.DataFrame({"t": t, "x": y}).to_csv(data, index=False)
    (tmp_path / "model.txt").write_text("# a decay\ndx/dt = -k*x\n")
    for given in (["x' = -k*x", "--start", "k=2"], [model, "--rest"]):
        assert not main(["fit", data, "-o", field, "--model", *given])
        assert "x' = -k*x" in capsys.readouterr().out
        check(torchvf.load(field), {"k": 1.5})
    assert main(["fit", data, "-o", field, "--rest"])
    assert "--model" in capsys.readouterr().err
