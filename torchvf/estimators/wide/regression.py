"""Fitting one output's equation to its increments, and what the equation costs."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import log
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchvf.estimators.wide.windows import Windows
from torchvf.model.forms import OUTER, Evaluation, Form, Parameter, Values
from torchvf.numerics.subsets import EXACT

PRIOR_SIZE = 10.0  # of a unit's weights, and of its height over the data's rate: keeps both finite
MAX_TERMS = 72
STEPS = 20  # of Levenberg-Marquardt
LINEAR, DAMPING = 1e30, 1e-3  # of the units: the first step leaves them as they are
SETTLED = 1.0  # in twice the log likelihood


class Equation(NamedTuple):
    form: Form
    values: Tensor  # (P,)
    residual: Tensor  # (rows,)
    cost: float  # minus twice the log likelihood, plus the parameters' penalties

    @property
    def named(self) -> Values:
        return dict(zip(self.form.parameters, self.values.tolist(), strict=True))


def prior_precision(form: Form, rate: float) -> list[float]:
    """For each parameter. Those of a polynomial are free."""
    return [
        PRIOR_SIZE**-2 * (1 if unit != OUTER else (min(product, default=0) < 0) / rate**2)
        for unit, product in form.parameters
    ]


@dataclass(frozen=True)
class Regression:
    """One output on all the arguments that it might have."""

    arguments: Tensor  # (F, W, L) centred and scaled
    logs: dict[int, int]  # the last ones, by the argument of which each is the logarithm
    windows: Windows
    target: Tensor  # (rows,)
    own: tuple[int, ...]  # the arguments that are the output's own column
    rate: float
    toll: float  # share of the residual that a parameter must cut, beyond its penalty
    most: int = MAX_TERMS  # parameters

    @property
    def width(self) -> int:
        """How many arguments are not logarithms, which only units read."""
        return len(self.arguments) - len(self.logs)

    def penalties(self, parameters: Iterable[Parameter]) -> np.ndarray:
        """Extended BIC: a parameter pays for the choice of each argument but the output's own."""
        count, choice = self.windows.count, 2 * log(self.width)
        products = [product for _, product in parameters]
        others = [sum(a >= 0 and a not in self.own for a in set(atoms)) for atoms in products]
        sizes = np.array([len(atoms) for atoms in products])
        return log(count) / 2 + self.toll * count + 2 * sizes + choice * np.array(others)

    def at(self, equation: Equation) -> Evaluation:
        return Evaluation(equation.form, self.arguments, equation.values)

    def fit(self, form: Form, start: Values, steps: int = STEPS) -> Equation:
        """Least squares by Levenberg-Marquardt, where parameters not in ``start`` begin at zero."""
        values = self.target.new_tensor([start.get(key, 0.0) for key in form.parameters])
        count, floor = self.windows.count, EXACT * float(self.target @ self.target) + 1e-300
        prior = values.new_tensor(prior_precision(form, self.rate))
        is_inner = values.new_tensor([unit != OUTER for unit, _ in form.parameters])

        def tried(values: Tensor) -> tuple[Evaluation, Tensor, float]:
            at = Evaluation(form, self.arguments, values)
            residual = self.target - self.windows.design(at.velocity)
            return at, residual, count * log(residual @ residual + floor) + float(prior @ values**2)

        at, residual, cost = tried(values)
        damping, is_new = LINEAR, True
        for _ in range(steps if form.units else min(len(form), 1)):
            if is_new:
                design = self.windows.design(at.gradient(form.parameters))
                ridge = prior * (residual @ residual + floor) / count
                gram, slope = design @ design.T + ridge.diag(), design @ residual - ridge * values
            damped = gram + (gram.diagonal() * (damping * is_inner + 1e-13) + 1e-200).diag()
            trial = values + torch.linalg.solve_ex(damped, slope).result
            outcome = tried(trial)
            if is_new := (gain := cost - outcome[2]) > 0:
                values, (at, residual, cost) = trial, outcome
            if damping < LINEAR and abs(gain) < SETTLED + self.toll * count / 20:
                break
            damping = (
                DAMPING
                if damping == LINEAR
                else damping / 5
                if is_new
                else max(10 * damping, DAMPING)
            )
        return Equation(form, values, residual, cost + self.penalties(form.parameters).sum())
