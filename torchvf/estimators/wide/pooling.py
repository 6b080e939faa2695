"""Pooling: the outputs with one form become one law, and share the values in which they agree."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cmp_to_key
from math import log, prod

import numpy as np
from torch import Tensor

from torchvf.estimators.wide.laws import JITTER, Law, joined
from torchvf.estimators.wide.sample import Sample
from torchvf.model.forms import OUTER, Form, Parameter, Values, renamed

DISTINCT = 0.15  # coefficients nearer than this share are ordered by their columns, not by chance
LENIENCY = 2.0  # on the members' scatter: up to twice its expected square, sharing errs less
NEGLIGIBLE = 2e-4  # for each observation, on top of the next: errors of integration feign as much
HARMLESS = 1.1  # times the residual
VANISHING = 8.0  # in twice the log likelihood: a value that gains less is taken for zero


def canonical(
    values: Values, ranks: dict[int, tuple], scale: Sequence[float]
) -> tuple[Values, list[int]]:
    """An equation in slots whose order follows from their roles, and the argument in each slot.

    ``ranks`` holds what kind of reading each argument is, and last how far from the output it lies.
    """
    values = _upright(values)
    closed = Form.of(values).closed()

    def role(argument: int) -> tuple:
        own = [key for key in closed.parameters if argument in key.product]
        shapes = (
            (key.unit != OUTER, sorted(ranks[a][:-1] if a >= 0 else () for a in key.product))
            for key in own
        )
        return ranks[argument][:-1], sorted(shapes)

    def weight(argument: int) -> float:
        key = max((key for key in values if argument in key.product), key=lambda k: len(k.product))
        return values[key] / prod(scale[atom] for atom in key.product if atom >= 0)

    def before(a: tuple, b: tuple) -> int:
        is_distinct = abs(a[1] - b[1]) > DISTINCT * max(abs(a[1]), abs(b[1]))
        first, second = ((key[0], key[1] * is_distinct, key[2]) for key in (a, b))
        return (first > second) - (first < second)

    keys = [(role(a), weight(a), ranks[a][-1], a) for a in closed.arguments]
    order = [key[-1] for key in sorted(keys, key=cmp_to_key(before))]
    values = renamed(values, {argument: slot for slot, argument in enumerate(order)})
    units = sorted(Form.of(values).units.items(), key=lambda item: item[1])
    return renamed(values, {~unit: ~new for new, (unit, _) in enumerate(units)}), order


def _upright(values: Values) -> Values:
    """The same equation, with each unit turned so that its simplest term is positive."""
    form = Form.of(values)
    for unit in form.units:
        simplest = min((term for term in form.terms if ~unit in term), key=len)
        if values[Parameter(OUTER, simplest)] < 0:
            turns = {key: (key.unit == unit) + key.product.count(~unit) for key in values}
            values = {key: value * (-1) ** turns[key] for key, value in values.items()}
    return values


def key_of(law: Law, kinds: Sequence[int]) -> tuple:
    """Equal for laws that can be joined: their forms and the ``kinds`` of their readings agree."""
    return law.form.closed(), *(kinds[j] for j in law.sources[:, 0].tolist())


def grouped(laws: Sequence[Law], kinds: Sequence[int]) -> list[Law]:
    """Laws of single outputs, joined where they can be."""
    groups = defaultdict(list)
    for law in laws:
        groups[key_of(law, kinds)].append(law)
    return [joined(group) for group in groups.values()]


def settled(law: Law, sample: Sample) -> Law:
    """The law `simplified` by its increments, unless its units are too far from linear for that."""
    simple = simplified(law, *sample.evidence(law), sample.nodes.count)
    if not law.form.units:
        return simple
    before, after = (sample.variances_of(each) for each in (law, simple))
    return simple if (after < HARMLESS * before).all() else law


def simplified(law: Law, precision: Tensor, slopes: Tensor, nodes: int, bold: bool = False) -> Law:
    """The law without the parameters that vanish, and with those shared in which members agree.

    They are settled one at a time, the clearest first, by each member's ``precision`` and the
    ``slopes`` of its likelihood. Only a ``bold`` call also drops a polynomial's highest terms.
    """
    gram, slope = precision.numpy(force=True), slopes.numpy(force=True)
    least = VANISHING * (1 + bold) + NEGLIGIBLE * nodes * len(law)
    means = law.values.T.numpy(force=True)
    if law.shared.all():
        gram, slope, means = gram.sum(0, keepdims=True), slope.sum(0, keepdims=True), means[:1]
    covariances = np.linalg.inv(
        gram * (1 + JITTER * np.eye(len(law.form))) + 1e-200 * np.eye(len(law.form))
    )
    means = means + (covariances @ slope[..., None])[..., 0]
    open_, needed = np.ones(len(law.form), bool), _needed(law.form, bold)
    kept = open_.copy()
    while open_.any():
        variances = np.where(open_, covariances.diagonal(axis1=1, axis2=2), 1).clip(min=1e-300)
        common = (means / variances).sum(0) / (1 / variances).sum(0)
        scatter, size = (means - common) ** 2 / variances, common**2 * (1 / variances).sum(0)
        agree = open_ & _is_chance(scatter)
        vanish = agree & ~needed & (size < least) & (kept.sum() > 1)
        if not agree.any():
            break
        p = (
            np.where(vanish, size, np.inf).argmin()
            if vanish.any()
            else np.where(agree, scatter.sum(0), np.inf).argmin()
        )
        gain = covariances[:, :, p] / variances[:, p, None]
        means = means + gain * (common[p] * ~vanish[p] - means[:, p, None])
        covariances = covariances - gain[:, :, None] * covariances[:, None, p]
        open_[p], kept[p] = False, not vanish[p]
    form = Form.of(key for key, keep in zip(law.form.parameters, kept, strict=True) if keep)
    means[:, ~open_] = means[:1, ~open_]
    values = law.values.new_tensor(means.T[kept]).expand(-1, len(law))
    return replace(law, form=form, values=values, shared=law.shared.new_tensor(~open_[kept]))


def _needed(form: Form, bold: bool) -> np.ndarray:
    """The parameters that may not vanish: the highest terms, which the search has judged."""

    def is_below(key: Parameter, other: Parameter) -> bool:
        counts = (key.product.count(atom) <= other.product.count(atom) for atom in key.product)
        return key != other and key.unit == other.unit and all(counts)

    is_top = [not any(is_below(k, o) for o in form.parameters) for k in form.parameters]
    is_plain = [unit == OUTER and min(atoms, default=-1) >= 0 for unit, atoms in form.parameters]
    return np.array(is_top) & ~(bold & np.array(is_plain))


def _is_chance(scatter: np.ndarray) -> np.ndarray:
    """Whether squared standard scores ``(M, P)`` are small enough, in sum and for each member."""
    count = len(scatter)
    is_close = scatter.sum(0) <= LENIENCY * (count - 1) + VANISHING
    return is_close & (scatter.max(0) < LENIENCY * (2 * log(count) + VANISHING))
