"""Training with Lightning: windows, splits, gradients, checkpoints, processes, the command line."""

import copy
import os
import subprocess
import sys
import textwrap
from functools import reduce

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from scipy.signal import lfilter
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torchvf
from torchvf import NeuralODE, Trajectories, TrajectoryDataModule
from torchvf.cli import main
from torchvf.cli.train import CONFIG_FOLDERS
from torchvf.neural import solving, windows
from torchvf.neural.solving import Solver

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
SYSTEM = torchvf.systems.van_der_pol()
Y, T, _ = SYSTEM.sample(30, 40, noise=0.02)
FRESH = SYSTEM.sample(10, 40, noise=0, seed=1).y
X = FRESH[:, 10]
SMALL = {"field": "knn", "batch_size": 16, "batches": 3, "horizon": 1.0}


@pytest.fixture(scope="module")
def data():
    return TrajectoryDataModule(Y, T, test=0.1, **SMALL)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Lightning leaves its seed there
    torch.manual_seed(0)


def trainer_of(epochs=1, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet, **options)


def fit(model, data, epochs=1, resume=None, **options):
    trainer = trainer_of(epochs, **options)
    trainer.fit(model, datamodule=data, ckpt_path=resume)
    return trainer


def small():
    return torchvf.MLP(width=24)


def miss(paths, truth):
    return float((paths.detach() - truth).norm() / truth.norm())


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 24), nn.Tanh(), nn.Linear(24, 2))

    def forward(self, t, x):
        return self.layers(torch.cat([x, t.expand(len(x), 1)], 1))


class Truth(nn.Module):
    def __init__(self, system):
        super().__init__()
        self.system, self.gain = system, nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, x, u=None):
        return self.gain * self.system.field(x, u)


class Stop(lightning.Callback):
    def on_train_epoch_end(self, trainer, _):
        trainer.should_stop = True


@pytest.fixture(scope="module")
def messy():
    """Forced, ragged and uneven, on the epoch's clock, with missing cells and a long gap."""
    system, rng = torchvf.systems.duffing(), np.random.default_rng(0)
    y, t, _ = system.sample(16, 161, noise=0, duration=8, u=lambda t: t.sin()[None])
    y = y.masked_fill(torch.from_numpy(rng.random(y.shape) < 0.1), torch.nan)
    rows = [np.sort(rng.permutation(161)[:size]) for size in (1, 2, *rng.integers(80, 140, 14))]
    rows[2] = np.r_[0:20, 140:161]
    parts = [(y[i, at], t[at] + 1.7e9, t[at].sin()[:, None]) for i, at in enumerate(rows)]
    return system, TrajectoryDataModule(*map(list, zip(*parts, strict=True)), **SMALL)


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_the_true_field_follows_each_row_on_its_own_times(messy, method):
    system, data = messy
    model = NeuralODE(Truth(system))
    model.attach(data.field)
    batch = next(iter(data.train_dataloader()))
    misses = Solver(method, False).misses(model.model, batch).detach()
    assert len(batch.t.diff()[:, 0].unique()) > 1 and batch.t.diff().max() < 4
    assert misses.isnan().equal(batch.y[:, 1:].isnan())
    assert misses.abs().nanmedian() < 0.003 and misses.square().nanmean() < 0.02**2


def test_messy_data_train(messy):
    system, data = messy
    model = NeuralODE(small(), regularization=0.1)
    fit(model, data)
    x, u = data.field.sample(100)
    assert miss(model.field(x, u=u), system.field(x, u)) < 0.1


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_adjoint_and_direct_gradients_agree(data, method):
    model, gradients = NeuralODE(Own()), []
    model.attach(data.field)
    batch = next(iter(data.train_dataloader()))
    for adjoint in (False, True):
        loss = Solver(method, adjoint).misses(model.model, batch).nan_to_num().square().mean()
        gradients.append(torch.autograd.grad(loss, model.net.layers[0].weight)[0])
    assert miss(*gradients) < 1e-3


def test_held_out_data_reach_neither_teacher_nor_training_windows(data):
    data.setup()
    kept = torch.isin(Y[:, 0, 0], data.splits["train"].y[:, 0])
    other = TrajectoryDataModule(torch.where(kept[:, None, None], Y, 9 * Y), T, test=0.1, **SMALL)
    assert kept.sum() == 21
    assert other.field(X).equal(data.field(X))
    assert other.windows("train").states.equal(data.windows("train").states)


def test_large_data_get_starts_in_some_blocks(data, monkeypatch):
    whole = data.windows("train")
    monkeypatch.setattr(windows, "DENOISING_WORK", 3e4)
    some = windows.Windows(data.splits["train"], data.field, 1.0)
    assert 0 < len(some.starts) < 0.6 * len(whole.starts)
    assert_close(some.states[some.starts], whole.states[some.starts], atol=0.05, rtol=0)


def test_delays_do_not_carry_held_out_samples_into_training():
    signal = torch.sin(torch.arange(400.0, dtype=torch.float64) / 3)
    given = Trajectories(signal, 1.0)
    for data in (
        TrajectoryDataModule(given.embed(3, 2.0), field="knn"),
        TrajectoryDataModule(given, field="knn", delays=3, lag=2.0),
    ):
        data.setup()
        assert not torch.isin(data.splits["validation"].y[:, 0], data.splits["train"].y).any()


def test_angles_train_across_turns():
    t = torch.linspace(0, 30, 150, dtype=torch.float64)
    rotor = torchvf.systems.System(lambda a: [1.5 + a.sin()], None, 30.0, ("a",))
    angles = rotor.solve(torch.linspace(0, 6, 4)[:, None].double(), t)
    data = TrajectoryDataModule(
        Trajectories(angles % (2 * np.pi), t, periods={0: 2 * np.pi}), **SMALL
    )
    for net in (small(), nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))):
        model = NeuralODE(net)
        fit(model, data)
        assert miss(model.field(angles + 200 * np.pi), rotor.field(angles)) < 0.05


def test_a_cold_start_learns_on_a_growing_horizon():
    horizons = []

    class Watch(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            horizons.append(float(trainer.callback_metrics["horizon"]))

    model = NeuralODE(small(), warm_start=False, learning_rate=0.03)
    fit(model, TrajectoryDataModule(Y, T, **SMALL | {"batches": 50}), 3, callbacks=[Watch()])
    assert horizons == sorted(horizons) and horizons[0] < 0.3 * horizons[-1]
    assert miss(model.field.rollout(FRESH[:, 0], T), FRESH) < 0.3


def test_fine_tuning_that_harms_is_undone_in_the_model_and_its_checkpoint(data):
    net = torchvf.MLP(data.field, width=24)
    start = torchvf.warm_start(copy.deepcopy(net), data.field)
    model = NeuralODE(net, learning_rate=1.0)
    trainer = fit(model, data, 2)
    assert trainer.callback_metrics["val_error"] > 2 * model.progress.kept_error
    path = trainer.checkpoint_callback.best_model_path
    loaded = NeuralODE.load_from_checkpoint(path, weights_only=True)
    assert model(X).equal(start(X)) and loaded(X).equal(start(X))
    assert loaded.field.report == model.field.report
    assert model.field.report.finding == "good"
    assert trainer.test(loaded, datamodule=data, verbose=False)[0]["test_error"] < 0.1


def test_training_finds_a_physical_parameter(data):
    model = NeuralODE(Truth(SYSTEM), warm_start=False, learning_rate=0.05)
    model.net.gain.data.fill_(0.7)
    fit(model, data, 8, max_steps=23, check_val_every_n_epoch=5)  # ends between validations
    assert abs(model.net.gain.item() - 1) < 0.1


@pytest.mark.parametrize("residual", [False, True])
def test_a_checkpoint_of_a_users_network_needs_it_again(data, residual):
    model = NeuralODE(Own(), warm_start=False, residual=residual)
    path = fit(model, data).checkpoint_callback.best_model_path
    assert NeuralODE.load_from_checkpoint(path, net=Own())(T[1], X).equal(model(T[1], X))
    with pytest.raises(ValueError, match="net="):
        NeuralODE.load_from_checkpoint(path)


def test_a_resumed_run_ends_as_the_whole_one_does():
    data, models = TrajectoryDataModule(Y, T, validation=0, **SMALL), []
    for _ in range(3):
        torch.manual_seed(0)
        models.append(NeuralODE(torchvf.MLP(data.field, width=24), learning_rate=1e-2))
    fit(models[0], data, 2, enable_checkpointing=False)
    path = fit(models[1], data, 2, callbacks=[Stop()]).checkpoint_callback.best_model_path
    fit(models[2], data, 2, path)
    assert_close(models[2](X), models[0](X))
    assert not torch.allclose(models[1](X), models[0](X))


def test_an_untrained_model_is_not_scored(data):
    with pytest.raises(RuntimeError, match="not trained"):
        lightning.Trainer(logger=False).test(NeuralODE(), datamodule=data)


class Module(lightning.LightningModule):
    """Its steps wreck the network, so that a second warm start would show."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))

    def on_train_start(self):
        self.first = self.net(X.float()).detach()

    def training_step(self, batch, _):
        return self.net(batch.start.float()).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def test_the_callback_warm_starts_once(data):
    model, resumed = Module(), Module()
    path = fit(model, data, callbacks=[torchvf.WarmStart()]).checkpoint_callback.best_model_path
    fit(resumed, data, 2, path, callbacks=[torchvf.WarmStart()])
    assert miss(model.first, data.field(X)) < 0.05
    assert resumed.first.equal(model.net(X.float()))


def test_two_ranks_end_with_equal_weights(tmp_path):
    script = """
        import os, lightning, torch, torchvf
        torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))
        y, t, _ = torchvf.systems.van_der_pol().sample(20, 30)
        data = torchvf.TrajectoryDataModule(y, t, validation=0, batch_size=8, batches=3)
        model = torchvf.NeuralODE(torchvf.MLP(width=16), regularization=0.1, learning_rate=1e-2)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False
        )
        trainer.fit(model, datamodule=data)
        batch = next(iter(data.train_dataloader()))
        torch.save([model.state_dict(), batch.start], f"{trainer.global_rank}.pt")
        trainer.strategy.barrier()
    """
    (tmp_path / "ranks.py").write_text(textwrap.dedent(script))
    loopback = {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    subprocess.run([sys.executable, "ranks.py"], env=os.environ | loopback, check=True, timeout=300)
    (first, first_batch), (second, second_batch) = (torch.load(f"{rank}.pt") for rank in (0, 1))
    assert_close(first, second, rtol=0, atol=0)
    assert not first_batch.equal(second_batch)


FEW = ["--data.field=knn", "--data.trajectories=12", "--data.samples=30", "--data.batches=2"]
QUICK = [*FEW, "--trainer.max_epochs=1", "--model.net=torchvf.MLP", "--model.net.width=16"]


@pytest.mark.parametrize("name", sorted(p.name for f in CONFIG_FOLDERS for p in f.glob("*.yaml")))
def test_each_shipped_config_runs_outside_the_checkout(name, tmp_path, capsys):
    table = {"run": np.arange(30).repeat(40), "Time (s)": T.repeat(30)}
    pd.DataFrame(table | {"x": Y[..., 0].ravel(), "v": Y[..., 1].ravel()}).to_csv("runs.csv")
    assert main(["train", "-c", f"configs/{name}", *QUICK]) == 0
    assert "Verdict" in capsys.readouterr().out
    model = NeuralODE.load_from_checkpoint(next(tmp_path.rglob("*.ckpt")), weights_only=True)
    assert torchvf.load(next(tmp_path.rglob("*.safetensors")))(X).equal(model.field(X))


def test_the_command_line_takes_inputs_and_resumes(tmp_path):
    system, mu = torchvf.systems.hopf(), torch.linspace(0, 0.6, 30)[:, None].double()
    y, t, _ = system.sample(30, 40, noise=0.01, u=mu)
    table = {"run": np.arange(30).repeat(40), "t": t.repeat(30), "mu": mu[:, 0].numpy().repeat(40)}
    pd.DataFrame(table | {"x": y[..., 0].ravel(), "y": y[..., 1].ravel()}).to_csv("runs.csv")
    command = ["train", "-c", "file", "--data.inputs=[mu]", *QUICK]
    assert main(command) == 0
    resume = f"--resume={next(tmp_path.rglob('*.ckpt'))}"
    assert main([*command, resume, "--trainer.max_epochs=2"]) == 0
    field = torchvf.load("lightning_logs/version_1/field.safetensors")
    assert miss(field(y[:, 5], u=mu), system.field(y[:, 5], mu)) < 0.1


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("model: {warm_strat: true}", "warm_strat"),
        ("model: {method: rk5}", "rk5"),
        ("data: {path: nowhere.csv}", "nowhere.csv"),
        ("data: {batch_size: many}", "batch_size"),
        ("model: {net: {class_path: torchvf.MLP, init_args: {like: 3}}}", "2 columns"),
        ("resume: mine.yaml", "not a checkpoint"),
        ("model: [", "line 2"),
        (None, "no config"),
    ],
)
def test_a_mistake_is_one_line_before_training(config, cause, tmp_path, capsys):
    if config:
        (tmp_path / "mine.yaml").write_text(config)
    assert main(["train", "-c", "warm", "-c", "mine.yaml", *FEW]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not (tmp_path / "lightning_logs").exists()


def own_windows(y=Y, length=8, **options):
    """As users cut them: overlapping, in float32, and each on the same short clock."""
    y = y.unfold(1, length, 2).flatten(0, 1).mT.float()
    return DataLoader(TensorDataset(y, T[:length].float().expand(len(y), -1)), 32, **options)


def test_ones_own_loaders_fit_validate_and_predict():
    model, trainer = NeuralODE(small()), trainer_of(limit_train_batches=3)
    trainer.fit(model, own_windows(Y[:24], shuffle=True), own_windows(Y[24:], shuffle=True))
    assert model.field.report.samples < 1.4 * Y[:24, :, 0].numel()
    assert miss(model.field(X), SYSTEM.field(X)) < 0.05
    assert trainer.validate(model, own_windows(FRESH), verbose=False)[0]["val_error"] < 0.02
    starts = DataLoader([{"y": x, "t": T} for x in FRESH[:, 0]], 4)
    assert miss(torch.cat(trainer.predict(model, starts)), FRESH) < 0.05
    with pytest.raises(ValueError, match="and then times"):
        trainer.predict(model, DataLoader([(T, y) for y in FRESH], 4))


def test_the_data_module_predicts_its_test_windows(data):
    model = NeuralODE(Truth(SYSTEM), warm_start=False)
    (paths,) = fit(model, data).predict(model, datamodule=data)
    (batch,) = data.test_dataloader()
    assert (paths - batch.y).abs().nanmedian() < 0.05


class Tuned(NeuralODE):
    def __init__(self, rate, **options):
        super().__init__(**options)
        self.save_hyperparameters("rate")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate)


def test_ones_own_optimizer_and_loss_take_the_step(data):
    def loss(paths, y):
        return (paths - y).abs().mean() * 0 + 0.5 * model.net.gain

    model = Tuned(np.float64(0.1), net=Truth(SYSTEM), loss=loss, warm_start=False, keep_best=False)
    path = fit(model, data).checkpoint_callback.best_model_path
    assert model.net.gain.item() == pytest.approx(1 - 3 * 0.1 * 0.5)
    again = Tuned.load_from_checkpoint(path, net=Truth(SYSTEM), weights_only=True)
    assert again.hparams.rate == 0.1 and again(X).equal(model(X))


def test_numpy_scalars_do_not_spoil_a_checkpoint():
    sizes = {"batch_size": np.int64(8), "batches": np.int64(2), "validation": np.float32(0.25)}
    options = {"learning_rate": np.float32(0.01), "patience": np.int64(3), "rtol": np.float64(1e-3)}
    model = NeuralODE(torchvf.MLP(width=np.int64(8)), np.False_, np.float64(0.1), **options)
    trainer = fit(model, TrajectoryDataModule(Y, T, field="knn", seed=np.int64(1), **sizes))
    path = trainer.checkpoint_callback.best_model_path
    assert NeuralODE.load_from_checkpoint(path, weights_only=True)(X).equal(model(X))


def test_tolerances_reach_the_solver(data):
    def error(tolerance):
        options = {"method": "dopri5", "rtol": tolerance, "atol": tolerance, "field": data.field}
        paths = NeuralODE(Truth(SYSTEM), **options).rollout((FRESH[:, ::13], T[::13]))
        return miss(paths, FRESH[:, ::13])

    assert error(1e-8) < 1e-6 < 1e-4 < error(1e-2)


class Partial(Truth):
    """Undefined on one side, and far too stiff on the other."""

    def forward(self, x):
        stiff = 1e9 * (x[:, :1] - 3).clamp(min=0) * (x - 4)
        return super().forward(x) * (1 + 0 * (x[:, :1] + 3 * self.gain).sqrt()) - stiff


@pytest.mark.parametrize(("method", "adjoint"), [("rk4", 0), ("dopri5", 0), ("dopri5", 1)])
def test_a_row_that_fails_spares_the_others_and_their_gradient(data, method, adjoint, monkeypatch):
    monkeypatch.setattr(solving, "MAX_STEPS", 30)
    model, y = (
        NeuralODE(Partial(SYSTEM), field=data.field, method=method, adjoint=adjoint),
        Y[:6, :4],
    )
    bad = torch.tensor([-5, torch.nan, 5][: 2 + (method != "rk4")])[:, None, None].expand(-1, 4, 2)
    paths, alone = (model.rollout((rows, T[:4])) for rows in (torch.cat([y, bad]), y))
    assert paths[6:, 1:].isnan().all()
    assert_close(*(torch.autograd.grad(p[:6].sum(), model.net.gain) for p in (paths, alone)))
    batches = [(torch.cat([y, bad]), T[:4]), (bad, T[:4])]
    model.begun.fill_(True)
    trainer_of().fit(model, DataLoader(batches, None))
    assert 0.99 < model.net.gain < 1.01 and model.net.gain != 1


@pytest.mark.parametrize("kind", ["ema", "swa"])
def test_weight_averaging_ends_with_the_average_and_spares_the_field(kind):
    data, seen = TrajectoryDataModule(Y, T, **SMALL | {"field": "smooth"}), []

    class Watch(lightning.Callback):
        def on_train_batch_end(self, _, model, *__):
            seen.append(model.net.layers[0].bias.detach().clone())

    ema, swa = EMAWeightAveraging(decay=0.9), StochasticWeightAveraging(1e-3, 1)
    model = NeuralODE(small())
    trainer = fit(model, data, 2, callbacks=[Watch(), ema if kind == "ema" else swa])
    bias = model.net.layers[0].bias
    assert not bias.equal(seen[-1]) and miss(model.field(X), SYSTEM.field(X)) < 0.05
    assert_close(model.field.base(X), data.field(X), rtol=0, atol=0)
    if kind == "ema":
        assert_close(bias, reduce(lambda mean, new: mean.lerp(new, 0.1), seen))
        path = trainer.checkpoint_callback.best_model_path
        again = NeuralODE.load_from_checkpoint(path)
        assert again(X).equal(model(X)) and again.field.report.finding == "good" and again.begun
        fit(NeuralODE(small()), data, 3, path, callbacks=[EMAWeightAveraging(decay=0.9)])


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_true_half_precision_is_refused(data, precision):
    with pytest.raises(ValueError, match="mixed"):
        trainer_of(precision=precision).fit(NeuralODE(small()), own_windows())
    with pytest.raises(ValueError, match="mixed"):
        fit(Module(), data, precision=precision)


def test_mixed_precision_keeps_times_and_offsets():
    model = NeuralODE(small(), regularization=0.1)
    fit(model, TrajectoryDataModule(Y + 300, T + 1e6, **SMALL), precision="bf16-mixed")
    assert miss(model.field(X + 300), SYSTEM.field(X)) < 0.05


def test_a_hamiltonian_network_trains_validates_and_rolls_out():
    class Hamiltonian(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = nn.Sequential(nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, 1))

        def forward(self, t, x):
            (slope,) = torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)
            return torch.stack([slope[:, 1], -slope[:, 0]], 1)

    y, t, x0 = (system := torchvf.systems.pendulum(0.0)).sample(20, 40, noise=0.02)
    model, data = NeuralODE(Hamiltonian()), TrajectoryDataModule(y, t, **SMALL)
    assert fit(model, data).validate(model, datamodule=data, verbose=False)[0]["val_error"] < 0.1
    assert miss(model.field.rollout(x0, t[:9]), system.solve(x0, t[:9])) < 0.05
    assert model.field.jacobian(x0).diagonal(0, 1, 2).sum(1).abs().max() < 1e-4


def test_held_inputs_are_held_in_training():
    u = torch.from_numpy(np.random.default_rng(0).choice([0, 1, 2.0], 60)).repeat_interleave(10)
    x = torch.from_numpy(lfilter([0, 1 - np.exp(-0.3)], [1, -np.exp(-0.3)], u))
    data = TrajectoryDataModule(x[:, None], 0.3, u[:, None], batch_size=16)
    lag = torchvf.systems.System(lambda x, u: [u - x], None, 1.0, ("x",), ("u",))
    batch = next(iter(data.train_dataloader()))
    assert (
        NeuralODE(Truth(lag), field=data.field).rollout(batch) - batch.y
    ).nan_to_num().abs().max() < 0.02


def test_growth_over_decades_is_learnt_at_every_size():
    t, rng = 0.4 * np.arange(60), np.random.default_rng(0)
    x = 1e9 / (1 + (1e9 / 10 ** rng.uniform(2, 5, (12, 1)) - 1) * np.exp(-t))
    y = (x * np.exp(0.03 * rng.standard_normal(x.shape)))[..., None]
    model, data = NeuralODE(small()), TrajectoryDataModule(y, t, batches=2, batch_size=16)
    assert fit(model, data).callback_metrics["val_error"] < 0.05
    x = torch.logspace(3, 8, 6).double()[:, None]
    assert_close(model(x), x * (1 - x / 1e9), rtol=0.1, atol=0)
