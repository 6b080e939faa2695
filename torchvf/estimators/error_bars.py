"""Widening a posterior by what its fit took for granted: white noise, and the right terms."""

from copy import deepcopy
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvf.estimators.stochastic.result import Kicked
from torchvf.inference.integral import Basis, IntegralForm, at
from torchvf.inference.preparation import Prepared
from torchvf.inference.residuals import redundancy, shown_error
from torchvf.inference.statespace import MAX_WIDTH, StateSpace
from torchvf.model.drift import Model
from torchvf.model.nodes import Nodes
from torchvf.model.omitted import Omitted
from torchvf.model.posterior import SparsePosterior
from torchvf.model.smooth import SmoothModel
from torchvf.model.symbolic import Symbolic
from torchvf.model.terms import Kernels, Trend
from torchvf.numerics.regression import Moments
from torchvf.numerics.windows import thin

NODES, FEWER_NODES = 1500, 400  # whose residuals are read: for a law, and for any other model
PROBES = 64  # states on which the posterior's own variance is read
CENTRES, WIDTH = 40, 1.5  # of the kernels that stand for omitted terms; the width is in spreads
REMAINDERS = (-2.0, 0.0, 13)  # their sizes, in decades of the data's rate, all as likely at first
EXACT = 0.01  # chance beforehand of no remainder: among so many forms, one always seems to fit
TOLL = 14.0  # squared standard errors at which a chosen term is as likely false as true
CORNER = 0.5  # of the integral form's filter: states on the field's own paths hardly drift
WEAKEST = 1e-9  # of the strongest mode: a weaker one is rounding
ROOTS = ("root", "roots", "sizes", "errors")  # the tensors of posteriors that scale with an error
LINEARISED = 1.25  # a filter under kicks is biased by about three quarters of a standard error


def calibrate(prepared: Prepared, model: Model, trial: Model, kicked: Kicked | None) -> None:
    """Widen the posterior of ``model`` in place; ``trial`` never saw the held-out windows."""
    if not model.has_posterior or prepared.nodes.t.shape[1] < 4:
        return
    velocity, chart = partial(model.forward, pull=False), prepared.chart
    first = model.parts[0] if isinstance(model, SmoothModel) else None
    is_shot = isinstance(first, Trend | Symbolic) and len(prepared.noise) <= MAX_WIDTH
    nodes = prepared.nodes.thinned(NODES if is_shot else FEWER_NODES)
    if kicked:
        alike = LINEARISED**2
    elif is_shot:  # on its own paths, since a smoother's bias would pass for the field's
        nodes = StateSpace(chart, velocity, prepared.noise).on_paths(nodes)
        alike = redundancy((nodes.y - nodes.x) * (nodes.weight[..., None] * nodes.seen).sqrt())
    else:
        misses = IntegralForm(nodes, chart, [velocity], 1.0).targets.unflatten(0, (len(nodes), -1))
        alike = redundancy(misses * (nodes.seen[:, 1:] > 0))
    _widen(model, alike**0.5)
    if not (is_shot or kicked):
        _widen(model, _shortfall(prepared, nodes, model, trial))
    elif is_shot and isinstance(first, Trend | Symbolic):
        points = nodes.arguments(chart)[nodes.valid]
        omitted, fitted = _around(first, points[thin(len(points), 10 * CENTRES)])
        if kicked:
            moments = _of_innovations(kicked, omitted.basis)
        else:
            moments = IntegralForm(nodes, chart, [velocity], CORNER).moments(omitted.basis)
        if moments.gram.isfinite().all() and moments.cross.isfinite().all():
            roots = _missing(omitted.kernels, fitted, moments, alike, float(chart.rate))
            if isinstance(first, Trend):
                roots = torch.cat([roots, pad(_false(first), (0, 0, omitted.kernels.size, 0))], 2)
            rows = torch.arange(roots.shape[1], device=roots.device).expand(len(roots), -1)
            omitted.posterior = SparsePosterior(rows=rows, roots=roots, is_joint=False)
            model.add_module("omitted", omitted)


def _widen(model: Model, factor: float) -> None:
    for name, tensor in model.named_buffers():
        *path, last = name.split(".")
        if last in ROOTS and path[-1:] == ["posterior"]:
            tensor.mul_(factor)


def _shortfall(prepared: Prepared, nodes: Nodes, model: Model, trial: Model) -> float:
    """How many times its standard error the data show the field's error to be; at least one."""
    held, chart = prepared.held.thinned(FEWER_NODES), prepared.chart
    if not len(held) or torch.isin(held.group, prepared.train.group).any():
        held, trial = nodes, model  # a gap in a trajectory is harder than any of its states
    points = held.arguments(chart)[held.valid]
    variance = model.variance(points[thin(len(points), PROBES)]).sum(1).mean()
    return float((shown_error(held, chart, trial) / variance).nan_to_num(1, 1).clamp(min=1).sqrt())


def _of_innovations(kicked: Kicked, basis: Basis) -> Moments:
    """The regression of what the filter learns in each step on the state before it."""
    nodes, tracks, chart = kicked.prepared.nodes, kicked.tracks, kicked.prepared.chart
    real, roots = nodes.valid[:, 1:], nodes.steps.sqrt()
    arguments = torch.cat([chart.lift(tracks.filtered), nodes.u], 2)[:, :-1]
    design = (at(basis, arguments) * roots)[real]
    news = ((tracks.filtered - tracks.predicted)[:, 1:] / roots)[real]
    return Moments.of(design, news.nan_to_num(), len(design))


def _around(law: Trend | Symbolic, points: Tensor) -> tuple[Omitted, list[Tensor]]:
    """The term for the doubt, and for each output the directions in it that the fit has used."""
    kernels = Kernels.among(points, CENTRES, WIDTH)
    omitted = Omitted(kernels=kernels, coefficients=points[:0])
    if isinstance(law, Symbolic):
        basis, slopes = kernels.basis(points), law.derivatives(points).nan_to_num(0, 0, 0)
        sums = (Moments.of(basis, own[:, own.any(0)], len(basis)) for own in slopes.unbind(1))
        return omitted, [each.ridge() for each in sums]
    omitted.trend = deepcopy(law).without_posterior()
    units = pad(torch.eye(len(law.coefficients)).to(points), (0, 0, kernels.size, 0))
    return omitted, [units[:, own] for own in law.coefficients.T != 0]


def _missing(
    kernels: Kernels, fitted: list[Tensor], moments: Moments, alike: float, rate: float
) -> Tensor:
    """``(K, T, R)``: roots of a smooth remainder, less what the ``fitted`` directions took up."""
    values, axes = torch.linalg.eigh(kernels.basis(kernels.centres.T / kernels.metric[0, 0]))
    mix = axes / values.clamp(min=WEAKEST * float(values[-1])).sqrt()
    mix, gram, roots = pad(mix, (0, 0, 0, len(moments.gram) - len(mix))), moments.gram, []
    for k, own in enumerate(fitted):
        noise = alike * moments.energy[k] / moments.count + 1e-300
        shared = Moments(own.T @ gram @ own, own.T @ gram @ mix, noise, noise)
        modes = mix - own @ shared.ridge(WEAKEST * shared.gram.diagonal())
        strengths, turn = torch.linalg.eigh(modes.T @ gram @ modes)
        strengths = strengths - 2 * strengths[0].clamp(
            max=0
        )  # a negative one shows the rounding in all
        shown = (modes @ turn).T @ moments.cross[:, k] / noise
        roots.append(modes @ turn * _remainder(strengths / noise, shown, rate))
    return torch.stack(roots).nan_to_num(0, 0, 0)


def _remainder(strengths: Tensor, shown: Tensor, rate: float) -> Tensor:
    """The RMS of each mode of a remainder whose size is unknown, and counts by its likelihood.

    So an exact law keeps nearly its own error bars, and a mere likeness gets a kernel fit's.
    """
    priors = (rate * torch.logspace(*REMAINDERS).to(shown)[:, None]) ** 2
    variances = priors / (1 + strengths * priors)
    odds = (variances * shown**2 - (strengths * priors).log1p()).sum(1) / 2
    none = odds.new_tensor([len(odds) * EXACT / (1 - EXACT)]).log()
    chances = torch.cat([odds, none]).softmax(0)[:-1]
    return (chances @ (variances + (variances * shown) ** 2)).sqrt()


def _false(trend: Trend) -> Tensor:
    """``(K, T, p)``: how an equation changes without each term, times the root of that chance."""
    rows, roots = (trend.get_buffer(f"posterior.{name}") for name in ("rows", "roots"))
    values, covariance = trend.coefficients.T.gather(1, rows), roots @ roots.mT
    variances = covariance.diagonal(dim1=1, dim2=2)
    chances = ((TOLL - values**2 / variances) / 2).sigmoid()
    changes = covariance * (values / variances * chances.sqrt()).nan_to_num(0, 0, 0)[:, None]
    whole = changes.new_zeros(len(rows), len(trend.coefficients), rows.shape[1])
    return whole.scatter_add(1, rows[..., None].expand_as(changes), changes)
