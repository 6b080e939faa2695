"""`SmoothField`, the most accurate estimator."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Self

import torch

from torchvf.data.trajectories import Trajectories, as_trajectories
from torchvf.fields.estimator import Estimate, Estimator
from torchvf.fields.preparation import Prepared
from torchvf.fields.scaling import Blocks
from torchvf.fields.smooth import shards
from torchvf.fields.smooth.choice import Contest
from torchvf.fields.smooth.final import refit
from torchvf.fields.smooth.integral import summed
from torchvf.fields.smooth.pace import paced
from torchvf.fields.tuning import Rehearsal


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

    def fit(
        self, y: Any, t: Any = None, u: Any = None, *, validation: Any = None, sharded: bool = True
    ) -> Self:
        """Fit to trajectories ``y`` at times ``t`` under inputs ``u``, or to a `Trajectories`.

        ``validation``, a `Trajectories` or a tuple ``(y, t)``, is tuned on and never fitted.

        In a ``torch.distributed`` process group, every rank calls this with its own shard, and all
        end with the same field. With ``sharded=False`` a rank fits by itself.
        """
        if not (sharded and shards.is_sharded()):
            return super().fit(y, t, u, validation=validation)
        shard = as_trajectories(y, t, u)
        sample, validation = (
            shards.pooled_sample(shard, self.seed),
            shards.of_first_rank(validation),
        )
        self._fit_by(partial(self._estimate, shard=shard), sample, validation, t, whole=False)
        counts = torch.tensor(shards.gathered((len(shard), len(shard.t)))).sum(0).tolist()
        self._fit = self.layout, replace(self.report, trajectories=counts[0], samples=counts[1])
        state = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        self.load_state_dict(shards.of_first_rank(state))
        return self

    def _estimate(
        self, prepared: Prepared, rehearsal: Rehearsal, shard: Trajectories | None = None
    ) -> Estimate:
        contest = Contest(prepared, rehearsal, self.seed)
        trial = contest.winner()
        if shard is None:
            sums = summed(lambda: chain([prepared.nodes], prepared.more()))
        else:
            sums = shards.over_ranks(
                summed(replace(prepared, rest=Blocks.of(shard, self.seed)).more)
            )
        final = refit(trial, prepared, sums, self.seed)
        if trial.is_damped and contest.judge.is_rough(trial):
            fitted = replace(prepared, held=prepared.nodes)
            final = paced(final, Rehearsal(fitted, rehearsal.envelope, self.horizon))
        points = rehearsal.envelope.arguments(prepared.chart)
        variance = torch.stack([fit.variance(points) for fit in final.fits]).sum(0)
        errors = variance.clamp(min=0).sqrt()
        return Estimate(final.model, errors, trial.model, final.settings(prepared.chart))
