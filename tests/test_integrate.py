"""The adaptive solver, against solutions in closed form."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchvf.numerics.integrate import integrate
from torchvf.numerics.parallel import side_by_side


def solve(f, x0, t, u=None, tolerance=1e-7, max_steps=10_000, **options):
    x0, t = (torch.as_tensor(a, dtype=torch.float64) for a in (x0, t))
    scale, times = torch.ones_like(x0[0]), t.expand(len(x0), -1)
    options |= {"scale": scale, "tolerance": tolerance, "max_steps": max_steps}
    return integrate(f, x0, times, u, **options)


def spin(x, u):
    return torch.stack([-x[:, 1], x[:, 0]], 1) * (1 if u is None else u)


def circle(angle):
    return torch.stack([angle.cos(), angle.sin()], -1)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 10), min_size=1, max_size=30), st.sampled_from([0.0, 1.7e9]))
def test_dense_output_is_accurate_at_any_times(times, epoch):
    t = torch.tensor(sorted(times), dtype=torch.float64) + epoch
    states = solve(spin, [[1, 0]], t).states[0]
    torch.testing.assert_close(states, circle(t - t[0]), atol=2e-6, rtol=0)


def test_each_row_has_its_own_times():
    t = torch.rand(5, 9, generator=torch.Generator().manual_seed(0)).double().cumsum(1)
    states = solve(spin, [[1, 0]] * 5, t).states
    torch.testing.assert_close(states, circle(t - t[:, :1]), atol=2e-6, rtol=0)


def test_idle_rows_do_not_loosen_a_moving_one():
    alone = solve(spin, [[1, 0]], [0, 20], tolerance=1e-3).states
    among = solve(spin, [[1, 0]] + [[0, 0]] * 999, [0, 20], tolerance=1e-3).states
    torch.testing.assert_close(among[:1], alone)


def test_outputs_cost_no_evaluations():
    def evaluations(m):
        calls = []
        solve(lambda x, u: calls.append(1) or spin(x, u), [[1, 0]], torch.linspace(0, 5, m))
        return len(calls)

    assert evaluations(2) == evaluations(2000)


def test_a_blow_up_spares_other_rows_and_its_own_past():
    solution = solve(lambda x, _: x**2, [[1.0], [-1.0], [torch.nan]], [0, 0.5, 2])
    expected = [[1, 2, torch.nan], [-1, -2 / 3, -1 / 3], [torch.nan] * 3]
    torch.testing.assert_close(
        solution.states[..., 0], torch.tensor(expected).double(), atol=1e-5, rtol=0, equal_nan=True
    )
    assert solution.failed.tolist() == [True, False, False]


def test_a_row_that_meets_nan_leaves_gradients_finite():
    rate = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    solution = solve(lambda x, _: -rate * (1 + 0 * x.sqrt()), [[0.5], [5.0]], [0, 1])
    solution.states[1, 1].sum().backward()
    assert solution.failed.tolist() == [True, False]
    assert rate.grad.item() == pytest.approx(-1)


def test_a_hopeless_row_is_given_up_early():
    calls, speeds = [], torch.tensor([1.0, 1e7]).double().view(2, 1, 1)
    solution = solve(lambda x, u: calls.append(1) or spin(x, u), [[1, 0]] * 2, [0, 1], speeds)
    assert solution.failed.tolist() == [False, True]
    assert len(calls) < 2000
    torch.testing.assert_close(solution.states[0, 1], circle(speeds[0, 0, 0]), atol=1e-6, rtol=0)


def test_the_step_budget_is_kept():
    assert solve(spin, [[1, 0]], [0, 50], max_steps=5).failed.all()


def test_a_short_pulse_in_the_inputs_is_not_stepped_over():
    t, u = torch.linspace(0, 10, 101).double(), torch.zeros(1, 101, 1).double()
    u[0, 60] = 1
    states = solve(lambda _, u: u, [[0.0]], t, u).states
    torch.testing.assert_close(states[0, 1:, 0], torch.cumulative_trapezoid(u[0, :, 0], t))


def test_gradients_reach_starts_and_inputs():
    x0 = torch.tensor([[1.0, 0.3]], dtype=torch.float64, requires_grad=True)
    u = torch.tensor([[[1.0], [2.0], [0.5]]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x0, u: solve(spin, x0, [0, 0.4, 1], u).states, (x0, u), atol=1e-4
    )


def test_held_inputs_last_until_the_next_time():
    t, u = torch.tensor([0, 1, 1.5, 3]).double(), torch.tensor([2.0, -1, 4, 99]).double()
    states = solve(spin, [[1, 0]], t, u.view(1, 4, 1), hold=True).states[0, 1:]
    torch.testing.assert_close(states, circle((u[:-1] * t.diff()).cumsum(0)), atol=2e-6, rtol=0)


def test_an_input_jumps_at_a_repeated_time():
    u = torch.tensor([1.0, 1, -3, -3]).double().view(1, 4, 1)
    assert solve(lambda _, u: u, [[0.0]], [0, 1, 1, 2], u).states[0, -1] == pytest.approx(-2, 1e-12)


@pytest.mark.parametrize(("length", "hold"), [(1, False), (3, False), (3, True)])
def test_gradients_reach_the_times(length, hold):
    t = torch.tensor([0.1, 0.4, 1], dtype=torch.float64, requires_grad=True)
    u = torch.tensor([[[1.0], [2.0], [0.5]]]).double()[:, :length]
    assert torch.autograd.gradcheck(
        lambda t: solve(spin, [[1, 0.3]], t, u, hold=hold).states, t, atol=1e-4
    )


def duffing(x, u):
    return torch.stack([x[:, 1], u[:, 0] - x[:, 0] - x[:, 0] ** 3 - 0.8 * x[:, 1]], 1)


def both_ways(f, x0, t, u, **options):
    """The solution in windows and in one piece, and the calls of ``f`` that each took."""
    options |= {"scale": torch.ones_like(x0[0]), "tolerance": 1e-6, "max_steps": 10_000}
    for method in (side_by_side, integrate):
        calls = []
        yield method(lambda x, u, c=calls: c.append(1) or f(x, u), x0, t, u, **options), len(calls)


@pytest.mark.parametrize(("rows", "hold", "gain"), [(1, False, 8), (2, True, 8), (40, False, 2)])
def test_windows_side_by_side_give_the_same_path_in_fewer_calls(rows, hold, gain):
    generator = torch.Generator().manual_seed(0)
    t, u, x0 = (torch.rand(rows, *s, generator=generator).double() for s in ([900], [900, 1], [2]))
    f = duffing if rows < 40 else lambda x, u: u - 3 * x
    (ours, calls), (plain, many) = both_ways(f, x0, (0.2 * t).cumsum(1), u - 0.5, hold=hold)
    torch.testing.assert_close(ours.states, plain.states, atol=3e-5, rtol=0)
    assert gain * calls < many and not ours.failed.any()


def test_windows_that_do_not_join_are_finished_in_one_piece():
    t, u = torch.linspace(0, 2, 200).double()[None], torch.ones(1, 200, 1).double()
    (ours, _), (plain, _) = both_ways(lambda x, u: u * x**2, 0.7 * u[:, 0], t, u)
    torch.testing.assert_close(ours.states, plain.states, atol=0, rtol=2e-3, equal_nan=True)
    assert ours.failed.all()


def test_a_stiff_row_takes_few_calls_and_spares_the_others():
    calls, t = [], torch.linspace(0, 5, 40).double()
    rates = torch.tensor([1e6, 2.0]).double().view(2, 1, 1)

    def chain(x, u):
        calls.append(1)
        return torch.stack([-x[:, 0], u[:, 0] * (x[:, 0] - x[:, 1])], 1)

    states, failed = solve(chain, [[1, 0]] * 2, t, rates)
    k = rates[:, 0]
    exact = k / (k - 1) * ((-t).exp() - (-k * t).exp())
    torch.testing.assert_close(states[..., 1], exact, atol=1e-5, rtol=0)
    assert len(calls) < 1500 and not failed.any()


def test_a_row_that_needs_a_few_budgets_is_given_up_well_before_the_first():
    calls = []
    solution = solve(lambda x, u: calls.append(1) or spin(x, u), [[1, 0]], [0, 8000])
    assert solution.failed.all() and len(calls) < 6 * 1000
