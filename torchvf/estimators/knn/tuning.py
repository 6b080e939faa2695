"""The refined kNN fit: bandwidths chosen on held-out cells, then checked on rollouts."""

from dataclasses import dataclass, replace
from math import log
from typing import Any

import torch
from torch import Tensor

from torchvf.estimators.base import Estimate
from torchvf.estimators.knn.cells import Cells, clarity, collect_cells, find_metric, is_curve
from torchvf.estimators.knn.fitting import CURVE_DIVISOR, Bandwidth, Neighborhoods
from torchvf.estimators.knn.patches import REACH, Patches, evaluate
from torchvf.inference.preparation import Prepared
from torchvf.inference.validation import Validation
from torchvf.model.chart import Chart
from torchvf.model.local_patches import BLEND
from torchvf.model.posterior import LocalErrors
from torchvf.numerics.coordinates import principal_axes

QUADRATIC, LINEAR, CONSTANT = (1e-4, 1e-4, 1e-4), (1e-2, 1.0, 0.1), (10.0, 100.0, 10.0)  # ridges
BANDWIDTHS = (  # the first serves where nothing can be held out
    *(Bandwidth(k, *LINEAR) for k in (12, 48)),
    *(Bandwidth(k, *QUADRATIC) for k in (24, 48, 96, 192)),
    *(Bandwidth(k, *CONSTANT) for k in (6, 24)),
)
CAUTIOUS = Bandwidth(48, 0.1, 10.0, 10.0)  # damped slopes in the main directions, and no more
MAX_NEIGHBORS = 1024  # of a user's setting: memory grows with it
DRIFT = 0.05  # held-out error beyond the noise, over the spread, from which rivals are tried
RIVALS = 2  # bandwidths, the best for all components at once
ROUGH = 0.2  # the error from which caution is tried ...
CLOSE = 1.25  # ... provided that its squared error on held-out cells is within this factor
MAX_COMPONENTS = 160  # of the output: what lies beyond is too weak to resolve
BAND_GROWTH = 1.5  # weak components are judged together, in bands that widen by this factor
NEGLIGIBLE = 1e-6  # share of the explained squares below which a last component is dropped
PULL = 1.0  # times the data's rate: a third lets rollouts drift, and thrice blurs the field
AT_REST = 0.01  # slower data get no pull, whose own error would be all of the field
GAP_ALLOWANCE = 2.0  # an anchor's own patch has about half the weight in the blend there
BIAS_ALLOWANCE = 1.3  # at the best bandwidth, squared bias is about two thirds of the variance


@dataclass(frozen=True)
class Plan:
    """What tuning chose."""

    metric: Tensor  # (F + U, r + U)
    analysis: Tensor  # (K, q) working coordinates to components
    synthesis: Tensor  # (q, K) and back
    bandwidths: tuple[Bandwidth, ...]
    choices: Tensor  # (2, q) the bandwidth of each component of the velocity, and of the state
    pull: float
    close_call: bool  # the cautious fit is nearly as good on the held-out cells
    rivals: list[int]

    def with_one(self, bandwidth: int) -> "Plan":
        return replace(self, choices=torch.full_like(self.choices, bandwidth))

    def describe(self) -> dict[str, Any]:
        main = self.bandwidths[int(self.choices[0, 0])]
        fit = {QUADRATIC: "quadratic", CONSTANT: "constant"}.get(main[1:], "linear")
        return {"neighbors": main.neighbors, "local_fit": fit, "pull": self.pull}


def estimate_patches(
    prepared: Prepared, rollouts: Validation, neighbors: int | None, seed: int
) -> Estimate:
    """Tune on the training cells against the held-out ones, then fit all that may be fitted."""
    chart, envelope, inputs = prepared.chart, rollouts.envelope, prepared.nodes.u.shape[2]
    metric = find_metric(prepared, envelope)
    curve = is_curve(prepared, envelope, metric)
    bandwidths = _bandwidths(neighbors, curve)
    folds, sample = collect_cells(
        prepared, metric, 1 if curve else max(envelope.dimension, 2), seed
    )
    near = Neighborhoods(folds[:-1].merged(), inputs, max(bandwidths).neighbors, curve)
    plan = _choose_bandwidths(near, folds[-1:].merged(), metric, clarity(prepared), bandwidths)
    plan, trial = _validated(plan, near, chart, rollouts)

    if prepared.nodes is prepared.train:  # the last fold is the user's validation data
        folds = folds[:-1]
    else:
        widest = max(bandwidths[i] for i in plan.choices.unique().tolist())
        near = Neighborhoods(folds.merged(), inputs, widest.neighbors, curve)
    model = _patches(plan, near, chart, sample)
    reach = near.reach(plan.bandwidths[int(plan.choices[0, 0])])
    errors = _standard_errors(plan, near, folds, model)
    model.posterior = LocalErrors(errors=errors, length=reach, outputs=plan.analysis)
    return Estimate(model, trial, {"anchors": len(near.anchors)} | plan.describe())


def _bandwidths(neighbors: int | None, curve: bool) -> tuple[Bandwidth, ...]:
    """The candidates, with the cautious one last."""
    divisor = CURVE_DIVISOR if curve else 1
    options = (
        each._replace(neighbors=neighbors or each.neighbors // divisor)
        for each in (*BANDWIDTHS, CAUTIOUS)
    )
    return tuple(dict.fromkeys(options))


def _choose_bandwidths(
    near: Neighborhoods,
    held: Cells,
    metric: Tensor,
    clarity: Tensor,
    bandwidths: tuple[Bandwidth, ...],
) -> Plan:
    """Give each principal component the bandwidth with the least error on the held-out cells.

    The components span the states too: those that change slowly are faint in the velocities.
    """
    motion = near.cells.motion * clarity * near.cells.weight.sqrt()[:, None, None]
    axes = principal_axes(motion.flatten(0, 1), MAX_COMPONENTS)[1]
    analysis, synthesis = clarity[:, None] * axes, axes.T / clarity
    values, targets = ((cells.motion @ analysis).flatten(1) for cells in (near.cells, held))
    blend = near.blend(held.place)
    misses = (evaluate(near.fit(values, each), *blend) - targets for each in bandwidths)
    errors = torch.stack([held.weight @ miss**2 for miss in misses]).unflatten(1, (2, -1))
    bands = (torch.arange(axes.shape[1]).to(axes).log1p() / log(BAND_GROWTH)).floor()
    choices = (errors @ (bands[:, None] == bands).to(errors)).argmin(0)
    least = errors.gather(0, choices[None])[0]
    gains = ((held.weight @ targets**2).view(2, -1) - least).sum(0)
    surplus = (gains - NEGLIGIBLE * gains.sum()).cumsum(0)
    rank = int(surplus.argmax()) + 1 if len(held.weight) else len(gains)
    speed, size = torch.linalg.vector_norm(motion, dim=(0, 2))
    pull = PULL if near.tangents < len(clarity) and speed > AT_REST * size else 0.0
    close = bool(errors[-1, 0].sum() < CLOSE * least[0].sum())
    analysis, synthesis, choices = analysis[:, :rank], synthesis[:rank], choices[:, :rank]
    rivals = errors[:-1, 0].sum(1).argsort()[:RIVALS].tolist()
    return Plan(metric, analysis, synthesis, bandwidths, choices, pull, close, rivals)


def _validated(
    plan: Plan, near: Neighborhoods, chart: Chart, rollouts: Validation
) -> tuple[Plan, Patches]:
    """Where rollouts drift, a bandwidth for each component must earn its place on them.

    Components that are smoothed unlike each other no longer move along one surface.
    """
    trial = _patches(plan, near, chart)
    floor = rollouts.noise / rollouts.variance
    if len(rollouts) and rollouts.errors(trial).mean() > floor + DRIFT**2:
        plans = [plan.with_one(rival) for rival in plan.rivals]
        trials = [trial, *(_patches(each, near, chart) for each in plans)]
        best = int(torch.stack([rollouts.errors(each).sqrt().mean() for each in trials]).argmin())
        plan, trial = [plan, *plans][best], trials[best]
    if not plan.close_call or rollouts.errors(trial).mean() < 2 * floor + ROUGH**2:
        return plan, trial
    cautious = plan.with_one(len(plan.bandwidths) - 1)
    rival = _patches(cautious, near, chart)
    return (plan, trial) if rollouts.beats(trial, rival) else (cautious, rival)


def _patches(
    plan: Plan, near: Neighborhoods, chart: Chart, sample: Tensor | None = None
) -> Patches:
    """The model. A ``sample`` of places takes the curvature within cells out of their means."""
    values = (near.cells.motion @ plan.analysis).flatten(1)
    fitted = near.fit_each(values, plan.bandwidths, plan.choices.flatten())
    if sample is not None:
        excess = (near.curvature(sample)[:, None] @ fitted)[:, 0]
        fitted -= near.fit_each(excess, plan.bandwidths, plan.choices.flatten())
    velocity, surface = fitted.chunk(2, -1)
    contraction = plan.metric.new_zeros(len(plan.metric), len(plan.synthesis))
    contraction[: len(plan.analysis)] = plan.analysis.index_fill(0, chart.angles, 0)
    return Patches(
        metric=plan.metric * near.stretch,
        anchors=near.anchors,
        frames=near.frames,
        terms=near.terms,
        coefficients=velocity + plan.pull * surface,
        outputs=plan.synthesis,
        surface=plan.pull * surface,
        contraction=plan.pull * chart.rate * contraction,
        blended=BLEND,
        reach=REACH,
    )


def _standard_errors(plan: Plan, near: Neighborhoods, folds: Cells, model: Patches) -> Tensor:
    """``(A, K)`` at the anchors: how far each fold moves the fit, and how far patches disagree."""
    folds, count = folds[:, folds.weight.sum(0) > 0], len(folds.weight)
    velocity = model.coefficients - model.surface
    fitted = near.monomials_at(folds.place.transpose(0, 1)) @ velocity
    residuals = (folds.motion[:, :, 0] @ plan.analysis).transpose(0, 1) - fitted
    shares = (folds.weight / folds.weight.sum(0)).T[..., None]
    choices = plan.choices[0].repeat(count)
    moves = near.fit_each((shares * residuals).flatten(1), plan.bandwidths, choices)[:, 0]
    variance = (moves.unflatten(1, (count, -1)) @ plan.synthesis).square().sum(1)
    gaps = evaluate(model.coefficients, *near.blend(near.cells.place)) - model.coefficients[:, 0]
    variance = BIAS_ALLOWANCE**2 * count / (count - 1) * variance
    return near.average(variance + (GAP_ALLOWANCE * gaps @ plan.synthesis) ** 2).sqrt()
