"""Simulated systems against what is known of them in closed form."""

import pytest
import torch

from torchvf import systems


def test_lotka_volterra_keeps_its_invariant():
    y = systems.lotka_volterra().sample(5, 30, noise=0).y
    invariant = (y - y.log()).sum(-1)
    assert (invariant - invariant[:, :1]).abs().max() < 1e-7


def test_hopf_settles_on_a_radius_of_root_mu():
    mu = torch.tensor([[0.5], [1.0]])
    y = systems.hopf().sample(2, 3, noise=0, duration=15, u=mu).y
    assert y[:, -1].norm(dim=1).tolist() == pytest.approx([0.5**0.5, 1], abs=1e-4)


def test_a_forced_spring_follows_the_linear_solution_at_small_amplitude():
    t = torch.linspace(0, 3, 7, dtype=torch.float64)
    y = systems.duffing(damping=0).solve([0, 0], t, u=lambda time: 1e-4 * time[None])
    torch.testing.assert_close(y[:, 0], 1e-4 * (t - t.sin()), rtol=1e-5, atol=0)


def test_stacked_oscillators_are_independent_pairs():
    x = torch.arange(6.0)
    assert systems.van_der_pol(6).field(x).tolist() == [1, 1, 3, -11, 5, -79]


def test_samples_are_seeded_and_noise_is_a_share_of_the_spread():
    system = systems.van_der_pol()
    clean, noisy = (system.sample(50, 100, noise=noise, seed=3) for noise in (0, 0.1))
    assert torch.equal(clean.y[:, 0], noisy.x0)
    assert torch.equal(noisy.y, system.sample(50, 100, noise=0.1, seed=3).y)
    share = (noisy.y - clean.y).std() / clean.y.var((0, 1)).mean().sqrt()
    assert share == pytest.approx(0.1, rel=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: systems.van_der_pol(3), "even dim"),
        (lambda: systems.pendulum().sample(0), "n=0"),
        (lambda: systems.lorenz().field([1, 2]), r"\(\.\.\., 3\)"),
        (lambda: systems.hopf().sample(), "expected u"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
