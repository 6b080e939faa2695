"""Making a hidden variable a column's rate, where it is that rate mixed with others."""

from collections import defaultdict
from dataclasses import replace
from itertools import product
from math import prod

import torch
from torch import Tensor

from torchvf.estimators.hidden.moves import restated, system_of
from torchvf.estimators.hidden.system import System
from torchvf.estimators.smooth.dictionary import Product
from torchvf.inference.parameters import Fit


def with_rates(fit: Fit) -> Fit:
    """The same fit, with a rate for each measured column whose equation is linear in the state."""
    for variable, row in enumerate(system_of(fit).defining, system_of(fit).measured):
        system, nodes = system_of(fit), fit.linear.nodes
        is_linear = not system.table[1 + system.width :, row].any()
        has_angles = system.arguments - system.inputs > system.width
        if row < system.measured and row not in system.rates and is_linear and not has_angles:
            mix = system.table[: 1 + system.width, row] / system.table[1 + variable, row]
            x = nodes.x.clone()
            x[..., variable] = mix[0] + nodes.x @ mix[1:]
            fit = restated(fit, substituted(system, variable, mix), nodes.on_path(x))
    return fit


def substituted(system: System, variable: int, mix: Tensor) -> System:
    """With ``mix @ (1, x)`` in place of a ``variable``, whose own entry in ``mix`` is one."""
    old = torch.eye(1 + system.arguments).to(mix)  # the old atoms, in the new ones
    old[1 + variable, : len(mix)] = -mix
    old[1 + variable, 1 + variable] = 1
    table = system.table.clone()
    table[:, variable] = system.table @ mix[1:]
    sums: dict[Product, Tensor] = defaultdict(lambda: torch.zeros_like(table[0]))
    for term, coefficients in zip(system.terms, table, strict=False):
        for atoms in product(*(old[atom].nonzero()[:, 0].tolist() for atom in term)):
            factor = prod(float(old[a, b]) for a, b in zip(term, atoms, strict=True))
            sums[tuple(sorted(filter(None, atoms)))] += factor * coefficients
    terms, weights = sorted(sums, key=lambda term: (len(term), term)), old.T @ system.weights
    sharper = (weights[1:].norm(dim=0) / system.weights[1:].norm(dim=0)).where(system.hinges, 1)
    ridges = table[len(system.terms) :] * sharper[:, None]
    table = torch.cat([torch.stack([sums[term] for term in terms]), ridges])
    table[table.abs() < 1e-12 * table.abs().max()] = 0
    free = table != 0
    free[: 1 + system.width, list(system.defining)] = False
    return replace(system, terms=terms, table=table, free=free, weights=weights, tuned=weights != 0)
