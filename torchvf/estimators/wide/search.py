"""The search for one output's equation: add, drop and exchange terms, and grow units."""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement
from math import log

import numpy as np
import torch
from torch import Tensor

from torchvf.estimators.wide.regression import Equation, Regression
from torchvf.estimators.wide.screen import Screen
from torchvf.model.forms import OUTER, Evaluation, Form, Parameter, Values
from torchvf.numerics.regression import Moments
from torchvf.numerics.subsets import best_subset

ROUNDS = 10
ALL_LINEAR = 64  # among this few arguments, each is a candidate without being proposed
QUADRATIC, CUBIC = 7, 4  # leading arguments, all of whose products of these degrees are candidates
ROWS_PER_TERM = 8  # with fewer, a search finds equations in the noise
MAX_UNITS = 6
HOPE = 0.1  # in log residual: a unit that promises this much less than there is may yet do better
PLACES = (-0.8, 0.0, 0.8)  # at which a new unit is tried, in deviations of its sum
CONSTANT = Parameter(OUTER, ())


def search(regression: Regression, screen: Screen, equation: Equation) -> Equation:
    """The best equation that single moves lead to. Any move may undo an earlier one."""
    for _ in range(ROUNDS):
        best = _selected(regression, equation, screen.proposals(regression, equation))
        best = cheapest(equation, best)
        best = cheapest(best, *_with_unit(regression, best))
        if best is equation or best.form == equation.form:
            best = cheapest(best, *_without_unit(regression, best))
        if best.form == equation.form:
            return best
        equation = best
    return equation


def is_complete(regression: Regression, screen: Screen, equation: Equation) -> bool:
    """Whether the screen proposes nothing that would pay: a far cheaper test than a search."""
    known, at = equation.form.parameters, regression.at(equation)
    pool = list(dict.fromkeys([*known, *screen.proposals(regression, equation)]))
    design = regression.windows.design(at.gradient(pool))
    return _chosen(regression, pool, design, equation.residual, [known], known) == equation.form


def cheapest(*equations: Equation) -> Equation:
    return min(equations, key=lambda equation: equation.cost)


def polynomial(regression: Regression, arguments: Sequence[int], degree: int) -> Equation:
    """The best few of the monomials in these arguments."""
    pool = _monomials(arguments, degree)
    design = regression.windows.design(regression.at(empty(regression)).gradient(pool))
    return regression.fit(_chosen(regression, pool, design, regression.target, [pool]), {})


def empty(regression: Regression) -> Equation:
    return regression.fit(Form.of([CONSTANT]), {})


def _monomials(arguments: Sequence[int], degree: int) -> list[Parameter]:
    atoms = sorted(set(arguments))
    products = (combinations_with_replacement(atoms, size) for size in range(degree + 1))
    return [Parameter(OUTER, product) for sized in products for product in sized]


def leading(regression: Regression, equation: Equation) -> list[int]:
    """The output's own arguments, and then the equation's by how much they move it."""
    at, others = regression.at(equation), equation.form.arguments
    if len(others) >= CUBIC:
        others = sorted(others, key=lambda j: -float(at.slope(j).square().mean()))
    plain = (
        {log: j for j, log in regression.logs.items()}
        if max(others, default=0) >= regression.width
        else {}
    )
    return list(dict.fromkeys([*regression.own, *(plain.get(j, j) for j in others)]))


def _selected(regression: Regression, equation: Equation, proposals: list[Parameter]) -> Equation:
    """The best subset of a pool of parameters around the equation, to first order in its units."""
    form, at, width = equation.form, regression.at(equation), regression.width
    first = leading(regression, equation)
    proposed = [atom for _, product in proposals for atom in product if 0 <= atom < width]
    named = range(width) if width <= ALL_LINEAR else [*first, *proposed]
    linear, atoms = _monomials(named, 1), [~unit for unit in form.units]
    pool = [*form.parameters, *proposals, *linear, *_monomials(regression.own[:1], 5)]
    pool += _monomials(first[:QUADRATIC], 2) + _monomials(first[:CUBIC], 3)
    pool += [Parameter(OUTER, (a, b)) for a in atoms for b in [*atoms, *first[:CUBIC]] if a <= b]
    for unit, arguments in form.units.items():
        logs = regression.logs if arguments[0] >= width else {}
        pool += [Parameter(unit, ()), *(Parameter(unit, (logs.get(j, j),)) for j in named)]
    pool = list(dict.fromkeys(pool))
    design, target = regression.windows.design(at.gradient(pool)), regression.target
    for unit, gain in at.gains.items():  # so that the unknowns are weights, and not their changes
        target = target + regression.windows.design(gain * at.sums[unit])
    starts = [list(form.parameters)]
    if not form.units:  # neighbours on a grid act only together
        starts += [[*form.parameters, *linear]] if width <= ALL_LINEAR else []
    chosen = _chosen(regression, pool, design, target, starts, list(_backbone(equation)))
    return equation if chosen == form else regression.fit(chosen, equation.named)


def _chosen(
    regression: Regression,
    pool: list[Parameter],
    design: Tensor,
    target: Tensor,
    starts: Sequence[Sequence[Parameter]],
    fixed: Sequence[Parameter] = (),
) -> Form:
    count, place = regression.windows.count, {key: i for i, key in enumerate(pool)}
    penalties, most = regression.penalties(pool), min(regression.most, count // ROWS_PER_TERM)
    penalties[[place[key] for key in fixed]] = -100.0 * count
    indices = [list(dict.fromkeys(place[key] for key in start)) for start in starts]
    chosen = best_subset(Moments.of(design.T, target[:, None], count), 0, penalties, indices, most)
    return Form.of([pool[i] for i in chosen[0]] or [CONSTANT]).whole()


def _backbone(equation: Equation) -> Iterator[Parameter]:
    """Each unit's bias, largest weight and largest term, which its derivatives could feign."""
    sizes = {key: abs(value) for key, value in equation.named.items()}
    for unit, arguments in equation.form.units.items():
        yield Parameter(unit, ())
        yield max((Parameter(unit, (j,)) for j in arguments), key=sizes.__getitem__)
        yield max((key for key in sizes if ~unit in key.product), key=sizes.__getitem__)


def _directions(regression: Regression, equation: Equation) -> Iterator[dict[int, float]]:
    """Weights for a new unit: on one leading argument, or along the mean slope of many."""
    at, first = regression.at(equation), leading(regression, equation)
    yield from ({j: 1.0} for j in first[:QUADRATIC])
    yield from ({regression.logs[j]: 1.0} for j in first[:CUBIC] if j in regression.logs)
    slopes = {j: float(at.slope(j).mean()) for j in equation.form.arguments if j < regression.width}
    others = {j: slope for j, slope in slopes.items() if j not in regression.own}
    if len(others) > 1:
        yield others
    if len(slopes) > max(len(others), 1):
        yield slopes


def _with_unit(regression: Regression, equation: Equation) -> Iterator[Equation]:
    """The equation with the most promising further unit, if there is one."""
    if len(equation.form.units) < MAX_UNITS and len(equation.form) < regression.most:
        at, spare = regression.at(equation), _monomials(regression.own, 1)
        known = list(dict.fromkeys([*equation.form.parameters, *spare]))
        design = regression.windows.design(at.gradient(known))
        births = (
            _birth(regression, equation, at, known, design, d)
            for d in _directions(regression, equation)
        )
        promised, form, start = min(births, key=lambda birth: birth[0])
        if promised < equation.cost + HOPE * regression.windows.count:
            grown = regression.fit(form, equation.named | start)
            yield cheapest(grown, _selected(regression, grown, []))


def _birth(
    regression: Regression,
    equation: Equation,
    at: Evaluation,
    known: list[Parameter],
    design: Tensor,
    direction: dict[int, float],
) -> tuple[float, Form, Values]:
    """A unit in place of its arguments' powers in all terms: its likely cost, form and start.

    The cost is that of fixed units at all `PLACES`, which together can take any of their shapes.
    """
    unit, count = max(equation.form.units, default=-1) + 1, regression.windows.count
    read = {
        j for j in equation.form.arguments if j in direction or regression.logs.get(j) in direction
    }
    spare = _monomials(regression.own, 1)
    replaced = [k for k in known if k.unit == OUTER and k not in spare and read & set(k.product)]
    rests = sorted({(), *(tuple(a for a in key.product if a not in read) for key in replaced)})
    kept = [i for i, key in enumerate(known) if key not in replaced]
    total = torch.stack([w * regression.arguments[j] for j, w in direction.items()]).sum(0)
    deviation, mean = float(total.std()) + 1e-12, float(total.mean())
    steps = ((total - mean) / deviation - total.new_tensor(PLACES)[:, None, None]).tanh()
    added = steps[:, None] * torch.stack([at.product(rest) for rest in rests])
    target = equation.residual + equation.values @ design[: len(equation.form)]
    design = torch.cat([design[kept], regression.windows.design(added.flatten(0, 1))])
    moments = Moments.of(design.T, target[:, None], count)
    groups = np.arange(len(kept), len(design)).reshape(len(PLACES), -1).tolist()
    place = min(
        PLACES, key=lambda p: _residual(moments, [*range(len(kept)), *groups[PLACES.index(p)]])
    )
    start = {Parameter(unit, (j,)): weight / deviation for j, weight in direction.items()}
    start[Parameter(unit, ())] = -mean / deviation - place
    terms = [Parameter(OUTER, tuple(sorted((~unit, *rest)))) for rest in rests]
    form = Form.of(
        [*(known[i] for i in kept), *terms, *(Parameter(OUTER, r) for r in rests), *start]
    )
    misfit = count * log(_residual(moments, list(range(len(design)))))
    return misfit + regression.penalties(form.parameters).sum(), form, start


def _residual(moments: Moments, columns: list[int]) -> float:
    gram, cross = moments.gram.numpy(force=True), moments.cross.numpy(force=True)[columns, 0]
    gram = gram[np.ix_(columns, columns)]
    energy = float(moments.products)
    saved = cross @ np.linalg.solve(gram + np.diag(1e-11 * gram.diagonal() + 1e-200), cross)
    return max(energy - saved, 0) + 1e-11 * energy + 1e-300


def _without_unit(regression: Regression, equation: Equation) -> Iterator[Equation]:
    """The equation without the unit that it can best spare, whose arguments become linear terms."""
    form, trials = equation.form, []
    for unit, arguments in form.units.items():
        rest = Form.of(key for key in form.parameters if key.unit != unit).whole()
        linear = _monomials([j for j in arguments if j < regression.width], 1)
        trials.append((Form.of([*rest.parameters, *linear]), equation.named))
    if trials:
        form = cheapest(*(regression.fit(*trial, steps=1) for trial in trials)).form
        plain = regression.fit(form, equation.named)
        yield cheapest(plain, _selected(regression, plain, []))
