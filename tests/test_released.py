"""What a release saved opens, whole, and gives the answers that it gave then."""

from pathlib import Path

import lightning
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import torchvf

RELEASED = Path(__file__).with_name("released")
FIELDS = sorted(RELEASED.glob("format-*/*.safetensors"))
FORMATS = sorted(RELEASED.glob("format-*"))


def check_answers(field, path):
    old = load_file(path.with_suffix(".answers"))
    x, u, t = old["x"], old.get("u"), old["t"]
    close = {"rtol": 1e-5, "atol": 1e-5}  # networks compute in float32
    assert_close(field(x, u=u), old["velocity"], **close)
    assert_close(field(x, u=u, pull=False), old["bare"], **close)
    assert_close(field.std(x, u=u), old["std"], **close)
    assert field.in_envelope(x, u=u).equal(old["inside"])
    paths = field.rollout(x[5:7], t[:4], u=None if u is None else u[5:7])
    assert_close(paths, old["rollout"], rtol=1e-3, atol=1e-3)
    return old


@pytest.mark.parametrize("path", FIELDS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_saved_field_gives_its_old_answers(path, tmp_path):
    field = torchvf.load(path)
    old = check_answers(field, path)
    t = old["t"]
    ahead = field.forecast(old["history"], t[:10], t[10:], u=old.get("history_u"))
    width = old["upper"] - old["lower"]
    assert ((ahead.mean - old["forecast"]).abs() < width / 100).all()
    assert 0.6 < ((ahead.upper - ahead.lower) / width).median() < 1.6
    assert bool(list(field.parameters())) == any(
        word in path.stem for word in ("learnable", "residual", "network")
    )

    field.save(tmp_path / "again.safetensors")
    check_answers(torchvf.load(tmp_path / "again.safetensors"), path)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_a_state_dict_loads_nested(folder):
    model = torch.nn.Sequential(torchvf.SmoothField())
    model.load_state_dict(torch.load(folder / "state_dict.pt", weights_only=True))
    check_answers(model[0], folder / "trend")


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_a_checkpoint_loads_and_resumes(folder):
    model = torchvf.NeuralODE.load_from_checkpoint(folder / "network.ckpt")
    check_answers(model.field, folder / "network")

    data = load_file(folder / "network.data")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet)
    trainer.fit(
        torchvf.NeuralODE(torchvf.MLP(width=8)),
        datamodule=torchvf.TrajectoryDataModule(data["y"], data["t"], batches=2),
        ckpt_path=folder / "network.ckpt",
    )
    assert trainer.global_step == 4
