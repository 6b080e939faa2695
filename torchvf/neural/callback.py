"""The warm start for any `LightningModule`."""

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from torchvf.fields.base import Field
from torchvf.neural.mlp import build_empty
from torchvf.neural.trainers import check_precision, field_of, restart_averages
from torchvf.neural.warm import warm_start


class WarmStart(Callback):
    """Warm-starts a module's network before its first fit, and never on resuming.

    Args:
        field: the teacher; by default, one fitted to the training data.
        net: the name of the network in the module, with dots if nested; "" for the module itself.
    """

    def __init__(self, field: Field | None = None, net: str = "net") -> None:
        self.field, self.net, self.done = field, net, False
        self._found: Field | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self.net in dict(pl_module.named_modules()):
            check_precision(trainer)
            build_empty(pl_module.get_submodule(self.net), self._teacher(trainer))
            restart_averages(trainer)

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
        self._found = self.field or self._found or field_of(trainer)
        return self._found


def warm_start_ranks(trainer: Trainer, net: nn.Module, field: Field) -> None:
    """Give every rank the first one's result: DDP has copied the weights already, and will not."""
    warm_start(net, field)
    if trainer.world_size > 1:
        tensors = [*net.parameters(), *net.buffers()]
        first = trainer.strategy.broadcast([tensor.detach().cpu() for tensor in tensors])
        for tensor, value in zip(tensors, first, strict=True):
            tensor.detach().copy_(value)
    restart_averages(trainer)
