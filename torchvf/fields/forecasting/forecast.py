"""Forecasts from noisy histories, with a band from an ensemble of fields and starts."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.fields.forecasting.assimilation import Paths
from torchvf.fields.forecasting.background import Background
from torchvf.fields.forecasting.timeline import CORE, Timeline
from torchvf.fields.queries import as_inputs, map_rows
from torchvf.fields.rollout import input_paths, name_failures, oriented, solve, time_rows

if TYPE_CHECKING:
    from torchvf.fields.base import Field

MEMBERS = 24  # of the ensemble: its spread is then known within 15%
QUANTILE = 2.06  # Student's t at 97.5%, for a spread known that well
ENSEMBLE_TOLERANCE = 1e-3  # members are compared with one that shares their solver's error
ERROR_WAVENUMBER = 1.5  # radians over the data's spread: how quickly a field's error varies
CHUNK_VALUES = 2**22  # of members' states held at once


@dataclass(frozen=True)
class Forecast:
    """The most likely future and a 95% band, each laid out like the history.

    ``left_envelope_at`` holds, for each history, the first of the future times at which ``mean``
    is off the data, and ``inf`` if there is none. Do not trust the forecast from then on.
    """

    mean: Tensor
    lower: Tensor
    upper: Tensor
    left_envelope_at: Tensor


def forecast(
    field: "Field", given: Trajectories, future: Any, future_u: Any, with_noise: bool
) -> Forecast:
    """See `Field.forecast`."""
    data, form = given.without_glitches().conform(field.layout, partial=True), given.form
    if len(data) < len(form.lengths):
        raise ValueError(
            f"every history needs a sample, but {len(form.lengths) - len(data)} of them are empty"
        )
    times = _future_times(data, future)
    u = _future_inputs(field, data, future_u, times.shape[1] - 1)
    background = Background.of(field)
    now = _present(background, data)
    mean, failed = solve(field, oriented(field), background.states(now.states), times, u)
    name_failures(failed)
    rows = max(CHUNK_VALUES // (MEMBERS * mean[0].numel()), 1)
    chunks = torch.arange(len(data)).split(rows)
    variance = torch.cat([_variance(background, now, times, u, chunk) for chunk in chunks])
    variance = variance.maximum(_least_variance(background, mean, times))
    if with_noise:
        variance += (now.noise[:, None] * background.unit**2)[:, None]
    inside = (field.in_envelope(mean, u=u) & ~_is_fenced(field, mean))[:, 1:].cpu()
    left = times[:, 1:].masked_fill(inside, torch.inf).amin(1).to(data.t)

    axes = "n" * form.is_list + form.axes
    form = replace(form, lengths=0 * form.lengths + times.shape[1] - 1, axes=axes, is_list=False)
    width = QUANTILE * variance.sqrt()
    band = (
        part[:, 1:, : len(field.layout.observed)] for part in (mean, mean - width, mean + width)
    )
    middle, lower, upper = (
        cast(Tensor, form.restore(part.flatten(0, 1).to(data.y))) for part in band
    )
    return Forecast(middle, lower, upper, left if "n" in axes else left[0])


def _is_fenced(field: "Field", x: Tensor) -> Tensor:
    """Which states ``(..., D)`` the fence holds back, as it may inside a sparse rim's envelope."""
    chart = field.chart

    def beyond(x: Tensor, _: object) -> Tensor:
        outside = field.envelope.fence.outside(chart.lift(chart.encode(x)))
        return (
            x.new_zeros(len(x), dtype=torch.bool) if outside is None else outside.distance[:, 0] > 1
        )

    return map_rows(beyond, x, None, chart.centre, field.chunk_rows)


def _future_times(data: Trajectories, future: Any) -> Tensor:
    """``(n, 1 + k)``: each history's last time, and then those to forecast."""
    times, backward = time_rows(future, (len(data),))
    last = data.t[data.offsets[1:] - 1, None].cpu()
    rounding = 1e-3 * (times[:, -1:] - last).abs() / times.shape[1]
    if backward or (times[:, :1] < last - rounding).any():
        got = "falling times" if backward else f"times from {float(times.min()):.10g}"
        raise ValueError(
            f"the future must hold rising times on the history's clock, from its end at "
            f"{float(last.max()):.10g} on; got {got}"
        )
    return torch.cat([last.minimum(times[:, :1]), times], 1)


def _future_inputs(field: "Field", data: Trajectories, given: Any, length: int) -> Tensor | None:
    """Inputs ``(n, 1, U)`` if constant, or ``(n, 1 + k, U)`` beginning with the history's last."""
    like = field.chart.centre
    if given is None and data.u is not None:
        last = data.u[data.offsets[1:] - 1]
        if not last.repeat_interleave(data.lengths, 0).equal(data.u):
            raise ValueError("the inputs vary in the history, so give the coming ones as future_u=")
        return last[:, None].to(like)
    given = as_inputs(given, field.layout.input_names)
    if given is None or data.u is None:
        return None
    u = input_paths(given, (len(data),), length).to(like)
    if u.shape[1] < length:
        return u
    return torch.cat([data.u[data.offsets[1:] - 1, None].to(like), u], 1)


def _present(background: Background, data: Trajectories) -> Paths:
    """What each history says of its last state, which stands for ``states`` here: ``(n, D)``."""
    line = Timeline(background, data)
    stops = line.node[data.offsets[1:] - 1] + 1
    starts = (stops - CORE).maximum(line.offsets[torch.searchsorted(line.offsets, stops) - 1])
    found = [
        (which, paths.states[:, -1], *paths[1:]) for which, _, paths in line.paths(starts, stops)
    ]
    order, *parts = map(torch.cat, zip(*found, strict=True))
    return Paths(*(part[order.argsort()] for part in parts))


def _variance(
    background: Background, now: Paths, times: Tensor, u: Tensor | None, rows: Tensor
) -> Tensor:
    """``(n, 1 + k, D)``: the spread of the ensemble for these rows."""
    now = Paths(*(part[rows] for part in now))
    members = _ensemble(background, now, times[rows], None if u is None else u[rows])
    return (members[:, 1:] - members[:, :1]).square().nanmean(1)


def _least_variance(background: Background, mean: Tensor, times: Tensor) -> Tensor:
    """``(n, 1 + k, D)``: what held-out rollouts missed, and what time off the data adds."""
    elapsed = (times - times[:, :1]).to(background.model_error)[..., None]
    unknown = (background.field.std(mean) - background.largest_std).clamp(min=0)
    strayed = (unknown * elapsed.diff(dim=1, prepend=elapsed[:, :1])).cumsum(1)
    missed, unrelated = background.model_error * elapsed + strayed**2, 2 * background.spread**2
    return (unrelated * -torch.expm1(-missed / unrelated)).nan_to_num()


def _ensemble(background: Background, now: Paths, times: Tensor, u: Tensor | None) -> Tensor:
    """Rollouts ``(n, 1 + MEMBERS, 1 + k, D)`` from drawn starts under drawn fields.

    The first member is undisturbed. The others add to the field a plane wave as large as its
    ``std``: an error that stays with the place, so that it adds up over the laps of an orbit. It
    does not grow off the data as ``std`` does, which would drive a stray member ever farther.
    """
    field, like = background.field, background.field.chart.centre
    offsets, waves, *shapes = _draws(len(background.variances)).to(background.basis)
    values, axes = torch.linalg.eigh(now.covariance.nan_to_num())
    roots = axes * values.clamp(min=0).sqrt()[:, None] @ axes.mT
    starts = background.states(now.states[:, None] + offsets @ roots @ background.basis.T)
    waves = waves @ background.basis.T / background.unit / background.variances.sum().sqrt()
    table = torch.stack([ERROR_WAVENUMBER * waves, *(s @ background.error_shapes for s in shapes)])
    table, ceiling = table.to(like), background.largest_std.to(like)
    speed = field.chart.rate * background.spread.to(like)

    def velocity(x: Tensor, tags: Any) -> Tensor:
        wave, cosine, sine = table[:, tags[:, 0].round().long()]
        phase = ((x - like) * wave).sum(1, keepdim=True)
        size = (field.std(x).minimum(ceiling) * tags[:, 1:2]).minimum(speed)
        error = size * (cosine * phase.cos() + sine * phase.sin())
        return field._velocity(x, None if u is None else tags[:, 2:], True) + error

    # The solver hands each row its own inputs, so the member and its error's size ride along.
    inputs = like.new_empty(len(times), 1, 0) if u is None else u
    tags = like.new_empty(len(times), 1 + MEMBERS, inputs.shape[1], 2 + inputs.shape[2])
    tags[..., 0] = torch.arange(1 + MEMBERS)[:, None]
    tags[..., 1] = now.walk.clamp(min=1).sqrt()[:, None, None]
    tags[..., 2:] = inputs[:, None]
    times = times.repeat_interleave(1 + MEMBERS, 0)
    found = solve(
        field, velocity, starts.flatten(0, 1), times, tags.flatten(0, 1), ENSEMBLE_TOLERANCE
    )
    return found.states.unflatten(0, starts.shape[:2])


def _draws(rank: int) -> Tensor:
    """Four sets ``(1 + MEMBERS, r)`` of unit noise, as uncorrelated as they can be, after zeros.

    They are the same in every call, so that a forecast is repeatable.
    """
    noise = torch.randn(MEMBERS, 4 * rank, generator=torch.Generator().manual_seed(0)).double()
    left, _, right = torch.linalg.svd(noise, full_matrices=False)
    noise = torch.nn.functional.normalize(left @ right, dim=0) * MEMBERS**0.5
    return torch.cat([0 * noise[:1], noise]).unflatten(1, (4, rank)).transpose(0, 1)
