"""The fit that every estimator shares: prepare, estimate, judge, adopt."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from torchvf.data.layout import Layout
from torchvf.data.trajectories import Trajectories, with_validation
from torchvf.data.velocities import as_velocities
from torchvf.estimators.error_bars import calibrate
from torchvf.estimators.findings import doubt, findings
from torchvf.estimators.stochastic.evidence import shows_kicks
from torchvf.estimators.stochastic.fit import with_kicks
from torchvf.estimators.stochastic.result import Kicked
from torchvf.estimators.wide.structure import Seeking, find_structure
from torchvf.fields.base import Field
from torchvf.fields.pointwise import Members
from torchvf.fields.report import Report
from torchvf.inference.bridging import bridged
from torchvf.inference.preparation import Prepared, prepare
from torchvf.inference.sensors import Sensors
from torchvf.inference.statespace import MAX_WIDTH
from torchvf.inference.timing import find_timing
from torchvf.inference.validation import MAX_LAW_PARTS, Validation
from torchvf.inference.velocities import prepare_velocities, velocity_findings
from torchvf.model import slopes
from torchvf.model.diffusion import Diffusion
from torchvf.model.drift import Forward, Model
from torchvf.model.envelope import Envelope
from torchvf.model.learning import Directions
from torchvf.numerics.tracing import full_precision, may_branch


class Estimate(NamedTuple):
    model: Model
    trial: Model  # the same settings, fitted without the held-out windows
    settings: dict[str, Any]  # JSON values, for the report


Estimation = Callable[..., Estimate]  # as `Estimator._estimate`


class Estimator(Field):
    """A field that is fitted to trajectories. A subclass gives `_estimate`."""

    model: Model
    kicks: Diffusion  # where the dynamics are noisy
    directions: Directions  # where the field is or was ``learnable``
    change: Tensor  # (R, K) along them, or empty; a parameter that stays the same object for life
    horizon: ClassVar[float] = 5.0  # of held-out rollouts, times the data's rate: most of a period
    _may_change_columns = True  # whether a fit may leave out needless columns, and warp others
    _fits_kicks: ClassVar[bool] = False  # whether noisy dynamics get the drift of `with_kicks`
    _seeks_laws: Seeking = "never"  # of a network or grid: `_estimate` gets a ``structure``

    @torch.inference_mode(False)
    def __init__(self, *, seed: int = 0, learnable: bool = False) -> None:
        super().__init__(seed=seed, learnable=learnable)
        if learnable:
            self.change = nn.Parameter(torch.empty(0))
            self.register_load_state_dict_post_hook(_make_learnable)

    def fit(
        self, y: Any, t: Any = None, u: Any = None, *, validation: Any = None, axes: str = "ntd"
    ) -> Self:
        """Fit to trajectories ``y`` at times ``t`` under inputs ``u``, or to a `Trajectories`.

        ``validation``, a `Trajectories` or a tuple ``(y, t)``, is tuned on and never fitted.
        Without it a fifth of the data is held out for tuning, and then fitted as well.
        ``axes`` is the order of trajectory, time and column, as for `Trajectories`.
        """
        return self._fit_by(self._estimate, *with_validation(y, t, u, validation, axes))

    def fit_velocities(
        self, x: Any, v: Any, u: Any = None, *, names: Any = None, periods: Any = None
    ) -> Self:
        """Fit to velocities ``v`` measured at scattered states ``x``, both ``(N, D)``.

        ``u`` is ``(N, U)``. ``names`` and ``periods`` are as for `Trajectories`. The noise is taken
        to be in ``v``.
        """
        given = as_velocities(x, v, u, names, periods)
        with fitting_mode(given.x.device):
            prepared = prepare_velocities(given, self.seed)
            prepared, rollouts, estimate = self._estimated(self._estimate, prepared)
            found = velocity_findings(prepared, estimate.trial)
            found["doubt"] = doubt(estimate.model, rollouts.envelope, prepared.chart)
        report = Report(type(self).__name__, settings=estimate.settings, **found)
        parts = {"chart": prepared.chart, "envelope": rollouts.envelope, "model": estimate.model}
        self._adopt(given.layout, report, **parts)
        return self

    def _fit_by(
        self, estimator: Estimation, data: Trajectories, validation: Any, whole: bool = True
    ) -> Self:
        """Sampled shards are not ``whole``."""
        with fitting_mode(data.y.device):
            sensors, parts = Sensors.of(data, self._may_change_columns), dict[str, nn.Module]()
            distinct = sensors.read(data.distinct())
            validation = validation and sensors.read(validation)
            if timing := find_timing(distinct, self.seed):
                distinct, parts["input_timing"] = timing.shifted(distinct), timing
                validation = validation and timing.shifted(validation)
            held = timing.held if timing and timing.held.any() else None
            prepared = prepare(distinct, validation, self.seed, held, sensors)
            prepared = bridged(prepared, distinct, validation) if whole else prepared
            plain = partial(prepare, distinct, validation, self.seed, held, sensors, project=False)
            prepared, rollouts, estimate = self._estimated(estimator, prepared, plain, whole)
            envelope = rollouts.envelope
            given = distinct, validation, rollouts, prepared, estimate.trial, self.seed
            # The trial misses where it saw no data, which would pass for kicks.
            is_suspect = self._fits_kicks and shows_kicks(prepared, estimate.model)
            if kicked := with_kicks(*given) if is_suspect else None:
                prepared, parts["kicks"] = kicked.prepared, kicked.diffusion
                envelope = Envelope.around(prepared.nodes, prepared.chart)
                rollouts = Validation(prepared, envelope, self.horizon)
                estimate = self._under_kicks(kicked, envelope)
            calibrate(prepared, estimate.model, estimate.trial, kicked)
            found = findings(data, prepared, rollouts, estimate.model, estimate.trial, kicked)
        settings = estimate.settings | (timing.describe(data.layout.input_names) if timing else {})
        report = Report(type(self).__name__, settings=settings, **found)
        self._adopt(
            data.layout,
            report,
            chart=sensors.widened(prepared.chart),
            envelope=envelope,
            model=estimate.model,
            **parts,
        )
        return self

    def _estimated(
        self,
        estimator: Estimation,
        prepared: Prepared,
        unprojected: Callable[[], Prepared] | None = None,
        whole: bool = True,
    ) -> tuple[Prepared, Validation, Estimate]:
        """By the laws of a network or grid, if held-out data accept any; else as usual."""
        if found := find_structure(prepared, unprojected, self._seeks_laws, self.seed, whole):
            prepared, estimator = found.prepared, partial(estimator, structure=found)
        envelope = found.envelope() if found else Envelope.around(prepared.nodes, prepared.chart)
        rollouts = Validation(prepared, envelope, self.horizon)
        if found:
            rollouts.most_parts = MAX_LAW_PARTS
        return prepared, rollouts, estimator(prepared, rollouts)

    def _estimate(self, prepared: Prepared, rollouts: Validation) -> Estimate:
        raise NotImplementedError

    def _under_kicks(self, kicked: Kicked, envelope: Envelope) -> Estimate:
        return Estimate(kicked.model, kicked.trial, kicked.settings)

    def _adopt(self, layout: Layout, report: Report, **parts: nn.Module) -> None:
        super()._adopt(layout, report, **parts)
        self._resize("change", self.chart.centre[:0], self.chart.centre.device)
        if self.learnable:
            _make_learnable(self)

    def _velocity(self, x: Tensor, u: Tensor | None, pull: bool) -> Tensor:
        return self._driven_by(self.model.forward, x, u, pull)

    def _driven_by(self, model: Forward, x: Tensor, u: Tensor | None, pull: bool) -> Tensor:
        """`_velocity` with ``model`` in place of the fitted one."""
        chart = self.chart
        if "directions" in self._modules:
            model = partial(self._trained, model)
        w, u = chart.encode(x), None if u is None else chart.encode_inputs(u)
        change = self.envelope.fence.drift(chart, model, w, u, pull, self._variance_of_equation)
        velocity = chart.decode_change(change, x)
        if chart.is_warped and "kicks" in self._modules:  # Itô's term
            root = self.kicks.root(chart.lift(w) if u is None else torch.cat([chart.lift(w), u], 1))
            velocity = (
                velocity + chart.warp.bend(x) * chart.decode_change(root.mT).square().sum(1) / 2
            )
        if pull and chart.frame.numel():
            return velocity + chart.rate * (chart.decode(w) - x)
        return velocity

    def _jacobian(self, x: Tensor, u: Tensor | None, pull: bool) -> Tensor:
        """By the chain rule for wide states, unless the pull or training has a part in it."""
        chart, is_plain = self.chart, not (self.chart.is_warped or "directions" in self._modules)
        if self.dim > MAX_WIDTH and is_plain and may_branch(x):
            w, scaled = chart.encode(x), x[:, :0] if u is None else chart.encode_inputs(u)
            is_pulled = pull and self.envelope.fence.outside(chart.lift(w))
            found = None if is_pulled else slopes.jacobian(self.model, chart, w, scaled, pull)
            if found is not None:
                return found
        return super()._jacobian(x, u, pull)

    def _variance_of_equation(self, arguments: Tensor) -> Tensor | None:
        return self.model.variance(arguments) if self.model.extrapolates else None

    def _trained(self, model: Forward, arguments: Tensor, pull: bool) -> Tensor:
        return model(arguments, pull) + self.directions.forward(arguments, self.change)

    def _kicks(self, x: Tensor, u: Tensor | None) -> Tensor | None:
        if "kicks" not in self._modules:
            return None
        chart = self.chart
        features = chart.lift(chart.encode(x))
        arguments = features if u is None else torch.cat([features, chart.encode_inputs(u)], 1)
        return chart.decode_change(self.kicks.root(arguments).mT, x[:, None]).mT

    def _std(self, x: Tensor, u: Tensor | None) -> Tensor:
        return self.envelope.std(self.chart, x, u, self.model)

    def _draw(self, count: int, generator: torch.Generator) -> dict[str, Tensor]:
        drawn = self.model.draw(count, generator) if self.model.has_posterior else {}
        return {f"model.{name}": values for name, values in drawn.items()}

    def _ensemble(self, pairs: int, generator: torch.Generator) -> Members | None:
        if not self.model.has_posterior:
            return None
        fitted, drawn = dict(self.model.named_buffers()), self.model.draw(pairs, generator)
        fitted = {k: fitted[k] if fitted[k].numel() else 0 * v[0] for k, v in drawn.items()}
        drawn = {k: torch.cat([fitted[k][None], v, 2 * fitted[k] - v]) for k, v in drawn.items()}
        count = 1 + 2 * pairs

        def members(member: Tensor, arguments: Tensor, pull: bool) -> Tensor:
            seat = (
                nn.functional.one_hot(member, count).cumsum(0).gather(1, member[:, None])[:, 0] - 1
            )
            table = arguments.new_zeros(count, int(seat.max()) + 1, arguments.shape[1])
            table[member, seat] = arguments
            call = partial(torch.func.functional_call, self.model, tie_weights=False)
            return torch.vmap(lambda own, rows: call(own, (rows, pull)))(drawn, table)[member, seat]

        return lambda x, u, member: self._driven_by(partial(members, member), x, u, True)


@contextmanager
def fitting_mode(device: torch.device) -> Iterator[None]:
    """Whatever mode the caller is in, a fit makes plain tensors in full precision."""
    with torch.inference_mode(False), torch.no_grad(), full_precision(device):
        yield


@torch.inference_mode(False)
@torch.no_grad()
def _make_learnable(field: Estimator, _: object = None) -> None:
    """Give a fit its directions, unless it came with some."""
    if "model" in field._modules and "directions" not in field._modules:
        chart, points = field.chart, field.envelope.arguments(field.chart)
        field.directions = Directions.of(field.model.bases(points), points, chart.rate)
        zeros = points.new_zeros(field.directions.mix.shape[1], field.envelope.points.shape[1])
        field.change.data, field.change.grad = zeros, None
