"""`SmoothField`, the most accurate estimator."""

from typing import ClassVar

from torchvf.fields.estimator import Estimate, Estimator
from torchvf.fields.preparation import Prepared
from torchvf.fields.smooth.choice import choose
from torchvf.fields.smooth.final import refit
from torchvf.fields.tuning import Rehearsal


class SmoothField(Estimator):
    """A sparse trend, kernels, or both, fitted to the increments of the data. Nothing to tune.

    >>> from torchvf import systems
    >>> system = systems.van_der_pol()
    >>> y, t, x0 = system.sample(40, 80, noise=0.03)
    >>> field = SmoothField().fit(y, t)
    >>> bool((field(x0) - system.field(x0)).norm() < 0.02 * system.field(x0).norm())
    True
    """

    horizon: ClassVar[float] = 16.0  # long enough for a slow instability to show

    def _estimate(self, prepared: Prepared, rehearsal: Rehearsal) -> Estimate:
        trial = choose(prepared, rehearsal, self.seed)
        final = refit(trial, prepared)
        points = rehearsal.envelope.arguments(prepared.chart)
        errors = sum(fit.variance(points) for fit in final.fits).clamp(min=0).sqrt()
        return Estimate(final.model, errors, trial.model, final.settings(prepared.chart))
