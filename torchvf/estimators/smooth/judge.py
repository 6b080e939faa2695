"""Comparing candidates on the held-out nodes."""

from collections.abc import Iterable

from torch import Tensor

from torchvf.estimators.smooth.candidate import Candidate
from torchvf.estimators.smooth.kernels import CLEAR_GAIN
from torchvf.inference.preparation import Prepared
from torchvf.inference.statespace import MAX_WIDTH
from torchvf.inference.validation import Validation
from torchvf.model.drift import Model

SHOT_NODES = 1500  # on which misfits are measured ...
SHOT_CELLS = 9000  # ... with at most this many observations
MAX_SHOT_WIDTH = 160  # even those few cost too much in wider states
MAX_LOSS = 3.0  # in the log misfit of one window, so that one beyond the rim does not decide
HANDICAP = 1.5  # on the rollouts from noisy starts that stand in for misfits there
EXACT = 1.6  # a smaller misfit is within the doubt about the noise level
ROUGH = 3.0  # rollouts with this many times the noise's squared error earn a wider search ...
FINE = 0.01  # ... unless they are within this share of the spread
ROUGH_SLACK = 1.05  # their errors are erratic, so a climb goes on past a rung this much worse


class Judge:
    """Rollouts from smoothed starts, and from the starts that suit each candidate best."""

    def __init__(self, prepared: Prepared, rollouts: Validation) -> None:
        self.prepared, self.rollouts, width = prepared, rollouts, len(prepared.noise)
        self.held = prepared.held.thinned(min(SHOT_NODES, SHOT_CELLS // width))
        self.can_shoot = width <= MAX_SHOT_WIDTH and len(self.held) > 0
        self._misfits: dict[Model, Tensor] = {}

    @property
    def noise(self) -> float:
        """The error that rollouts of the true field would show."""
        return float(self.rollouts.noise / self.rollouts.variance) ** 0.5

    def error(self, candidate: Candidate) -> float:
        return float(self.rollouts.scores(candidate.model).mean())

    def best(self, *candidates: Candidate) -> Candidate:
        """By rollouts, where a later candidate must clearly beat the earlier ones."""
        return candidates[self.rollouts.choose([candidate.model for candidate in candidates])]

    def climb(self, best: Candidate, ladder: Iterable[Candidate]) -> Candidate:
        """The best rung. The climb ends at one that is no better than the one below it."""
        below, slack = best, ROUGH_SLACK if self.is_rough(best) else 1
        for rung in ladder:
            best = self.best(best, rung)
            if self.error(rung) >= slack * self.error(below):
                break
            below = rung
        return best

    def is_rough(self, candidate: Candidate) -> bool:
        """Whether its rollouts miss by much more than the noise explains."""
        if not len(self.rollouts):
            return False
        is_cheap = candidate.is_sparse or len(self.prepared.noise) <= MAX_WIDTH
        if self.can_shoot and is_cheap and self.misfits(candidate).median() < EXACT:
            return False  # what they show beyond the noise is the noise of their starts
        error = float(self.rollouts.errors(candidate.model).sqrt().mean())
        return error**2 > ROUGH * self.noise**2 + FINE**2

    def holds(self, favourite: Candidate, rival: Candidate) -> bool:
        """Whether rollouts from fitted starts do not clearly prefer the rival.

        Increments, and rollouts from noisy starts, cannot judge this: both favour a field that
        reads many columns, and so averages their noise, over the true one.
        """
        if not self.can_shoot:
            return not len(self.rollouts) or self.error(favourite) < HANDICAP * self.error(rival)
        losses = (self.misfits(favourite) / self.misfits(rival)).log().nan_to_num()
        counts = (self.held.valid[..., None] * self.held.seen).expand_as(self.held.y).sum((1, 2))
        return bool(losses.clamp(-MAX_LOSS, MAX_LOSS) @ counts < CLEAR_GAIN / 2)

    def misfits(self, candidate: Candidate) -> Tensor:
        """Each window's squared error from its best start, over that of the noise."""
        if candidate.model not in self._misfits:
            self._misfits[candidate.model] = candidate.linearised(self.held, self.prepared).misfit()
        return self._misfits[candidate.model]
