"""What the held-out nodes say of a candidate: its likelihood, its increments and its rollouts."""

from functools import cache, partial
from math import log

from torch import Tensor

from torchvf.estimators.smooth.candidate import Candidate
from torchvf.inference.choice import clearly_better
from torchvf.inference.integral import IntegralForm
from torchvf.inference.preparation import Prepared
from torchvf.inference.statespace import MAX_WIDTH
from torchvf.inference.validation import Validation
from torchvf.model.drift import Model

SHOT_NODES = 1500  # on which misfits are measured ...
SHOT_CELLS = 9000  # ... with at most this many observations
MAX_SHOT_WIDTH = 160  # even those few cost too much in wider states
MAX_LOSS = 3.0  # in the log misfit of one window, so that one beyond the rim does not decide
HANDICAP = 1.5  # on rollouts from noisy starts, which flatter a field that averages many columns
STEP_WEIGHT = 0.5  # of the error of single steps, beside that of rollouts
EXACT = 1.6  # a smaller misfit is within the doubt about the noise level
ROUGH = 3.0  # rollouts with this many times the noise's squared error earn a wider search ...
FINE = 0.01  # ... unless they are within this share of the spread


class Scores:
    """Each comparison ends in `clearly_better`; they differ in the loss that suits the question."""

    def __init__(self, prepared: Prepared, rollouts: Validation) -> None:
        self.prepared, self.rollouts, width = prepared, rollouts, len(prepared.noise)
        self.held = prepared.held.thinned(min(SHOT_NODES, SHOT_CELLS // width))
        self.can_shoot = width <= MAX_SHOT_WIDTH and len(self.held) > 0
        self._misfits: dict[Model, Tensor] = {}
        self._form = cache(lambda: IntegralForm(prepared.held.thinned(SHOT_NODES), prepared.chart))
        self._step_error = cache(self._unexplained)

    def error(self, candidate: Candidate) -> float:
        return float(self.rollouts.scores(candidate.model).mean())

    def is_rough(self, candidate: Candidate) -> bool:
        """Whether its rollouts miss by much more than the noise explains."""
        if not len(self.rollouts):
            return False
        is_cheap = candidate.is_sparse or len(self.prepared.noise) <= MAX_WIDTH
        if self.can_shoot and is_cheap and self.misfits(candidate).median() < EXACT:
            return False  # what they show beyond the noise is the noise of their starts
        error = float(self.rollouts.errors(candidate.model).sqrt().mean())
        return error**2 > ROUGH * self.rollouts.floor**2 + FINE**2

    def better_form(self, challenger: Candidate, holder: Candidate) -> bool:
        """By likelihood, unless the holder's rollouts are far worse, as an unstable one's are."""
        if self.more_likely(challenger, holder):
            return True
        has_room = len(self.rollouts) and self.error(holder) > HANDICAP * self.rollouts.floor
        return bool(has_room) and self.rollouts.beats(challenger.model, holder.model, log(HANDICAP))

    def more_likely(self, challenger: Candidate, holder: Candidate) -> bool:
        """By rollouts from the starts that suit each best.

        Increments, and rollouts from noisy starts, favour a field that reads many columns, and so
        averages their noise, over the true one.
        """
        if not self.can_shoot:
            return False
        gains = (self.misfits(holder) / self.misfits(challenger)).log().nan_to_num()
        return clearly_better(gains.clamp(-MAX_LOSS, MAX_LOSS), len(gains))

    def steadier(self, challenger: Candidate, holder: Candidate) -> bool:
        """For settings: by the errors of rollouts and of single steps together.

        Rollouts alone would buy a little stability with much of the field's accuracy.
        """
        if not len(self.rollouts):
            return False
        toll = STEP_WEIGHT * (self._step_error(challenger.model) - self._step_error(holder.model))
        toll /= max(self.error(holder), 1e-300)
        return self.rollouts.beats(challenger.model, holder.model, toll)

    def misfits(self, candidate: Candidate) -> Tensor:
        """Each window's squared error from its best start, over that of the noise."""
        if candidate.model not in self._misfits:
            self._misfits[candidate.model] = candidate.linearised(self.held, self.prepared).misfit()
        return self._misfits[candidate.model]

    def _unexplained(self, model: Model) -> float:
        """The RMS share of the increments that it leaves."""
        residuals = self._form().residuals([partial(model.forward, pull=False)])
        return float(residuals.norm() / self._form().targets.norm().clamp(min=1e-300))
