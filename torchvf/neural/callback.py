"""The warm start for any `LightningModule`."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from torchvf.fields.base import Field
from torchvf.neural.datamodule import TrajectoryDataModule
from torchvf.neural.mlp import build_empty
from torchvf.neural.warm import warm_start


class WarmStart(Callback):
    """Warm-starts a module's network before its first fit, and never on resuming.

    Args:
        field: the teacher; by default, that of the trainer's `TrajectoryDataModule`.
        net: the name of the network in the module, with dots if nested; "" for the module itself.
    """

    def __init__(self, field: Field | None = None, net: str = "net") -> None:
        self.field, self.net, self.done = field, net, False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self.net in dict(pl_module.named_modules()):
            build_empty(pl_module.get_submodule(self.net), self._teacher(trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.done and trainer.ckpt_path is None:
            if self.net not in dict(pl_module.named_modules()):
                raise ValueError(
                    f"{type(pl_module).__name__} has no submodule {self.net!r}; "
                    "name its network with WarmStart(net=...)"
                )
            warm_start_ranks(trainer, pl_module.get_submodule(self.net), self._teacher(trainer))
        self.done = True

    def _teacher(self, trainer: Trainer) -> Field:
        return datamodule_of(trainer).field if self.field is None else self.field


def datamodule_of(trainer: Any) -> TrajectoryDataModule:
    if not isinstance(trainer.datamodule, TrajectoryDataModule):
        raise TypeError(
            "there is no field to learn from: pass datamodule=TrajectoryDataModule(data) to the "
            "trainer, or give WarmStart a field"
        )
    return trainer.datamodule


def warm_start_ranks(trainer: Trainer, net: nn.Module, field: Field) -> None:
    """Give every rank the first one's result: DDP has copied the weights already, and will not."""
    warm_start(net, field)
    if trainer.world_size > 1:
        state = {name: value.detach().cpu() for name, value in net.named_parameters()}
        net.load_state_dict(trainer.strategy.broadcast(state), strict=False)
