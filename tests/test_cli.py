"""The commands give what the library gives, and one line for each mistake."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import torchvf
from torchvf.cli import main
from torchvf.data.writing import replacing

X, V = "=x", "v, (m/s)"  # a formula to a spreadsheet, and a name that needs quotes
T = np.arange(80) / 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Fields of a spring whose rest point is its input: ``x'' = push - x``."""
    folder = tmp_path_factory.mktemp("cli")
    rng = np.random.default_rng(0)
    runs = []
    for k in range(24):
        push, radius, phase = rng.uniform([-1, 0.3, 0], [1, 2, 6])
        x, v = push + radius * np.cos(T + phase), -radius * np.sin(T + phase)
        runs.append(pd.DataFrame({"run": f"+{k}", "Zeit": T, X: x, V: v, "push": push}))
    pd.concat(runs).to_csv(folder / "runs.csv", index=False)
    pd.DataFrame({"t": 4 * T[:8], "push": T[:8]}).to_csv(folder / "ramp.csv", index=False)
    np.save(folder / "wave.npy", np.sin(np.arange(600) / 8))
    np.save(folder / "past.npy", np.sin(np.arange(30) / 8))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for command in (
            "fit runs.csv --time zeit --inputs push --field knn -o spring",
            "fit wave.npy --step 0.125 --delays --field knn -o wave",
        ):
            assert main(command.split()) == 0
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)

    def run(command):
        assert main(command.split()) == 0
        return pd.read_csv(io.StringIO(capsys.readouterr().out), dtype={"trajectory": str})

    return run


def test_help_does_not_load_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torchvf", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--delays" in result.stdout
    assert not {"torch", "numpy", "pandas"} & set(result.stderr.split())


def test_predict_matches_columns_by_name_and_keeps_names_as_text(run, folder):
    points = pd.DataFrame({"push": [0.5, 0], "note": "a", V: [1.0, 90], X: [0.2, 0]})
    points.to_csv("points.csv")
    table = run("predict spring points.csv")
    assert list(table) == [f"'{X}", V, "push", f"d({X})/dt", f"d({V})/dt", "in_envelope"]
    assert_allclose(table.iloc[0, 3:5].astype(float), [1, 0.3], atol=0.03)
    assert table.in_envelope.tolist() == [True, False]
    exact = torchvf.load("spring")(points[[X, V]].to_numpy(), u=points[["push"]].to_numpy())
    assert_allclose(table.iloc[:, 3:5], exact)


def test_a_rollout_can_be_read_again(run):
    assert main(["rollout", "spring", "--start", "-1e0", "0", "--u", "0", "-o", "out.csv"]) == 0
    data = torchvf.Trajectories.from_file("out.csv", time="Zeit")
    assert data.names == (X, V)
    assert_allclose(data.y, torch.stack([-data.t.cos(), data.t.sin()], 1), atol=0.05)
    assert len(run("predict spring out.csv --u 0")) == 201


def test_a_rollout_follows_inputs_between_the_rows_that_it_prints(run):
    table = run("rollout spring --start 1 0.25 --u-file ramp.csv --samples 3")
    assert_allclose(table.Zeit, [0, 1.75, 3.5])
    assert_allclose(table[f"'{X}"], np.cos(table.Zeit) + table.Zeit / 4, atol=0.05)


def test_histories_continue_under_their_own_labels_and_inputs(run):
    table = run(f"rollout spring --history runs.csv --duration {2 * np.pi} --samples 2")
    last = pd.read_csv("runs.csv").groupby("run").last()
    assert table.trajectory[::2].tolist() == [f"'+{k}" for k in range(24)]
    assert np.abs(table[V][1::2].to_numpy() - last[V].to_numpy()).mean() < 0.03


def test_a_field_with_delays_works_in_the_measured_column(run):
    table = run("rollout wave --history past.npy --step 0.125 --duration 6")
    assert list(table) == ["trajectory", "t", "y1", "lower(y1)", "upper(y1)"]
    assert_allclose(table.y1, np.sin(table.t), atol=0.02)
    table = run("predict wave past.npy --step 0.125")
    assert_allclose(table["d(y1)/dt"][-5:], np.cos(table.t[-5:]), atol=0.02)


def test_periods_reach_the_field(folder, monkeypatch):
    monkeypatch.chdir(folder)
    np.savez("turns.npz", y=(2 * T) % (2 * np.pi), t=T, names=["phase"])
    assert main(["fit", "turns.npz", "--periods", "phase=2pi", "--field", "knn", "-o", "f"]) == 0
    assert_allclose(torchvf.load("f")([[0.0], [50.0]]), 2, rtol=0.01)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required"),
        ("fit runs.csv -o f", "found no time"),
        ("fit absent.csv -o f", "No such file"),
        ("fit runs.csv -o ./runs.csv", "also an input"),
        ("fit runs.csv -o ramp.csv", "named like data"),
        ("fit runs.csv -o absent/f", "no folder"),
        ("fit runs.csv --time Zeit --periods 7 -o f", "COL=PERIOD"),
        ("fit runs.csv --velocities push --step 1 -o f", "does not go with --velocities"),
        ("fit runs.csv --velocities push --columns Zeit =x -o f", "a velocity for each"),
        ("predict runs.csv runs.csv", "field.save"),
        ("predict spring ramp.csv", "no column '=x'"),
        ("predict spring runs.csv -o spring", "also an input"),
        ("rollout spring --start 1", "a number for each"),
        ("rollout spring --start 1 0", "--u"),
        ("rollout spring --start 1 0 --u-file ramp.csv --duration 9", "cover the times"),
        ("rollout spring --start 1 0 --u 0 --samples 999999999", "limit"),
        ("rollout wave --start 1", "--history"),
    ],
)
def test_a_mistake_gives_one_line_and_changes_no_file(
    folder, monkeypatch, capsys, command, message
):
    monkeypatch.chdir(folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(command.split()) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    (path := tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(OSError, match="full"), replacing(path) as draft:
        draft.write_text("half")
        raise OSError("disk full")
    assert [item.read_text() for item in tmp_path.iterdir()] == ["earlier"]


def test_the_demo_finds_the_true_field_and_draws_it(tmp_path, capsys):
    assert main(["demo", "-o", str(tmp_path / "demo.png")]) == 0
    assert float(capsys.readouterr().out.split("true one by ")[1].split("%")[0]) < 3
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_columns_picks_the_state_from_points_with_other_names(run):
    pd.DataFrame({"b": [1.0], "c": 7, "a": 0.2, "f": 0.5}).to_csv("other.csv")
    table = run("predict spring other.csv --columns a b --inputs f")
    assert_allclose(table.iloc[0, :5].astype(float), [0.2, 1, 0.5, 1, 0.3], atol=0.03)


def test_a_history_without_inputs_takes_the_constant_ones(run):
    pd.DataFrame({"Zeit": T, X: 0.5 + np.cos(T), V: -np.sin(T)}).to_csv("bare.csv")
    table = run("rollout spring --history bare.csv --u 0.5 --duration 3 --samples 4")
    assert_allclose(table[V], -np.sin(table.Zeit), atol=0.05)


def test_a_rollout_of_a_field_fitted_on_dates_counts_seconds(run, capsys):
    pd.DataFrame({"date": pd.date_range("2024", periods=80), "x": 8 * T}).to_csv("days.csv")
    assert main(["fit", "days.csv", "--field", "knn", "-o", "days"]) == 0
    capsys.readouterr()
    table = run("rollout days --start 10 --duration 86400 --samples 2")
    assert_allclose(table[["elapsed (s)", "x"]], [[0, 10], [86400, 11]], atol=0.01)


def test_measured_velocities_are_paired_with_their_states_by_name(run, capsys):
    x, y, push = np.random.default_rng(0).uniform(-1, 1, (3, 200))
    table = {"x": x, "y": y, "push": push, "vx": y, "vy": push - 2 * x}
    pd.DataFrame(table).to_excel("flow.xlsx")
    command = "fit flow.xlsx --velocities vy vx --inputs push --field knn -o flow"
    assert main(command.split()) == 0
    out, err = capsys.readouterr()
    assert "'x' ('vx'), 'y' ('vy')" in out
    assert "torchvf: warning: flow.xlsx" in err and "row numbers" in err
    found = run("predict flow flow.xlsx")
    assert_allclose(found[["d(x)/dt", "d(y)/dt"]], np.c_[y, push - 2 * x], atol=0.05)


def test_a_grid_and_a_variable_reach_the_field(run, capsys):
    waves = np.sin(T[:, None] + np.arange(4)).reshape(-1, 2, 2)
    np.savez("waves.npz", waves=waves, other=waves, t=T)
    command = "fit waves.npz --variable waves --grid 1 2 2 --field knn -o waves"
    assert main(command.split()) == 0
    assert torchvf.load("waves").layout.grid == (1, 2, 2)
    capsys.readouterr()
    table = run("rollout waves --history waves.npz --variable waves --duration 1 --samples 2")
    assert_allclose(table.y2, np.sin(table.t + 1), atol=0.05)
    assert len(run("predict waves waves.npz --variable waves")) == len(T)
