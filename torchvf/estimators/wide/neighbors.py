"""`KNNField` on a network or grid: local planes among each output's own arguments.

The laws lend their arguments, their pooling, their smoothed states and the directions in which
they curve. The velocities are the data's own increments.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvf.estimators.wide.assembly import slots_of
from torchvf.estimators.wide.fits import Laws
from torchvf.estimators.wide.laws import Law
from torchvf.estimators.wide.sample import Sample
from torchvf.model.local_patches import BLEND, LocalPatches
from torchvf.numerics.local import taper
from torchvf.numerics.windows import thin

ANCHORS, RANK = 48, 4  # of one group, and the directions in which its distances are taken
STEPS = 12_000  # of one group's members that are read
SHARES = 0.03, 0.1, 0.3, 1.0  # of those in one plane's fit; held-out steps choose
STEPS_PER_SLOPE = 12  # in a plane's fit, at least
RIDGE = 1e-9
STRAIGHT = 1e-3  # weight in distances of the directions in which a law is linear


class Steps(NamedTuple):
    """The means over single steps of one group's slots, and of its velocities."""

    design: Tensor  # (N, 1 + A)
    velocity: Tensor  # (N,)
    weight: Tensor  # (N,)
    slopes: Tensor  # (N, A) of the law


def estimate_local_patches(structure: Laws) -> tuple[LocalPatches, LocalPatches, dict[str, Any]]:
    """The model, the same without the held-out steps, and what was chosen."""
    train, groups = structure.sample, list(_groups(structure.laws))
    held = Sample.of(structure.prepared.held.thinned(train.nodes.count // 3), train.space)
    finals, trials = [], []
    for group in groups:
        known, fresh = _steps(group, train), _steps(group, held)
        metric = _metric(known)
        places = known.design[:, 1:] @ metric
        anchors = places[torch.linspace(0, len(places) - 1, ANCHORS).long()]
        fits = [_planes(known, metric, anchors, share) for share in SHARES]
        misses = [_miss(fresh, metric, anchors, planes) for planes, _ in fits]
        best = misses.index(min(misses))
        trials.append((metric, anchors, *fits[best]))
        if structure.prepared.nodes is not structure.prepared.train:  # not the user's validation
            known = Steps(*map(torch.cat, zip(known, fresh, strict=True)))
        finals.append((metric, anchors, *_planes(known, metric, anchors, SHARES[best])))
    settings = {"anchors": ANCHORS * len(groups), "local_fit": "linear", **structure.settings}
    return _model(groups, finals, train), _model(groups, trials, train), settings


def _groups(laws: list[Law]) -> Iterator[Law]:
    for law in laws:
        yield from [law] if law.shared.all() else (law[i : i + 1] for i in range(len(law)))


def _steps(law: Law, sample: Sample) -> Steps:
    windows, nodes, parts = sample.windows, sample.nodes, []
    steps = nodes.steps[..., 0].where(windows.valid, 1)
    weight = (steps**2 * nodes.weight[:, 1:].minimum(nodes.weight[:, :-1]))[windows.valid]
    members = thin(len(law), -(-STEPS // windows.count))
    for some, at in law[members].pieces(sample.readings):
        means = windows.apply(windows.integrals, at.arguments) / steps
        changes = nodes.y[..., some.outputs].permute(2, 0, 1).diff() / some.gains(
            sample.space.chart
        )
        slopes = torch.stack([at.slope(slot)[..., 1:] for slot in range(len(means))])
        means, slopes = (part[:, :, windows.valid].flatten(1).T for part in (means, slopes))
        velocity = (changes / steps)[:, windows.valid].flatten()
        parts.append((pad(means, (1, 0), value=1.0), velocity, weight.repeat(len(some)), slopes))
    return Steps(*map(torch.cat, zip(*parts, strict=True)))


def _metric(steps: Steps) -> Tensor:
    """``(A, RANK)``: the directions in which the slopes vary, where alone a plane must be local."""
    slopes = steps.slopes - steps.slopes.mean(0)
    values, axes = torch.linalg.eigh(slopes.T @ slopes)
    shares = (values / values[-1].clamp(min=1e-300)).clamp(min=STRAIGHT**2)
    metric = (axes * shares.sqrt())[:, -RANK:]
    return pad(metric, (0, RANK - metric.shape[1]))


def _planes(steps: Steps, metric: Tensor, anchors: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Each anchor's weighted least squares ``(M, 1 + A)`` on its nearest steps, and its error."""
    design, size = steps.design, steps.design.shape[1]
    count = min(max(round(share * len(design)), STEPS_PER_SLOPE * size), len(design))
    squared = torch.cdist(anchors, design[:, 1:] @ metric).square()
    some = squared[:, :: max(count // 30, 1)]  # enough to know how far that many steps reach
    reach = some.kthvalue(max(count * some.shape[1] // len(design), 1), keepdim=True).values
    weights = (1 - squared / (1.001 * reach + 1e-300)).clamp(min=0).square() * steps.weight
    weights /= weights.sum(1, keepdim=True).clamp(min=1e-300)
    both = torch.cat([design, steps.velocity[:, None]], 1)
    sums = (weights @ (both[:, :, None] * both[:, None]).flatten(1)).view(-1, size + 1, size + 1)
    gram, cross = sums[:, :-1, :-1] + RIDGE * torch.eye(size).to(sums), sums[:, :-1, -1]
    planes = torch.linalg.solve_ex(gram, cross).result
    variances = (sums[:, -1, -1] - (planes * cross).sum(1)).clamp(min=0)
    return planes, (variances * size * weights.square().sum(1)).sqrt()


def _miss(steps: Steps, metric: Tensor, anchors: Tensor, planes: Tensor) -> float:
    squared, rows = (
        torch.cdist(steps.design[:, 1:] @ metric, anchors).square().topk(BLEND, largest=False)
    )
    weights, values = taper(squared), (steps.design @ planes.T).gather(1, rows)
    misses = (weights * values).sum(1) / weights.sum(1) - steps.velocity
    return float((steps.weight @ misses.square()).nan_to_num(torch.inf))


def _model(groups: list[Law], fits: Sequence[tuple[Tensor, ...]], sample: Sample) -> LocalPatches:
    slots, most = slots_of(groups, sample.space), max(len(group.sources) for group in groups)
    table = slots.sources.new_zeros(len(sample.states), most)
    numbers, sizes, first = (
        torch.empty_like(table[:, 0]),
        torch.empty_like(sample.states[:, 0, :1]),
        1,
    )
    for number, group in enumerate(groups):
        own = first + torch.arange(group.sources.numel()).to(table).view_as(group.sources).T
        table[group.outputs, : own.shape[1]], first = own, first + own.numel()
        numbers[group.outputs], sizes[group.outputs] = number, group.gains(sample.space.chart)[:, 0]
    metrics, anchors, planes, errors = zip(*fits, strict=True)
    return LocalPatches(
        table=table,
        groups=numbers,
        sizes=sizes,
        metrics=torch.stack([pad(metric, (0, 0, 0, most - len(metric))) for metric in metrics]),
        anchors=torch.stack(anchors),
        planes=torch.stack([pad(own, (0, 1 + most - own.shape[1])) for own in planes]),
        errors=torch.stack(errors),
        slots=slots,
        blended=BLEND,
    )
