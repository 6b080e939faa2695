"""Trajectories for Lightning: the splits, the field fitted to the training split, and windows."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

import torchvf
from torchvf.data.trajectories import Trajectories, as_trajectories
from torchvf.estimators.base import Estimator
from torchvf.fields.base import Field
from torchvf.neural.batches import Batch
from torchvf.neural.trainers import check_precision
from torchvf.neural.windows import Loader, Windows
from torchvf.numerics.windows import owners

HORIZON = 4.0  # over the data's rate: most of a period
HELD_OUT_HORIZONS = 4  # held-out rollouts are this much longer, since drift shows late
ESTIMATORS = {"smooth": "SmoothField", "knn": "KNNField"}


class TrajectoryDataModule(LightningDataModule):
    """Batches of windows ``(start, t, y, u)`` from ``y, t, u`` or a `Trajectories`.

    `setup` splits the data and fits ``self.field`` to the training split alone. That field is the
    teacher, gives the scales, and denoises each window's start.

    Args:
        validation, test: a share to hold out, or `Trajectories` of their own.
        field: "smooth", "knn", or an estimator whose settings to use; a copy of it is fitted.
        horizon: the time that a training window lasts; by default most of a period.
        batch_size, batches: windows in a batch, and batches in an epoch.
        hidden: as for `SmoothField`. The network then has the whole state, and is judged on the
            measured columns.
        delays, lag: as in `Trajectories.embed`, chosen on the training split if ``"auto"``.
        seed: of the splits, the field and the batches.
        axes: as in `Trajectories`.
    """

    def __init__(
        self,
        y: Any,
        t: Any = None,
        u: Any = None,
        *,
        validation: float | Trajectories = 0.2,
        test: float | Trajectories = 0.0,
        field: Literal["smooth", "knn"] | Estimator = "smooth",
        horizon: float | None = None,
        batch_size: int = 64,
        batches: int = 25,
        hidden: bool | int = False,
        delays: int | Literal["auto"] | None = None,
        lag: float | None = None,
        seed: int = 0,
        axes: str = "ntd",
    ) -> None:
        super().__init__()
        shares = [part for part in (validation, test) if not isinstance(part, Trajectories)]
        if (
            not all(isinstance(s, np.number | float | int) and s >= 0 for s in shares)
            or sum(shares) >= 1
        ):
            raise ValueError(
                "validation and test must be Trajectories, or shares from 0 up that leave some "
                f"data to train on; got {validation!r:.60} and {test!r:.60}"
            )
        if batch_size < 1 or batches < 1 or not (horizon is None or 0 < horizon < torch.inf):
            raise ValueError(
                "expected batch_size >= 1, batches >= 1 and a positive horizon, got "
                f"{batch_size}, {batches} and {horizon}"
            )
        if not isinstance(field, Estimator) and field not in ESTIMATORS:
            raise ValueError(f"field must be 'smooth', 'knn' or an estimator, got {field!r:.60}")
        if hidden:
            if field != "smooth":
                raise ValueError("hidden goes with field='smooth'; or give SmoothField(hidden=...)")
            field = torchvf.SmoothField(hidden=hidden, seed=seed)
        self.data, self.held_out = (
            as_trajectories(y, t, u, axes),
            {"test": test, "validation": validation},
        )
        self.estimator, self.horizon, self.delays, self.lag = field, horizon, delays, lag
        self.batch_size, self.batches, self.seed = int(batch_size), int(batches), int(seed)
        self.splits: dict[str, Trajectories] = {}
        self._field: Field | None = None
        self._windows: dict[str, Windows] = {}
        self._epochs = 0

    @property
    def field(self) -> Field:
        """The field fitted to the training split."""
        if self._field is None:
            self.splits = self._split()
            field: Any = deepcopy(self.estimator)
            if isinstance(field, str):
                field = getattr(torchvf, ESTIMATORS[field])(seed=self.seed)
            # Every rank holds all of the data, so the fit must not add the ranks' shares up.
            alone = {"sharded": False} if isinstance(field, torchvf.SmoothField) else {}
            self._field = field.fit(self.splits["train"], **alone)
        return self._field

    def setup(self, stage: str | None = None) -> None:
        if self.trainer is not None:
            check_precision(self.trainer)
        self.field  # noqa: B018

    def _split(self) -> dict[str, Trajectories]:
        train, splits, left = self.data.distinct(), {}, 1.0
        for name, part in self.held_out.items():
            if isinstance(part, Trajectories):
                splits[name] = part
            elif part:
                train, splits[name] = _split_apart(train, float(part / left), self.seed)
                left -= part
        if self.delays is not None or self.lag is not None:
            train = train.embed(None if self.delays == "auto" else self.delays, self.lag)
        return {"train": train} | {
            name: part.conform(train.layout) for name, part in splits.items()
        }

    def windows(self, split: str) -> Windows | None:
        """The windows of "train", "validation" or "test"; ``None`` if that split has none."""
        field = self.field
        if split not in self.splits:
            return None
        if split not in self._windows:
            horizon = float(self.horizon or HORIZON / field.scales.rate)
            horizon *= 1 if split == "train" else HELD_OUT_HORIZONS
            with torch.inference_mode(False):
                self._windows[split] = Windows(self.splits[split], field, horizon)
        return self._windows[split] if len(self._windows[split].starts) else None

    def train_dataloader(self) -> Loader:
        if (windows := self.windows("train")) is None:
            raise ValueError("there is nothing to train on: no two samples are near enough in time")

        def batches() -> Iterator[Batch]:
            # Seeded by the step, so that a resumed run goes on as the whole one would have.
            trainer, self._epochs = self.trainer, self._epochs + 1
            place = (trainer.global_rank, trainer.global_step) if trainer else (self._epochs,)
            generator = torch.Generator().manual_seed(hash((self.seed, *place)))
            for _ in range(self.batches):
                yield windows.draw(self.batch_size, generator)

        return Loader(windows, batches, self.batches)

    def val_dataloader(self) -> Loader:
        return self._held_out_loader("validation")

    def test_dataloader(self) -> Loader:
        if self.windows("test") is None:
            raise ValueError("there are no test data: pass test=0.1, or test=Trajectories(...)")
        return self._held_out_loader("test")

    def predict_dataloader(self) -> Loader:
        """The test windows; without any, those of the validation split or else of the training."""
        splits = [split for split in ("test", "validation") if self.windows(split)]
        return self._held_out_loader([*splits, "train"][0])

    def _held_out_loader(self, split: str) -> Loader:
        windows = self.windows(split)
        batches = [] if windows is None else [windows.evenly()]
        return Loader(windows, lambda: iter(batches), len(batches))


def _split_apart(data: Trajectories, share: float, seed: int) -> tuple[Trajectories, Trajectories]:
    """As ``data.split``, less the kept rows whose delays could reach into a held-out block."""
    kept, held = data.split(share, seed)
    if (embedding := data.layout.embedding) is None or len(kept) + len(held) == len(data):
        return kept, held
    owner = owners(kept.offsets)
    early = kept.t - kept.t[kept.offsets[owner]] <= embedding.span
    starts, stops = kept.offsets[:-1].index_add(0, owner, early.long()), kept.offsets[1:]
    return kept.pieces(starts[starts < stops], stops[starts < stops]), held
