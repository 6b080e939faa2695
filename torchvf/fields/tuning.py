"""Rollouts on held-out windows, which have the last word on every estimator's settings."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchvf.fields.drift import Model, drift
from torchvf.fields.envelope import Envelope
from torchvf.fields.preparation import Prepared
from torchvf.numerics.stepping import rk4_step
from torchvf.numerics.windows import thin

ROLLOUTS = 96
HORIZON = 5.0  # in units of one over the data's rate: most of a period
MAX_STEPS = 40
MIN_GAIN = 0.04  # share of the error that a challenger must remove ...
MIN_SCORE = 1.5  # ... by this many standard errors, since noisy starts flatter damped models


class Rehearsal:
    """Short rollouts from smoothed held-out states, compared with the observations after them."""

    def __init__(self, prepared: Prepared, envelope: Envelope) -> None:
        self.chart, self.envelope, held = prepared.chart, envelope, prepared.held
        self._errors: WeakKeyDictionary[Model, Tensor] = WeakKeyDictionary()
        wanted = round(HORIZON / float(self.chart.rate) / prepared.nodes.step)
        length = max(min(wanted, MAX_STEPS, (held.t.shape[1] - 1) * 3 // 4), 1)
        room = (held.valid.sum(1, keepdim=True) - length).clamp(min=1)
        positions = torch.arange(held.t.shape[1], device=room.device)
        starts = (positions < room).nonzero()
        window, first = starts[thin(len(starts), ROLLOUTS)].T
        rows = window[:, None], first[:, None] + positions[: length + 1]
        intervals = rows[0], rows[1][:, :-1]
        self.start, self.targets = held.x[rows][:, 0], held.y[rows][:, 1:]
        self.steps, self.window = held.steps[intervals], window
        self.inputs, self.middle_inputs = held.u[rows], held.middle_inputs[intervals]
        weight = (held.weight[rows][..., None] * held.seen[rows])[:, 1:].expand_as(self.targets)
        self.weight = weight / weight.sum((1, 2), keepdim=True).clamp(min=1e-12)
        self.noise = ((weight > 0) * prepared.noise**2).sum() / weight.sum()
        self.variance = prepared.nodes.y[prepared.nodes.valid].var(0).mean().clamp(min=1e-24)

    def __len__(self) -> int:
        """The number of rollouts; zero where the data are too few to hold any out."""
        return len(self.start)

    def errors(self, model: Model) -> Tensor:
        """Each rollout's mean squared error over the data's variance."""
        if model not in self._errors:
            self._errors[model] = self.compare(self._rollout(model))
        return self._errors[model]

    def compare(self, paths: Tensor) -> Tensor:
        """As `errors`, for given paths; one that ran away counts as four variances off."""
        errors = ((paths - self.targets).square() * self.weight).sum((1, 2)) / self.variance
        return errors.nan_to_num(nan=torch.inf).clamp(max=4)

    def beats(self, challenger: Model, holder: Model) -> bool:
        """Whether the challenger's rollouts are clearly better."""
        if not len(self):
            return False
        held = self.errors(holder).sqrt()
        gains = held - self.errors(challenger).sqrt()
        windows = len(self.window.unique())
        doubt = gains.std(correction=0) / windows**0.5
        return bool(gains.mean() > max(MIN_GAIN * held.mean(), MIN_SCORE * doubt))

    def choose(self, models: Sequence[Model]) -> int:
        """The index of the best model, where a later one must clearly beat the earlier ones."""
        best = 0
        for index in range(1, len(models)):
            best = index if self.beats(models[index], models[best]) else best
        return best

    def _rollout(self, model: Model) -> Tensor:
        def velocity(w: Tensor, u: Tensor) -> Tensor:
            return drift(self.chart, self.envelope, model, w, u if u.numel() else None, True)

        path = [self.start]
        for j, step in enumerate(self.steps.unbind(1)):
            inputs = self.inputs[:, j], self.middle_inputs[:, j], self.inputs[:, j + 1]
            path.append(rk4_step(velocity, path[-1], step, inputs))
        return torch.stack(path[1:], 1)
