"""The refined kNN fit: cells, bandwidths chosen on held-out cells, and the pull on rollouts."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchvf.fields.estimator import Estimate
from torchvf.fields.knn_cells import FOLDS, Cells, clarity, collect_cells, find_metric
from torchvf.fields.knn_patches import Bandwidth, Neighborhoods, Patches, evaluate
from torchvf.fields.preparation import Prepared
from torchvf.fields.tuning import Rehearsal
from torchvf.numerics.coordinates import principal_axes
from torchvf.numerics.local import neighbor_sums, taper

BANDWIDTHS = (
    *(Bandwidth(k, 1e-4, 1e-4) for k in (48, 12, 24, 96, 192)),  # quadratic
    *(Bandwidth(k, 1e-2, 1.0) for k in (12, 48)),  # linear
    *(Bandwidth(k, 10.0, 100.0) for k in (6, 24)),  # constant
)
DROPPED = -1  # in place of a bandwidth's index: the component is taken to be zero
BAND_GROWTH = 1.5  # weak components are judged in bands that widen by this factor
PULLS = (0.0, 2.0)  # times the data's rate
BIAS_ALLOWANCE = 1.3  # at the best bandwidth, squared bias is about two thirds of the variance
DENSITY = 1


@dataclass(frozen=True)
class Plan:
    """What tuning chose."""

    metric: Tensor  # (F + U, r + U)
    analysis: Tensor  # (K, q) velocities to components
    synthesis: Tensor  # (q, K) and back
    choices: Tensor  # (q,) each component's place in BANDWIDTHS
    pull: float = 0.0

    def fit(self, near: Neighborhoods, components: Tensor) -> Tensor:
        """Polynomials ``(A, p, ..., q)`` of the cells' ``components`` ``(A, ..., q)``."""
        result = components.new_empty(*near.design.shape[::2], *components.shape[1:])
        for choice in self.choices.unique().tolist():
            columns = self.choices == choice
            values = components[..., columns]
            fitted = near.fit(values.flatten(1), BANDWIDTHS[choice])
            result[..., columns] = fitted.unflatten(2, values.shape[1:])
        return result

    def describe(self) -> dict[str, Any]:
        return {
            "neighbors": [BANDWIDTHS[i].neighbors for i in self.choices[:8].tolist()],
            "c": self.choices[:12].tolist(),
            "q": len(self.choices),
            "pull": self.pull,
        }


def estimate_patches(prepared: Prepared, rehearsal: Rehearsal, seed: int) -> Estimate:
    """Tune on the training cells against the held-out ones, then fit all that may be fitted."""
    metric, inputs = find_metric(prepared, rehearsal.envelope), prepared.nodes.u.shape[2]
    folds = collect_cells(prepared, metric, seed, DENSITY)
    cells, held = folds.merged(slice(-1)), folds.merged(slice(-1, None))
    near = Neighborhoods(cells, inputs, max(BANDWIDTHS).neighbors)
    plan = _choose_bandwidths(near, cells, held, metric, clarity(prepared))
    plans = [replace(plan, pull=pull) for pull in PULLS]
    trials = [_patches(plan, near, cells, prepared) for plan in plans]
    best = rehearsal.choose(trials)
    plan, model = plans[best], trials[best]
    if prepared.nodes is prepared.train:
        folds = Cells(*(part[:-1] for part in folds))
    else:
        cells = folds.merged(slice(None))
        near = Neighborhoods(cells, inputs, max(BANDWIDTHS[i].neighbors for i in plan.choices))
        model = _patches(plan, near, cells, prepared)
    places = rehearsal.envelope.arguments(prepared.chart) @ metric
    errors = _standard_errors(plan, near, folds, model.coefficients, places)
    return Estimate(
        model,
        errors,
        trials[best],
        {"anchors": len(near.anchors), "p": near.terms.shape[1]} | plan.describe(),
    )


def _choose_bandwidths(
    near: Neighborhoods, train: Cells, held: Cells, metric: Tensor, clarity: Tensor
) -> Plan:
    """Give each principal component of the velocity the bandwidth with the least held-out error."""
    axes = principal_axes(train.velocity * clarity * train.weight.sqrt()[:, None])[1]
    analysis, synthesis = clarity[:, None] * axes, axes.T / clarity
    components, targets = train.velocity @ analysis, held.velocity @ analysis
    rows, basis = near.blend(held.place)
    guesses = [evaluate(near.fit(components, each), rows, basis) for each in BANDWIDTHS]
    errors = torch.stack([held.weight @ (guess - targets) ** 2 for guess in [*guesses, 0]])
    bands = (
        torch.arange(1, axes.shape[1] + 1).to(errors).log() / torch.tensor(BAND_GROWTH).log()
    ).long()
    errors = errors @ (bands[:, None] == bands).to(errors)
    errors[-1, 0] = torch.inf
    choices = errors.argmin(0)
    kept = choices < len(BANDWIDTHS)
    return Plan(metric, analysis[:, kept], synthesis[kept], choices[kept])


def _patches(plan: Plan, near: Neighborhoods, cells: Cells, prepared: Prepared) -> Patches:
    metric, chart = plan.metric * near.stretch, prepared.chart
    width, inputs = len(prepared.noise), prepared.nodes.u.shape[2]
    anchors = near.anchors if plan.pull else near.anchors[:, :0]
    back = torch.linalg.pinv(metric)[: anchors.shape[1], :width].index_fill(1, chart.angles, 0)
    return Patches(
        metric=metric,
        anchors=near.anchors,
        frames=near.frames,
        terms=near.terms,
        coefficients=plan.fit(near, cells.velocity @ plan.analysis),
        outputs=plan.synthesis,
        surface=near.fit(anchors, SURFACE),
        contraction=plan.pull * chart.rate * back,
    )


SURFACE = Bandwidth(24, 1e-3, 1e-3)


def _standard_errors(
    plan: Plan, near: Neighborhoods, folds: Cells, coefficients: Tensor, places: Tensor
) -> Tensor:
    """``(S, K)`` at ``places``, from how far each fold's residuals move the fit."""
    folds = Cells(*(part[:, folds.weight.sum(0) > 0] for part in folds))
    fitted = evaluate(coefficients, *near.blend(folds.place.flatten(0, 1)))
    residuals = folds.velocity @ plan.analysis - fitted.unflatten(0, folds.weight.shape)
    shares = folds.weight / folds.weight.sum(0)
    moves = plan.fit(near, (residuals * shares[..., None]).transpose(0, 1))[:, 0]
    variance = (moves @ plan.synthesis).square().sum(1) * FOLDS / (FOLDS - 1)
    weights = taper(near.squared[:, :25])
    variance = neighbor_sums(
        (weights / weights.sum(1, keepdim=True))[:, None], near.rows[:, :25], variance
    )[:, 0]
    return BIAS_ALLOWANCE * variance[near.blend(places)[0][:, 0]].sqrt()
