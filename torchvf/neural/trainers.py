"""What a module or callback needs to know of the `Trainer` that runs it."""

from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from torchvf.estimators.smooth.field import SmoothField
from torchvf.fields.base import Field
from torchvf.neural.batches import Batch, joined, read, trajectories_of
from torchvf.neural.windows import Loader

HELD_OUT_SAMPLES = 20_000  # of a user's validation loader, which decide the weights to keep


def check_precision(trainer: Any) -> None:
    if trainer.precision in ("16-true", "bf16-true"):
        raise ValueError(
            f"precision={trainer.precision!r} would round the times and states to three digits; "
            f"use {trainer.precision.replace('true', 'mixed')!r}, which rounds inside the network"
        )


def given_field(trainer: Any, stage: str) -> Field | None:
    """That of a `TrajectoryDataModule`, whether the trainer has it or only its loaders."""
    if isinstance(field := getattr(trainer.datamodule, "field", None), Field):
        return field
    loader = _loader(trainer.fit_loop) if stage == "fit" else None
    return loader.windows.field if isinstance(loader, Loader) and loader.windows else None


def field_of(trainer: Any) -> Field:
    """The given field, or else one fitted to the windows of the training loader."""
    if (field := given_field(trainer, "fit")) is not None:
        return field
    with torch.random.fork_rng([]):
        return SmoothField().fit(trajectories_of(_loader(trainer.fit_loop)), sharded=False)


def held_out(trainer: Any, field: Field) -> tuple[Batch, int] | None:
    """The same validation windows for every review, and about how many are independent."""
    if not trainer.enable_validation:
        return None
    loader = _loader(trainer.fit_loop.epoch_loop.val_loop)
    with torch.random.fork_rng([]):
        batches = list(read(loader, field, HELD_OUT_SAMPLES))
    if not batches:
        return None
    batch = joined(batches)
    return batch, loader.windows.independent if isinstance(loader, Loader) else len(batch.t)


def averages(trainer: Any) -> list[Callback]:
    kinds = StochasticWeightAveraging | WeightAveraging
    return [callback for callback in trainer.callbacks if isinstance(callback, kinds)]


def restart_averages(trainer: Any) -> None:
    """They copy the module before it has a field, or a warm start; let them copy it again."""
    for callback in averages(trainer):
        callback.setup(trainer, trainer.lightning_module, "fit")


def _loader(loop: Any) -> Any:
    """The first loader that the user gave; Lightning shows it only once its loop has begun."""
    given = loop._data_source.dataloader()
    several = isinstance(given, list | tuple) and given and hasattr(given[0], "dataset")
    return given[0] if several else given
