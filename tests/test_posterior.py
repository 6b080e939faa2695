"""Draws, standard errors and training, which all rest on what a fit keeps of its doubt."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.linalg import expm
from torch.testing import assert_close
from torchdiffeq import odeint

import torchvf
from torchvf import KNNField, SmoothField, systems


def bumpy(_, x):
    bump = 2 * torch.exp(-4 * (x - 0.4).square().sum(-1))
    return torch.stack([x[..., 1], bump - x[..., 0] - 0.2 * x[..., 1]], -1)


GENERATOR, T = torch.Generator().manual_seed(0), torch.linspace(0, 4, 50).double()
X = odeint(bumpy, 0.8 * torch.randn(40, 2, generator=GENERATOR).double(), T).transpose(0, 1)
BUMPY = X + 0.01 * torch.randn(X.shape, generator=GENERATOR)


@cache
def fitted(kind):
    if kind == "kernels":
        return SmoothField().fit(BUMPY, T)
    y, t, _ = systems.van_der_pol(14 if kind == "wide trend" else 2).sample(30, 50, noise=0.03)
    return (KNNField(refine=kind == "knn") if kind in ("knn", "paper") else SmoothField()).fit(y, t)


@pytest.mark.parametrize("kind", ["trend", "wide trend", "kernels", "knn", "paper"])
def test_draws_scatter_about_the_fit_by_its_standard_error(kind):
    field = fitted(kind)
    x = field.sample(40, torch.Generator().manual_seed(0))[0]
    errors = torch.stack([draw(x, pull=False) for draw in field.draws(60)]) - field(x, pull=False)
    scores = errors / field.std(x)
    assert 0.75 < scores.square().mean().sqrt() < 1.2
    assert scores.mean(0).abs().median() < 0.25


def test_draws_are_repeatable_whole_fields_that_leave_the_fit_alone(tmp_path):
    field, x = fitted("kernels"), X[0]
    before, (draw, other) = field(x), field.draws(2, seed=3)
    assert draw(x).equal(field.draws(2, seed=3)[0](x)) and not draw(x).equal(other(x))
    draw.save(tmp_path / "draw")
    assert torchvf.load(tmp_path / "draw")(x).equal(draw(x))
    draw.load_state_dict(fitted("trend").state_dict())
    assert field(x).equal(before)
    with pytest.raises(ValueError, match="positive whole number"):
        field.draws(0)


def test_a_field_of_the_first_format_says_to_fit_again():
    field = torchvf.load(Path(__file__).with_name("released") / "format-1" / "trend.safetensors")
    with pytest.raises(ValueError, match=r"fit .* again"):
        field.draws(2)


@pytest.mark.parametrize("kind", [SmoothField, KNNField])
def test_feedback_leaves_the_open_loop_unknown(kind):
    rng, t = np.random.default_rng(0), 0.05 * np.arange(200)
    flows = np.stack([expm(np.array([[0, 1], [-1, -1]]) * s) for s in t])  # x'' = x + u, closed
    y = np.einsum("tij,nj->nti", flows, rng.uniform(-2, 2, (15, 2)))
    y += 0.01 * rng.standard_normal(y.shape)
    field, x = kind().fit(y, t, u=y @ [[-2], [-1]]), [0.5, 0.0]
    assert field.in_envelope(x, u=[-1.0]) and field.std(x, u=[-1.0])[1] < 0.05
    assert not field.in_envelope(x, u=[0.0])
    assert abs(field(x, u=[0.0])[1] - 0.5) < 3 * field.std(x, u=[0.0])[1]


@pytest.mark.parametrize("kind", [SmoothField, KNNField])
@pytest.mark.parametrize(("speed", "size"), [(1, 1), (1e-3, 1e4)])
def test_a_default_step_of_adam_barely_moves_a_learnable_field(kind, speed, size):
    field, x = kind(learnable=True).fit(size * BUMPY, T / speed), size * X[:, ::5]
    before, optimizer = field(x).detach(), torch.optim.Adam(field.parameters())
    (field(x) / (size * speed) - bumpy(0, 1.1 * x / size)).square().mean().backward()
    optimizer.step()
    assert 3e-4 < (field(x) - before).norm() / before.norm() < 5e-3


@pytest.mark.parametrize("kind", [SmoothField, KNNField])
def test_an_optimiser_outlives_a_refit_and_a_load(kind):
    field = kind(learnable=True)
    optimizer = torch.optim.Adam(field.parameters(), 1e-2)
    y, t, _ = systems.pendulum().sample(20, 40)
    frozen = fitted("knn" if kind is KNNField else "trend")
    for change in (
        lambda: field.fit(y, t),
        lambda: field.fit(y[:9], t),
        lambda: field.load_state_dict(frozen.state_dict()),
    ):
        change()
        before = field(y[0]).detach()
        field(y[0]).square().mean().backward()
        optimizer.step()
        assert field(y[0]).norm() < before.norm()
    assert_close(before, frozen(y[0]))
