"""A field's equations are the true ones, in the user's terms, with errors that hold."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.signal import lfilter
from torch.testing import assert_close

import torchvf
from torchvf import SmoothField, Trajectories, systems
from torchvf.estimators.smooth.law.runs import joined
from torchvf.fields.equations.algebra import expression, latex_name
from torchvf.fields.equations.expansion import Sum, pruned
from torchvf.inference.preparation import prepare

RELEASED = Path(__file__).parent / "released" / "format-1"


def runs(texts, starts, duration, noise=0.02, seed=0, m=120):
    names = list("xy"[: len(texts)])
    f = sympy.lambdify(sympy.symbols(names), [sympy.sympify(text) for text in texts])
    t = np.linspace(0, duration, m)
    options = {"t_eval": t, "rtol": 1e-7, "atol": 1e-9}
    y = np.stack([solve_ivp(lambda _, x: f(*x), t[[0, -1]], x, **options).y.T for x in starts])
    y += noise * y.std((0, 1)) * np.random.default_rng(seed).standard_normal(y.shape)
    return y, t, names


def fit(texts, starts, duration, terms=(), **options):
    y, t, names = runs(texts, starts, duration, **options)
    return SmoothField(terms=terms).fit(Trajectories(y, t, names=names))


@cache
def enzyme():
    return fit(["-1.5*x/(2 + x)", "1.5*x/(2 + x) - y"], [[9, 0], [5, 2]], 12)


def values_of(equations, names, x):
    f = sympy.lambdify(sympy.symbols(names), list(equations.expressions))
    return torch.tensor(np.array([f(*row) for row in x.numpy()], dtype=float))


@pytest.mark.parametrize(
    ("texts", "starts", "duration", "true"),
    [
        (["0.23*x"], [[2]], 10, {"x": 0.23}),
        (["x - 0.4*x*log(x)"], [[0.5], [25]], 10, {"x": 1, "x*log(x)": -0.4}),
        (["2 - exp(0.7*x)"], [[-4], [3]], 5, {"1": 2, "exp(k*x)": -1, "k": 0.7}),
        (["y", "-2*sin(x)"], [[2.7, 0]], 15, {"y": 1, "sin(x)": -2}),
        (["y", "-x - 0.3*y*Abs(y)"], [[3, 0]], 20, {"y": 1, "x": -1, "y*abs(y)": -0.3}),
        (["y", "-x - 0.1*sign(y)"], [[3, 0]], 20, {"y": 1, "x": -1, "sign(y)": -0.1}),
        (
            ["y - x", "4/(1 + (x/2)**3) - 0.5*y"],
            [[0.1, 0.1], [5, 0.5], [0.5, 6]],
            8,
            {"x": -1, "1/(1 + (x/K)^3)": 4, "K": 2, "y": -0.5},
        ),
    ],
    ids=["growth", "logarithm", "exponential", "sine", "drag", "friction", "Hill"],
)
def test_the_search_finds_the_law_unaided(texts, starts, duration, true):
    table = fit(texts, starts, duration).equations().table.set_index("term")
    assert set(table.index) == set(true)
    last = table[~table.index.duplicated(keep="last")]
    for term, value in true.items():
        assert abs(last.coefficient[term] - value) < 4 * last["std"][term] < 0.3 * abs(value)


def test_the_field_is_its_equations_and_they_hold_off_the_data():
    field, x = enzyme(), torch.tensor([[0.3, 0.1], [14.0, 3.0]]).double()
    assert_close(values_of(field.equations(), "x y", x), field(x, pull=False))
    assert not field.in_envelope(x[1])
    assert_close(field(x[1]), torch.tensor([-21 / 16, 21 / 16 - 3]).double(), rtol=0.05, atol=0)


def test_a_law_with_constants_saves_compiles_and_draws(tmp_path):
    field, x = enzyme(), torch.tensor([[3.0, 1.0], [90.0, 40.0], [-2.0, 1.0]]).double()
    field.save(tmp_path / "field")
    assert str(torchvf.load(tmp_path / "field").equations()) == str(field.equations())
    assert field(x).isfinite().all()
    assert_close(torch.compile(field, fullgraph=True, backend="eager")(x), field(x))
    assert_close(torch.vmap(torch.func.jacrev(field))(x), field.jacobian(x))
    drawn = [each.model.parts[0].constants[0] for each in field.draws(100)]
    assert np.std(drawn) == pytest.approx(field.equations().constants["K"][1], rel=0.25)


def test_intervals_cover_the_truth():
    tables = [fit(["0.8*x - 0.1*x**2"], [[0.5]], 10, seed=s).equations().table for s in range(12)]
    scores = np.array([(t.coefficient - [0.8, -0.1]) / t["std"] for t in tables])
    assert 0.6 < np.sqrt((scores**2).mean()) < 1.5


def test_angles_enter_through_their_differences_in_their_own_unit():
    y, t, _ = runs(["1.3 - 0.4*sin(x - y)", "0.4"], [[0, 1]], 30, noise=0.003, m=300)
    data = Trajectories(np.degrees(y) % 360, t, names=["a", "b"], periods={"a": 360, "b": 360})
    table = SmoothField().fit(data).equations().table
    assert list(table.term) == ["1", "sin(pi*a/180 - pi*b/180)", "1"]
    assert np.radians(table.coefficient).tolist() == pytest.approx([1.3, -0.4, 0.4], abs=0.01)


def test_the_users_terms_are_candidates_and_their_unknown_names_are_fitted(tmp_path):
    terms = ["atan(gain*x*y)", "cosh(x)"]
    field = fit(["y", "-x - y/2 + atan(3*x*y)/2"], [[2, 1], [-1, -2]], 10, terms)
    equations = field.equations()
    assert list(equations.table.term) == ["y", "x", "y", "atan(gain*x*y)", "gain"]
    assert equations.constants["gain"][0] == pytest.approx(3, rel=0.1)
    field.save(tmp_path / "field")
    assert torchvf.load(tmp_path / "field").terms == terms


def test_terms_that_make_no_sense_are_refused():
    with pytest.raises(ValueError, match="cannot read"):
        SmoothField(terms=["x.y"])
    with pytest.raises(TypeError, match="list of formulas"):
        SmoothField(terms={"x": "y"})
    with pytest.raises(ValueError, match="names no column"):
        fit(["-x"], [[1]], 3, ["sin(theta)"])


def test_shifted_data_give_the_equations_about_the_users_origin():
    y, t, _ = systems.lotka_volterra().sample(10, 60, noise=0.02)
    field, x = SmoothField().fit(y + 1000, t), y[:, ::9].flatten(0, 1)
    found, true = values_of(field.equations(), "y1 y2", x + 1000), systems.lotka_volterra().field(x)
    assert (found - true).norm() < 0.01 * true.norm()
    assert field.equations().table.coefficient[0] == pytest.approx(-1001e3, rel=0.01)


def test_dates_get_a_natural_unit_and_spare_columns_their_equations():
    y, t, _ = runs(["-0.5*x"], [[4]], 6)
    dates = np.datetime64("2020-03-01", "ms") + (86_400_000 * t).astype("timedelta64[ms]")
    field = SmoothField().fit(np.dstack([y, 0 * y + 7, 2 * y]), dates)
    equations = field.equations()
    assert equations.time_unit == "day" and "per day" in str(equations)
    slopes = [float(each.diff("y1")) for each in equations.expressions]
    assert slopes == pytest.approx([-0.5, 0, -1], rel=0.03)
    hourly = field.equations(time_unit="h").table
    assert (24 * hourly.coefficient).tolist() == pytest.approx(equations.table.coefficient.tolist())


def test_released_trends_are_written_whole_and_without_errors():
    field = torchvf.load(RELEASED / "angles.safetensors")
    equations, x = field.equations(), field.sample(5, torch.Generator().manual_seed(0))[0]
    assert_close(values_of(equations, "y1 y2", x), field(x, pull=False))
    assert equations.table["std"].isna().all() and "Fit it again" in str(equations)


def test_kernels_and_neighbours_get_no_invented_equation():
    equations = torchvf.load(RELEASED / "kernels.safetensors").equations()
    assert equations.table.empty and set(equations.rest) == {1}
    assert "No short equations" in str(equations)
    assert equations.expressions["y1"] == sympy.Function("f_y1")(*sympy.symbols("y1:9"))
    for name in ("knn", "network"):
        with pytest.raises(TypeError, match="has no equations"):
            torchvf.load(RELEASED / f"{name}.safetensors").equations()


def test_a_law_that_lacks_something_sums_up_the_field_and_says_how_much(tmp_path):
    texts = ["y", "-2.4*sin(x) - 0.2*y + 0.1*exp(-3*(x - 0.5)**2 - y**2)"]
    starts = np.random.default_rng(0).uniform([-1, 0], [2.6, 2.2], (10, 2))
    fit(texts, starts, 15, noise=0.002, m=200).save(tmp_path / "field")
    field = torchvf.load(tmp_path / "field")
    equations, x = field.equations(), field.chart.decode(field.envelope.points)
    assert list(equations.table.term) == ["y", "y", "sin(x)"]
    rest = (field(x) - values_of(equations, "x y", x)).norm(dim=0) / field(x).norm(dim=0)
    assert equations.rest["y"] == pytest.approx(float(rest[1]), rel=0.01) and rest[1] > 0.003


def test_filtered_noise_earns_no_terms_and_widens_the_errors():
    y, t, _ = runs(["y", "-2*sin(x) - 0.2*y"], [[2.6, 0], [-1, 2]], 15, noise=0, m=600)
    white = 0.03 * np.random.default_rng(0).standard_normal(y.shape)
    noises = white, lfilter([0.44], [1, -0.9], white, axis=1)  # of the same variance
    plain, filtered = (SmoothField().fit(y + noise, t).equations().table for noise in noises)
    assert list(filtered.term) == list(plain.term) == ["y2", "y2", "sin(y1)"]
    assert (filtered["std"] > 2.5 * plain["std"]).all()


def test_what_training_adds_is_a_rest_of_its_true_size():
    y, t, names = runs(["-x"], [[1], [-2]], 3)
    field = SmoothField(learnable=True).fit(Trajectories(y, t, names=names))
    x = field.chart.decode(field.envelope.points)
    before = field(x).detach()
    field.change.data += 0.05
    share = ((field(x) - before).norm() / field(x).norm()).item()
    assert field.equations().rest["x"] == pytest.approx(share) and "a rest of" in str(
        field.equations()
    )


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**31))
def test_pruning_is_least_squares_without_the_pruned_terms(seed):
    rng = np.random.default_rng(seed)
    design = rng.standard_normal((60, 5)) @ (np.eye(5) + 0.3)
    y = design @ [3, 0, -2, 0, 0] + 0.3 * rng.standard_normal(60)
    root = 0.3 * np.linalg.cholesky(np.linalg.inv(design.T @ design))
    whole = Sum(
        [((i, f"x{i}"),) for i in range(5)], np.linalg.lstsq(design, y, rcond=None)[0], root
    )
    (kept,) = pruned([whole], 20.0)
    assert [each.term for each in kept] == ["x0", "x2"]
    short = design[:, [0, 2]]
    assert [e.coefficient for e in kept] == pytest.approx(np.linalg.lstsq(short, y, rcond=None)[0])
    assert [e.std for e in kept] == pytest.approx(
        0.3 * np.linalg.inv(short.T @ short).diagonal() ** 0.5
    )


def test_joined_windows_are_the_runs_again():
    t = np.linspace(0, 40, 200)
    y = np.stack([t, 1 - 2 * t])[..., None] + 0.01 * np.sin(9 * t**2)[:, None]
    prepared = prepare(Trajectories(y % 7, t, periods={0: 7}), None, 0)
    nodes = joined(prepared.nodes, prepared.chart, 500)
    assert len(nodes) == 2 < len(prepared.nodes) and nodes.weight.sum() == 400
    slopes = nodes.y.diff(dim=1) / nodes.steps * prepared.chart.scale
    assert slopes.mean((1, 2)).sort().values.tolist() == pytest.approx([-2, 1], abs=0.01)


def test_names_stay_names_in_sympy_and_latex():
    assert expression("I*S + E").free_symbols == set(sympy.symbols("I S E"))
    assert [latex_name(name) for name in ("theta_1", "prey", r"50% \input{a}")] == [
        r"\theta_{1}",
        r"\mathrm{prey}",
        r"\text{50\% \textbackslash{}input\{a\}}",
    ]
    assert r"\frac{x}{K + x}" in enzyme().equations().latex()


def test_printing_does_not_load_sympy():
    script = "import sys, torchvf; str(torchvf.load(sys.argv[1]).equations()); "
    script += "sys.exit('sympy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, RELEASED / "trend.safetensors"], check=True)
