"""What every field promises, held against each kind of field."""

import copy
import io
import pickle
import random
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchdiffeq import odeint, odeint_adjoint

import torchvf

LAW = {"y1": "y2", "y2": "mu*(1 - y1^2)*y2 - k*y1"}
KINDS = {
    "knn": ("KNNField", {}),
    "paper": ("KNNField", {"refine": False}),
    "smooth": ("SmoothField", {}),
    "parametric": ("ParametricField", {"model": LAW}),
    "learnable knn": ("KNNField", {"learnable": True}),
    "learnable smooth": ("SmoothField", {"learnable": True}),
}
SYSTEM = torchvf.systems.van_der_pol()
Y, T, _ = SYSTEM.sample(40, 50, noise=0.02)
ON = SYSTEM.sample(6, 50, noise=0, seed=1).y[range(6), [8, 15, 22, 29, 36, 42]]
OFF = torch.tensor([[6.0, 6.0], [-5.0, 7.0]], dtype=torch.float64)
X = torch.cat([ON, OFF])


def unfitted(kind):
    name, settings = KINDS[kind]
    return getattr(torchvf, name)(**settings)


@cache
def fitted(kind):
    return unfitted(kind).fit(Y, T)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(params=["knn", "paper", "smooth"])
def frozen(request):
    return request.param


@pytest.fixture
def field(kind):
    return copy.deepcopy(fitted(kind))


@pytest.fixture(params=["learnable knn", "learnable smooth"])
def learnable(request):
    return copy.deepcopy(fitted(request.param))


def queries(field):
    return [field, partial(field, pull=False), field.jacobian, field.std, field.tangent]


def through_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_it_is_near_the_true_field(field, kind):
    truth = SYSTEM.field(ON)
    assert (field(ON) - truth).norm() < (0.3 if kind == "paper" else 0.05) * truth.norm()


def test_both_call_forms_agree(field):
    assert field(torch.tensor(3.0), X).equal(field(X))
    assert field(t=0.0, x=X).equal(field(x=X))


@pytest.mark.parametrize("batch", [(), (1,), (0,), (2, 3)])
def test_batch_shapes_are_kept(field, batch):
    x = ON[: int(np.prod(batch))].reshape(*batch, 2)
    assert field(x).shape == field.std(x).shape == (*batch, 2)
    assert field.jacobian(x).shape == (*batch, 2, 2)
    assert field.tangent(x).shape[:-1] == (*batch, 2)
    assert field.in_envelope(x).shape == batch
    assert field.rollout(x, T[:3]).shape == (*batch, 3, 2)


def test_results_have_the_dtype_of_the_query(field):
    for query in [*queries(field)[:-1], partial(field.rollout, t=T[:3])]:
        assert_close(query(X.float()), query(X).float(), atol=1e-4, rtol=1e-3)
        assert query(X.numpy()).equal(query(X))
    assert field([[1, 1]]).equal(field(torch.ones(1, 2).double()))
    assert field(X.numpy()[::-1]).allclose(field(X).flip(0))
    assert field(X.bfloat16()).dtype == torch.bfloat16
    assert field.in_envelope(X).dtype == torch.bool


def test_it_moves_to_float32_and_back(field):
    expected = field(X)
    assert_close(field.float()(X), expected, atol=1e-3, rtol=1e-3)
    assert field.rollout(ON, T[:5]).isfinite().all()
    assert field.forecast(Y[:2, :5], T[:5], T[5:8]).upper.isfinite().all()
    assert_close(field.double()(X), expected, atol=1e-3, rtol=1e-3)


def test_all_of_its_tensors_move_to_another_device(field):
    modules = field.to("meta").modules()
    assert all(tensor.is_meta for tensor in [*field.buffers(), *field.parameters()])
    assert not any(torch.is_tensor(value) for part in modules for value in vars(part).values())


def test_rows_are_independent_and_nan_stays_in_its_row(field):
    crowd = torch.cat([X, X.new_tensor([[torch.nan, 0], [1e30, 0]]), Y.flatten(0, 1)])
    for query in queries(field)[:-1]:
        together = query(crowd)
        assert_close(together[: len(X)], torch.stack([query(x) for x in X]))
        assert together[len(X)].isnan().all()
        assert together[len(X) + 2 :].isfinite().all()
    assert field.tangent(crowd[len(X)]).isnan().all()
    assert not field.in_envelope(crowd[len(X) : len(X) + 2]).any()


def test_rollouts_of_rows_are_independent(field):
    together = field.rollout(torch.cat([X, X[:1] * torch.nan]), T[:8])
    assert_close(together[0], field.rollout(X[0], T[:8]), atol=1e-4, rtol=0)
    assert together[:-1].isfinite().all()
    assert together[-1].isnan().all()


def test_the_envelope_tells_on_from_off_and_the_pull_acts_only_off(field, kind):
    assert field.in_envelope(X).tolist() == [True] * len(ON) + [False] * len(OFF)
    assert_close(field(ON), field(ON, pull=False), atol=0.02, rtol=0)
    assert kind == "paper" or ((field(OFF) * OFF).sum(1) < 0).all()  # the paper has no pull
    assert field.std(OFF).min() > field.std(ON).max() > 0


@pytest.mark.parametrize("pull", [True, False])
def test_the_jacobian_is_the_derivative(field, pull):
    steps = 1e-6 * torch.eye(2).double()
    slopes = (field(X[:, None] + steps, pull=pull) - field(X[:, None] - steps, pull=pull)) / 2e-6
    assert_close(field.jacobian(X, pull=pull), slopes.mT, atol=1e-4, rtol=1e-4)


def test_gradients_reach_the_states_and_function_transforms_work(field):
    x, jacobian = X.clone().requires_grad_(), field.jacobian(X)
    field(x).sum().backward()
    assert_close(x.grad, jacobian.sum(1))
    assert_close(torch.vmap(field)(X), field(X))
    assert_close(torch.vmap(torch.func.jacrev(field))(X), jacobian)
    assert_close(torch.vmap(field.std)(X), field.std(X))


def test_inference_mode_changes_nothing_and_leaves_nothing_behind(field):
    with torch.inference_mode():
        found = [query(X) for query in queries(field)]
        field.rollout(ON, T[:3])
    assert_close(found, [query(X) for query in queries(field)])
    field(X.clone().requires_grad_()).sum().backward()


def test_it_compiles_as_one_graph(frozen):
    torch.compiler.reset()
    compiled = torch.compile(fitted(frozen), fullgraph=True, backend="aot_eager")
    assert_close(compiled(X), fitted(frozen)(X))


def test_it_exports_for_any_batch_size(field):
    shapes = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(field, (ON,), dynamic_shapes=shapes).module()
    assert_close(exported(X), field(X))


def test_odeint_and_its_adjoint_agree_with_rollout(field, kind):
    found = []
    for solver in (odeint, odeint_adjoint):
        x0 = ON[:2].clone().requires_grad_()
        path = solver(field, x0, T[:3], method="rk4", options={"step_size": float(T[1]) / 2})
        found.append((path.transpose(0, 1), torch.autograd.grad(path[-1].sum(), x0)[0]))
    x0 = ON[:2].clone().requires_grad_()
    path = field.rollout(x0, T[:3])
    expected = path, torch.autograd.grad(path[:, -1].sum(), x0)[0]
    assert_close(found, [expected] * 2, atol=0.03, rtol=0)


def test_copies_and_pickles_are_equal_and_apart(field):
    expected = field(X)
    for twin in (copy.deepcopy(field), pickle.loads(pickle.dumps(field))):
        assert twin(X).equal(expected)
        assert twin.report == field.report
        twin.chart.centre += 1
    assert field(X).equal(expected)


def test_its_state_loads_into_a_fresh_nested_instance(field, kind):
    state = through_torch_save(nn.Sequential(nn.Tanh(), field).state_dict())
    fresh = nn.Sequential(nn.Tanh(), unfitted(kind))
    with torch.inference_mode():
        fresh.load_state_dict(state)
    assert all(map(torch.equal, *([query(X) for query in queries(f)] for f in (field, fresh[1]))))
    assert (fresh[1].report, fresh[1].layout) == (field.report, field.layout)
    assert dict(fresh[1].named_parameters()).keys() == dict(field.named_parameters()).keys()
    fresh(X.clone().requires_grad_()).sum().backward()


def test_a_state_replaces_a_fit_of_other_sizes(kind):
    other = unfitted(kind).fit(Y[:15, :, :1].float(), T)
    other.load_state_dict(fitted(kind).state_dict())
    assert other(X).equal(fitted(kind)(X))


def test_no_tensor_is_a_view_that_would_save_more_than_itself(field):
    for name, tensor in field.state_dict().items():
        assert tensor.untyped_storage().nbytes() == tensor.nbytes, name


def test_it_survives_its_file(field, tmp_path):
    field.save(tmp_path / "f.safetensors")
    loaded = torchvf.load(tmp_path / "f.safetensors")
    assert (type(loaded), loaded.learnable) == (type(field), field.learnable)
    assert all(map(torch.equal, *([query(X) for query in queries(f)] for f in (field, loaded))))
    assert (loaded.report, loaded.layout) == (field.report, field.layout)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_fit_is_repeatable_silent_and_without_side_effects(kind, mode, capfd):
    def global_state():
        generators = torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()  # noqa: NPY002
        return pickle.dumps(generators), torch.get_num_threads()

    before = global_state()
    with mode():
        y, t = Y.clone(), T.clone()
        again = unfitted(kind).fit(y, t)
    assert global_state() == before
    assert (y.equal(Y), t.equal(T)) == (True, True)
    assert again(X).equal(fitted(kind)(X))
    assert capfd.readouterr() == ("", "")
    again(X.clone().requires_grad_()).sum().backward()


def test_results_are_in_the_users_units(frozen):
    # The paper's estimator works in raw coordinates, so only a common factor leaves it alone.
    scale = Y.new_tensor([1e3, 1e3 if frozen == "paper" else 1e-3])
    field = unfitted(frozen).fit(Y * scale + 1e6, 60 * T + 1.7e9)
    assert_close(field(ON * scale + 1e6) * 60 / scale, fitted(frozen)(ON), atol=0.03, rtol=0)


def test_a_failed_fit_leaves_the_earlier_one_whole(field, monkeypatch):
    expected, report = field(X), field.report
    with pytest.raises(ValueError, match=r"too few|at least"):
        field.fit(Y[:1, :2], T[:2])
    monkeypatch.setattr(torchvf.Report, "__init__", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        field.fit(2 * Y[:12], T)
    assert field(X).equal(expected)
    assert field.report is report


@pytest.mark.parametrize("kind", ["learnable knn", "learnable smooth"])
@pytest.mark.parametrize("width", [12, 400])
def test_wide_fields_with_inputs_and_angles_keep_the_contract(kind, width, tmp_path):
    generator = torch.Generator().manual_seed(0)
    u = torch.rand(30, 1, generator=generator).double()
    y, t, _ = torchvf.systems.hopf().sample(30, 40, noise=0, u=u)
    y = (y @ torch.randn(2, width, generator=generator).double()).tanh()
    y = y + 0.02 * torch.randn(y.shape, generator=generator)
    periods = {0: 2 * np.pi} if width == 12 else None
    field = unfitted(kind).fit(torchvf.Trajectories(y, t, u, periods=periods))
    x, u = y[:3, 9] * y.new_tensor([[1], [1], [3]]), u[:3]
    expected = field(x, u=u)
    field.save(tmp_path / "f")
    assert torchvf.load(tmp_path / "f")(x, u=u).equal(expected)
    assert_close(torch.export.export(field, (x,), {"u": u}).module()(x, u=u), expected)
    torch.compiler.reset()
    assert_close(torch.compile(field, fullgraph=True, backend="eager")(x, u=u), expected)
    slopes = torch.vmap(torch.func.jacrev(lambda x, u: field(x, u=u)))(x, u)
    assert_close(slopes, field.jacobian(x, u=u))
    field.rollout(x, t[:2], u=u).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in field.parameters())
    assert (field.float()(x, u=u) - expected).norm() < 0.05 * expected.norm()  # kernels cancel


def test_frozen_is_the_default(frozen):
    assert not list(fitted(frozen).parameters())
    assert not fitted(frozen)(X).requires_grad


@pytest.mark.parametrize("solver", [odeint, odeint_adjoint])
def test_a_learnable_field_trains_through_odeint(learnable, solver):
    target = SYSTEM.solve(ON, 1.3 * T[:3]).transpose(0, 1)
    optimizer, losses = torch.optim.Adam(learnable.parameters(), 1e-3), []
    for _ in range(6):
        optimizer.zero_grad()
        loss = (solver(learnable, ON, T[:3], method="rk4") - target).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert all(parameter.grad.isfinite().all() for parameter in learnable.parameters())
    assert losses[-1] < 0.99 * losses[0]
    reloaded = type(learnable)()
    reloaded.load_state_dict(learnable.state_dict())
    assert_close(reloaded(X), learnable(X))


def test_an_unfitted_field_says_so(kind, tmp_path):
    field = unfitted(kind)
    calls = [partial(query, X) for query in [*queries(field), field.in_envelope]]
    calls += [partial(method, Y, T) for method in (field.rollout, field.denoise, field.score)]
    calls += [partial(field.forecast, Y, T, T + 9), partial(field.save, tmp_path / "f")]
    for call in [*calls, lambda: field.report]:
        with pytest.raises(RuntimeError, match="not fitted"):
            call()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(4, 3), r"\(\.\.\., 2\), got \(4, 3\)"),
        (torch.zeros(2, 5), "last axis"),
        (1.0, r"got \(\)"),
        ("prey", "numbers"),
        ([[1, 2], [3]], "array of numbers"),
        (torch.zeros(2, dtype=torch.complex64), "complex"),
        (None, "missing"),
    ],
)
def test_a_bad_query_names_its_fault(frozen, x, message):
    for query in [*queries(fitted(frozen)), fitted(frozen).in_envelope]:
        with pytest.raises((ValueError, TypeError), match=message):
            query(x)


def test_inputs_are_refused_by_a_field_without_them(frozen):
    with pytest.raises(ValueError, match="without inputs"):
        fitted(frozen)(X, u=1.0)


@pytest.mark.parametrize(
    ("y", "t", "message"),
    [
        (Y.index_fill(1, torch.tensor(3), torch.inf), T, "infinite"),
        (Y, T[:-1], "a time for each sample"),
        (Y[None], T, "shape"),
        (Y[:, :1], T[:1], "too few|at least"),
    ],
)
def test_bad_data_name_their_fault(frozen, y, t, message):
    with pytest.raises(ValueError, match=message):
        unfitted(frozen).fit(y, t)


def test_a_row_of_a_frame_is_matched_by_name():
    field = unfitted("knn").fit(torchvf.Trajectories(Y, T, names=["x", "v"]))
    assert_close(field(pd.Series({"v": 0.5, "x": 1.0})), field([1.0, 0.5]))


def test_mistakes_in_a_call_of_fit_are_named():
    with pytest.raises(ValueError, match="seed must lie between"):
        torchvf.KNNField(seed=2**70)
    with pytest.raises(ValueError, match="y and t as separate arguments"):
        unfitted("knn").fit((Y, T))
    with pytest.raises(ValueError, match="got 1; they are 'y1', 'y2'"):
        unfitted("knn").fit(Y, T, validation=Y[..., :1])


def test_a_state_replaces_a_fit_with_more_parts():
    source = fitted("smooth")
    other = copy.deepcopy(source)
    other.model.add_module("part9", copy.deepcopy(next(source.model.children())))
    other.load_state_dict(source.state_dict())
    assert_close(other(X), source(X))
