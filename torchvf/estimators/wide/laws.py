"""Laws: one form, and the outputs that obey it, each on its own arguments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvf.estimators.wide.regression import prior_precision
from torchvf.model.chart import Chart
from torchvf.model.forms import Evaluation, Form, Values, moved

CHUNK_CELLS = 2**16  # of one law that are evaluated at once, so that they stay in cache
NEAR_ORIGIN = 2.0  # in an argument's scales: where zero is this near, terms may vanish about it
JITTER = 1e-11  # of a Gram matrix's diagonal


@dataclass(frozen=True)
class Law:
    """``x[output]' = size * form((readings[sources] − centre) / scale)``, for ``M`` members."""

    form: Form  # in the slots from 0 to A - 1
    outputs: Tensor  # (M,)
    sources: Tensor  # (A, M)
    centre: Tensor  # (A,)
    scale: Tensor  # (A,)
    size: float
    values: Tensor  # (P, M)
    shared: Tensor  # (P,) whether all members have one value

    @classmethod
    def of(
        cls,
        named: Values,
        outputs: Tensor,
        sources: Tensor,
        centre: Tensor,
        scale: Tensor,
        size: float,
    ) -> "Law":
        """With these values for all members."""
        form = Form.of(named)
        values = centre.new_tensor([named[key] for key in form.parameters])[:, None]
        shared = outputs.new_ones(len(form), dtype=torch.bool)
        return cls(
            form, outputs, sources, centre, scale, size, values.expand(-1, len(outputs)), shared
        )

    def __len__(self) -> int:
        return len(self.outputs)

    def __getitem__(self, members: Tensor | slice) -> "Law":
        return replace(
            self,
            outputs=self.outputs[members],
            sources=self.sources[:, members],
            values=self.values[:, members],
        )

    def pieces(self, readings: Tensor) -> Iterator[tuple["Law", Evaluation]]:
        """A few members at a time, and their form ``(M, W, L)`` at ``readings`` ``(R, W, L)``."""
        step = max(CHUNK_CELLS // readings[0].numel(), 1)
        for start in range(0, len(self), step):
            some = self if len(self) <= step else self[start : start + step]
            slots = readings[some.sources].sub_(self.centre.view(-1, 1, 1, 1))
            slots /= self.scale.view(-1, 1, 1, 1)
            yield some, Evaluation(self.form, slots, some.values[..., None, None])

    @property
    def named(self) -> Values:
        """The first member's values."""
        return dict(zip(self.form.parameters, self.values[:, 0].tolist(), strict=True))

    def prior(self, rate: float) -> Tensor:
        """``(P,)``: each member's share of the values' prior precision."""
        precision = self.values.new_tensor(prior_precision(self.form, rate))
        return precision / torch.where(self.shared, len(self), 1)

    def gains(self, chart: Chart) -> Tensor:
        """``(M, 1, 1)``: from the form's value to a velocity in working coordinates."""
        return (self.size / chart.scale[self.outputs]).view(-1, 1, 1)


def joined(laws: Sequence[Law]) -> Law:
    """Laws of one closed form, each with one set of values, as one law about the user's origin."""
    centres, scales = (torch.stack([getattr(law, n) for law in laws]) for n in ("centre", "scale"))
    centre, scale = centres.mean(0), (scales.square().mean(0) + centres.var(0, correction=0)).sqrt()
    centre = centre * (centre.abs() > NEAR_ORIGIN * scale)
    form, size = laws[0].form.closed(), sum(law.size for law in laws) / len(laws)
    columns = []
    for law in laws:
        gains, shifts = scale / law.scale, (centre - law.centre) / law.scale
        values = moved(law.named, gains.tolist(), shifts.tolist(), law.size / size)
        column = centre.new_tensor([values[key] for key in form.parameters])
        columns.append(column[:, None].expand(-1, len(law)))
    outputs = torch.cat([law.outputs for law in laws])
    sources = torch.cat([law.sources for law in laws], 1)
    shared = outputs.new_full([len(form)], len(laws) == 1, dtype=torch.bool)
    return Law(form, outputs, sources, centre, scale, size, torch.cat(columns, 1), shared)


class Root(NamedTuple):
    """Parameters ``(K, P)`` of all outputs as ``matrix @ white[places]``, for white variables.

    The members of a law read the same white variables for the parameters that they share.
    """

    matrix: Tensor  # (K, P, P)
    places: Tensor  # (K, P)

    @classmethod
    def of(cls, laws: Sequence[Law], gram: Tensor) -> "Root":
        """The root of the inverse of all outputs' precisions ``(K, P, P)``, which may be padded."""
        count, size = gram.shape[:2]
        shared, first = gram.new_zeros(count, size), gram.new_zeros(count, dtype=torch.int64)
        for law in laws:
            shared[law.outputs, : len(law.form)] = law.shared.to(gram)
            first[law.outputs] = law.outputs[0]
        own = _inverse_root(gram, 1 - shared)
        follows = shared.diag_embed() - own @ (own.mT @ gram) * shared[:, None]
        pooled = torch.zeros_like(gram).index_add_(0, first, follows.mT @ gram @ follows)
        owner = torch.where(shared > 0, first[:, None], torch.arange(count).to(first)[:, None])
        matrix = own + follows @ _inverse_root(pooled, shared)[first]
        return cls(matrix, owner * size + torch.arange(size).to(first))

    def pooled(self, white: Tensor) -> Tensor:
        """Each output's ``(K, P)`` share of a sum, replaced by the sum over those that share it."""
        total = white.new_zeros(white.numel()).index_add_(0, self.places.flatten(), white.flatten())
        return total[self.places]

    def solve(self, slopes: Tensor) -> Tensor:
        """The Newton step ``(K, P)``."""
        white = self.pooled((slopes[:, None] @ self.matrix)[:, 0])
        return (self.matrix @ white[..., None])[..., 0]


def _inverse_root(gram: Tensor, mask: Tensor) -> Tensor:
    """``R`` with ``R Rᵀ`` the inverse of the rows and columns in ``mask``, and zero elsewhere."""
    diagonal = gram.diagonal(dim1=1, dim2=2)
    weights = torch.where(diagonal > 0, diagonal.rsqrt(), 0) * mask
    scaled = gram * weights[:, None] * weights[..., None]
    scaled.diagonal(dim1=1, dim2=2).fill_(1 + JITTER)
    factor, identity = torch.linalg.cholesky_ex(scaled).L, torch.eye(gram.shape[1]).to(gram)
    inverse = torch.linalg.solve_triangular(factor.mT, identity, upper=True)
    return (weights[..., None] * inverse).nan_to_num(0, 0, 0)


def table(laws: Sequence[Law], parts: Sequence[Tensor]) -> Tensor:
    """Each law's ``(M, P)`` or ``(M, P, P)`` as one padded table, in the order of the outputs."""
    size = max(len(law.form) for law in laws)
    total = parts[0].new_zeros(sum(map(len, laws)), *[size] * (parts[0].ndim - 1))
    for law, part in zip(laws, parts, strict=True):
        total[law.outputs] = pad(part, (0, size - len(law.form)) * (part.ndim - 1))
    return total


def stepped(laws: Sequence[Law], step: Tensor) -> list[Law]:
    """The laws with a `table` ``(K, P)`` added to their values."""
    return [replace(law, values=law.values + step[law.outputs, : len(law.form)].T) for law in laws]
