"""`SmoothField` finds the field, whatever its structure, and says how well."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

import torchvf
from torchvf import SmoothField, systems
from torchvf.estimators.smooth import final, kernels
from torchvf.estimators.smooth.choice import choose
from torchvf.estimators.smooth.pace import keep_pace
from torchvf.inference import preparation, scaling
from torchvf.inference.validation import Validation
from torchvf.model.envelope import Envelope
from torchvf.numerics.stepping import rk4_step


def simulate(f, starts, duration, m, noise, seed=0):
    """Noisy trajectories, their times, and the clean states as rows."""
    t, path = torch.linspace(0, duration, m).double(), [starts]
    for _ in range(4 * (m - 1)):
        path.append(rk4_step(lambda x, _: f(x), path[-1], t[1] / 4, [None] * 3))
    clean = torch.stack(path[::4], 1)
    draws = torch.tensor(np.random.default_rng(seed).standard_normal(clean.shape))
    return clean + noise * clean.var((0, 1)).mean().sqrt() * draws, t, clean.flatten(0, 1)


def box(n, dim, size=2.0, seed=0):
    return torch.tensor(np.random.default_rng(seed).uniform(-size, size, (n, dim)))


def error(field, f, x):
    return float((field(x) - f(x)).norm() / f(x).norm())


def fresh_states(system):
    return system.sample(30, 30, noise=0, seed=99).y.flatten(0, 1)


def swirl(x):
    """Neither polynomial nor a sum of curves."""
    p, q = x.unbind(-1)
    return torch.stack([q + (-2 * x.square().sum(-1)).exp(), -(p + q * q / 2).sin() - q / 5], -1)


@pytest.mark.parametrize(
    ("system", "n", "m", "terms", "bound"),
    [
        (systems.van_der_pol(), 60, 100, 10, 0.006),
        (systems.lotka_volterra(), 60, 100, 8, 0.004),
        (systems.lorenz(), 4, 1500, 13, 0.004),
        (systems.van_der_pol(20), 100, 100, 90, 0.008),
    ],
    ids=["van der Pol", "Lotka-Volterra", "Lorenz", "stacked"],
)
def test_polynomial_systems_get_their_few_terms(system, n, m, terms, bound):
    field = SmoothField().fit(*system.sample(n, m, noise=0.03)[:2])
    assert field.report.settings["trend_terms"] <= terms
    assert error(field, system.field, fresh_states(system)) < bound


def test_products_of_other_columns_are_found_among_many():
    def lorenz96(x):
        return (x.roll(-1, -1) - x.roll(2, -1)) * x.roll(1, -1) - x + 8

    y, t, x = simulate(lorenz96, box(20, 14, 5.0), 3, 150, 0.02)
    assert error(SmoothField().fit(y, t), lorenz96, x) < 0.01


def test_outputs_that_depend_on_one_other_column_get_curves():
    def ring(x):
        return 4 / (1 + x.roll(1, -1) ** 4) - x

    y, t, x = simulate(ring, box(60, 3).abs(), 8, 80, 0.03)
    assert error(SmoothField().fit(y, t), ring, x) < 0.02


def test_kernels_fit_what_no_short_equation_can_and_know_their_error():
    y, t, _ = simulate(swirl, box(150, 2, 1.0), 5, 60, 0.02)
    x = simulate(swirl, box(40, 2, 1.0, seed=1), 5, 20, 0)[2]
    field = SmoothField().fit(y, t)
    assert field.report.settings["centres"] > 0
    assert error(field, swirl, x) < 0.025
    assert 0.85 < ((field(x) - swirl(x)).abs() < 1.96 * field.std(x)).double().mean() < 0.995


def test_a_stiff_oscillator_keeps_its_true_equations():
    def stiff(x):
        v, w = x.unbind(-1)
        return torch.stack([10 * (v - v**3 / 3 - w), (v + 0.3 - w / 2) / 2], -1)

    y, t, x = simulate(stiff, box(15, 2, 1.5), 15, 300, 0.03)
    assert error(SmoothField().fit(y, t), stiff, x) < 0.01


def test_coarse_sampling_costs_no_bias():
    system = systems.pendulum()
    y, t, _ = system.sample(150, 14, noise=0.002, duration=8.0)
    assert error(SmoothField().fit(y, t), system.field, fresh_states(system)) < 0.003


def test_dense_filtered_noise_is_condensed_and_not_fitted():
    system = systems.van_der_pol()
    y, t, _ = system.sample(8, 4000, noise=0)
    white = np.random.default_rng(0).standard_normal((16, 1, 4008))
    filtered = torch.nn.functional.avg_pool1d(torch.tensor(white), 9, 1).view(8, 2, -1).mT
    field = SmoothField().fit(y + 0.003 * filtered, t)
    assert error(field, system.field, y[:, ::40]) < 0.003


def test_units_offsets_and_the_clock_do_not_matter():
    system = systems.van_der_pol()
    (y, t, _), x = system.sample(30, 80, noise=0.03), fresh_states(system)
    scale, offset = torch.tensor([[1e-4, 1e3], [5.0, -1e8]]).double()
    # Far from the data, that is: near them, an origin can make the equations shorter.
    plain, moved = (
        SmoothField().fit(y + 1e4, t),
        SmoothField().fit(y * scale + offset, 60 * t + 1e6),
    )
    found = 60 * moved(x * scale + offset) / scale
    torch.testing.assert_close(found, plain(x + 1e4), atol=1e-4, rtol=0)


def test_very_wide_data_keep_their_fast_components():
    system = systems.van_der_pol(400)
    field = SmoothField().fit(*system.sample(60, 80, noise=0.02)[:2])
    assert error(field, system.field, fresh_states(system)) < 0.035


def test_data_beyond_the_tuning_set_stream_through_the_fit(monkeypatch):
    monkeypatch.setattr(preparation, "TUNING_NODES", 600)
    monkeypatch.setattr(scaling, "CHUNK_ROWS", 4000)
    system = systems.lotka_volterra()
    (y, t, _), x = system.sample(400, 60, noise=0.05), fresh_states(system)
    few, many = (error(SmoothField().fit(y[:n], t), system.field, x) for n in (12, 400))
    assert many < few / 3


def test_layers_add_capacity_past_one_dense_solve(monkeypatch):
    def rippled(x):
        return x.flip(-1) * torch.tensor([1, -1]) + 0.3 * (5 * x + 3 * x.flip(-1)).sin()

    y, t, x = simulate(rippled, box(600, 2), 2, 40, 1e-4)
    for module in (kernels, final):
        monkeypatch.setattr(module, "MAX_CENTRES", kernels.FIRST_CENTRES)
    layered = SmoothField().fit(y, t)
    monkeypatch.setattr(final, "MAX_LAYERS", 1)
    assert layered.report.settings["centres"] > kernels.FIRST_CENTRES
    assert error(layered, rippled, x) < error(SmoothField().fit(y, t), rippled, x) / 1.5


RANK = """
    import sys, torch, torchvf
    rank, folder = int(sys.argv[1]), sys.argv[2]
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    y, t = torch.load(f"{folder}/data.pt")
    field = torchvf.SmoothField(seed=rank)
    field.fit(y[[slice(10), slice(10, None)][rank]], t).save(f"{folder}/{rank}.st")
    torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_ranks_end_with_one_field_as_accurate_as_one_process(tmp_path):
    y, t, x = simulate(swirl, box(100, 2, 1.0), 5, 60, 0.02)
    torch.save((y, t), tmp_path / "data.pt")
    command, env = [sys.executable, "-c", textwrap.dedent(RANK)], {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank, tmp_path], env=os.environ | env) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torchvf.load(tmp_path / f"{rank}.st") for rank in "01")
    assert torch.equal(first(x), second(x))
    assert (first.report.trajectories, first.report.samples) == (100, 6000)
    assert error(first, swirl, x) < 1.2 * error(SmoothField().fit(y, t), swirl, x)


@pytest.mark.parametrize("m", [5, 8, 13, 40])
def test_a_handful_of_samples_gives_a_tame_field(m):
    for seed in range(4):
        y, t, x = simulate(torch.neg, torch.ones(1, 1).double(), 2, m, 0.04, seed)
        assert error(SmoothField().fit(y, t), torch.neg, x) < 0.3


@pytest.mark.parametrize("start", [0.96, 1.04])
def test_a_field_that_runs_slow_or_fast_is_set_to_the_pace_of_the_data(start):
    data = torchvf.Trajectories(*systems.van_der_pol().sample(20, 150, duration=15)[:2])
    prepared = preparation.prepare(data, None, 0)
    rollouts = Validation(prepared, Envelope.around(prepared.nodes, prepared.chart), 16)
    model = choose(prepared, rollouts, 0).model
    exact = model.part0.coefficients
    model.part0.coefficients = start * exact
    keep_pace(model, rollouts)
    torch.testing.assert_close(model.part0.coefficients, exact, atol=0, rtol=0.01)
