"""Training a neural ODE with Lightning."""

from copy import deepcopy
from math import ceil, cos, inf, pi
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from torchvf.fields.base import Field
from torchvf.neural.callback import datamodule_of, warm_start_ranks
from torchvf.neural.calling import evaluating
from torchvf.neural.fields import NetworkField, ResidualField
from torchvf.neural.mlp import MLP
from torchvf.neural.optimizer import Optimizer
from torchvf.neural.progress import Progress, findings, rollout_errors
from torchvf.neural.regularizer import FieldRegularizer
from torchvf.neural.solving import Solver
from torchvf.neural.windows import Batch

COLD_RATE = 1e-2
WARM_RATE = 1e-3  # larger steps undo a warm start before they can improve it
RAMP = 20  # steps over which the rate rises, while the optimiser learns the gradients' sizes
FIRST_SHARE = 0.15  # of the horizon: short rollouts have no false minima of phase
GROWTH_SHARE = 0.5  # of the run, after which the horizon is whole ...
MAX_GROWTH_STEPS = 500  # ... or sooner, in a long run
MAX_GRADIENT = 1.0  # norm; one rollout that runs away must not wreck the optimiser's averages


class NeuralODE(LightningModule):
    """Trains ``x' = net(x)`` on the rollouts of a `TrajectoryDataModule`.

    A fit ends with, and its checkpoints load, the weights whose validation rollouts were best.
    Logged are ``loss``, ``horizon``, ``val_error`` and ``test_error``.

    Args:
        net: any network; by default an `MLP`. Pass your own again to ``load_from_checkpoint``.
        warm_start: teach it the data module's field before the first step.
        regularization: the weight of a `FieldRegularizer` in the loss.
        residual: train a `ResidualField` of that field and the network; it needs no warm start.
        learning_rate: the highest; by default 0.001 from a field and 0.01 from a cold start.
        method: torchdiffeq's solver.
        adjoint: get gradients by the adjoint method, which saves memory and costs time.
        patience: validations without progress before the rate drops; the third time ends the fit.
    """

    begun: Tensor  # in the state_dict, so that no later fit warm-starts over trained weights

    def __init__(
        self,
        net: nn.Module | None = None,
        warm_start: bool = True,
        regularization: float = 0.0,
        *,
        residual: bool = False,
        learning_rate: float | None = None,
        method: str = "rk4",
        adjoint: bool = False,
        patience: int = 8,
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
        residual = residual or isinstance(net, ResidualField)
        self.save_hyperparameters(ignore="net")
        self.model = _model(net, residual)
        self.solver, self.progress = Solver(method, adjoint), Progress()
        self.register_buffer("begun", torch.tensor(False))
        self._guided = warm_start or residual  # so the start is worth keeping
        self._resumed, self._reviewed = False, -1

    @property
    def net(self) -> nn.Module:
        """What is trained: the network, or the `ResidualField` around it."""
        return self.model if self.hparams["residual"] else self.model.net

    @property
    def field(self) -> NetworkField:
        """A frozen copy of the trained network, as a field."""
        if self.model._fit is None:
            raise RuntimeError("this NeuralODE is not trained: fit it, or load a checkpoint")
        with torch.inference_mode(False):
            return deepcopy(self.model).eval().requires_grad_(False)

    def forward(self, t: Any = None, x: Any = None, *, u: Any = None) -> Tensor:
        """The velocities that training integrates, called as ``model(x)`` or ``model(t, x)``."""
        return self.model(t, x, u=u, pull=self.hparams["residual"])

    def attach(self, field: Field, anew: bool = False) -> None:
        """Take ``field`` as the teacher, and refuse a network that does not suit its data.

        ``anew`` replaces an earlier teacher, unless that is part of a residual model.
        """
        if self.model._fit is not None and self.model.layout.names != field.layout.names:
            raise ValueError(
                f"this model has the columns {self.model.layout.names}, "
                f"but the data have {field.layout.names}"
            )
        if self.model._fit is None or (anew and not self.hparams["residual"]):
            self.model.attach(deepcopy(field))

    def setup(self, stage: str) -> None:
        self.attach(
            self.trainer.strategy.broadcast(datamodule_of(self.trainer).field), stage == "fit"
        )
        self._resumed, self._reviewed = False, -1

    def on_fit_start(self) -> None:
        if self.hparams["warm_start"] and not (self.hparams["residual"] or self.begun):
            warm_start_ranks(self.trainer, self.model.net, self.model.base)
        if not self._resumed:
            self.progress = Progress()
        if self.hparams["regularization"]:
            self._penalty = FieldRegularizer(self.model.base, seed=self.global_rank)

    def on_train_start(self) -> None:
        if not self._resumed and (self._guided or self.begun):
            self.progress.baseline = self._review_now()
        self.begun.fill_(True)

    def on_train_epoch_end(self) -> None:
        ending = self.trainer.should_stop or self.global_step >= self._steps
        if ending and self._reviewed != self.global_step:  # it ended between validations
            self._review_now()

    def training_step(self, batch: Batch, _: int) -> Tensor:
        share = FIRST_SHARE + (1 - FIRST_SHARE) * self._growth()
        batch = batch.head(1 + ceil(share * (batch.t.shape[1] - 1)))
        seen = batch.y[:, 1:].isfinite()
        misses = torch.where(seen, self.solver.misses(self.model, batch), 0)
        squares = 2 * nn.functional.huber_loss(misses, torch.zeros_like(misses), reduction="sum")
        loss = squares / seen.sum().clamp(min=1)
        if self.hparams["regularization"]:
            loss = loss + self.hparams["regularization"] * self._penalty(self.net)
        self.log("horizon", (batch.t[:, -1] - batch.t[:, 0]).max().float())
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch, _: int) -> None:
        if self.trainer.state.fn != "fit" or self.trainer.sanity_checking:
            self._log_error("val_error", batch)
            return
        error = float(self._review(batch).mean())
        self.log("val_error", error, prog_bar=True, batch_size=1, sync_dist=True)
        if self._growth() == 1:
            self.progress.wait(error, self.hparams["patience"])
            self.trainer.should_stop |= self.progress.finished

    def test_step(self, batch: Batch, _: int) -> None:
        self._log_error("test_error", batch)

    def _log_error(self, name: str, batch: Batch) -> None:
        if not (self.begun or self.trainer.sanity_checking):
            raise RuntimeError("this NeuralODE is not trained: fit it first, or pass ckpt_path=")
        error = rollout_errors(self.solver.misses(self.model, batch), batch).mean()
        self.log(name, error, prog_bar=True, batch_size=1, sync_dist=True)

    def _review_now(self) -> Tensor | None:
        windows = datamodule_of(self.trainer).windows("validation")
        if windows is None or not self.trainer.enable_validation:
            return None
        with torch.no_grad(), evaluating(self):
            return self._review(self.transfer_batch_to_device(windows.evenly(), self.device, 0))

    def _review(self, batch: Batch) -> Tensor:
        """The errors of the validation rollouts. The weights are kept if they are the best yet."""
        misses, self._reviewed = self.solver.misses(self.model, batch), self.global_step
        errors = self.trainer.strategy.broadcast(rollout_errors(misses, batch).cpu())
        windows = datamodule_of(self.trainer).windows("validation")
        if windows is not None and self.progress.improves(errors, windows.independent):
            self.model.judge(**findings(misses, batch, self.model.base))
            self.progress.kept = deepcopy(self.model.state_dict())
            self.progress.kept_error = float(errors.mean())
        return errors

    def on_train_end(self) -> None:
        if self.progress.kept is not None:
            self.model.load_state_dict(self.progress.kept)

    def _run_length(self) -> float:
        steps = self.trainer.estimated_stepping_batches
        return steps if steps > 0 else inf

    def _growth(self) -> float:
        steps = min(GROWTH_SHARE * self._steps, MAX_GROWTH_STEPS)
        return 1.0 if self._guided else min(self.global_step / steps, 1.0)

    def configure_optimizers(self) -> Any:
        self._steps = self._run_length()

        def factor(step: int) -> float:
            decay = (1 + cos(pi * min(step / self._steps, 1))) / 2
            return min((step + 1) / RAMP, 1) * decay * self.progress.pace

        rate = self.hparams["learning_rate"] or (WARM_RATE if self._guided else COLD_RATE)
        optimizer = Optimizer(self, rate)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        limit = MAX_GRADIENT if gradient_clip_val is None else gradient_clip_val
        self.clip_gradients(optimizer, limit, gradient_clip_algorithm)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """``state_dict`` gets the kept weights; the latest are stored beside it, for resuming."""
        latest, kept = checkpoint["state_dict"], self.progress.kept or {}
        checkpoint["state_dict"] = latest | {f"model.{name}": value for name, value in kept.items()}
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
