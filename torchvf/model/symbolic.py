"""A term of parsed formulas in the user's own names and units."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Generator, Tensor

from torchvf.data.layout import Layout
from torchvf.model.chart import Chart
from torchvf.model.formula import Formula, parse
from torchvf.model.posterior import Posterior, normal, square_root
from torchvf.model.terms import Term
from torchvf.model.written import Equation, Summand


class JointPosterior(Posterior, tag="joint-posterior"):
    """For a vector of numbers that all err together."""

    root: Tensor  # (P, R) from unit noise to their errors


class Symbolic(Term, tag="symbolic"):
    """``formulas(states, inputs, constants) @ coefficients`` is the velocity in the user's units.

    Its `unknowns` are the named constants, and then the coefficients that are ``free``.
    """

    chart: Chart
    constants: Tensor  # (C,)
    free: Tensor  # (T, D) which coefficients are fitted
    posterior: JointPosterior

    formulas: Sequence[Formula] = ()
    variables: Sequence[str] = ()  # the states' names, then the inputs'
    constant_names: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        formulas: Sequence[Formula],
        variables: Sequence[str],
        constants: Mapping[str, float],
        chart: Chart,
        coefficients: Tensor | None = None,
    ) -> Self:
        """One formula for each column; or any number, mixed by ``coefficients`` ``(T, D)``."""
        given = torch.eye(len(formulas)).to(chart.centre) if coefficients is None else coefficients
        term = cls(
            chart=deepcopy(chart),
            constants=given.new_tensor(list(constants.values())),
            coefficients=given,
            free=(given != 0) & (coefficients is not None),
        )
        term._name(formulas, variables, list(constants))
        return term

    @property
    def unknowns(self) -> Tensor:
        """``(P,)``."""
        return torch.cat([self.constants, self.coefficients[self.free]])

    @property
    def extrapolates(self) -> bool:
        return True

    def with_unknowns(self, unknowns: Tensor) -> Self:
        term = deepcopy(self, {id(self.chart): self.chart, id(self.formulas): self.formulas})
        term.constants, term.coefficients = self._split(unknowns)
        return term

    def with_covariance(self, covariance: Tensor) -> Self:
        """With the posterior ``(P, P)`` of its `unknowns`."""
        return self.with_posterior(JointPosterior(root=square_root(covariance)))

    def basis(self, arguments: Tensor) -> Tensor:
        return self._formulas(self.values(arguments), self.constants)

    def forward(self, arguments: Tensor) -> Tensor:
        values, width = self.values(arguments), self.free.shape[1]
        velocity = self._formulas(values, self.constants).mm(self.coefficients)
        return self.chart.encode_change(velocity, values[:, :width])

    def values(self, arguments: Tensor) -> Tensor:
        """``(B, F + U) -> (B, D + U)``: the states and inputs in the user's units."""
        return user_values(self.chart, arguments)

    def derivatives(self, arguments: Tensor) -> Tensor:
        """``(B, K, P)``: of the working velocity in the `unknowns`; by differences in constants."""
        values, (term, column) = self.values(arguments), self.free.nonzero().T
        columns = torch.eye(self.free.shape[1]).to(values)
        changes = [self._formulas(values, self.constants).T[term, :, None] * columns[column, None]]
        stacked = torch.cat([*self._slopes(values), *changes])
        return self.chart.encode_change(stacked, values[:, : len(columns)]).permute(1, 2, 0)

    def variance(self, arguments: Tensor) -> Tensor:
        # Without `derivatives`, whose shapes depend on `free`: the pull needs this to compile.
        values, noise = self.values(arguments), self.posterior.root.T
        constants, coefficients = self._split(noise, torch.zeros_like(self.coefficients))
        errors = self._formulas(values, self.constants) @ coefficients
        for slopes in self._slopes(values):
            errors = errors + torch.einsum("rc,cbd->rbd", constants, slopes)
        return self.chart.encode_change(errors, values[:, : self.free.shape[1]]).square().sum(0)

    def draw(self, count: int, generator: Generator) -> dict[str, Tensor]:
        root = self.posterior.root
        drawn = self.unknowns + normal((count, root.shape[1]), generator, root) @ root.T
        return dict(zip(("constants", "coefficients"), self._split(drawn), strict=True))

    def written(self, chart: Chart, layout: Layout) -> list[Equation]:
        has_posterior = "posterior" in self._modules
        stds = self.posterior.root.norm(dim=1) if has_posterior else self.unknowns * torch.nan
        constant_stds, stds = self._split(stds)
        pairs = zip(self.constants.tolist(), constant_stds.tolist(), strict=True)
        constants, equations = dict(zip(self.constant_names, pairs, strict=True)), []
        coefficients, free = self.coefficients, self.free
        if len(layout.names) > free.shape[1]:  # the fit left out constant columns, and copies
            copies = chart.decode_change(self.chart.encode_change(torch.eye(len(free.T)).to(stds)))
            coefficients, stds = coefficients @ copies, stds @ copies.abs()
            free = coefficients != 0
        for k, column in enumerate(layout.names):
            rows = coefficients[:, k].nonzero()[:, 0].tolist()
            summands = [
                Summand(
                    self.formulas[i].text,
                    float(coefficients[i, k]),
                    float(stds[i, k]) if free[i, k] else None,
                )
                for i in rows
            ]
            own = {n: constants[n] for i in rows for n in self.formulas[i].names if n in constants}
            equations.append(Equation(column, summands, {k: {}}, own))
        return equations

    def _formulas(self, values: Tensor, constants: Tensor) -> Tensor:
        """``(..., B, T)`` at ``values`` ``(B, D + U)``, for ``constants`` ``(C, ..., 1)``."""
        named = dict(zip(self.variables, values.unbind(1), strict=True))
        named.update(zip(self.constant_names, constants.unbind(0), strict=True))
        zero = values[:, 0] * 0  # which keeps a NaN row NaN
        results = [formula(named) for formula in self.formulas]
        if constants.ndim > 1:
            zero = zero.expand(*constants.shape[1:-1], -1)
            return torch.stack([result + zero for result in results], -1)
        whole = [r if isinstance(r, Tensor) and r.ndim else r + zero for r in results]
        return torch.stack(whole, -1) + zero[:, None]

    def _slopes(self, values: Tensor) -> list[Tensor]:
        """``(C, B, D)``, if there are constants: the user's velocity's derivatives in them."""
        if not self.constant_names:
            return []
        step = torch.finfo(values.dtype).eps ** (1 / 3)
        steps = step * (self.constants.abs() + step * (self.constants.abs() < 1e-20))
        moved = self.constants + torch.cat([steps.diag(), -steps.diag()])
        above, below = self._formulas(values, moved.T[..., None]).chunk(2)
        return [(above - below) @ self.coefficients / (2 * steps[:, None, None])]

    def _split(self, unknowns: Tensor, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Constants and coefficients; those that are not free are the ``given`` ones."""
        count, given = len(self.constant_names), self.coefficients if given is None else given
        fitted = torch.constant_pad_nd(unknowns[..., count:], (1, 0))
        places = self.free.flatten().cumsum(0).view_as(self.free)
        return unknowns[..., :count].clone(), torch.where(self.free, fitted[..., places], given)

    def _name(
        self, formulas: Sequence[Formula], variables: Sequence[str], constants: Sequence[str]
    ) -> None:
        known = {*variables, *constants}
        if strangers := [name for f in formulas for name in f.names if name not in known]:
            raise ValueError(f"a formula names {strangers[0]!r}: no column, input or parameter")
        self.formulas, self.variables = tuple(formulas), tuple(variables)
        self.constant_names = tuple(constants)

    def _describe(self) -> dict[str, Any]:
        texts = [formula.text for formula in self.formulas]
        names = {"variables": self.variables, "constants": self.constant_names}
        return super()._describe() | {"formulas": texts, **names}

    def _restore(self, description: dict[str, Any]) -> None:
        super()._restore(description)
        formulas = [parse(text) for text in description["formulas"]]
        self._name(formulas, description["variables"], description["constants"])


def user_values(chart: Chart, arguments: Tensor) -> Tensor:
    """States and inputs in the user's units. An angle is within half a turn of its mean."""
    angles, inputs = chart.angles.shape[0], chart.input_scale.shape[0]
    width = chart.frame.shape[1] if chart.frame.numel() else chart.centre.shape[0]
    sizes = [width, angles, arguments.shape[-1] - width - angles - inputs, inputs]
    w, cosines, _, u = arguments.split(sizes, -1)
    if angles:
        turns = torch.atan2(w[..., chart.angles], cosines + 1 / chart.angle_scale)
        w = w.index_copy(-1, chart.angles, turns)
    return torch.cat([chart.decode(w), u * chart.input_scale + chart.input_centre], -1)
