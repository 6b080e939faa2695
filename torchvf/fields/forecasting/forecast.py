"""Forecasts from noisy histories, with a band from an ensemble of fields and starts."""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.fields.forecasting.assimilation import Paths
from torchvf.fields.forecasting.background import ERROR_MEMORY, Background
from torchvf.fields.forecasting.denoising import acting
from torchvf.fields.forecasting.ensemble import QUANTILE, Ensemble
from torchvf.fields.forecasting.sensors import as_fitted, restored
from torchvf.fields.forecasting.timeline import CORE, Timeline
from torchvf.fields.pointwise import Pointwise
from torchvf.fields.queries import as_inputs, map_rows
from torchvf.fields.rollout import input_paths, name_failures, oriented, solve, time_rows


@dataclass(frozen=True)
class Forecast:
    """The most likely future and a 95% band, each laid out like the history.

    Under a diffusion they are the mean and the quantiles of sample paths.

    ``left_envelope_at`` holds, for each history, the first of the future times at which ``mean``
    is off the data, and ``inf`` if there is none. Do not trust the forecast from then on.
    """

    mean: Tensor
    lower: Tensor
    upper: Tensor
    left_envelope_at: Tensor


def forecast(
    field: Pointwise, given: Trajectories, future: Any, future_u: Any, with_noise: bool
) -> Forecast:
    """See `Field.forecast`."""
    own, (field, given) = field, as_fitted(field, given)
    data, form = given.without_glitches().conform(field.layout, partial=True), given.form
    if len(data) < len(form.lengths):
        raise ValueError(
            f"every history needs a sample, but {len(form.lengths) - len(data)} of them are empty"
        )
    times = _future_times(data, future)
    u = _future_inputs(field, data, future_u, times.shape[1] - 1)
    if u is not None and (timing := field.timing) and timing.delay.any():
        u = timing.continued(data, times, u)
    background = Background.of(field)
    now = _present(background, acting(field, data))
    if background.has_kicks:
        mean, margins = Ensemble(background).under_kicks(now, times, u)
    else:
        mean, failed = solve(field, oriented(field), background.states(now.states), times, u)
        name_failures(failed)
        margins = Ensemble(background).margins(now, times, u)
    margins = margins.maximum(QUANTILE * _least_variance(background, now, mean, times, u).sqrt())
    if with_noise:
        noise = now.noise[:, None, None] * field.chart.noise_factor(mean)
        if field.sensors and field.sensors.miss.numel():  # a quiet history hides part of that miss
            noise = noise.clamp(min=1)
        margins = margins.hypot(QUANTILE * noise.sqrt() * background.unit)
    inside = (field.in_envelope(mean, u=u) & ~_is_fenced(field, mean))[:, 1:].cpu()
    left = times[:, 1:].masked_fill(inside, torch.inf).amin(1).to(data.t)

    axes = "n" * form.is_list + form.axes
    form = replace(form, lengths=0 * form.lengths + times.shape[1] - 1, axes=axes, is_list=False)
    parts = mean, mean - margins[0], mean + margins[1]
    if sensors := field.sensors:
        parts = tuple(sensors.readings(part, u) for part in parts)  # type: ignore[assignment]
    band = (restored(own, part)[:, 1:, : len(field.layout.observed)] for part in parts)
    middle, lower, upper = (
        cast(Tensor, form.restore(part.flatten(0, 1).to(data.y))) for part in band
    )
    return Forecast(middle, lower, upper, left if "n" in axes else left[0])


def last_states(field: Pointwise, given: Trajectories) -> Tensor:
    """``(n, D)``: the whole state at the end of each history, delays and hidden columns too."""
    own, (field, given) = field, as_fitted(field, given)
    data, background = given.without_glitches().conform(field.layout, True), Background.of(field)
    return restored(own, background.states(_present(background, acting(field, data)).states))


def _is_fenced(field: Pointwise, x: Tensor) -> Tensor:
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


def _future_inputs(field: Pointwise, data: Trajectories, given: Any, length: int) -> Tensor | None:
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


def _least_variance(
    background: Background, now: Paths, mean: Tensor, times: Tensor, u: Tensor | None
) -> Tensor:
    """``(n, 1 + k, D)``: what held-out rollouts and the history missed, and time off the data."""
    elapsed = (times - times[:, :1]).to(background.model_error)[..., None]
    if (sensors := background.field.sensors) and sensors.miss.numel():
        return sensors.lasting_variance(elapsed)
    std, largest = background.field.std(mean, u=u), background.largest_std
    unknown = (std - largest).clamp(min=0)
    strayed = (unknown * elapsed.diff(dim=1, prepend=elapsed[:, :1])).cumsum(1)
    surplus = (now.walk[:, None, None] - 1).clamp(min=0) * std.minimum(largest) ** 2
    coherent = elapsed / (1 + elapsed * background.field.chart.rate / ERROR_MEMORY)
    missed = (background.model_error + surplus * coherent) * elapsed + strayed**2
    # A history that ends off the data may stay as far from them, wherever the pull takes the mean.
    scale, is_off = background.field.chart.scale, unknown[:, :1].any(2, keepdim=True)
    away = ((mean[:, :1] - background.centre) / scale).square()
    away = is_off * away.maximum(away.mean(2, keepdim=True)) * scale**2
    unrelated = 2 * background.spread**2 + away
    return (unrelated * -torch.expm1(-missed / unrelated)).nan_to_num()
