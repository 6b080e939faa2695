"""Branches along an input, on normal forms whose bifurcations are known."""

import io
from functools import cache

import numpy as np
import pytest
from matplotlib.figure import Figure

import torchvf
from torchvf import plot, systems
from torchvf.analysis import bifurcations, support
from torchvf.cli import main

FOLD, HOPF = 2 / 27**0.5, 0.1
EQUATIONS = {
    "folds": (lambda x, mu: [mu + x - x**3], 1),
    "pitchfork": (lambda x, mu: [mu * x - x**3], 1),
    "hopf": (lambda x, v, mu: systems.hopf().equations(x, v, mu - HOPF), 2),
    "centres": (lambda x, v, mu: [v, mu - x], 2),
    "drift": (lambda x, mu: [2 + mu + 0 * x], 1),
}


@cache
def fitted(name, estimator="SmoothField", is_curved=False):
    equations, dim = EQUATIONS[name]
    starts = lambda rng, n: rng.uniform(-1.4, 1.4, (n, dim))  # noqa: E731
    system = systems.System(equations, starts, 3.0 * dim, ("x", "v")[:dim], ("mu",))
    mu = np.linspace(-0.8, 0.8, 50)[:, None]
    y, t, _ = system.sample(50, 30, noise=0.01, u=mu)
    y = np.concatenate([y, y**2], -1) if is_curved else y
    return getattr(torchvf, estimator)().fit(torchvf.Trajectories(y, t, mu, input_names=["mu"]))


def drawn(ax, label):
    return np.concatenate([item.get_xydata() for item in ax.lines if item.get_label() == label])


@pytest.mark.parametrize("estimator", ["KNNField", "SmoothField"])
def test_one_branch_turns_at_both_folds_of_a_switch(estimator):
    found = torchvf.bifurcation(fitted("folds", estimator), "mu")
    (branch,), (low, high) = found, found.folds
    x = branch.points[:, 0]
    assert np.allclose(branch.values, x**3 - x, atol=0.05)
    assert np.allclose(sorted(branch.values[[0, -1]]), [-0.8, 0.8])
    assert branch.stable[x.abs() > 0.7].all() and not branch.stable[x.abs() < 0.45].any()
    for fold, true in (low, -FOLD), (high, FOLD):
        assert abs(fold.value - true) < 4 * fold.value_std < 0.05
    assert found.bifurcations == [low, high] and len(found.table) == len(x)


def test_a_branch_follows_a_curved_surface():
    (branch,) = found = torchvf.bifurcation(fitted("folds", "KNNField", is_curved=True))
    x, square = branch.points.T
    assert branch.eigenvalues.shape[1] == 1 and np.allclose(square, x**2, atol=0.03)
    assert np.allclose([fold.value for fold in found.bifurcations], [-FOLD, FOLD], atol=0.03)


def test_a_hopf_point_has_its_value_and_frequency():
    found = torchvf.bifurcation(fitted("hopf"), "mu")
    (branch,), (hopf,) = found, found.bifurcations
    assert hopf.kind == "Hopf point" and abs(hopf.value - HOPF) < 4 * hopf.value_std < 0.02
    assert hopf.frequency == pytest.approx(1, abs=0.01)
    assert np.allclose(branch.eigenvalues[:, 0], branch.values - HOPF + 1j, atol=0.02)


def test_the_branches_of_a_pitchfork_are_all_found():
    found = torchvf.bifurcation(fitted("pitchfork"))
    ends = found.table[found.table.mu > 0.799].sort_values("y1")
    assert np.allclose(ends.y1, [-(0.8**0.5), 0, 0.8**0.5], atol=0.01)
    assert list(ends.kind) == ["stable node", "unstable node", "stable node"]
    (point,) = found.bifurcations  # the least asymmetry in the fit makes it a fold
    assert point.kind != "Hopf point" and abs(point.value) < 0.03


def test_a_sign_that_is_only_noise_is_no_hopf_point():
    found = torchvf.bifurcation(fitted("centres"))
    assert len(found) == 1 and found.bifurcations == []


@pytest.mark.parametrize("name", ["folds", "hopf"])
def test_linearised_errors_match_the_diagram_of_each_draw(monkeypatch, name):
    monkeypatch.setattr(support, "DRAWS", 2)
    monkeypatch.setattr(bifurcations, "SEARCHES", 2)
    field = fitted(name)
    fit, *others = (torchvf.bifurcation(f).bifurcations[0] for f in [field, *field.draws(2)])
    spread = np.mean([(other.value - fit.value) ** 2 for other in others]) ** 0.5
    assert fit.value_std == pytest.approx(spread, rel=0.1)


def test_the_figure_shows_stability_and_the_cycle_that_grows_from_a_hopf_point():
    ax = plot.bifurcation(fitted("hopf"), "mu", ax=Figure().subplots())
    assert drawn(ax, "stable")[:, 0].max() < 0.15 and drawn(ax, "unstable")[:, 0].min() > 0.05
    mu, x = drawn(ax, "cycle's extremes").T
    assert len(mu) > 15 and np.allclose(x**2, mu - HOPF, atol=0.02)
    assert np.allclose(drawn(ax, "Hopf point"), [HOPF, 0], atol=0.01)
    ax.figure.savefig(io.BytesIO())


def test_the_command_draws_branches_and_basins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted("folds").save("switch.safetensors")
    for options in "--kind bifurcation --along mu -o a.svg", "--kind basins --u 0.1 -o b.svg":
        assert main(f"plot switch.safetensors {options}".split()) == 0
    assert "fold" in (tmp_path / "a.svg").read_text() and "to (" in (tmp_path / "b.svg").read_text()


def test_no_branch_gives_its_reason():
    with pytest.warns(UserWarning, match="no zero was found"):
        found = torchvf.bifurcation(fitted("drift"))
    assert found == [] and found.table.empty
    assert "no zero was found" in plot.bifurcation(found, ax=Figure().subplots()).get_title()


def test_other_inputs_are_held():
    rng = np.random.default_rng(0)
    system = systems.System(
        lambda x, a, b: [a - 2 * b - x],
        lambda r, n: r.uniform(-3, 3, (n, 1)),
        3.0,
        ("x",),
        ("a", "b"),
    )
    u = rng.uniform(-1, 1, (30, 2))
    y, t, _ = system.sample(30, 20, noise=0.005, u=u)
    field = torchvf.SmoothField().fit(torchvf.Trajectories(y, t, u, input_names=["a", "b"]))
    found = torchvf.bifurcation(field, "b", u=[0.5])
    assert found.u == {"a": 0.5}
    assert np.allclose(found[0].points[:, 0], 0.5 - 2 * found[0].values, atol=0.02)
    with pytest.raises(ValueError, match="other than 'b'"):
        torchvf.bifurcation(field, "b", u=[0.5, 0.0])
    with pytest.raises(ValueError, match="no input 'c'"):
        torchvf.bifurcation(field, "c")


def test_a_field_without_inputs_is_refused():
    y, t, _ = systems.pendulum().sample(5, 30)
    with pytest.raises(ValueError, match="needs a field with inputs"):
        torchvf.bifurcation(torchvf.KNNField().fit(y, t))
