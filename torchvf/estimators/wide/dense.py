"""Networks in which every column may hear all others, through one saturating curve.

``x_k' = a_k + b_k x_k + Σ_j w_kj tanh(gain * x_j + shift)``, with a ridge on the weights. No term
stands out there, so a search for a few would miss most of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchvf.inference.integral import IntegralForm, Sums, resmoothed
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.model.posterior import SparsePosterior
from torchvf.model.terms import Trend
from torchvf.numerics.regression import Moments
from torchvf.numerics.windows import thin

MAX_WIDTH = 160  # each output costs the cube of the width
CORNER = 6.0  # twice a trend's: a sum over all columns integrates the noise of all their states
CURVE_NODES, CURVE_OUTPUTS = 1200, 8  # on which the curve and the ridge are chosen
EVALUATIONS = 40
RIDGES = -6.0, 0.0, 7  # in decades of a weight's typical precision


@dataclass(frozen=True)
class Dense:
    """The curve, in each argument's working coordinate, and the ridge on its weights."""

    chart: Chart
    knots: Tensor  # (F + U,)
    slopes: Tensor  # (F + U,)
    ridge: float = 0.0  # a weight's prior precision, times the variance of the noise

    @classmethod
    def tuned(cls, nodes: Nodes, chart: Chart, search: bool) -> "Dense":
        """One curve in the user's units, as among like units: a guess, or the likeliest."""
        form = IntegralForm(nodes.thinned(CURVE_NODES), chart, corner=CORNER)
        outputs = thin(len(chart.scale), CURVE_OUTPUTS)
        centre = torch.cat([chart.centre, chart.input_centre])
        scale = torch.cat([chart.scale, chart.input_scale])
        middle, size = (
            chart.centre.mean(),
            (chart.scale.square().mean() + chart.centre.var(0, correction=0)).sqrt(),
        )

        def curve(point: np.ndarray) -> "Dense":
            knots = (middle + size * point[0] - centre) / scale
            return cls(chart, knots, np.exp(point[1].clip(-2, 3)) * scale / size)

        def cost(point: np.ndarray) -> float:
            return curve(point)._likeliest(form, outputs)[0]

        simplex = np.array([[0.0, 0.5], [0.2, 0.5], [0.0, 1.0]])
        best = curve(_least(cost, simplex) if search else simplex[0])
        return replace(best, ridge=best._likeliest(form, outputs)[1])

    @cached_property
    def blank(self) -> Trend:
        """The constant, the columns, and then the curve of each argument."""
        count, width = len(self.knots), len(self.chart.scale)
        atoms = torch.cat([torch.arange(1 + width), 1 + count + torch.arange(count)])
        sources = torch.arange(count).to(self.chart.angles)
        return Trend(
            factors=atoms.to(sources)[None],
            sources=sources,
            knots=self.knots,
            slopes=self.slopes,
            coefficients=self.knots[:0],
        )

    def fit(self, sums: Sums, along: Trend | None = None) -> Trend:
        """The weights and their posterior, with the states smoothed ``along`` an earlier fit."""

        def moments_of(nodes: Nodes) -> Moments:
            nodes = resmoothed(nodes, self.chart, along) if along else nodes
            return IntegralForm(nodes, self.chart, corner=CORNER).moments(self.blank.basis)

        moments = sums(moments_of)
        outputs = torch.arange(len(self.chart.scale)).to(self.chart.angles)
        rows, grams, crosses = self._equations(moments, outputs, self.ridge)
        inverses = torch.linalg.inv_ex(grams).inverse
        values = torch.zeros_like(moments.cross).scatter_(0, rows.T, (inverses @ crosses)[..., 0].T)
        noise = moments.residual(values) / moments.count
        used = torch.zeros_like(values, dtype=torch.bool).scatter_(0, rows.T, True)
        trend = self.blank.with_posterior(
            SparsePosterior.of(used, list(inverses * noise.view(-1, 1, 1)))
        )
        trend.coefficients = values
        return trend

    def _equations(self, moments: Moments, outputs: Tensor, ridge: float) -> tuple[Tensor, ...]:
        """Each output's terms ``(K, P)``, its Gram matrix with the ridge, and its cross sums."""
        curves = torch.arange(1 + len(self.chart.scale), len(moments.gram)).to(outputs)
        rows = torch.cat(
            [torch.stack([0 * outputs, 1 + outputs], 1), curves.expand(len(outputs), -1)], 1
        )
        grams = moments.gram[rows[..., None], rows[:, None]]
        diagonal = grams.diagonal(dim1=1, dim2=2).mul_(1 + 1e-10).add_(1e-200)
        diagonal[:, 2:] += ridge
        return rows, grams, moments.cross[rows, outputs[:, None], None]

    def _likeliest(self, form: IntegralForm, outputs: Tensor) -> tuple[float, float]:
        """Minus twice the log marginal likelihood under the best ridge, and that ridge."""
        moments, count, options = form.moments(self.blank.basis), len(self.knots), []
        for ridge in (moments.gram.diagonal()[-count:].mean() * torch.logspace(*RIDGES)).tolist():
            _, grams, crosses = self._equations(
                moments, outputs.to(self.chart.angles), ridge + 1e-200
            )
            factors = torch.linalg.cholesky_ex(grams).L
            explained = (
                torch.linalg.solve_triangular(factors, crosses, upper=False).square().sum((1, 2))
            )
            left = (moments.energy[outputs] - explained).clamp(min=1e-300)
            volume = 2 * factors.diagonal(dim1=1, dim2=2).log().sum(1) - count * np.log(
                ridge + 1e-200
            )
            options.append(
                (float((form.count * left.log() + volume).sum().nan_to_num(1e300)), ridge)
            )
        return min(options)


def _least(cost: Callable[[np.ndarray], float], simplex: np.ndarray) -> np.ndarray:
    from scipy.optimize import minimize  # slow to import, and few fits come here

    options = {"maxfev": EVALUATIONS, "initial_simplex": simplex, "xatol": 0.01, "fatol": 1.0}
    return minimize(cost, simplex[0], method="Nelder-Mead", options=options).x
