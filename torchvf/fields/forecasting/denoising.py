"""Denoising a user's trajectories under a field, and scoring the field on them."""

import torch
from torch import Tensor

from torchvf.data.times import as_duration
from torchvf.data.trajectories import Trajectories
from torchvf.fields.forecasting.background import Background
from torchvf.fields.forecasting.sensors import as_fitted, restored
from torchvf.fields.forecasting.timeline import denoised
from torchvf.fields.pointwise import Pointwise
from torchvf.fields.rollout import oriented, solve
from torchvf.numerics.windows import cut_at_gaps, owners

START_SHARE = 0.1  # of a piece's samples place its start: more would fit it, and not test it
MAX_START = 64  # samples, however long the piece
CHUNK_VALUES = 2**22  # of padded rollouts held at once


def denoise(field: Pointwise, given: Trajectories, full: bool = False) -> Tensor | list[Tensor]:
    """See `Field.denoise`."""
    straight, given = as_fitted(field, given)
    data = given.without_glitches().conform(field.layout, partial=True)
    acted = acting(field, data)
    states = restored(field, denoised(Background.of(straight), acted))
    if full:
        return data.restore(states)
    states = field.sensors.readings(states, acted.u) if field.sensors else states
    return data.restore(states[:, : len(field.layout.observed)])


def score(field: Pointwise, given: Trajectories, horizon: float | None) -> float:
    """See `Field.score`."""
    field, given = as_fitted(field, given, partial=False)
    pieces, background = (
        _pieces(acting(field, given.conform(field.layout)), horizon),
        Background.of(field),
    )
    first = pieces.offsets[:-1]
    heads = pieces.pieces(first, first + (START_SHARE * pieces.lengths).clamp(1, MAX_START).long())
    starts = denoised(background, heads.without_glitches())[heads.offsets[:-1]]
    rows = max(CHUNK_VALUES // (int(pieces.lengths.max()) * pieces.dim), 1)
    chunks = pieces.lengths.argsort().split(rows)
    errors = [_errors(background, pieces.select(chunk), starts[chunk]) for chunk in chunks]
    return float(torch.cat(errors).nanmean())


def acting(field: Pointwise, data: Trajectories) -> Trajectories:
    """The data with the inputs that act at each sample, and as readings of the state alone."""
    data = timing.shifted(data) if (timing := field.timing) else data
    return sensors.states(data) if (sensors := field.sensors) else data


def _pieces(data: Trajectories, horizon: float | None) -> Trajectories:
    """Pieces no longer than ``horizon`` that begin and end with an observation."""
    longest = torch.inf if horizon is None else as_duration(horizon, "the horizon")
    owner = owners(data.offsets)
    laps = ((data.t - data.t[data.offsets[owner]]) / longest).floor()
    seen = data.y.isfinite().any(1).nonzero()[:, 0]
    edges = cut_at_gaps(laps[seen], owner[seen], 0.5)
    long = edges.diff() > 1
    if not long.any():
        raise ValueError(
            "there is nothing to score: a rollout needs two samples within its horizon"
        )
    return data.pieces(seen[edges[:-1][long]], seen[edges[1:][long] - 1] + 1)


def _errors(background: Background, pieces: Trajectories, starts: Tensor) -> Tensor:
    """Each rollout's RMS error after its start, over the spread; at most one."""
    field, chart = background.field, background.field.chart
    lengths = pieces.lengths[:, None]
    place = torch.arange(int(lengths.max()), device=lengths.device)
    rows = pieces.offsets[:-1, None] + place.minimum(lengths - 1)
    u = None if pieces.u is None else pieces.u[rows].to(chart.centre)
    if u is not None and (u == u[:, :1]).all():
        u = u[:, :1]
    paths = solve(field, oriented(field), starts.to(chart.centre), pieces.t[rows].cpu(), u).states
    y = pieces.y[rows].masked_fill(((place == 0) | (place >= lengths))[..., None], torch.nan)
    observed = slice(len(field.layout.observed))
    misses = ((paths.nan_to_num(torch.inf) - y.to(paths)) / chart.scale)[..., observed]
    variance = (background.spread.hypot(background.unit) / chart.scale)[observed].square().mean()
    return (misses.square().nanmean((1, 2)) / variance).sqrt().clamp(max=1)
