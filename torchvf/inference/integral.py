"""The regression of increments on integrals of basis functions, for a set of nodes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import add, sub

import torch
from torch import Tensor

from torchvf.inference.choice import clearly_better
from torchvf.model.chart import Chart
from torchvf.model.nodes import Nodes
from torchvf.numerics.increments import Increments
from torchvf.numerics.regression import Moments

Basis = Callable[[Tensor], Tensor]  # arguments (B, F + U) -> (B, T)

Sums = Callable[[Callable[[Nodes], Moments]], Moments]  # of a function over all chunks of nodes

CHUNK_POINTS = 1024  # evaluated at once, so that a basis stays in cache
POOLING = 20  # residuals of the typical size that join those of each window
CORNER = 1.5  # of the high-pass filter, in units of the data's rate


class IntegralForm:
    """Targets for some nodes, less the integral of what is ``known`` of the field already."""

    def __init__(
        self, nodes: Nodes, chart: Chart, known: Sequence[Basis] = (), corner: float = CORNER
    ) -> None:
        self.points, rate = nodes.quadrature(chart), corner * float(chart.rate)
        self.increments = Increments(nodes.t, nodes.weight, rate, self.points.shape[1])
        self.counts = nodes.valid[:, 1:].sum(1, keepdim=True)
        self.count = int(self.counts.sum())
        self.targets = self.increments.targets(nodes.y)
        self.targets = self.residuals(known)

    def residuals(self, parts: Sequence[Basis]) -> Tensor:
        """What the sum of ``parts`` leaves of the targets."""
        return reduce(sub, map(self.design, parts), self.targets)

    def prefers(self, challenger: Sequence[Basis], holder: Sequence[Basis]) -> bool:
        """Whether the sum of the challenger's parts predicts these increments clearly better."""
        gains = self._costs(holder) - self._costs(challenger)
        return clearly_better(gains, len(gains))

    def _costs(self, parts: Sequence[Basis]) -> Tensor:
        """Minus twice the log likelihood of each window's residuals.

        Each output of each window has its own variance, shrunk a little toward the typical one, so
        that a few windows beyond the rim of the data do not decide.
        """
        squares = self.residuals(parts).square().unflatten(0, (len(self.points), -1)).sum(1)
        typical = (squares / self.counts).median(0).values + 1e-300
        return (self.counts * (squares + POOLING * typical).log()).sum(1)

    def design(self, basis: Basis) -> Tensor:
        """The whole design ``(rows, T)``."""
        return torch.cat(list(self._designs(basis)))

    def moments(self, basis: Basis, mix: Tensor | None = None) -> Moments:
        """The sums for the design times ``mix``, in bounded memory.

        Mixing comes before the Gram matrix, whose rounding would swamp a kernel's weak modes.
        """
        rows = self._chunk * self.increments.whiten.shape[1]
        pairs = zip(self._designs(basis), self.targets.split(rows), strict=True)
        parts = (Moments.of(a if mix is None else a @ mix, b, 0) for a, b in pairs)
        total = reduce(add, parts)
        total.count.fill_(self.count)
        return total

    @property
    def _chunk(self) -> int:
        return max(CHUNK_POINTS // self.points.shape[1], 1)

    def _designs(self, basis: Basis) -> Iterator[Tensor]:
        for start in range(0, len(self.points), self._chunk):
            windows = slice(start, start + self._chunk)
            points = self.points[windows]
            values = basis(points.flatten(0, 1)).unflatten(0, points.shape[:2])
            yield self.increments.design(values, windows)


def summed(chunks: Callable[[], Iterable[Nodes]]) -> Sums:
    return lambda of: reduce(add, map(of, chunks()))


def resmoothed(nodes: Nodes, chart: Chart, velocity: Basis) -> Nodes:
    """The nodes with their states smoothed around the integral of a field, rather than a constant.

    That takes out the bias of smoothing, which a search would otherwise explain by further terms.
    """
    form = IntegralForm(nodes, chart, [velocity])
    x = nodes.y - form.increments.noise(form.targets)
    return nodes.with_states(x, at(velocity, nodes.arguments(chart)))


def at(function: Basis, arguments: Tensor) -> Tensor:
    """A function of rows, on ``(W, L, F + U)``."""
    values = [function(chunk) for chunk in arguments.flatten(0, 1).split(2 * CHUNK_POINTS)]
    return torch.cat(values).unflatten(0, arguments.shape[:2])
