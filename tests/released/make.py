"""Write the fixtures of one released format: ``python make.py FOLDER``, on that release.

Each kind of field is saved with its answers on and off the data. `test_released.py` holds every
later version to them, so a folder is never written again.
"""

import sys
from pathlib import Path

import lightning
import torch
from safetensors.torch import save_file
from torchdiffeq import odeint

import torchvf
from torchvf import KNNField, SmoothField, Trajectories, systems


def records():
    """Name -> (states, times, inputs, options of `Trajectories`)."""
    torch.manual_seed(0)
    y, t, _ = systems.van_der_pol().sample(12, 30, noise=0.02)

    def bumpy(_, x):
        bump = 2 * torch.exp(-4 * (x - 0.4).square().sum(-1))
        return torch.stack([x[..., 1], bump - x[..., 0] - 0.2 * x[..., 1]], -1)

    plane = odeint(bumpy, 0.8 * torch.randn(16, 2).double(), t).transpose(0, 1)
    sensors = (plane @ torch.randn(2, 8).double()).tanh()
    sensors += 0.02 * torch.randn_like(sensors)
    swings, swing_times, _ = systems.pendulum().sample(12, 30, noise=0.02)
    u = torch.linspace(-1, 1, 12).double()[:, None]
    driven, driven_times, _ = systems.duffing().sample(12, 30, noise=0.02, u=u)
    long, long_times, _ = systems.van_der_pol().sample(3, 120, noise=0.01, duration=14)
    wide = y @ torch.randn(2, 330).double()
    return {
        "plain": (y, t, None, {}),
        "sensors": (sensors, t, None, {}),
        "angles": (swings, swing_times, None, {"periods": {0: 2 * torch.pi}}),
        "inputs": (driven, driven_times, u[:, None].expand(12, 30, 1), {}),
        "delays": (long[..., :1], long_times, None, {}),
        "wide": (wide[:6, :12] + 0.02 * torch.randn(6, 12, 330), t[:12], None, {}),
    }


def answers(field, y, t, u):
    """What a user can ask of a field, beside the questions."""
    on, inputs = field.sample(6, torch.Generator().manual_seed(0))
    x = torch.cat([on, on.mean(0) + 6 * (on - on.mean(0))])
    inputs = None if inputs is None else inputs.repeat(2, 1)
    found = {
        "x": x,
        "velocity": field(x, u=inputs),
        "bare": field(x, u=inputs, pull=False),
        "std": field.std(x, u=inputs),
        "inside": field.in_envelope(x, u=inputs),
        "t": t[:12],
        "rollout": field.rollout(x[5:7], t[:4], u=None if u is None else inputs[5:7]),
        "history": y[0, :10],
    }
    if u is not None:
        found |= {"u": inputs, "history_u": u[0, :10]}
    ahead = field.forecast(y[0, :10], t[:10], t[10:12], u=found.get("history_u"))
    found |= {"forecast": ahead.mean, "lower": ahead.lower, "upper": ahead.upper}
    return {name: value.detach().clone().contiguous() for name, value in found.items()}


def main(folder):
    folder.mkdir()
    given = records()

    def keep(name, field, record="plain"):
        field.save(folder / f"{name}.safetensors")
        save_file(answers(field, *given[record][:3]), folder / f"{name}.answers")
        print(name, field.report.settings)
        return field

    def fitted(name, field, record="plain"):
        y, t, u, options = given[record]
        data = Trajectories(y, t, u, **options)
        return keep(name, field.fit(data.embed(3) if record == "delays" else data), record)

    trend = fitted("trend", SmoothField())
    fitted("kernels", SmoothField(), "sensors")
    fitted("learnable", SmoothField(learnable=True), "sensors")
    fitted("learnable-knn", KNNField(learnable=True))
    fitted("knn", KNNField())
    fitted("paper", KNNField(refine=False))
    for name in ("angles", "inputs", "delays", "wide"):
        fitted(name, SmoothField(), name)
    residual = torchvf.ResidualField(trend, torchvf.MLP(width=8))
    for parameter in residual.net.parameters():
        parameter.detach().add_(0.05 * torch.randn_like(parameter))
    keep("residual", residual)
    torch.save(torch.nn.Sequential(trend).state_dict(), folder / "state_dict.pt")

    model = torchvf.NeuralODE(torchvf.MLP(width=8))
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **options)
    trainer.fit(model, datamodule=torchvf.TrajectoryDataModule(*given["plain"][:2], batches=2))
    trainer.save_checkpoint(folder / "network.ckpt")
    save_file(
        {"y": given["plain"][0].contiguous(), "t": given["plain"][1]}, folder / "network.data"
    )
    keep("network", model.field)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
