"""A trend and ridges with one posterior, as a fit with hidden variables gives them."""

from collections import defaultdict
from math import hypot, log

import numpy as np

from torchvf.data.layout import Layout
from torchvf.fields.equations.expansion import (
    EVIDENCE,
    Coordinates,
    Polynomial,
    expand,
    product,
    pruned,
    terms_of,
    text_of,
)
from torchvf.model.chart import Chart
from torchvf.model.ridges import JointModel, Ridges
from torchvf.model.written import Equation, Summand

LAST = 10**7  # a ridge's place in a product


def written_joint(model: JointModel, chart: Chart, layout: Layout) -> list[Equation]:
    """Beside ridges no term is pruned, since a ridge's shape would have to make up for it."""
    if (coordinates := Coordinates.of(chart, layout)) is None:
        return []
    trend, ridges = model.part0, model.part1
    terms = terms_of(trend, coordinates.arguments) + _ridges(ridges, coordinates.arguments)
    table = [
        *trend.coefficients.double().numpy(force=True),
        *ridges.coefficients.double().numpy(force=True),
    ]
    errors, equations = model.coefficient_errors.double().numpy(force=True), []
    for j, (k, factor) in enumerate(coordinates.columns):
        summands = [Summand("1", 0.0, 0.0)]
        if rows := [i for i, row in enumerate(table) if row[k]]:
            own = [product(terms[i], factor) for i in rows]
            total = expand(own, np.array([table[i][k] for i in rows]), errors[:, rows, k].T)
            threshold = EVIDENCE + 2 * log(max(len(total.terms), 1))
            summands = pruned([total], 0.0 if len(ridges.hinges) else threshold)[0] or summands
        equations.append(Equation(layout.names[j], summands, {j: {}}))
    return equations


def _ridges(ridges: Ridges, arguments: list[Polynomial]) -> list[Polynomial]:
    found: list[Polynomial] = []
    atoms: list[Polynomial] = [{(): 1.0}, *arguments]
    for weights, is_hinge in zip(ridges.weights.T.tolist(), ridges.hinges.tolist(), strict=True):
        z: Polynomial = defaultdict(float)
        for weight, argument in zip(weights, atoms, strict=True):
            for part, value in argument.items():
                z[part] += weight * value
        parts = (f"{c:.6g}" + f"*{text_of(part)}" * bool(part) for part, c in z.items() if c)
        text = " + ".join(parts).replace("+ -", "- ") or "0"
        size = 1 / (hypot(*weights[1:]) + 1e-12) if is_hinge else 1.0
        text = f"log(1 + exp({text}))" if is_hinge else f"tanh({text})"
        found.append({((LAST + len(found), text),): size})
    return found
