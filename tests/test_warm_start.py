"""Teaching networks a field: the warm start, the regulariser, and the networks that we give."""

import copy
import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchdiffeq import odeint

import torchvf
from torchvf.numerics.descent import RotatedAdam

SYSTEM = torchvf.systems.van_der_pol()
Y, T, _ = SYSTEM.sample(40, 50, noise=0.02)
FRESH = SYSTEM.sample(10, 50, noise=0, seed=1).y
X = FRESH.flatten(0, 1)


@pytest.fixture(scope="module")
def field():
    return torchvf.SmoothField().fit(Y, T)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain(inputs=2, outputs=2, width=48):
    layers = nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def miss(velocities, truth):
    return float((velocities.detach() - truth).norm() / truth.norm())


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = plain(3)

    def forward(self, t, x):
        return self.layers(torch.cat([x, t.expand(len(x), 1)], 1))


class Squashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = plain()

    def forward(self, x):
        return 6 * self.layers(x).tanh()


@pytest.mark.parametrize("estimator", ["KNNField", "SmoothField"])
def test_a_network_learns_either_field_with_modest_weights(estimator):
    field = getattr(torchvf, estimator)().fit(Y, T)
    net = torchvf.warm_start(plain(), field, steps=100)
    assert miss(net(X.float()), field(X)) < 0.02
    assert max(p.abs().max() for p in net.parameters()) < 10


def test_the_last_layer_is_solved_in_closed_form(field):
    x, _ = field.sample(2000, torch.Generator().manual_seed(0))
    with pytest.warns(RuntimeWarning, match=r"off by \d\d.\d%.*more steps"):
        net = torchvf.warm_start(nn.Linear(2, 2).double(), field, steps=0)
    design = torch.cat([x, torch.ones_like(x[:, :1])], 1)
    best = design @ torch.linalg.lstsq(design, field(x)).solution
    assert miss(net(x), field(x)) < 1.02 * miss(best, field(x))


def test_a_network_that_does_not_end_in_a_linear_layer_learns(field):
    assert miss(torchvf.warm_start(Squashed(), field, steps=100)(X.float()), field(X)) < 0.05


def test_a_network_that_takes_the_time_learns_one_field_at_all_times(field):
    net = torchvf.warm_start(Timed(), field, steps=100)
    assert max(miss(net(t, X.float()), field(X)) for t in T[[0, 20, -1]].float()) < 0.04


def test_frozen_parameters_modes_gradients_and_dtype_stay(field):
    net = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.Dropout(), plain(32)).double()
    net[0].requires_grad_(False)
    net[3][4].bias.requires_grad_(False)
    net[3].eval()
    before, state = copy.deepcopy(net), torch.get_rng_state()
    with torch.inference_mode():
        torchvf.warm_start(net, field, steps=200)
    assert torch.get_rng_state().equal(state)
    assert [m.training for m in net.modules()] == [m.training for m in before.modules()]
    for new, old in zip(net.parameters(), before.parameters(), strict=True):
        assert new.equal(old) != new.requires_grad
        assert new.grad is None and new.dtype == torch.float64
    assert miss(net.eval()(X), field(X)) < 0.05


def test_rollouts_stay_on_a_thin_surface_and_return_to_it():
    system = torchvf.systems.van_der_pol(12)
    y, t, _ = system.sample(60, 60, noise=0.02)
    net = torchvf.warm_start(torchvf.MLP(width=64), torchvf.SmoothField().fit(y, t), steps=150)
    truth = system.sample(10, 60, noise=0, seed=1).y
    with torch.no_grad():
        paths = odeint(net, truth[:, 0], t, method="rk4").transpose(0, 1)
        shaken = odeint(net, truth[:, 0] + 0.05 * torch.randn(10, 12), t, method="rk4")
    assert miss(paths, truth) < 0.05
    assert miss(shaken.transpose(0, 1), truth) < 0.15


def test_the_default_network_is_indifferent_to_units_and_offsets():
    unit, offset = torch.tensor([[1e-3, 1e3], [5.0, 1e9]], dtype=torch.float64)
    field = torchvf.SmoothField().fit(Y * unit + offset, T * 1e6)
    net = torchvf.warm_start(torchvf.MLP(field, width=48), field, steps=100)
    assert miss(net(X * unit + offset) * 1e6 / unit, SYSTEM.field(X)) < 0.03
    empty = torchvf.MLP()
    empty.load_state_dict(net.state_dict())
    assert empty(X * unit + offset).equal(net(X * unit + offset))


def test_inputs_reach_the_network():
    system, mu = torchvf.systems.hopf(), torch.linspace(-0.3, 0.6, 60)[:, None].double()
    y, t, _ = system.sample(60, 40, noise=0.01, u=mu)
    field = torchvf.SmoothField().fit(y, t, mu)
    net = torchvf.warm_start(torchvf.MLP(width=48), field, steps=200)
    x, u = field.sample(200)
    assert miss(net(x, u=u), system.field(x, u)) < 0.03
    with pytest.raises(ValueError, match="argument named u"):
        torchvf.warm_start(plain(), field)


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (plain(3, 3), "2 columns"),
        (plain(2, 1), r"gave \(3, 1\)"),
        (plain().requires_grad_(False), "no parameter"),
        (lambda x: x, "nn.Module"),
    ],
)
def test_an_unfit_network_is_refused(field, net, message):
    with pytest.raises((ValueError, TypeError), match=message):
        torchvf.warm_start(net, field)


def users_loop(net, optimizer, steps):
    for rows in torch.randint(len(Y) * (len(T) - 4), (steps, 32)):
        y = Y[:, :-4].flatten(0, 1)[rows].float(), Y[:, 4:].flatten(0, 1)[rows].float()
        end = odeint(lambda _, x: net(x), y[0], T[[0, 4]].float(), method="rk4")[1]
        optimizer.zero_grad()
        (end - y[1]).square().mean().backward()
        optimizer.step()
    return net


def test_a_warm_start_survives_ordinary_optimisers_and_autocast(field):
    warm, x = torchvf.warm_start(plain(width=128), field), X.float()
    assert miss(warm(x), field(X)) < 0.01
    with torch.autocast("cpu", torch.bfloat16):
        assert miss(warm(x), field(X)) < 0.03
    for kind, rate, limit in [("Adam", 1e-3, 0.06), ("RMSprop", 1e-3, 0.1), ("Adam", 1e-2, 0.2)]:
        net = copy.deepcopy(warm)
        users_loop(net, getattr(torch.optim, kind)(net.parameters(), rate), 80)
        assert miss(net(x), SYSTEM.field(X)) < limit


def test_a_plain_network_learns_data_far_from_unit_scale_and_keeps_what_it_knows():
    unit = torch.tensor([1e-3, 1e3], dtype=torch.float64)
    field, net = torchvf.SmoothField().fit((Y + 50) * unit, T * 1e-3), plain()
    for steps in (200, 1):
        torchvf.warm_start(net, field, steps=steps)
        assert miss(net(((X + 50) * unit).float()) / unit / 1e3, SYSTEM.field(X)) < 0.03
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in net)


class Physical(nn.Module):
    """Van der Pol's equations, with parameters that are decades from their first guesses."""

    def __init__(self):
        super().__init__()
        self.gain, self.others = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(2))
        self.unused = nn.Parameter(torch.ones(()))

    def forward(self, x):
        (p, q), (mu, k) = x.unbind(1), self.others
        return torch.stack([self.gain * q / 1e3, 50 * mu * (1 - p**2) * q + k * p], 1)


def test_physical_parameters_are_found(field):
    net = torchvf.warm_start(Physical(), field)
    found = torch.stack([net.gain, *net.others, net.unused]).detach()
    assert_close(found, torch.tensor([1e3, 0.02, -1, 1]), rtol=0.02, atol=0)


def test_a_physical_parameter_beside_a_network_is_found(field):
    class Hybrid(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.force = nn.Parameter(torch.tensor(40.0)), plain(2, 1)

        def forward(self, x):
            return torch.cat([self.gain * x[:, 1:], self.force(x)], 1)

    net = torchvf.warm_start(Hybrid(), field, steps=200)
    assert abs(net.gain - 1) < 0.02 and miss(net(X.float()), field(X)) < 0.03


def test_batch_normalisation_agrees_in_both_modes(field):
    net = nn.Sequential(nn.Linear(2, 48), nn.BatchNorm1d(48), nn.Tanh(), nn.Linear(48, 2))
    x = field.sample(8000)[0].float()
    torchvf.warm_start(net, field, steps=300)
    assert net[1].momentum == 0.1
    assert miss(net.eval()(x), field(x)) < 0.02 and miss(net.train()(x), field(x)) < 0.1


def test_a_small_convolutional_network_learns_a_ring_in_other_units():
    def ring(*x):
        return [x[i - 1] - x[i] - (x[i] / 100) ** 3 * 100 for i in range(4)]

    system = torchvf.systems.System(ring, lambda rng, n: rng.uniform(-99, 99, (n, 4)), 1, "abcd")
    field = torchvf.SmoothField().fit(*system.sample(40, 20, noise=0.01)[:2])
    stencil = nn.Conv1d(1, 12, 3, padding=1, padding_mode="circular")
    net = nn.Sequential(nn.Unflatten(1, (1, 4)), stencil, nn.GELU(), nn.Conv1d(12, 1, 1))
    net = torchvf.warm_start(net.append(nn.Flatten()), field, steps=300)
    x = field.sample(200)[0].float()
    assert miss(net(x), field(x)) < 0.05


def test_a_copy_that_stays_poor_is_named_with_its_error(field):
    with pytest.warns(RuntimeWarning, match="more flexible") as caught:
        net = torchvf.warm_start(nn.Linear(2, 2), field)
    x = field.sample(2000)[0].float()
    named = float(re.search(r"([\d.]+)%", str(caught[0].message))[1]) / 100
    assert named == pytest.approx(miss(net(x), field(x)), rel=0.15)


def test_rotated_adam_is_not_slowed_by_a_skewed_problem():
    axes = torch.linalg.qr(torch.randn(12, 12)).Q
    design = torch.randn(200, 12) * torch.logspace(0, -1.5, 12) @ axes
    truth, guess = torch.randn(12, 4), torch.zeros(12, 4)
    optimizer = RotatedAdam({})
    for step in range(200):
        guess -= 0.2 * (1 - step / 200) * optimizer.direction(design.T @ design @ (guess - truth))
    assert miss(guess, truth) < 0.02


def test_the_penalty_teaches_in_a_plain_loop(field):
    net, penalty = plain(), torchvf.FieldRegularizer(field)
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(200):
        optimizer.zero_grad()
        penalty(net).backward()
        optimizer.step()
    assert miss(net(X.float()), field(X)) < 0.15


def test_the_penalty_is_lighter_where_the_field_is_doubtful(field):
    doubtful, net = copy.deepcopy(field), plain()
    doubtful.std = lambda x, u: torch.ones_like(x)
    assert torchvf.FieldRegularizer(doubtful)(net) < 0.2 * torchvf.FieldRegularizer(field)(net)


@pytest.mark.parametrize("make", [plain, Timed, torchvf.MLP])
def test_a_residual_field_equals_the_field_until_it_learns(field, make):
    model = torchvf.ResidualField(field, make())
    assert model(X).equal(field(X))
    assert model.rollout(X[:2], T).equal(field.rollout(X[:2], T))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        (model(T[3], X) - field(X) - 0.5).square().mean().backward()
        optimizer.step()
    assert_close(model(T[3], X), field(X) + 0.5, atol=0.15, rtol=0)


def test_a_residual_field_is_saved_whole(field, tmp_path):
    model = torchvf.ResidualField(field, torchvf.MLP(width=8))
    nn.init.normal_(model.net.layers[0].weight)
    model.save(tmp_path / "f.safetensors")
    loaded = torchvf.load(tmp_path / "f.safetensors")
    assert loaded(X).equal(model(X)) and not loaded(X).equal(field(X))
    assert not any(p.requires_grad for p in loaded.initial.parameters())
    with pytest.raises(TypeError, match="state_dict"):
        torchvf.ResidualField(field, plain()).save(tmp_path / "g.safetensors")


def test_none_of_this_loads_lightning():
    code = (
        "import sys, torchvf as v; v.warm_start, v.FieldRegularizer, v.ResidualField, v.MLP;"
        "sys.exit('lightning' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
