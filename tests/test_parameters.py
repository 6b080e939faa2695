"""The damped fit of any parameters on a state-space model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.linalg import expm

from torchvf import Trajectories
from torchvf.inference.collocation import Collocation
from torchvf.inference.parameters import Fit, Parameters, calibrate
from torchvf.inference.scaling import Blocks, find_chart
from torchvf.inference.statespace import Linearised
from torchvf.model.nodes import Nodes

STEP = 0.2
BOTH = [torch.tensor([0, 1])]


def first_fit(positions, drift, values, noise=0.05, **options):
    """A position is read, its rate is not, and the path starts at rest."""
    y = torch.tensor(np.stack([positions, 0 * positions], -1))
    data = Trajectories(y, STEP)
    chart = find_chart(data, Blocks.of(data, 0))
    chart.rate = chart.rate + 1
    t = STEP * torch.arange(y.shape[1]).double().expand(len(y), -1)
    seen = torch.tensor([1.0, 0.0]).double().expand_as(y)
    nodes = Nodes(t, torch.ones_like(t), seen, y, y, y, y[..., :0], torch.arange(len(y)))
    values, ones = torch.tensor(values).double(), torch.ones(2).double()
    parameters = Parameters(drift, values, 0 * values, 0 * values + 10)
    model = Collocation(chart, drift(values), noise * ones, sensors=torch.tensor([0]), kicks=ones)
    return Fit(parameters, Linearised(model, nodes), **options)


def pendulum(values):
    gravity, wavenumber, damping = values
    return lambda a: torch.stack(
        [a[:, 1], -gravity * (wavenumber * a[:, 0]).sin() - damping * a[:, 1]], 1
    )


def swings(count=6):
    t, rng = STEP * np.arange(50), np.random.default_rng(0)
    runs = [
        solve_ivp(
            lambda _, x: [x[1], -2 * np.sin(1.5 * x[0]) - 0.2 * x[1]],
            t[[0, -1]],
            [start, 0],
            t_eval=t,
            rtol=1e-8,
        ).y[0]
        for start in np.linspace(-1.7, 1.8, count)
    ]
    return np.array(runs) + 0.02 * rng.standard_normal((count, len(t)))


def test_nonlinear_parameters_and_the_noise_are_found_from_a_poor_start():
    fit = calibrate(first_fit(swings(), pendulum, [0.3, 0.6, 1.5]), BOTH, rounds=10)
    errors = fit.parameters.values - torch.tensor([2, 1.5, 0.2])
    std = fit.covariance().diagonal().sqrt()
    assert (errors.abs() < 3 * std).all() and (std < 0.02).all()
    assert float(fit.model.noise[0]) == pytest.approx(0.02, rel=0.15)


def test_the_flow_and_the_effects_are_the_derivatives_of_the_defect():
    fit = first_fit(swings(2), pendulum, [2.0, 1.5, 0.2])
    model, nodes, flow = fit.model, fit.linear.nodes, fit.linear.flow

    def moved_end(other, nodes):
        change = (other.flow(nodes).defect - flow.defect) / 1e-5
        return (flow.response @ change[..., None])[..., 0]

    shift = torch.randn(nodes.x.shape, generator=torch.Generator().manual_seed(0)).double()
    expected = (flow.transition @ shift[:, :-1, :, None])[..., 0] - shift[:, 1:]
    found = moved_end(model, replace(nodes, x=nodes.x + 1e-5 * shift))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    nudged = replace(model, drift=pendulum(fit.parameters.values + 1e-5))
    effects = fit.effects(fit.parameters).sum(-1)
    torch.testing.assert_close(moved_end(nudged, nodes), effects, atol=1e-4, rtol=0)


def test_kicks_do_not_cancel_the_damping_of_a_causal_fit():
    flow, rng = expm(np.array([[0, 1], [-1, -0.6]]) * STEP / 10), np.random.default_rng(0)
    x, path = 0.5 * rng.standard_normal((60, 2)), []
    for _ in range(600):
        x = x @ flow.T + [0, 0.5 * (STEP / 10) ** 0.5] * rng.standard_normal((60, 1))
        path.append(x[:, 0])
    positions = np.array(path)[::10].T + 0.03 * rng.standard_normal((60, 60))

    def spring(values):
        return lambda a: torch.stack([a[:, 1], -a @ values], 1)

    fit = first_fit(positions, spring, [3.0, 0.0], is_causal=True)
    fit = calibrate(fit, [torch.tensor([0]), torch.tensor([1])])
    assert fit.parameters.values.tolist() == pytest.approx([1, 0.6], abs=0.12)
    assert float(fit.model.kicks[1]) == pytest.approx(0.5, rel=0.1)
