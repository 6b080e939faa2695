"""Proposing terms among thousands of arguments, at a cost that is linear in their number."""

import torch
from torch import Tensor

from torchvf.estimators.wide.regression import Equation, Regression
from torchvf.estimators.wide.windows import Windows
from torchvf.model.forms import OUTER, Parameter
from torchvf.numerics.windows import thin

LINEAR, PRODUCTS = 4, 6  # proposals of each kind
SUSPECTS = 6  # arguments with which the residual's size varies most: factors that do nothing alone
PARTNER_NODES = 500  # enough to rank pairs of arguments
PARTNERS = 3


class Screen:
    """Correlations of a residual with all ``arguments`` ``(F, W, L)``, alone and in products."""

    def __init__(self, arguments: Tensor, windows: Windows) -> None:
        self.values = _standardised(arguments.flatten(1)).float()
        self.squares = _standardised(self.values.square())
        self.values_in_windows = self.values.view_as(arguments)
        self.designs = windows.design(self.values_in_windows)
        self.norms = self.designs.square().sum(1)
        self.some = thin(arguments.shape[1], -(-PARTNER_NODES // arguments.shape[2]))

    def proposals(self, regression: Regression, equation: Equation) -> list[Parameter]:
        """Parameters that ``equation`` may lack: in its sum, in products, and in its units."""
        form, at, windows = equation.form, regression.at(equation), regression.windows
        found = [Parameter(OUTER, (j,)) for j in self._linear(regression, equation)]
        weights = _standardised(windows.adjoint(equation.residual).flatten().float())
        suspects = _largest(self.squares @ weights.square(), SUSPECTS)
        anchors = dict.fromkeys([*regression.own, *form.arguments[: 2 * SUSPECTS], *suspects])
        factors = [Parameter(OUTER, (atom,)) for atom in [*anchors, *(~h for h in form.units)]]
        factors += [Parameter(OUTER, (own, own)) for own in regression.own]
        factors += [Parameter(unit, ()) for unit in form.units]
        multipliers = _standardised(at.gradient(factors).flatten(1).float())
        scores = (self.values @ (multipliers * weights).T).abs()
        pairs = [divmod(i, len(factors)) for i in _largest(scores.flatten(), PRODUCTS)]
        for j, (unit, product) in ((j, factors[i]) for j, i in pairs):
            found.append(Parameter(unit, tuple(sorted((*product, j)))))
        return found + [Parameter(OUTER, (j, j)) for j in _largest(self.squares @ weights, 1)]

    def _linear(self, regression: Regression, equation: Equation) -> list[int]:
        """The arguments that add the most to what the equation can already express."""
        known = regression.at(equation).gradient([Parameter(OUTER, ()), *equation.form.parameters])
        axes = torch.linalg.qr(
            regression.windows.design(known[1:] if () in equation.form.terms else known).T
        ).Q
        products = self.designs @ torch.cat([equation.residual[:, None], axes], 1).float()
        outside = (self.norms - products[:, 1:].square().sum(1)).maximum(1e-4 * self.norms)
        return _largest(products[:, 0].square() / outside, LINEAR)

    def partners(self, regression: Regression) -> list[int]:
        """The arguments with which a cubic in the output's own explains it best.

        On a thin surface many columns can stand in for a true argument one term at a time.
        """
        windows, others = regression.windows[self.some], self.values_in_windows[:, self.some]
        own = others[regression.own[0]]
        target = regression.target.view(regression.windows.valid.shape)[self.some].flatten()
        alone = windows.design(torch.stack([own**power for power in range(4)]))
        axes = torch.linalg.qr(alone.T).Q
        target = target.float() - axes @ (axes.T @ target.float())
        explained = [_explained(part, own, windows, axes, target) for part in others.split(64)]
        return _largest(
            torch.cat(explained).index_fill_(0, own.new_tensor(regression.own).long(), 0), PARTNERS
        )


def _explained(
    others: Tensor, own: Tensor, windows: Windows, axes: Tensor, target: Tensor
) -> Tensor:
    """What of ``target`` the cubic terms with each of the ``others`` explain beside ``axes``."""
    mixed, squares = others * own, others * others
    terms = [others, mixed, mixed * own, squares, squares * own, squares * others]
    design = windows.design(torch.stack(terms, 1))
    inside, cross, gram = design @ axes, design @ target[:, None], design @ design.mT
    gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-5).add_(1e-30)
    return (torch.linalg.solve_ex(gram - inside @ inside.mT, cross).result * cross).sum((1, 2))


def _standardised(rows: Tensor) -> Tensor:
    centred = rows - rows.mean(-1, keepdim=True)
    return centred / centred.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-20)


def _largest(scores: Tensor, count: int) -> list[int]:
    return scores.abs().nan_to_num().topk(min(count, len(scores))).indices.tolist()
