"""The drift as it is being fitted: a few monomials, and kernels for what those leave."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvf.estimators.stochastic.choice import Form, beside, forms, spanned
from torchvf.estimators.stochastic.library import Library
from torchvf.model.posterior import SparsePosterior, square_root
from torchvf.model.terms import Term
from torchvf.numerics.regression import Moments


@dataclass(frozen=True)
class Drift:
    library: Library
    forms: Sequence[Form]  # of each output
    coefficients: Tensor  # (T, K)
    roots: Sequence[Tensor]  # (T, R) for each output: from unit noise to its coefficients' errors
    is_joint: bool  # whether all outputs read the same noise

    @classmethod
    def of(cls, library: Library, moments: Moments, rows: Tensor) -> Self:
        """From a regression of all outputs on the library's ``rows``; each chooses for itself."""
        found = []
        for output in torch.eye(len(moments.energy)).to(moments.gram):
            own = moments.mixed(output[:, None])
            form = forms(library, own.of_columns(rows), rows)[0]
            found.append((form, *_solved(own, form.span, form.ridge)))
        chosen, columns, roots = zip(*found, strict=True)
        return cls(library, chosen, torch.stack(columns, 1), roots, False)

    @cached_property
    def used(self) -> Tensor:
        spans = torch.stack([form.span.any(1) for form in self.forms], 1)
        return spans | (self.coefficients != 0)  # as after a part of a step

    def with_lines(self) -> Self:
        """The same drift, free to take every linear term; instruments miss them in few data."""
        identity, widened = torch.eye(len(self.library)).to(self.coefficients), []
        for form in self.forms:
            more = identity[:, (self.library.degrees <= 1) & ~form.span.any(1)]
            widened.append(
                Form(torch.cat([form.span, more], 1), pad(form.ridge, (0, more.shape[1])))
            )
        return replace(self, forms=widened)

    def solved(self, moments: Moments, free: Tensor, chosen: Sequence[Form] = ()) -> Self:
        """From one regression for the ``free`` coefficients of all outputs."""
        chosen = chosen or self.forms
        solution, root = _solved(moments, *_joined(chosen, free))
        roots = root.new_zeros(*free.shape, root.shape[1]).index_put((free,), root)
        coefficients = self.coefficients.new_zeros(free.shape).masked_scatter(free, solution)
        return type(self)(self.library, chosen, coefficients, roots.unbind(1), True)

    def chosen(self, moments: Moments, free: Tensor) -> Self:
        """As `solved`, after each output in turn has chosen its form anew."""
        chosen, (rows, outputs) = list(self.forms), free.nonzero().T
        for k, form in enumerate(chosen):
            chosen[k] = Form(form.span[:, :0], form.ridge[:0])
            own = beside(moments, *_joined(chosen, free)).of_columns(outputs == k)
            chosen[k] = forms(self.library, own, rows[outputs == k])[0]
        return self.solved(moments, free, chosen)

    def __call__(self, arguments: Tensor) -> Tensor:
        arguments = self.library.clamped(arguments)
        return sum((part.forward(arguments) for part in self.parts), arguments.new_zeros(()))

    @cached_property
    def _trend_rows(self) -> Tensor:
        rows = self.used[: len(self.library.terms)].any(1)
        rows[0] = True
        return rows.nonzero()[:, 0]

    @cached_property
    def parts(self) -> list[Term]:
        library, rows = self.library, self._trend_rows
        terms = [library.terms[i] for i in rows.tolist()]
        parts: list[Term] = [library.dictionary.trend(terms, self.coefficients[rows])]
        if self.used[len(library.terms) :].any():
            amounts = self.coefficients[len(library.terms) :]
            parts.append(library.placement.kernels(library.modes @ amounts))
        return parts

    def with_posterior(self) -> list[Term]:
        """The parts, whose errors must be independent.

        So the kernels also carry the monomials' errors as far as those make up for theirs.
        """
        library, rows, (trend, *kernels) = self.library, self._trend_rows, self.parts
        rank = max(root.shape[1] for root in self.roots)
        roots = torch.stack([pad(root, (0, rank - root.shape[1])) for root in self.roots])
        plain, curved, parts = roots[:, rows], roots[:, len(library.terms) :], []
        for part in kernels:
            own = curved.flatten(0, 1) if self.is_joint else curved
            shared = plain @ (torch.linalg.pinv(own) @ own)
            plain, curved = (
                plain - shared,
                library.modes @ curved + library.as_kernels(rows) @ shared,
            )
            parts.append(part.with_posterior(self._posterior(curved)))
        return [trend.with_posterior(self._posterior(plain)), *parts]

    def _posterior(self, roots: Tensor) -> SparsePosterior:
        used = roots.any(2)
        rows = used.int().argsort(dim=1, descending=True, stable=True)[:, : int(used.sum(1).max())]
        roots = roots.take_along_dim(rows[..., None], 1)
        return SparsePosterior(rows=rows, roots=roots, is_joint=self.is_joint)

    def settings(self) -> dict[str, int]:
        chosen = {"trend_terms": int(self.used[: len(self.library.terms)].sum())}
        return chosen | ({"centres": len(self.library.modes)} if self.parts[1:] else {})


def _joined(chosen: Sequence[Form], free: Tensor) -> tuple[Tensor, Tensor]:
    """The span and ridge of all outputs' forms, in the order of ``coefficients[free]``."""
    span = torch.block_diag(*(form.span for form in chosen)).unflatten(0, free.T.shape)
    return span.transpose(0, 1)[free], torch.cat([form.ridge for form in chosen])


def _solved(moments: Moments, span: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """Coefficients, and the root of their covariance."""
    solution, covariance = spanned(moments, span).solve(0, ridge)
    return span @ solution, span @ square_root(covariance)
