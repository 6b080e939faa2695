"""The fit that every estimator shares: prepare, estimate, judge, adopt."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories, as_trajectories
from torchvf.estimators.findings import findings
from torchvf.fields.base import Field
from torchvf.fields.report import Report
from torchvf.inference.bridging import bridged
from torchvf.inference.preparation import Prepared, prepare
from torchvf.inference.validation import Validation
from torchvf.model.drift import Model, drift
from torchvf.model.envelope import Envelope
from torchvf.numerics.tracing import full_precision


class Estimate(NamedTuple):
    model: Model
    errors: Tensor  # (S, K) standard error of the velocity at the envelope's points
    trial: Model  # the same settings, fitted without the held-out windows
    settings: dict[str, Any]  # JSON values, for the report


Estimation = Callable[[Prepared, Validation], Estimate]


class Estimator(Field):
    """A field that is fitted to trajectories. A subclass gives `_estimate`."""

    model: Model
    horizon: ClassVar[float] = 5.0  # of held-out rollouts, times the data's rate: most of a period

    def fit(self, y: Any, t: Any = None, u: Any = None, *, validation: Any = None) -> Self:
        """Fit to trajectories ``y`` at times ``t`` under inputs ``u``, or to a `Trajectories`.

        ``validation``, a `Trajectories` or a tuple ``(y, t)``, is tuned on and never fitted.
        Without it a fifth of the data is held out for tuning, and then fitted as well.
        """
        return self._fit_by(self._estimate, as_trajectories(y, t, u), validation, t)

    def _fit_by(
        self, estimator: Estimation, data: Trajectories, validation: Any, t: Any, whole: bool = True
    ) -> Self:
        """``validation`` may be bare states at times ``t``; sampled shards are not ``whole``."""
        if validation is not None:
            given = validation if isinstance(validation, tuple) else (validation,)
            shared_times = len(given) == 1 and not isinstance(validation, Trajectories)
            validation = as_trajectories(*given, *[t][:shared_times]).conform(data.layout)
        with torch.inference_mode(False), torch.no_grad(), full_precision(data.y.device):
            distinct = data.distinct()
            prepared = prepare(distinct, validation, self.seed)
            prepared = bridged(prepared, distinct, validation) if whole else prepared
            envelope = Envelope.around(prepared.nodes, prepared.chart)
            rollouts = Validation(prepared, envelope, self.horizon)
            estimate = estimator(prepared, rollouts)
            envelope.errors = estimate.errors.contiguous()
            found = findings(data, prepared, rollouts, estimate.trial)
        report = Report(type(self).__name__, settings=estimate.settings, **found)
        self._adopt(
            data.layout, report, chart=prepared.chart, envelope=envelope, model=estimate.model
        )
        return self

    def _estimate(self, prepared: Prepared, rollouts: Validation) -> Estimate:
        raise NotImplementedError

    def _velocity(self, x: Tensor, u: Tensor | None, pull: bool) -> Tensor:
        chart = self.chart
        w, u = chart.encode(x), None if u is None else chart.encode_inputs(u)
        velocity = chart.decode_change(drift(chart, self.envelope, self.model, w, u, pull))
        if pull and chart.frame.numel():
            return velocity + chart.rate * (chart.decode(w) - x)
        return velocity
