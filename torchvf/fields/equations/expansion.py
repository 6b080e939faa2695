"""A sparse trend in centred coordinates, as the shortest sums in the user's own."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from math import cos, log, sin
from typing import NamedTuple

import numpy as np

from torchvf.data.layout import Layout
from torchvf.model.chart import Chart
from torchvf.model.formula import quoted
from torchvf.model.posterior import SparsePosterior
from torchvf.model.terms import Trend
from torchvf.model.warp import Warp
from torchvf.model.written import Equation, Summand, turned

Atom = tuple[int, str]  # its place in a product, and its text
Polynomial = dict[tuple[Atom, ...], float]

EVIDENCE = 9.0  # squared standard errors that a term must stand out by, if it has no rivals
ROUNDING = 1e-9  # of the parts that a coefficient is the sum of: what is left when they cancel


class Coordinates(NamedTuple):
    """How working coordinates relate to the user's columns."""

    arguments: list[Polynomial]  # a model's, in the user's names
    columns: list[tuple[int, Polynomial]]  # each one's velocity is this output times this factor

    @classmethod
    def of(cls, chart: Chart, layout: Layout) -> "Coordinates | None":
        """``None`` where the coordinates mix many columns, as those of very wide data do."""
        centre, scale = chart.centre.tolist(), chart.scale.tolist()
        frame = chart.frame.numpy(force=True) if chart.frame.numel() else np.eye(len(scale))
        if ((frame != 0).sum(1) > 1).any():
            return None
        sources, outputs = abs(frame).argmax(0).tolist(), abs(frame).argmax(1).tolist()
        arguments = [
            _scaled((j, quoted(layout.names[j])), centre[j], scale[j] * frame[j, k])
            for k, j in enumerate(sources)
        ]
        for k, size in zip(chart.angles.tolist(), chart.angle_scale.tolist(), strict=True):
            j = sources[k]
            angle, phase = turned(layout.names[j], 1 / scale[j]), centre[j] / scale[j]
            sine, cosine = ((j, f"sin({angle})"),), ((j, f"cos({angle})"),)
            arguments[k] = {sine: cos(phase) / size, cosine: -sin(phase) / size}
            arguments.append({sine: sin(phase) / size, cosine: cos(phase) / size, (): -1 / size})
        factors: list[Polynomial] = [{(): scale[j] * frame[j, k]} for j, k in enumerate(outputs)]
        for j in chart.warp.gain.nonzero()[:, 0].tolist() if chart.is_warped else []:
            z, level, stretch = _warped(chart.warp, j, quoted(layout.names[j]))
            factors[j], k = product(factors[j], stretch), outputs[j]
            if j == sources[k]:
                z[()] -= centre[j]
                arguments[k] = product(z, {(): 1 / (scale[j] * frame[j, k])})
                size = float(chart.levels.size[chart.levels.columns == k])
                arguments.append(product(level, {(): 1 / size}))
        inputs = chart.input_centre.tolist(), chart.input_scale.tolist()
        for i, (name, *sizes) in enumerate(zip(layout.input_names, *inputs, strict=True)):
            arguments.append(_scaled((len(scale) + i, quoted(name)), *sizes))
        return cls(arguments, list(zip(outputs, factors, strict=True)))


def written_trend(trend: Trend, chart: Chart, layout: Layout) -> list[Equation]:
    """An equation for each column that the trend has terms for."""
    if (coordinates := Coordinates.of(chart, layout)) is None:
        return []
    terms, posterior = terms_of(trend, coordinates.arguments), trend._modules.get("posterior")
    coefficients, sums = trend.coefficients.double().numpy(force=True), {}
    for j, (k, factor) in enumerate(coordinates.columns):
        rows = coefficients[:, k].nonzero()[0].tolist()
        roots = np.full((len(rows), 1), np.nan)
        if isinstance(posterior, SparsePosterior):
            order = posterior.rows[k].tolist()
            roots = posterior.roots[k, [order.index(i) for i in rows]].double().numpy(force=True)
        if rows:
            sums[j] = expand(
                [product(terms[i], factor) for i in rows], coefficients[rows, k], roots
            )
    is_joint = isinstance(posterior, SparsePosterior) and posterior.is_joint
    groups = [list(sums)] if is_joint and sums else [[j] for j in sums]
    threshold = EVIDENCE + 2 * log(max(sum(len(each.terms) for each in sums.values()), 1))
    return [
        Equation(layout.names[j], summands, {j: {}})
        for group in groups
        for j, summands in zip(group, pruned([sums[j] for j in group], threshold), strict=True)
    ]


class Sum(NamedTuple):
    terms: list[tuple[Atom, ...]]
    coefficients: np.ndarray  # (T,)
    roots: np.ndarray  # (T, R) from unit noise to their errors


def expand(terms: Sequence[Polynomial], coefficients: np.ndarray, roots: np.ndarray) -> Sum:
    """The sum of ``terms`` times ``coefficients``, multiplied out."""
    products = sorted({part for term in terms for part in term}, key=lambda p: (len(p), p))
    mix = np.array([[term.get(part, 0.0) for term in terms] for part in products])
    kept = abs(mix @ coefficients) > ROUNDING * (abs(mix) @ abs(coefficients))
    return Sum(
        [products[i] for i in kept.nonzero()[0]], mix[kept] @ coefficients, mix[kept] @ roots
    )


def pruned(sums: Sequence[Sum], threshold: float) -> list[list[Summand]]:
    """The sums without the terms that are within their errors of zero. They share their noise.

    Each removal conditions the posterior on that zero, which is a fit without the term.
    """
    terms = [(i, term) for i, each in enumerate(sums) for term in each.terms]
    values = np.concatenate([each.coefficients for each in sums])
    roots = np.concatenate([each.roots for each in sums])
    # Far from the origin any term can stand in for any other, so the higher ones go first.
    degrees, kept = np.array([len(term) for _, term in terms]), np.ones(len(terms), dtype=bool)
    while True:
        variances = (roots**2).sum(1)
        squares = values**2 / (variances + 1e-300)
        if not (weak := kept & (squares < threshold)).any():
            break
        drop = int(np.where(weak, squares - 2 * degrees, np.inf).argmin())
        gain, before = roots @ roots[drop] / variances[drop], abs(values)
        values, roots = values - gain * values[drop], roots - gain[:, None] * roots[drop]
        kept &= abs(values) > ROUNDING * before
    summands: list[list[Summand]] = [[] for _ in sums]
    for row in kept.nonzero()[0]:
        owner, term = terms[row]
        summands[owner].append(Summand(text_of(term), float(values[row]), variances[row] ** 0.5))
    return summands


def product(first: Polynomial, second: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for left, a in first.items():
        for right, b in second.items():
            result[tuple(sorted(left + right))] += a * b
    return result


def terms_of(trend: Trend, arguments: list[Polynomial]) -> list[Polynomial]:
    atoms: list[Polynomial] = [{(): 1.0}, *arguments]
    steps = trend.sources.tolist(), trend.knots.tolist(), trend.slopes.tolist()
    for source, knot, slope in zip(*steps, strict=True):
        rise = arguments[source] | {(): arguments[source].get((), 0.0) - knot}
        text = " + ".join(f"{slope * c:.12g}*{text_of(part)}" for part, c in rise.items())
        text = text.removesuffix("*1").replace("+ -", "- ")
        atoms.append({((len(atoms) + 10**6, f"tanh({text})"),): 1.0})
    return [reduce(product, (atoms[a] for a in term)) for term in trend.factors.T.tolist()]


def _warped(warp: Warp, j: int, name: str) -> tuple[Polynomial, Polynomial, Polynomial]:
    """Of column ``j``: its warped value ``z``, its distance from the origin in knees, and dx/dz."""
    parts = warp.origin, warp.knee, warp.gain, warp.offset, warp.side
    origin, knee, gain, offset, side = (float(part[j]) for part in parts)
    level = {part: c for part, c in _scaled((j, name), origin, knee).items() if c}
    x = f"({name} {'-+'[origin < 0]} {abs(origin):.12g})" if origin else name
    if not side:
        z: Polynomial = {((j, f"log({x} + sqrt({x}^2 + {knee**2:.12g}))"),): gain}
        stretch: Polynomial = {((j, f"sqrt({x}^2 + {knee**2:.12g})"),): 1 / gain}
        return z | {(): offset - gain * log(knee)}, level, stretch
    z = {((j, f"log({'-' * (side < 0)}{x})"),): side * gain}
    z[()] = offset + side * gain * log(2 / knee)
    return z, level, product(level, {(): side * knee / gain})


def _scaled(atom: Atom, centre: float, scale: float) -> Polynomial:
    return {(atom,): 1 / scale, (): -centre / scale}


def text_of(term: tuple[Atom, ...]) -> str:
    powers = ((text, len(list(copies))) for (_, text), copies in groupby(term))
    return "*".join(text if power == 1 else f"{text}^{power}" for text, power in powers) or "1"
