"""`SmoothField`, the most accurate estimator."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Self

import torch

from torchvf.data.trajectories import Trajectories, with_validation
from torchvf.estimators.base import Estimate, Estimator, fitting_mode
from torchvf.estimators.hidden.fitting import checked_hidden, fit_hidden
from torchvf.estimators.smooth.candidate import Candidate
from torchvf.estimators.smooth.choice import choose
from torchvf.estimators.smooth.final import refit
from torchvf.estimators.smooth.law.completion import Proposal
from torchvf.estimators.smooth.law.forms import checked_terms
from torchvf.estimators.smooth.law.search import propose_law
from torchvf.estimators.smooth.pace import keep_pace
from torchvf.estimators.wide.fits import Structure
from torchvf.fields.report import Report
from torchvf.inference import shards
from torchvf.inference.integral import summed
from torchvf.inference.preparation import Prepared
from torchvf.inference.scaling import Blocks
from torchvf.inference.timing import find_timing
from torchvf.inference.validation import Validation


class SmoothField(Estimator, tag="smooth-field"):
    """A sparse trend, kernels, or both, fitted to the increments of the data. Nothing to tune.

    >>> from torchvf import systems
    >>> system = systems.van_der_pol()
    >>> y, t, x0 = system.sample(40, 80, noise=0.03)
    >>> field = SmoothField().fit(y, t)
    >>> bool((field(x0) - system.field(x0)).norm() < 0.02 * system.field(x0).norm())
    True
    """

    horizon: ClassVar[float] = 16.0  # long enough for a slow instability to show
    _fits_kicks = True

    def __init__(
        self,
        *,
        terms: Sequence[str] = (),
        hidden: bool | int = False,
        seed: int = 0,
        learnable: bool = False,
    ) -> None:
        """``terms`` are more candidates for the equations. Unknown names in them are fitted.

        ``hidden`` adds that many unmeasured variables to the state; ``True`` chooses them.
        """
        super().__init__(seed=seed, learnable=learnable)
        self.terms, self.hidden = checked_terms(terms), checked_hidden(hidden)
        if self.terms and self.hidden:
            raise ValueError("terms= needs the whole state; with hidden ones, use ParametricField")
        self._may_change_columns = not self.terms
        self._seeks_laws = "never" if self.terms else "always"

    def fit(
        self,
        y: Any,
        t: Any = None,
        u: Any = None,
        *,
        validation: Any = None,
        axes: str = "ntd",
        sharded: bool = True,
    ) -> Self:
        """Fit to trajectories ``y`` at times ``t`` under inputs ``u``, or to a `Trajectories`.

        ``validation``, a `Trajectories` or a tuple ``(y, t)``, is tuned on and never fitted.

        In a ``torch.distributed`` process group, every rank calls this with its own shard, and all
        end with the same field. With ``sharded=False`` a rank fits by itself.
        """
        if self.hidden:
            if sharded and shards.is_sharded():
                raise ValueError("a fit with hidden variables is not sharded; pass sharded=False")
            data, validation = with_validation(y, t, u, validation, axes)
            with fitting_mode(data.y.device):
                plain = partial(self._plain_fit, validation=validation)
                layout, found, parts = fit_hidden(data, validation, self.hidden, self.seed, plain)
            self._adopt(layout, Report(type(self).__name__, **found), **parts)
            return self
        if not (sharded and shards.is_sharded()):
            return super().fit(y, t, u, validation=validation, axes=axes)
        shard, validation = with_validation(y, t, u, validation, axes)
        self.seed, validation = shards.of_first_rank((self.seed, validation), shard.y.device)
        sample = shards.pooled_sample(shard, self.seed)
        timing = find_timing(sample.distinct(), self.seed)
        estimate = partial(self._estimate, shard=timing.shifted(shard) if timing else shard)
        self._fit_by(estimate, sample, validation, whole=False)
        counts = torch.tensor(shards.gathered((len(shard), len(shard.t)))).sum(0).tolist()
        self._fit = self.layout, replace(self.report, trajectories=counts[0], samples=counts[1])
        self.load_state_dict(shards.of_first_rank(self.state_dict(), shard.y.device))
        return self

    def _plain_fit(self, data: Trajectories, validation: Trajectories | None) -> "SmoothField":
        """A drift alone on the user's axes, for a fit with hidden variables to build on."""
        field = SmoothField(seed=self.seed)
        vars(field).update(_fits_kicks=False, _may_change_columns=False)
        return field.fit(data, validation=validation, sharded=False)

    def _estimate(
        self,
        prepared: Prepared,
        rollouts: Validation,
        shard: Trajectories | None = None,
        structure: Structure | None = None,
    ) -> Estimate:
        if self.hidden:
            raise ValueError("hidden variables show only in trajectories, not in velocities")

        def candidates() -> tuple[Prepared, Candidate | Structure, Proposal | None]:
            if structure:
                return prepared, structure, None
            trial = choose(prepared, rollouts, self.seed)
            return prepared, trial, propose_law(prepared, trial, rollouts, self.terms)

        if shard is None:
            _, trial, law = candidates()
            sums = summed(lambda: chain([prepared.nodes], prepared.more()))
        else:  # sums add up only over the same basis, so all ranks take the first one's
            own = candidates() if shards.is_first() else None
            prepared, trial, law = shards.of_first_rank(own, shard.y.device)
            shard = prepared.sensors.read(shard) if prepared.sensors else shard
            rest = Blocks.of(shard, self.seed)
            sums = shards.over_ranks(summed(replace(prepared, rest=rest).more))
        if isinstance(trial, Structure):
            return Estimate(*trial.models(sums))

        def flexible() -> Estimate:
            final = refit(trial, prepared, sums, self.seed)
            model = final.with_posterior()
            if trial.is_firm(prepared.chart):
                fitted = replace(prepared, held=prepared.nodes)
                keep_pace(model, Validation(fitted, rollouts.envelope, self.horizon))
            return Estimate(model, trial.model, final.settings(prepared.chart))

        return law.estimate(sums, flexible) if law else flexible()
