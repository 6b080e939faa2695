"""Both fields know where the data are, leave the field there alone, and keep rollouts near."""

import numpy as np
import pytest
import torch

from torchvf import KNNField, SmoothField, systems

both = pytest.mark.parametrize("kind", [KNNField, SmoothField])


def normal(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape))


def circles(radii, angles):
    return radii[..., None] * torch.stack([angles.cos(), angles.sin()], -1)


@pytest.fixture(scope="module", params=[KNNField, SmoothField])
def sheet(request):
    """A field on a surface in 12 dimensions, and fresh states on that surface."""
    system = systems.van_der_pol(12)
    field = request.param().fit(*system.sample(100, 80, noise=0.03)[:2])
    return field, system, system.sample(40, 25, noise=0, seed=5).y.flatten(0, 1)


@both
def test_the_hole_in_a_ring_of_orbits_is_outside(kind):
    t, radii = torch.linspace(0, 7, 80).double(), torch.linspace(1, 2, 60).double()[:, None]
    field = kind().fit(circles(radii, t + normal(60, 1)) + 0.03 * normal(60, 80, 2), t)
    angles, shares = 3 * normal(500), torch.linspace(0, 1, 500)
    assert field.in_envelope(circles(1 + shares, angles)).double().mean() > 0.95
    assert not field.in_envelope(circles(0.7 * shares, angles)).any()


def test_half_a_spread_off_a_surface_is_outside(sheet):
    field, _, x = sheet
    away = torch.nn.functional.normalize(normal(*x.shape)) * x.var(0).sum().sqrt() / 2
    assert field.in_envelope(x).double().mean() > 0.95
    assert field.in_envelope(x + away).double().mean() < 0.05
    assert (field.std(x + away).norm(dim=1) / field.std(x).norm(dim=1)).median() > 3


def test_the_tangent_directions_hold_the_flow(sheet):
    field, system, x = sheet
    tangent, velocity = field.tangent(x), system.field(x)
    assert tangent.shape[1:] == (12, 2)
    assert ((velocity[:, None] @ tangent).norm(dim=(1, 2)) / velocity.norm(dim=1)).median() > 0.98


def test_long_rollouts_from_noisy_starts_stay_near_the_data(sheet):
    field, system, x = sheet
    starts = x[::100] + 0.1 * normal(10, 12)
    paths = field.rollout(starts, torch.linspace(0, 20 * system.duration, 60)).flatten(0, 1)
    assert torch.cdist(paths, x).amin(1).max() < x.var(0).sum().sqrt()


@both
def test_far_from_the_data_the_field_points_back(kind):
    field = kind().fit(*systems.van_der_pol().sample(30, 60, noise=0.03)[:2])
    far = circles(torch.tensor([[10.0], [1e4]]).double(), torch.linspace(0, 6, 30).double())
    assert ((field(far) * far).sum(-1) < 0).all()


def test_with_few_trajectories_fresh_ones_feel_no_pull():
    system = systems.van_der_pol()
    starts, t = 1.2 * normal(24, 2).tanh(), torch.linspace(0, 6, 60).double()
    paths = system.solve(starts, t)
    field = SmoothField().fit(paths[:4] + 0.02 * normal(4, 60, 2), t)
    assert torch.equal(field(paths[4:]), field(paths[4:], pull=False))


def test_a_sure_equation_holds_off_the_data_and_still_stays_bounded():
    t, noise = torch.linspace(0, 10, 500).double(), torch.Generator().manual_seed(0)
    orbit = torch.stack([(2**0.5 * t).cos(), -(2**0.5) * (2**0.5 * t).sin()], 1)
    field = SmoothField().fit(orbit + 0.01 * torch.randn(500, 2, generator=noise), t)
    for size in (0.1, 2.5):
        assert not field.in_envelope(size * orbit).any()
        assert (
            field.rollout(size * orbit[0], t) - size * orbit
        ).norm() < 0.03 * size * orbit.norm()

    growth = (0.3 * t).exp()[:, None] * (1 + 0.01 * torch.randn(500, 1, generator=noise))
    field = SmoothField().fit(growth, t)
    assert 20 < field.rollout([1.0], [0.0, 200.0])[-1] < 80
