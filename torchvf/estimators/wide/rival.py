"""Kernels in all columns for a few outputs: what laws must beat, and what takes up their rest."""

from dataclasses import replace

import torch
from torch import Tensor

from torchvf.estimators.smooth.discovery import CORNER
from torchvf.estimators.smooth.kernels import CLEAR_GAIN, KernelFit, fit_kernels, principal_metric
from torchvf.inference.integral import Basis, IntegralForm
from torchvf.inference.preparation import Prepared
from torchvf.model.nodes import Nodes
from torchvf.model.terms import Kernels

OUTPUTS = 64  # on which laws and kernels are compared
CENTRES = 150, 600
EXPLAINED = 1.5  # times the noise's variance: a larger residual is more than doubt about the noise
TIE = 1.05  # times the kernels' residual: an exact field is no worse by this, but for chance
CLEAR, HOPELESS = 0.4, 0.1  # the same for a rough one, and the gap that more centres cannot close
MISSED = 0.25  # share of the outputs in which kernels may find more
MAX_REST = 320  # outputs that kernels may complete


class Rival:
    """Kernels on the ``train`` nodes of the first outputs in ``order``, judged on ``held``."""

    def __init__(
        self, prepared: Prepared, train: Nodes, held: Nodes, order: Tensor, seed: int
    ) -> None:
        self.outputs, self.seed, self.noise = order[:OUTPUTS], seed, prepared.noise
        self.prepared = replace(
            prepared, train=_only(train, self.outputs), held=_only(held, self.outputs)
        )
        self.metric = principal_metric(train.arguments(prepared.chart)[train.valid])
        self.check = IntegralForm(_only(held, self.outputs), prepared.chart, corner=CORNER)
        self.fit, self.variances = self._fitted(CENTRES[0])

    def loses_to(self, variances: Tensor, nodes: Nodes, known: Basis) -> bool:
        """Whether a ``known`` field with these held-out ``variances`` ``(K,)`` is the better one.

        Near the noise, residuals hardly tell fields apart. One with few parameters then wins if
        kernels find nothing in what it leaves of the training ``nodes``.
        """
        gap, is_exact = self.gap(variances), (variances / self.noise**2).median() < EXPLAINED
        if is_exact and gap < 1 / EXPLAINED:
            return True
        if is_exact and gap < TIE:
            found = self._rest(nodes, known, self.outputs).ridge.prior > 0
            return bool(found.double().mean() < MISSED)
        if gap < HOPELESS or not gap < CLEAR:
            return gap < HOPELESS
        return bool(
            (variances[self.outputs] / self._fitted(CENTRES[1])[1]).log().mean().exp() < CLEAR
        )

    def gap(self, variances: Tensor) -> float:
        """The typical ratio of held-out ``variances`` ``(K,)`` to the kernels' own."""
        return float((variances[self.outputs] / self.variances).log().mean().exp())

    def rest(self, nodes: Nodes, held: Nodes, known: Basis, variances: Tensor) -> list[Kernels]:
        """Kernels for the outputs in which a ``known`` part with these ``variances`` fails.

        They must also help on ``held`` nodes, or they would learn one violent event by heart.
        """
        excess, outputs = (variances / self.noise**2).topk(min(MAX_REST, len(variances)))
        outputs = outputs[excess > EXPLAINED]
        if not (len(outputs) and (fit := self._rest(nodes, known, outputs)).ridge.prior.any()):
            return []
        check = self._left(held, known, outputs)
        before, after = (check.residuals(parts).square().sum(0) for parts in ([], [fit.part]))
        if not (helps := TIE * after < before).any():
            return []
        spread = torch.nn.functional.one_hot(outputs, len(variances)).to(variances) * helps[:, None]
        posterior = fit.posterior
        posterior.outputs = posterior.outputs @ spread
        return [fit.placement.kernels(fit.part.coefficients @ spread).with_posterior(posterior)]

    def _left(self, nodes: Nodes, known: Basis, outputs: Tensor) -> IntegralForm:
        parts = [lambda arguments: known(arguments)[:, outputs]]
        return IntegralForm(_only(nodes, outputs), self.prepared.chart, parts, CORNER)

    def _rest(self, nodes: Nodes, known: Basis, outputs: Tensor) -> KernelFit:
        fit = KernelFit.of(self.fit.placement, self._left(nodes, known, outputs))
        return replace(fit, least_gain=2 * CLEAR_GAIN)

    def _fitted(self, centres: int) -> tuple[KernelFit, Tensor]:
        placement = fit_kernels(self.prepared, self.metric, self.seed, centres).placement
        fit = KernelFit.of(placement, IntegralForm(self.prepared.train, self.prepared.chart))
        return fit, self.check.residuals([fit.part]).square().sum(0) / self.check.count + 1e-300


def _only(nodes: Nodes, outputs: Tensor) -> Nodes:
    """The nodes with all their states, but with the observations of these outputs alone."""
    return replace(nodes, y=nodes.y[..., outputs])
