"""Local polynomials for a drift under kicks.

One step's kick is many times the drift, so a neighbourhood small enough to follow a curve averages
too few. The local fits are therefore guided (Hjort and Glad, 1995): they start from the filter's
drift, and add what the filter's corrections show at the bandwidth that held-out windows prefer.
"""

from typing import Any

import torch
from torch import Tensor

from torchvf.estimators.knn.cells import Cells, find_metric
from torchvf.estimators.knn.fitting import MAX_CURVED, Bandwidth, Neighborhoods
from torchvf.estimators.knn.patches import REACH, Patches, evaluate
from torchvf.estimators.stochastic.result import Kicked
from torchvf.inference.choice import clearly_better
from torchvf.inference.integral import Basis
from torchvf.inference.preparation import hold_out
from torchvf.model.envelope import Envelope
from torchvf.model.local_patches import BLEND
from torchvf.model.posterior import LocalErrors
from torchvf.model.smooth import SmoothModel
from torchvf.numerics.local import polynomial_terms
from torchvf.numerics.neighbors import kmeans, nearest

ANCHORS = 256  # for each direction that the data span, up to three
PLANES = 32  # anchors where the data span many directions
GUIDE = Bandwidth(24, 1e-6, 1e-6, 1e-6)  # the guide has no noise to average
CORRECTIONS = tuple(Bandwidth(k, 1e-2, 1.0, 0.1) for k in (192, 48, 12))
CAUTION = 4  # twice the usual standard errors: a false correction can double the guide's error
ERROR_LENGTH = 0.7  # in spreads: the guide's errors are alike over much of the data


def guided_patches(
    kicked: Kicked, envelope: Envelope, neighbors: int | None, seed: int
) -> tuple[Patches, dict[str, Any]]:
    """The model and its settings. ``neighbors`` sets the bandwidth of the corrections."""
    prepared, tracks, guide = kicked.prepared, kicked.tracks, kicked.model
    nodes, chart, metric = prepared.nodes, prepared.chart, find_metric(prepared, envelope)
    if min(envelope.dimension, len(kicked.diffusion.axes)) > MAX_CURVED:
        return _tangent_planes(kicked, envelope, seed)
    real, middles = nodes.valid[:, 1:], (tracks.filtered[:, :-1] + tracks.predicted[:, 1:]) / 2
    points = torch.cat([chart.lift(middles), nodes.middle_inputs], 2)[real]
    pushes, steps = (tracks.filtered - tracks.predicted)[:, 1:][real], nodes.steps[real]
    held = hold_out(nodes)[:, None].expand_as(real)[real]

    count = ANCHORS * min(envelope.dimension + nodes.u.shape[2], 3)
    places = points @ metric
    cells = nearest(places, kmeans(places, min(count, len(places) // 2), seed)[0], 1, centred=True)[
        :, 0
    ]
    cells = cells.unique(return_inverse=True)[1]

    def total(values: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        sums = values.new_zeros(int(cells.max()) + 1, values.shape[1])
        return sums.index_add_(0, cells[rows], values[rows])

    time = total(steps)
    centres = total(points * steps) / time
    options = [CORRECTIONS[0]._replace(neighbors=neighbors)] if neighbors else CORRECTIONS
    near = Neighborhoods(
        Cells(time[:, 0], centres @ metric, centres[:, :0]),
        nodes.u.shape[2],
        max(GUIDE, *options).neighbors,
    )
    blend, velocity = near.blend(places[held]), pushes[held] / steps[held]
    best, least = options[0] if neighbors else None, velocity.square().sum(1)
    for option in () if neighbors else options:
        tried = near.fit(total(pushes, ~held) / time / (~held).double().mean(), option)
        misses = (velocity - evaluate(tried, *blend)).square().sum(1)
        if clearly_better((least - misses) * steps[held, 0], len(misses) // CAUTION):
            best, least = option, misses
    coefficients = near.fit(guide.forward(centres, False), GUIDE)
    if best:
        coefficients += near.fit(total(pushes) / time, best)
    settings = {"anchors": len(centres), "neighbors": (best or GUIDE).neighbors}
    gaps = evaluate(coefficients, *near.blend(near.cells.place)) - guide.forward(centres, False)
    contraction = _contraction(guide, centres)
    surface = near.fit(centres @ contraction, GUIDE)
    layout = metric * near.stretch, near.anchors, near.frames, near.terms
    variances = guide.variance(centres) + near.average(gaps**2)
    return _patches(*layout, coefficients, surface, contraction, variances), settings


def _tangent_planes(
    kicked: Kicked, envelope: Envelope, seed: int
) -> tuple[Patches, dict[str, Any]]:
    """The guide's slopes at each anchor: in many directions, no neighbourhood can tell more."""
    guide, points = kicked.model, envelope.arguments(kicked.prepared.chart)
    size = points.var(0).sum().sqrt()
    metric = torch.eye(points.shape[1]).to(points) / size
    centres = size * kmeans(points @ metric, min(PLANES, len(points)), seed)[0]
    contraction = _contraction(guide, centres)

    def planes(function: Basis) -> Tensor:
        nudges = metric * size * points.std(0).clamp(min=1e-6)
        slopes = [(function(centres + n) - function(centres - n)) / (2 * n.sum()) for n in nudges]
        return torch.stack([function(centres), *(size * slope for slope in slopes)], 1)

    frames, terms = (size * metric).expand(len(centres), -1, -1), polynomial_terms(len(metric), 0)
    values = planes(lambda a: guide.forward(a, False)), planes(lambda a: a @ contraction)
    layout = metric, centres @ metric, frames, terms.to(points.device)
    model = _patches(
        *layout, *values, contraction, guide.variance(points).mean(0).expand_as(values[0][:, 0])
    )
    gaps = model.forward(points, False) - guide.forward(points, False)
    model.posterior.errors = (model.posterior.errors**2 + gaps.square().mean(0)).sqrt()
    return model, {"anchors": len(centres)}


def _contraction(guide: SmoothModel, centres: Tensor) -> Tensor:
    """``(F + U, K)``: the part of the guide's pull that is linear in the arguments."""
    identity = torch.eye(centres.shape[1], guide.forward(centres[:1], False).shape[1]).to(centres)
    return identity * (guide.contraction if guide.contraction.numel() else 0)


def _patches(
    metric: Tensor,
    anchors: Tensor,
    frames: Tensor,
    terms: Tensor,
    coefficients: Tensor,
    surface: Tensor,
    contraction: Tensor,
    variances: Tensor,
) -> Patches:
    errors, outputs = variances.sqrt(), torch.eye(coefficients.shape[2]).to(coefficients)
    return Patches(
        metric=metric,
        anchors=anchors,
        frames=frames,
        terms=terms,
        coefficients=coefficients + surface,
        outputs=outputs,
        surface=surface,
        contraction=contraction,
        blended=BLEND,
        reach=REACH,
        posterior=LocalErrors(
            errors=errors, length=errors.new_tensor(ERROR_LENGTH), outputs=outputs
        ),
    )
