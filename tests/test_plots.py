"""Figures show the right things in the right places, in Python and on the command line."""

import io
from functools import cache

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.collections import LineCollection, QuadMesh
from scipy.signal import lfilter

import torchvf
from torchvf import plot, systems
from torchvf.analysis import basins
from torchvf.cli import main
from torchvf.plot import view

NAMES = [r"$\angle^$", "_rate"]  # as a formula, the first would fail to draw


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@cache
def pendulum(dim=2):
    y, t, _ = systems.pendulum(damping=0.5).sample(30, 50, noise=0.01, duration=6)
    mix = torch.randn(2, dim, generator=torch.Generator().manual_seed(0)).double()
    data = torchvf.Trajectories(y, t, names=NAMES) if dim == 2 else torchvf.Trajectories(y @ mix, t)
    return torchvf.KNNField().fit(data), data


def line(ax, label):
    return np.concatenate([item.get_xydata() for item in ax.lines if item.get_label() == label])


def test_streamlines_follow_the_true_field_and_fade_off_the_data():
    field, data = pendulum()
    _, given = pyplot.subplots()
    assert plot.portrait(field, data, ax=given) is given
    (lines,) = (item for item in given.collections if isinstance(item, LineCollection))
    segments, trust = torch.tensor(np.array(lines.get_segments())), lines.get_array().data
    middles, moves = segments.mean(1), segments.diff(dim=1)[:, 0]
    agreement = torch.cosine_similarity(moves, systems.pendulum(0.5).field(middles))
    assert agreement[moves.any(1) & torch.from_numpy(trust == 1)].quantile(0.05) > 0.99
    inside = field.in_envelope(middles).numpy()
    assert trust[inside].mean() > 0.9 and trust[~inside].mean() < 0.2
    assert np.allclose(line(given, "stable spiral"), 0, atol=0.03)


def test_names_stay_text_and_columns_can_be_chosen():
    ax = plot.portrait(pendulum()[0], columns=["_rate", 0])
    assert [ax.get_ylabel(), ax.get_xlabel()] == NAMES
    ax.figure.savefig(io.BytesIO())


def test_one_column_is_drawn_against_its_velocity():
    bistable = systems.System(
        lambda x: [x - x**3], lambda r, n: r.uniform(-1.5, 1.5, (n, 1)), 2, ("x",)
    )
    field = torchvf.SmoothField().fit(*bistable.sample(60, 40, noise=0.01)[:2])
    ax = plot.portrait(field)
    assert np.allclose(line(ax, "stable node"), [[-1, 0], [1, 0]], atol=0.02)
    x, velocity = ax.lines[2].get_xydata().T
    assert np.nanmax(abs(velocity - x + x**3)) < 0.1
    assert plot.uncertainty(field).get_yscale() == "log"


@pytest.mark.parametrize(("dim", "label"), [(3, "y"), (500, "PC 1")])
def test_a_projection_keeps_the_fixed_point_amid_the_data(dim, label):
    field, data = pendulum(dim)
    ax = plot.portrait(field, data)
    assert ax.get_xlabel().startswith(label)
    dots = ax.collections[0].get_offsets().data
    ends = dots.reshape(30, 50, 2)[:, -1].mean(0)
    assert (abs(line(ax, "stable spiral") - ends) < 0.2 * dots.std(0)).all()


def test_a_short_delay_is_drawn_as_a_difference():
    y, t, _ = systems.van_der_pol().sample(6, 200, noise=0.005, duration=10)
    data = torchvf.Trajectories(y[..., :1], t, names=["x"]).embed(2, lag=2 * float(t[1]))
    field = torchvf.KNNField().fit(data)
    ax = plot.portrait(field, data)
    assert ax.get_ylabel() == "x − x[-1]"
    assert abs(np.corrcoef(ax.collections[0].get_offsets().T)[0, 1]) < 0.3
    (lines,) = (item for item in ax.collections if isinstance(item, LineCollection))
    segments = np.array(lines.get_segments())[lines.get_array().data == 1]
    assert np.mean(np.diff(segments[..., 0])[:, 0] * segments[:, 0, 1] >= 0) > 0.9
    assert plot.portrait(field, columns=[0, 1]).get_ylabel() == "x[-1]"


def test_an_angle_is_drawn_where_it_was_logged():
    y, t, _ = systems.pendulum().sample(15, 50, noise=0.01)
    y[..., 0] = 185 + y[..., 0].rad2deg() / 2
    data = torchvf.Trajectories(y, t, periods={0: 360})
    ax = plot.portrait(torchvf.KNNField().fit(data))
    assert line(ax, "stable spiral")[0, 0] == pytest.approx(185, abs=2)


def test_a_forecast_of_an_angle_stays_on_its_samples():
    t = np.arange(100) / 10
    angle = (np.arange(6)[:, None] + 2 * t + 0.3 * np.sin(np.arange(6)[:, None] + 2 * t)) % (
        2 * np.pi
    )
    data = torchvf.Trajectories(angle[..., None], t, periods={0: 2 * np.pi})
    ax = plot.backtest(torchvf.KNNField().fit(data), data)
    assert np.allclose(line(ax, "forecast"), line(ax, "later samples"), atol=0.2)
    orders = {item.get_label(): item.get_zorder() for item in ax.lines}
    assert orders["forecast"] > orders["later samples"]


def test_basins_meet_at_the_separatrix(monkeypatch):
    monkeypatch.setattr(view, "GRID", 24)
    wells = systems.System(
        lambda x, y: [x - x**3 + y, -y],
        lambda r, n: r.uniform([-1.5, -1], [1.5, 1], (n, 2)),
        2,
        ("x", "y"),
    )
    ax = plot.basins(torchvf.SmoothField().fit(*wells.sample(80, 25, noise=0.005)[:2]))
    divide = torch.from_numpy(line(ax, "separatrix"))
    divide = divide[divide.isfinite().all(1)]
    assert divide[:, 1].max() > 0.7 and divide[:, 1].min() < -0.7
    assert wells.solve(divide[::10], [0, 1.5])[:, -1].norm(dim=1).max() < 0.35
    (mesh,) = (item for item in ax.collections if isinstance(item, QuadMesh))
    corners, colours = np.array(mesh.get_coordinates()), np.array(mesh.get_array())
    ends = wells.solve((corners[1:, 1:] + corners[:-1, :-1]) / 2, [0, 6])[..., -1, 0].numpy()
    for patch, end in zip(ax.patches, (-1, 1), strict=False):
        coloured = np.isclose(colours, patch.get_facecolor()).all(2)
        assert coloured.sum() > 100 and np.mean(np.sign(ends[coloured]) == end) > 0.98


@pytest.mark.parametrize(("name", "has_basin"), [("van_der_pol", True), ("lotka_volterra", False)])
def test_a_cycle_has_a_basin_and_an_orbit_about_a_centre_has_none(monkeypatch, name, has_basin):
    monkeypatch.setattr(view, "GRID", 8)
    monkeypatch.setattr(basins, "SPANS", (30, 30))
    y, t, _ = getattr(systems, name)().sample(15, 80, noise=0.01, duration=10)
    labels = plot.basins(torchvf.SmoothField().fit(y, t)).get_legend_handles_labels()[1]
    assert ("to a cycle" in labels) == has_basin


@pytest.mark.parametrize("dim", [1, 2])
def test_the_diffusion_is_drawn_with_its_size_and_direction(dim):
    root = np.array([[1.0, 0.0], [0.8, 0.6]])[:dim, :dim]
    kicks = np.random.default_rng(0).standard_normal((4000, dim)) @ root.T
    y = lfilter([np.sqrt((1 - np.exp(-0.2)) / 2)], [1, -np.exp(-0.1)], kicks, axis=0)
    ax = plot.diffusion(torchvf.KNNField().fit(y, 0.1))  # dx = −x dt + root dW
    if dim == 1:
        assert np.nanmedian(ax.lines[0].get_ydata()) == pytest.approx(1, rel=0.15)
        return
    mesh, ellipses = ax.collections
    assert np.ma.median(mesh.get_array()) == pytest.approx(2, rel=0.2)
    assert np.allclose([np.corrcoef(rim.T)[0, 1] for rim in ellipses.get_segments()], 0.8, atol=0.1)


def test_a_field_without_a_diffusion_says_so():
    assert "no noise in the dynamics" in plot.diffusion(pendulum(3)[0]).get_title()


def test_samples_are_drawn_at_their_estimated_hidden_states():
    y, t, _ = systems.pendulum(damping=0.5).sample(4, 40, noise=0.01, duration=6)
    data = torchvf.Trajectories(y[..., :1] / 10, t)
    dots = plot.portrait(torchvf.SmoothField(hidden=1).fit(data), data).collections[0].get_offsets()
    assert np.allclose(dots[:, 0], data.y[:, 0])
    assert abs(np.corrcoef(dots[:, 1], y[..., 1].flatten())[0, 1]) > 0.9


def test_a_field_that_failed_its_own_test_says_so():
    t = np.arange(600) / 10
    assert "Do not trust" in plot.portrait(torchvf.KNNField().fit(np.sin(t), t)).get_title()


def test_uncertainty_is_least_on_the_data():
    (mesh,) = (c for c in plot.uncertainty(pendulum()[0]).collections if isinstance(c, QuadMesh))
    shares = mesh.get_array()
    assert shares[40, 40] < 0.05 < shares[0, 0]


def test_inputs_default_to_their_median_and_are_named():
    mu = np.linspace(-0.6, 1.0, 31)[:, None]
    y, t, _ = systems.hopf().sample(31, 40, noise=0.01, u=mu)
    data = torchvf.Trajectories(y, t, mu, input_names=["mu"])
    field = torchvf.SmoothField().fit(data)
    assert float(plot.portrait(field).get_title().split("mu = ")[1]) == pytest.approx(0.2, abs=0.1)
    assert np.allclose(line(plot.portrait(field, u=-0.4), "stable spiral"), 0, atol=0.03)
    ax = plot.backtest(field, data)
    assert np.allclose(line(ax, "forecast"), line(ax, "later samples"), atol=0.05)


def test_a_forecast_is_drawn_as_the_field_gives_it():
    field, data = pendulum()
    y, t = data.y[:50], data.t[:50]
    ax = plot.forecast(field, y[:20], t[:20], t[20:], column="_rate")
    expected = torch.stack([t[20:], field.forecast(y[:20], t[:20], t[20:]).mean[:, 1]], 1)
    assert np.allclose(line(ax, "forecast"), expected)
    with pytest.raises(ValueError, match="one history"):
        plot.forecast(field, data, t + 10)


def test_the_diagnostics_of_a_good_fit_show_white_residuals():
    axes = plot.diagnostics(*pendulum())
    edges, density = np.array(
        [[bar.get_x() + 0.1, bar.get_height()] for bar in axes[1, 0].patches]
    ).T
    assert np.average(edges**2, weights=density) == pytest.approx(1, abs=0.3)
    assert max(abs(bar.get_height()) for bar in axes[1, 1].patches) < 0.25
    assert "autocorrelation of at most 0." in axes[1, 1].get_title()
    assert "Verdict" in axes[1, 2].texts[0].get_text()


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    field, data = pendulum()
    field.save("field.safetensors")
    np.savez("runs.npz", y=data.y.view(30, 50, 2), t=data.t[:50], names=NAMES)
    return tmp_path


@pytest.mark.parametrize(
    ("kind", "name", "start"),
    [
        ("portrait", "a.svg", b"<?xml"),
        ("uncertainty", "a.pdf", b"%PDF"),
        ("forecast", "a.png", b"\x89PNG"),
        ("diagnostics", "a.PNG", b"\x89PNG"),
    ],
)
def test_the_command_writes_each_kind(files, kind, name, start):
    assert main(f"plot field.safetensors --kind {kind} --data runs.npz -o {name}".split()) == 0
    assert (files / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o runs.npz", "end its name in"),
        ("-o a.png --show nothing _rate", "no column 'nothing'"),
        ("-o a.png --show _rate", "2 different columns"),
        ("-o a.png --kind diagnostics", "needs trajectories"),
        ("-o a.png --u 1", "fitted with inputs"),
    ],
)
def test_a_mistake_is_one_line_and_keeps_the_earlier_figure(files, capsys, options, message):
    (files / "a.png").write_text("earlier")
    assert main(f"plot field.safetensors {options}".split()) == 1
    assert message in capsys.readouterr().err
    assert (files / "a.png").read_text() == "earlier"
