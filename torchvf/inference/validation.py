"""Rollouts on held-out windows, which have the last word on every estimator's settings."""

from math import ceil, inf
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchvf.inference.choice import clearly_better
from torchvf.inference.preparation import Prepared
from torchvf.model.drift import Model
from torchvf.model.envelope import Envelope
from torchvf.model.nodes import Nodes
from torchvf.numerics.stepping import rk4_step, stiffness
from torchvf.numerics.windows import offsets_of, owners, thin

ROLLOUTS = 64
MAX_STEPS = 64
LONGEST_STRIDE = 0.3  # times the data's rate: dense nodes are stepped over up to this
STABLE_PACE = 2.0  # a step times the field's stiffness: longer steps are cut into parts
MAX_PARTS, MAX_LAW_PARTS = 5, 40  # laws of diffusion are truly stiff, and few are rolled out
EARLY = 0.25  # of a rollout
MIN_GAIN = 0.04  # share of the error above the noise that a challenger must remove


class Validation:
    """Rollouts from smoothed held-out states, compared with the observations after them.

    ``horizon`` is their length, in units of one over the data's rate, and at most ``most`` steps.
    """

    most_parts = MAX_PARTS  # into which a stiff step is cut

    def __init__(
        self, prepared: Prepared, envelope: Envelope, horizon: float, most: int = MAX_STEPS
    ) -> None:
        self.chart, self.envelope, held = prepared.chart, envelope, prepared.held
        self._paths: WeakKeyDictionary[Model, Tensor] = WeakKeyDictionary()
        pace = float(self.chart.rate) * prepared.nodes.step
        stride = 1 if held.u.shape[2] else max(int(LONGEST_STRIDE / pace), 1)
        rows, moving, self.stretch = _intervals(held, round(horizon / pace), stride, most)

        def before(values: Tensor) -> Tensor:
            return values[:, :-1][held.valid[:, 1:]][rows[..., 0]]

        def after(values: Tensor) -> Tensor:
            return values[:, 1:][held.valid[:, 1:]][rows[..., -1]]

        self.start, self.targets = before(held.x)[:, 0], after(held.y)
        self.steps = held.steps[held.valid[:, 1:]][rows].sum(2) * moving[..., None]
        self.inputs = (
            before(held.u),
            held.middle_inputs[held.valid[:, 1:]][rows[..., 0]],
            held.end_inputs[held.valid[:, 1:]][rows[..., -1]],
        )
        weight = after(held.weight[..., None] * held.seen) * moving[..., None]
        weight = weight.expand_as(self.targets)
        self.weight = weight / weight.sum((1, 2), keepdim=True).clamp(min=1e-12)
        self.noise = ((weight > 0) * prepared.noise**2).sum() / weight.sum()
        self.variance = prepared.nodes.y[prepared.nodes.valid].var(0).mean().clamp(min=1e-24)

    def __len__(self) -> int:
        """The number of rollouts; zero where the data are too few to hold any out."""
        return len(self.start)

    @property
    def floor(self) -> float:
        """The error that rollouts of the true field would show."""
        return float(self.noise / self.variance) ** 0.5

    @property
    def is_thin(self) -> bool:
        """Whether the data lie on a surface of fewer dimensions than their space."""
        return self.envelope.dimension < self.start.shape[1]

    def paths(self, model: Model) -> Tensor:
        """The rollouts ``(B, H, K)``, without their starts."""
        if model not in self._paths:
            self._paths[model] = self.rollout(model, self.start)
        return self._paths[model]

    def errors(self, model: Model) -> Tensor:
        """Each rollout's mean squared error over the data's variance."""
        return self.compare(self.paths(model))

    def compare(self, paths: Tensor, steps: int | None = None) -> Tensor:
        """As `errors`, for the first steps of given paths. One that ran away counts as four."""
        weight = self.weight[:, :steps]
        squares = ((paths - self.targets)[:, :steps].square() * weight).sum((1, 2))
        errors = squares / weight.sum((1, 2)).clamp(min=1e-12) / self.variance
        return errors.nan_to_num(nan=torch.inf).clamp(max=4)

    def scores(self, model: Model) -> Tensor:
        """The geometric mean of each rollout's RMS error in its first part and in the whole.

        The whole shows instability. Under chaos it saturates, and alone it would reward damping.
        """
        early = self.compare(self.paths(model), ceil(EARLY * self.targets.shape[1]))
        return (early * self.errors(model)) ** 0.25

    def beats(self, challenger: Model, holder: Model, toll: float = 0.0) -> bool:
        """Whether the challenger's rollouts are clearly better, by ``toll`` in their log error."""
        if not len(self):
            return False
        held = self.scores(holder)
        gains = (held / self.scores(challenger)).log().nan_to_num(0, 0, 0)
        excess = max(1 - self.floor / float(held.mean().clamp(min=1e-300)), 0)
        # Luck lies in the noise of the starts. Where that is minor, a few rollouts settle it.
        groups = len(self.stretch.unique()) if excess < 1 / 2 else inf
        return clearly_better(gains - toll, groups, MIN_GAIN * excess)

    def rollout(self, model: Model, start: Tensor, kicks: Tensor | None = None) -> Tensor:
        """As `paths`, from other starts, and with ``kicks`` ``(B, H, K)`` after the steps."""

        def velocity(w: Tensor, u: Tensor) -> Tensor:
            return self.envelope.fence.drift(
                self.chart, model.forward, w, u if u.numel() else None, True
            )

        inputs = self.inputs[0][:, 0]
        pace = stiffness(lambda w: velocity(w, inputs), start) * float(self.steps.max())
        parts = min(max(ceil(pace / STABLE_PACE), 1), self.most_parts)
        path = [start]
        for j, step in enumerate((self.steps / parts).unbind(1)):
            w, (first, middle, last) = path[-1], (u[:, j] for u in self.inputs)
            for _ in range(parts):
                w = rk4_step(
                    velocity, w, step, (first, middle, last) if parts == 1 else [middle] * 3
                )
            path.append(w if kicks is None else w + kicks[:, j])
        return torch.stack(path[1:], 1)


def _intervals(held: Nodes, wanted: int, stride: int, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The intervals ``(B, H, stride)`` in each step of each rollout, which run on across windows.

    Also which steps ``(B, H)`` lie before the end of the data, and each rollout's first window.
    """
    real = held.valid[:, 1:]
    first, last = held.y[:, :-1][real], held.y[:, 1:][real]
    begins = torch.cat([real.new_ones(min(len(first), 1)), (first[1:] != last[:-1]).any(1)])
    offsets = offsets_of(begins)
    run, lengths = owners(offsets), offsets.diff()
    length = min(wanted, int(lengths[run].median()) * 3 // 4 if len(run) else 1)
    stride = max(min(stride, length // 4), 1)
    length = max(min(length // stride, most), 1) * stride
    index, stop = torch.arange(len(run), device=run.device), offsets[1:][run]
    starts = ((index + length <= stop) | begins).nonzero()[:, 0]
    starts = starts[thin(len(starts), ROLLOUTS)]
    rows = starts[:, None, None] + torch.arange(length, device=run.device).view(-1, stride)
    stop = stop[starts, None, None]
    return rows.minimum(stop - 1), (rows < stop).all(2), real.nonzero()[starts, 0]
