"""The refined `KNNField` against fields that are known."""

from dataclasses import replace

import pytest
import torch
from torchdiffeq import odeint

from torchvf import KNNField, Trajectories, systems
from torchvf.estimators.knn import tuning
from torchvf.estimators.knn.cells import Cells
from torchvf.estimators.knn.fitting import Bandwidth, Neighborhoods
from torchvf.estimators.knn.patches import evaluate
from torchvf.numerics.differences import symmetric_differences

PENDULUM = systems.pendulum()


def error(field, system, duration=None):
    x = system.sample(30, 30, noise=0, seed=9, duration=duration).y
    truth = system.field(x)
    return float((field(x, pull=False) - truth).norm() / truth.norm())


@pytest.fixture(scope="module")
def sample():
    return PENDULUM.sample(100, 60, noise=0.03)


@pytest.fixture(scope="module")
def field(sample):
    return KNNField().fit(sample.y, sample.t)


def test_symmetric_differences_are_exact_on_parabolas():
    t = torch.linspace(0, 2, 21, dtype=torch.float64)
    slopes = symmetric_differences((3 * t**2 - t + 1e3).view(1, -1, 1), 0.1, lags=4)
    torch.testing.assert_close(slopes.flatten(), 6 * t[4:-4] - 1)


def test_patches_are_exact_on_a_quadratic_over_a_plane_in_many_dimensions():
    generator = torch.Generator().manual_seed(0)
    z = torch.rand(300, 2, generator=generator, dtype=torch.float64) - 0.5
    places = z @ torch.linalg.qr(torch.randn(12, 2, generator=generator).double()).Q.T
    values = 1 + z - 3 * z[:, :1] * z
    near = Neighborhoods(Cells(torch.ones_like(z[:200, 0]), places[:200], z[:200]), 0, 30)
    polynomials = near.fit(values[:200], Bandwidth(30, 0, 0, 0))
    torch.testing.assert_close(evaluate(polynomials, *near.blend(places[200:])), values[200:])


def test_more_data_give_more_anchors_and_less_error(field):
    few, many = (KNNField().fit(*PENDULUM.sample(n, 60, noise=0.03)[:2]) for n in (15, 1500))
    errors = [error(each, PENDULUM) for each in (few, field, many)]
    assert errors[0] > 1.5 * errors[1] > 2.25 * errors[2]
    assert errors[1] < 0.015
    assert many.report.settings["anchors"] > 2 * field.report.settings["anchors"]


def test_the_ends_of_trajectories_are_estimated(sample, field):
    truth = PENDULUM.field(sample.x0)
    assert (field(sample.x0) - truth).norm() < 0.04 * truth.norm()


def test_units_do_not_matter(sample, field):
    units, shift = torch.tensor([1e-4, 1e3], dtype=torch.float64), torch.tensor([5.0, -1e6])
    other = KNNField().fit(sample.y * units + shift, sample.t * 60 + 1e6)
    x = sample.y[:, 20]
    assert (other(x * units + shift) * 60 / units - field(x)).norm() < 5e-3 * field(x).norm()


def test_the_field_has_no_jumps(field):
    x = torch.linspace(-1, 1, 20001, dtype=torch.float64)[:, None].expand(-1, 2)
    assert field(x).diff(dim=0).abs().max() < 4 * 1e-4  # the true slopes are at most 2.2


def test_a_solver_works_about_as_hard_as_on_the_true_field(sample, field):
    def evaluations(f):
        times = []
        odeint(lambda t, x: times.append(t) or f(x), sample.x0[0], sample.t[[0, -1]], rtol=1e-5)
        return len(times)

    assert evaluations(field) < 3 * evaluations(PENDULUM.field)


def test_the_standard_error_covers_the_truth(field):
    x = PENDULUM.sample(50, 40, noise=0, seed=9).y
    covered = (field(x) - PENDULUM.field(x)).abs() < 1.96 * field.std(x)
    assert 0.85 < covered.double().mean() < 0.995


def test_one_long_chaotic_trajectory():
    lorenz = systems.lorenz()
    y, t, _ = lorenz.sample(1, 3000, duration=30)
    assert error(KNNField().fit(y[0], t), lorenz, duration=1) < 0.06


def test_thousands_of_trajectories_of_three_samples():
    y, t, _ = PENDULUM.sample(2000, 3, duration=0.4, noise=0.02)
    assert error(KNNField().fit(y, t), PENDULUM, duration=0.4) < 0.03


def test_a_surface_in_many_dimensions_attracts_rollouts():
    system = systems.van_der_pol(40)
    y, t, _ = system.sample(100, 100)
    field, clean = KNNField().fit(y, t), system.sample(10, 100, noise=0, seed=1).y
    assert error(field, system) < 0.06
    kick = 0.1 * torch.randn(10, 40, generator=torch.Generator().manual_seed(0))
    pulled, free = (field.rollout(clean[:, 0] + kick, t, pull=pull) for pull in (True, False))
    assert (pulled - clean)[:, -1].norm() < 0.5 * (free - clean)[:, -1].norm()
    # Large batches and differentiated ones sum the patches in different ways.
    torch.testing.assert_close(field(clean), field(clean.clone().requires_grad_()).detach())


def test_data_on_a_bare_limit_cycle_give_a_cycle_that_attracts():
    system, t = systems.van_der_pol(), torch.linspace(0, 40, 600, dtype=torch.float64)
    cycle = system.solve([2.0, 0.0], t)
    noise = 0.04 * torch.randn(3, 600, 2, generator=torch.Generator().manual_seed(1))
    path = KNNField().fit(cycle + noise, t).rollout([2.2, 0.0], t)[300:]
    assert torch.cdist(path, cycle).amin(1).max() < 0.1
    assert torch.cdist(cycle, path).amin(1).max() < 0.2  # it goes all the way round


def test_brief_fast_transients_are_not_smoothed_away():
    starts = lambda rng, n: rng.uniform(-1.8, 1.8, (n, 1))  # noqa: E731
    y, t, _ = systems.System(lambda x: [x - x**3], starts, 3.0, ("x",)).sample(noise=0.03)
    found = KNNField().fit(y, t)([[-1.4], [1.4]]).flatten()
    assert found.tolist() == pytest.approx([1.344, -1.344], rel=0.2)


def test_scattered_states_at_rest_give_no_motion():
    y = torch.randn(30, 1, 2, generator=torch.Generator().manual_seed(0)).expand(-1, 10, -1)
    assert KNNField().fit(y, 0.1)(y).abs().max() < 1e-6


def test_a_parameter_between_those_seen():
    hopf, mu = systems.hopf(), torch.tensor([-0.2, 0.3, 0.8]).repeat(25)[:, None]
    y, t, _ = hopf.sample(75, 80, noise=0.03, u=mu)
    field, (clean, t, x0) = KNNField().fit(y, t, mu), hopf.sample(10, 40, noise=0, seed=1, u=[0.55])
    assert (field.rollout(x0, t, u=[0.55]) - clean).norm() < 0.05 * clean.norm()


def test_a_pendulum_that_goes_over_the_top():
    spinning = replace(PENDULUM, starts=lambda rng, n: rng.uniform([-3, -4], [3, 4], (n, 2)))
    y, t, _ = spinning.sample(80, 80, noise=0.005)
    y[..., 0] %= 2 * torch.pi
    field = KNNField().fit(Trajectories(y, t, periods={0: 2 * torch.pi}))
    assert error(field, spinning) < 0.02


def test_validation_data_are_never_fitted(sample):
    other = systems.pendulum(damping=0.35).sample(400, 60, noise=0.03)  # 10% off this field
    field = KNNField(neighbors=48).fit(sample.y, sample.t, validation=other[:2])
    assert error(field, PENDULUM) < 0.5 * error(field, systems.pendulum(damping=0.35))


def test_training_a_learnable_field_moves_it_toward_new_data(sample):
    field, damped = KNNField(learnable=True).fit(sample.y, sample.t), systems.pendulum(damping=0.6)
    y, t, x0 = damped.sample(64, 3, noise=0, duration=0.4)
    optimizer, losses = torch.optim.Adam(field.parameters(), 3e-3), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append((odeint(field, x0, t, method="rk4").transpose(0, 1) - y).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.3 * losses[0]
    assert all(parameter.grad.abs().max() > 0 for parameter in field.parameters())


def test_a_shared_bandwidth_steadies_rollouts_on_spike_counts(monkeypatch):
    axis = torch.linspace(-3, 3, 10).double()
    centres = torch.cartesian_prod(axis, axis)

    def rates(n, seed):
        states, t, _ = PENDULUM.sample(n, 100, noise=0, seed=seed, duration=6)
        return 8 * (-torch.cdist(states, centres[None]).square() / 0.72).exp(), t

    (means, t), truth = rates(150, 0), rates(20, 1)[0]
    counts = torch.poisson(means, torch.Generator().manual_seed(0))

    def miss():
        return (KNNField().fit(counts, t).rollout(truth[:, 0], t, tolerance=1e-3) - truth).norm()

    shared = miss()
    monkeypatch.setattr(tuning, "RIVALS", 0)
    assert shared < 0.9 * miss()
