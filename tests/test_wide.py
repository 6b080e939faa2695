"""Networks and grids: the pieces against plain algebra, and whole fits against known laws."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pytest
import sympy
import torch
from matplotlib.figure import Figure
from torch import nn

import torchvf
from torchvf import KNNField, SmoothField, Trajectories
from torchvf.estimators.wide.laws import Law, Root
from torchvf.estimators.wide.windows import Windows
from torchvf.model.forms import OUTER, Evaluation, Form, Parameter, moved
from torchvf.numerics.conjugate import conjugate_gradients
from torchvf.numerics.stepping import rk4_step


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def simulate(f, x, span, count, noise=0.03):
    """Noisy trajectories, their times, and the clean states."""
    t, states = torch.linspace(0, span, count, dtype=torch.float64), [x]
    for step in t.diff():
        for _ in range(3):
            x = rk4_step(lambda x, _: f(x), x, step / 3, [None] * 3)
        states.append(x)
    x = torch.stack(states, 1)
    return x + noise * x.std() * randn(*x.shape, seed=1), t, x


def error(field, f, x, **options):
    return float((field(x, **options).detach() - f(x)).norm() / f(x).norm())


def lorenz96(x):
    return (x.roll(-1, -1) - x.roll(2, -1)) * x.roll(1, -1) - x + 8


ORDER = torch.randperm(14, generator=torch.Generator().manual_seed(0))


def shuffled(x):
    """Lorenz-96 with its columns in no order, so that no output's arguments tell another's."""
    return lorenz96(x[..., ORDER.argsort()])[..., ORDER]


@pytest.fixture(scope="module")
def ring():
    starts = simulate(shuffled, 2 + 3 * randn(20, 14), 1.0, 30)[2][:, -1]
    y, t, x = simulate(shuffled, starts, 1.5, 50)
    return Trajectories(y[:12], t), y[12:], t, x[12:]


@pytest.fixture(scope="module")
def ring_field(ring):
    return SmoothField().fit(ring[0])


def reaction(x):
    """Two species on a sheet that wraps around along its first axis, and is walled otherwise."""
    u, v = x.unbind(-3)
    wide = torch.cat([u[..., :1], u, u[..., -1:]], -1)
    spread = u.roll(1, -2) + u.roll(-1, -2) + wide[..., 2:] + wide[..., :-2] - 4 * u
    return torch.stack([0.4 * spread + u - u**3 - v, 0.5 * u - 0.2 * v], -3)


@pytest.fixture(scope="module")
def sheet():
    y, t, x = simulate(reaction, 0.5 * randn(14, 2, 5, 6), 3.0, 25)
    return SmoothField().fit(Trajectories(y[:10], t, grid=(2, 5, 6))), y, t, x[10:]


def test_windows_integrate_quintics_on_uneven_and_short_windows():
    t = (0.5 + torch.rand(3, 9, generator=torch.Generator().manual_seed(0))).double().cumsum(1)
    t, weight = t - t[:, :1], torch.ones(3, 9).double()
    t[2, 3:], weight[2, 3:] = t[2, 2], 0
    powers = torch.tensor([[5], [4], [2]])
    windows = Windows(t, weight, 1.0)
    exact = (t ** (powers + 1) / (powers + 1)).diff()
    torch.testing.assert_close(
        windows.apply(windows.integrals, t**powers), exact, rtol=1e-4, atol=1e-4
    )
    values, rows = randn(3, 9), randn(24, seed=1)
    assert float(windows.design(values) @ rows) == pytest.approx(
        float((values * windows.adjoint(rows)).sum())
    )


FORM = Form.of(
    [Parameter(OUTER, term) for term in [(), (0, 0, 1), (-1, 2), (-2, -1), (-1, -1)]]
    + [Parameter(0, ()), Parameter(0, (0,)), Parameter(0, (1,)), Parameter(1, (2,))]
)


@pytest.mark.parametrize("seed", range(3))
def test_a_forms_derivatives_are_autograds(seed):
    z, values = randn(3, 1, seed=seed), randn(len(FORM), seed=seed + 5)
    at = Evaluation(FORM, z, values)
    dz, dv = torch.autograd.functional.jacobian(
        lambda *a: Evaluation(FORM, *a).velocity.sum(), (z, values)
    )
    torch.testing.assert_close(torch.stack([at.slope(j) for j in range(3)]), dz)
    torch.testing.assert_close(at.gradient(FORM.parameters)[:, 0], dv)


@pytest.mark.parametrize("seed", range(3))
def test_moving_the_origin_keeps_an_equations_values(seed):
    z, (gains, shifts), values = randn(3, 7, seed=seed), randn(2, 3, seed=9), randn(len(FORM))
    new = moved(
        dict(zip(FORM.parameters, values.tolist(), strict=True)),
        gains.tolist(),
        shifts.tolist(),
        2.0,
    )
    form = Form.of(new)
    assert form == FORM.closed()
    after = Evaluation(form, z, z.new_tensor([new[key] for key in form.parameters])).velocity
    before = Evaluation(FORM, gains[:, None] * z + shifts[:, None], values).velocity
    torch.testing.assert_close(after, 2 * before)


def test_a_root_with_shared_values_solves_the_whole_system():
    named = {Parameter(OUTER, (j,)): 0.0 for j in range(3)}
    law = Law.of(named, torch.arange(4), torch.zeros(3, 4).long(), randn(3), randn(3), 1.0)
    law = replace(law, shared=torch.tensor([False, True, False]))
    designs, slopes = randn(4, 3, 9), randn(4, 3, seed=1)
    index = torch.tensor([[1, 0, 2], [3, 0, 4], [5, 0, 6], [7, 0, 8]])
    spread = torch.nn.functional.one_hot(index).double()
    whole = (spread.mT @ designs @ designs.mT @ spread).sum(0)
    step = torch.linalg.solve(whole, (slopes[:, None] @ spread).sum((0, 1)))
    torch.testing.assert_close(Root.of([law], designs @ designs.mT).solve(slopes), step[index])


def test_conjugate_gradients_solve_a_small_system():
    matrix, target = randn(6, 6) @ randn(6, 6).T + torch.eye(6), randn(6, seed=1)
    found = conjugate_gradients(lambda x: matrix @ x, target, lambda r: r / matrix.diag(), 12, 0)
    torch.testing.assert_close(matrix @ found, target)


def test_arguments_that_act_only_in_products_are_found_and_pooled(ring, ring_field):
    assert error(ring_field, shuffled, ring[3]) < 0.003
    assert ring_field.report.settings == {"trend_terms": 4 * 14, "laws": 1}
    assert ring_field.report.finding == "good"


def test_the_links_are_the_true_ones_and_can_be_drawn(ring, ring_field):
    slopes = torch.func.jacrev(shuffled)(ring[3][0, 0]).fill_diagonal_(0)
    links = ring_field.links()
    found = set(zip(links.target, links.source, strict=True))
    assert found == {(f"y{i + 1}", f"y{j + 1}") for i, j in slopes.nonzero().tolist()}
    assert links.strength.between(0.3, 3).all()
    ax = torchvf.plot.links(ring_field, ax=Figure().subplots())
    assert sum(len(marks.get_offsets()) for marks in ax.collections) == 42


def test_a_shared_law_prints_once_and_its_expressions_are_the_field(ring, ring_field):
    equations, x = ring_field.equations(), ring[3][0, 0]
    assert str(equations).count("' =") == 1
    assert sorted(equations.table.coefficient) == pytest.approx([-1, -1, 1, 8], rel=0.02)
    values = {
        sympy.Symbol(name): float(v) for name, v in zip(ring_field.layout.names, x, strict=True)
    }
    by_name = {str(symbol): value for symbol, value in values.items()}
    written = [
        float(e.subs({s: by_name[str(s)] for s in e.free_symbols})) for e in equations.expressions
    ]
    assert written == pytest.approx(ring_field(x).tolist(), abs=1e-6)


def test_fresh_trajectories_are_inside_and_not_pulled(ring, ring_field):
    x = ring[3].flatten(0, 1)
    assert ring_field.in_envelope(x).double().mean() > 0.95
    torch.testing.assert_close(ring_field(x), ring_field(x, pull=False))
    assert not ring_field.in_envelope(x.index_fill(1, torch.tensor([3]), 25.0)).any()
    assert ring_field.tangent(x[0]).shape == (14, 14)


def test_draws_scatter_as_std_says_and_forecasts_follow(ring, ring_field):
    _, y, t, x = ring
    drawn = torch.stack([field(x[0]) for field in ring_field.draws(40)])
    assert float(drawn.std(0).mean() / ring_field.std(x[0]).mean()) == pytest.approx(1, abs=0.3)
    future = ring_field.forecast(y[0, :20], t[:20], t[20:30])
    assert (future.mean - x[0, 20:30]).std() < 0.05 * x.std()


@pytest.fixture(scope="module")
def ring_neighbors(ring):
    return KNNField().fit(ring[0])


def test_neighbours_are_sought_among_an_outputs_own_arguments(ring, ring_neighbors):
    assert error(ring_neighbors, shuffled, ring[3]) < 0.15
    assert len(ring_neighbors.links()) == 42


@pytest.mark.parametrize("name", ["ring_field", "ring_neighbors"])
def test_wide_fields_keep_the_contract(name, ring, request, tmp_path):
    field, x = request.getfixturevalue(name), ring[3][0, :5]
    field.save(tmp_path / "field.safetensors")
    fresh, file = type(field)(), io.BytesIO()
    torch.save(field.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for copy in (
        torchvf.load(tmp_path / "field.safetensors"),
        fresh,
        pickle.loads(pickle.dumps(field)),
    ):
        assert copy(x).equal(field(x)) and copy.std(x).equal(field.std(x))
        assert copy.in_envelope(x).equal(field.in_envelope(x))
    torch.testing.assert_close(torch.vmap(field)(x), field(x))
    torch.testing.assert_close(field.jacobian(x), torch.vmap(torch.func.jacrev(field))(x))
    torch.testing.assert_close(fresh.float()(x.float()), field(x).float(), rtol=1e-3, atol=1e-3)
    with torch.inference_mode():
        assert field.std(x).isfinite().all() and field.jacobian(x).isfinite().all()
    holed = x.index_fill(0, torch.tensor([1]), torch.nan)
    holed[2, 3] = torch.nan
    assert field(holed).isnan().all(1).tolist() == [False, True, True, False, False]
    torch.testing.assert_close(torch.compile(field, backend="eager", fullgraph=True)(x), field(x))


def test_a_saturating_sum_is_found_with_its_input():
    sources, weights = (
        (torch.arange(10)[:, None] * 3 + torch.tensor([1, 5])) % 10,
        randn(10, 2).sign(),
    )
    sources[sources == torch.arange(10)[:, None]] = 0
    u = randn(40, 1, seed=3)

    def f(x):
        return (
            (1.3 * weights * x[..., sources]).sum(-1) + u.view(40, *[1] * (x.ndim - 1))
        ).tanh() - x

    y, t, x = simulate(f, 1.5 * randn(40, 10), 3.0, 20, noise=0.02)
    field = SmoothField().fit(y, t, u)
    assert error(field, f, x, u=u[:, None]) < 0.02
    assert (field.links().source == "u1").sum() == 10


def test_velocities_at_scattered_states_give_sparse_laws_too():
    x, fresh = 2 + 3 * randn(2, 400, 10)
    field = SmoothField().fit_velocities(x, lorenz96(x) + randn(400, 10, seed=1))
    assert error(field, lorenz96, fresh) < 0.01


def test_dense_links_beat_what_a_sparse_search_can_do():
    weights = 1.5 * randn(12, 12) / 12**0.5

    def f(x):
        return x.tanh() @ weights - x

    y, t, x = simulate(f, 1.5 * randn(50, 12), 3.0, 25, noise=0.02)
    field = SmoothField().fit(y[:40], t)
    assert field.report.settings["links"] == "dense"
    assert error(field, f, x[40:]) < 0.03


def test_a_grid_finds_its_stencil_and_the_kind_of_each_edge(sheet):
    field, _, _, x = sheet
    assert field.report.settings["edges"] == ["periodic", "walled"]
    assert field.report.settings["reach"] == 1
    assert error(field, reaction, x) < 0.01
    assert "u[i,j+1]" in str(field.equations())


def test_a_wall_that_is_held_at_a_value_gets_a_law_of_its_own():
    def f(u):
        wide = torch.nn.functional.pad(u, (1, 1), value=1.0)
        return wide[..., 2:] - 2 * u + wide[..., :-2] - u * (wide[..., 2:] - wide[..., :-2]) / 2

    y, t, x = simulate(f, 0.5 * randn(24, 16), 1.5, 25, noise=0.02)
    field = SmoothField().fit(Trajectories(y[:20], t, grid=(16,)))
    assert field.report.settings["edges"] == ["walled"]
    assert error(field, f, x[20:]) < 0.02


def test_a_grid_keeps_products_of_neighbours_two_sites_away(ring):
    data, _, t, x = ring
    y = data.y.view(-1, len(t), 14)[:6, :, ORDER.argsort()]
    field = SmoothField().fit(Trajectories(y, t, grid=(14,)))
    assert error(field, lorenz96, x[..., ORDER.argsort()]) < 0.005


def test_a_field_on_a_grid_answers_in_kind(sheet):
    field, y, t, x = sheet
    flat = x.flatten(-3)
    assert field(x).flatten(-3).equal(field(flat)) and field(x.numpy()).shape == x.shape
    assert field.std(x[0]).shape == x[0].shape and field.in_envelope(x).shape == x.shape[:2]
    assert field.jacobian(x[0, 0]).shape == (60, 60)
    paths = field.rollout(x[:, 0], t)
    assert (paths - x).norm() < 0.01 * x.norm()
    assert field.denoise(y[10], t).shape == y[10].shape
    assert field.forecast(y[10, :20], t[:20], t[20:]).mean.shape == (5, 2, 5, 6)


def test_a_convolutional_network_is_taught_without_a_wrapper(sheet):
    field, _, t, x = sheet
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 2, 1))
        flat = torchvf.MLP(field, width=4)
    with pytest.warns(RuntimeWarning, match="off by"):  # its padding is not the sheet's
        torchvf.warm_start(net, field, steps=100)
    assert error(net, reaction, x.flatten(0, 1).float()) < 0.5
    assert torchvf.NeuralODE(net, field=field)(t[0], x).shape == flat(x).shape == x.shape


def test_sparse_laws_are_found_past_the_width_at_which_kernels_project():
    def f(x):
        return x.roll(1, -1) - x.roll(-1, -1) - 0.3 * x**3

    y, t, x = simulate(f, randn(14, 330), 2.0, 16)
    assert error(SmoothField().fit(y[:12], t), f, x[12:]) < 0.005


def test_the_jacobian_of_wide_kernels_is_autograds():
    angle = np.linspace(0, 6, 60) + np.arange(12)[:, None]
    bumps = np.exp(2 * np.cos(angle[..., None] - np.linspace(0, 6, 16)))
    y = torch.tensor(bumps) + 0.05 * randn(12, 60, 16)
    field = SmoothField().fit(y, np.linspace(0, 6, 60))
    x = field.sample(3, torch.Generator().manual_seed(0))[0]
    torch.testing.assert_close(field.jacobian(x), torch.vmap(torch.func.jacrev(field))(x))
