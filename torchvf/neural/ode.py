"""Training a neural ODE with Lightning."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from math import ceil, cos, inf, pi
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from torchvf.fields.base import Field
from torchvf.model.fitted import Fitted
from torchvf.neural import trainers
from torchvf.neural.batches import Batch, as_batch
from torchvf.neural.callback import warm_start_ranks
from torchvf.neural.calling import evaluating
from torchvf.neural.fields import NetworkField, ResidualField, check_field
from torchvf.neural.mlp import MLP
from torchvf.neural.optimizer import Optimizer
from torchvf.neural.progress import Progress, findings, rollout_errors
from torchvf.neural.regularizer import FieldRegularizer
from torchvf.neural.solving import TOLERANCE, Solver

COLD_RATE = 1e-2
WARM_RATE = 1e-3  # larger steps undo a warm start before they can improve it
RAMP = 20  # steps over which the rate rises, while the optimiser learns the gradients' sizes
FIRST_SHARE = 0.15  # of the horizon: short rollouts have no false minima of phase
MAX_GROWTH_STEPS = 500  # after which the horizon is whole, or else after half of the run
MAX_GRADIENT = 1.0  # norm; one rollout that runs away must not wreck the optimiser's averages


class NeuralODE(LightningModule):
    """Trains ``x' = net(x)`` on rollouts, from a `TrajectoryDataModule` or your own loaders.

    Logged are ``loss``, ``horizon``, ``val_error`` and ``test_error``. A subclass may give its own
    ``configure_optimizers``, or its own steps on top of `rollout`.

    Args:
        net: any network; by default an `MLP`. Pass your own again to ``load_from_checkpoint``.
        warm_start: teach it the field before the first step.
        regularization: the weight of a `FieldRegularizer` in the loss.
        residual: train a `ResidualField` of that field and the network; it needs no warm start.
        field: a fitted field to learn from; by default one is fitted to the training data.
        loss: of rollouts and observations ``(B, L - 1, D)`` in their units; by default Huber's.
        learning_rate: the highest; by default 0.001 from a field and 0.01 from a cold start.
        method: torchdiffeq's solver.
        rtol: of an adaptive solver, on the distance from a window's start.
        atol: the same, as a share of each column's extent.
        adjoint: get gradients by the adjoint method, which saves memory and costs time.
        patience: validations without progress before the rate drops; the third time ends the fit.
        keep_best: end with the weights whose validation rollouts were best, unless averaging.
    """

    begun: Tensor  # in the state_dict, so that no later fit warm-starts over trained weights

    def __init__(
        self,
        net: nn.Module | None = None,
        warm_start: bool = True,
        regularization: float = 0.0,
        *,
        residual: bool = False,
        field: Field | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        learning_rate: float | None = None,
        method: str = "rk4",
        rtol: float = TOLERANCE,
        atol: float = TOLERANCE,
        adjoint: bool = False,
        patience: int = 8,
        keep_best: bool = True,
    ) -> None:
        super().__init__()
        if not (0 <= regularization < inf and patience >= 1):
            raise ValueError(
                f"expected regularization >= 0 and patience >= 1, got {regularization}, {patience}"
            )
        if not (learning_rate is None or 0 < learning_rate < inf):
            raise ValueError(f"expected a positive learning_rate, got {learning_rate}")
        if not isinstance(net, nn.Module | None):
            raise TypeError(f"expected the network as an nn.Module, got {type(net).__name__}")
        if not (loss is None or callable(loss)):
            raise TypeError(f"expected loss as a function of rollouts and data, got {loss!r:.60}")
        residual = residual or isinstance(net, ResidualField)
        self.save_hyperparameters(ignore=["net", "field", "loss"])
        self.hparams.update(_plain(dict(self.hparams)))
        self._hparams_initial = deepcopy(self.hparams)
        # Kept apart from `hparams`, which a subclass may replace with its own.
        self._warm, self._residual, self._weight = warm_start, residual, regularization
        self._rate, self._patience, self._keep_best = learning_rate, patience, keep_best
        self.model, self._loss = _model(net, residual), loss
        self.solver, self.progress = Solver(method, adjoint, rtol, atol), Progress()
        self.register_buffer("begun", torch.tensor(False))
        self._guided = warm_start or residual  # so the start is worth keeping
        self._resumed, self._reviewed, self._has_own_field = False, -1, field is not None
        if field is not None:
            self.attach(field)

    @property
    def net(self) -> nn.Module:
        """What is trained: the network, or the `ResidualField` around it."""
        return self.model if self._residual else self.model.net

    @property
    def field(self) -> NetworkField:
        """A frozen copy of the trained network, as a field."""
        if not self.model.is_attached:
            raise RuntimeError("this NeuralODE is not trained: fit it, or load a checkpoint")
        with torch.inference_mode(False):
            return deepcopy(self.model).eval().requires_grad_(False)

    def forward(self, t: Any = None, x: Any = None, *, u: Any = None) -> Tensor:
        """The velocities that training integrates, called as ``model(x)`` or ``model(t, x)``."""
        return self.model(t, x, u=u, pull=self._residual)

    def rollout(self, batch: Any) -> Tensor:
        """The states ``(B, L, D)`` at a batch's times, with gradients; NaN in a row that fails."""
        batch = as_batch(batch, self.model)
        moves = nn.functional.pad(self.solver.moves(self.model, batch), (0, 0, 1, 0))
        return batch.start[:, None] + moves * self.model.scales.extent.to(moves)

    def attach(self, field: Field, anew: bool = False) -> None:
        """Take ``field`` as the teacher, and refuse a network that does not suit its data.

        ``anew`` replaces an earlier teacher, unless that is part of a residual model.
        """
        check_field(field)
        if self.model.is_attached and self.model.layout.names != field.layout.names:
            raise ValueError(
                f"this model has the columns {self.model.layout.names}, "
                f"but the data have {field.layout.names}"
            )
        if not self.model.is_attached or (anew and not self._residual):
            self.model.attach(deepcopy(field))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Only those of the user's network: weight averaging would round a field's indices."""
        parts = [m for m in self.modules() if recurse and not isinstance(m, Fitted | NeuralODE)]
        return (buffer for part in parts for buffer in part.buffers(recurse=False))

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        trainers.check_precision(trainer)
        field = trainers.given_field(trainer, stage)
        if field is None and stage == "fit" and not self.model.is_attached:
            field = trainers.field_of(trainer)
        if field is not None:
            self.attach(
                trainer.strategy.broadcast(field), stage == "fit" and not self._has_own_field
            )
        if stage == "fit":
            trainers.restart_averages(trainer)
        self._resumed, self._reviewed = False, -1

    def on_fit_start(self) -> None:
        if self._warm and not (self._residual or self.begun):
            warm_start_ranks(self.trainer, self.model.net, self.model.base)
        if not self._resumed:
            self.progress = Progress()
        if self._weight:
            self._penalty = FieldRegularizer(self.model.base, seed=self.global_rank)

    def on_train_start(self) -> None:
        self._held_out = trainers.held_out(self.trainer, self.model)
        if not self._resumed and (self._guided or self.begun):
            self.progress.baseline = self._review()
        self.begun.fill_(True)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch, share = as_batch(batch, self.model), FIRST_SHARE + (1 - FIRST_SHARE) * self._growth()
        batch = batch.head(1 + ceil(share * (batch.t.shape[1] - 1)))
        loss = self._misfit(batch)
        if self._weight:
            loss = loss + self._weight * self._penalty(self.net)
        if not loss.requires_grad:  # every row failed
            loss = loss + 0 * sum(p.sum() for p in self.parameters() if p.requires_grad)
        self.log("horizon", (batch.t[:, -1] - batch.t[:, 0]).max().float())
        self.log("loss", loss, prog_bar=True)
        return loss

    def _misfit(self, batch: Batch) -> Tensor:
        """Missing cells and failed rows count as no miss."""
        if self._loss is not None:
            paths, y = self.rollout(batch)[:, 1:], batch.y[:, 1:]
            rows = paths.isfinite().flatten(1).all(1)
            paths, y = paths[rows], y[rows].to(paths)
            return self._loss(paths, y.where(y.isfinite(), paths)) if len(y) else paths.sum()
        misses = self.solver.misses(self.model, batch)
        seen = misses.isfinite()
        misses = misses.where(seen, 0)
        squares = 2 * nn.functional.huber_loss(misses, torch.zeros_like(misses), reduction="sum")
        return squares / seen.sum().clamp(min=1)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._log_error("val_error", batch)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._log_error("test_error", batch)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        self._check_trained()
        return self.rollout(batch)

    def _log_error(self, name: str, batch: Any) -> None:
        self._check_trained()
        batch = as_batch(batch, self.model)
        if len(errors := rollout_errors(self.solver.misses(self.model, batch), batch)):
            self.log(name, errors.mean(), prog_bar=True, batch_size=len(errors), sync_dist=True)

    def _check_trained(self) -> None:
        if not (self.begun or self.trainer.state.fn == "fit"):
            raise RuntimeError("this NeuralODE is not trained: fit it first, or pass ckpt_path=")

    def on_validation_epoch_start(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            errors = self._review()
            if errors is not None and self._growth() == 1:
                self.progress.wait(float(errors.mean()), self._patience)
                self.trainer.should_stop |= self.progress.finished

    def on_train_epoch_end(self) -> None:
        ending = self.trainer.should_stop or self.global_step >= self._run_length()
        if ending and self._reviewed != self.global_step:  # it ended between validations
            self._review()

    def on_train_end(self) -> None:
        if self.progress.kept is not None:
            self.model.load_state_dict(self.progress.kept)
        else:  # a callback may have just put in averaged weights
            self._review()

    def _review(self) -> Tensor | None:
        """The errors of the validation rollouts. The weights are kept if they are the best yet."""
        if self._held_out is None:
            return None
        (batch, independent), self._reviewed = self._held_out, self.global_step
        batch = self.transfer_batch_to_device(batch, self.device, 0)
        with torch.no_grad(), evaluating(self):
            misses = self.solver.misses(self.model, batch)
        errors = self.trainer.strategy.broadcast(rollout_errors(misses, batch).cpu())
        choosing = self._keep_best and not trainers.averages(self.trainer)
        if choosing and not self.progress.improves(errors, independent):
            return errors
        self.model.judge(**findings(misses, batch, self.model.base))
        if choosing:
            self.progress.kept = deepcopy(self.model.state_dict())
            self.progress.kept_error = float(errors.mean())
        return errors

    def _run_length(self) -> float:
        steps = self.trainer.estimated_stepping_batches
        return steps if steps > 0 else inf

    def _growth(self) -> float:
        steps = min(self._run_length() / 2, MAX_GROWTH_STEPS)
        return 1.0 if self._guided else min(self.global_step / steps, 1.0)

    def configure_optimizers(self) -> Any:
        steps = self._run_length()

        def factor(step: int) -> float:
            decay = (1 + cos(pi * min(step / steps, 1))) / 2
            return min((step + 1) / RAMP, 1) * decay * self.progress.pace

        rate = self._rate or (WARM_RATE if self._guided else COLD_RATE)
        optimizer = Optimizer(self, float(rate))
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)
        limit = MAX_GRADIENT if gradient_clip_val is None else gradient_clip_val
        self.clip_gradients(optimizer, limit, gradient_clip_algorithm)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """``state_dict`` gets the kept weights; the latest are stored beside it, for resuming."""
        checkpoint |= _plain(checkpoint)
        # A callback's averaged copy of this module has neither begun nor been judged.
        own = self.state_dict()
        latest = checkpoint["state_dict"] | {
            key: own[key] for key in ("begun", "model._extra_state")
        }
        kept = {f"model.{name}": value for name, value in (self.progress.kept or {}).items()}
        checkpoint["state_dict"] = latest | kept
        checkpoint["torchvf"] = {"latest": latest, "progress": dict(vars(self.progress))}
        checkpoint["torchvf"]["own_net"] = not isinstance(self.model.net, MLP)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "torchvf" not in checkpoint:
            raise ValueError("this checkpoint was not written by a NeuralODE")
        saved = checkpoint["torchvf"]
        if saved["own_net"] and isinstance(self.model.net, MLP):
            raise ValueError(
                "this checkpoint holds a network of your own: pass one like it as net="
            )
        self._resumed = self._trainer is not None and self.trainer.state.fn == "fit"
        if self._resumed:
            checkpoint["state_dict"], self.progress = saved["latest"], Progress(**saved["progress"])


def _model(net: nn.Module | None, residual: bool) -> NetworkField:
    if isinstance(net, ResidualField):
        return net
    if residual:
        return ResidualField(None, net)
    model = NetworkField()
    model.net = MLP() if net is None else net
    return model


def _plain(value: Any) -> Any:
    """With Python's numbers for NumPy's, which ``weights_only`` refuses to load."""
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
