"""What the search for structure gives an estimator, and its final fit to all the data."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from torchvf.estimators.wide.assembly import local_term
from torchvf.estimators.wide.dense import Dense
from torchvf.estimators.wide.laws import Law, Root, stepped, table
from torchvf.estimators.wide.rival import Rival
from torchvf.estimators.wide.sample import Sample
from torchvf.estimators.wide.shooting import information, shoot
from torchvf.inference.integral import Sums
from torchvf.inference.preparation import Prepared
from torchvf.model.envelope import Envelope
from torchvf.model.filled import FilledEnvelope
from torchvf.model.local import SharedPosterior
from torchvf.model.nodes import Nodes
from torchvf.model.smooth import SmoothModel
from torchvf.model.terms import Trend
from torchvf.numerics.regression import Moments

CELLS = 2**21  # of the nodes that are shot at once
LASTING = 2e-5  # of one observation's variance: errors of integration, which pooling cannot average

Models = tuple[SmoothModel, SmoothModel, dict[str, Any]]  # as in an `Estimate`


@dataclass(frozen=True)
class Structure:
    """A form of the field that held-out data prefer to kernels, fitted to the training nodes."""

    prepared: Prepared  # in the user's own columns
    is_filled: bool  # whether whole states have no near neighbours

    def envelope(self) -> Envelope:
        prepared, grid = self.prepared, self.prepared.grid
        if not self.is_filled:
            return Envelope.around(prepared.nodes, prepared.chart)
        channels = grid[0] if grid else len(prepared.noise)
        return FilledEnvelope.of(
            prepared.nodes, prepared.train, prepared.held, prepared.chart, channels
        )

    def models(self, sums: Sums) -> Models:
        """The model of all the data, that of the training nodes alone, and what was chosen."""
        raise NotImplementedError


@dataclass(frozen=True)
class Laws(Structure):
    laws: list[Law]
    sample: Sample  # some training nodes, on the laws' paths
    rival: Rival
    settings: dict[str, Any]

    def models(self, sums: Sums) -> Models:
        sample, (laws, root) = self.sample, self._refit(sums)
        trial, final = local_term(self.laws, sample.space), local_term(laws, sample.space)
        roots, kinds = root.matrix.unique(dim=0, return_inverse=True)
        final.posterior = SharedPosterior(roots=roots, kinds=kinds, index=root.places)
        rest = self.rival.rest(
            sample.nodes, self.prepared.held, final.forward, sample.variances(laws)
        )
        settings = {"trend_terms": len(final.products), **self.settings}
        settings |= {"centres": rest[0].size} if rest else {}
        return SmoothModel.of([final, *rest]), SmoothModel.of([trial, *rest]), settings

    def _refit(self, sums: Sums) -> tuple[list[Law], Root]:
        """Each chunk is shot by itself, and the results are averaged by their precisions."""
        space, start = self.sample.space, table(self.laws, [law.values.T for law in self.laws])

        def shot(nodes: Nodes) -> Moments:
            laws, sample = shoot(self.laws, Sample.of(nodes, space))
            step, gram = (
                table(laws, [law.values.T for law in laws]) - start,
                information(laws, sample),
            )
            return Moments(
                gram, (gram @ step[..., None])[..., 0], start[:0], start.new_tensor(nodes.count)
            )

        total = sums(lambda nodes: reduce(add, map(shot, chunks(nodes))))
        root = Root.of(self.laws, total.gram)
        laws = stepped(self.laws, root.solve(total.cross))
        excess = [
            (LASTING * total.count * len(law) * law.shared).expand(len(law), -1) for law in laws
        ]
        return laws, root._replace(matrix=root.matrix * (1 + table(laws, excess)[:, None]).sqrt())


@dataclass(frozen=True)
class DenseLinks(Structure):
    curve: Dense
    trial: Trend
    variances: Tensor  # (K,) of what that leaves of the held-out increments

    def models(self, sums: Sums) -> Models:
        trend = self.curve.fit(sums, self.trial)
        settings = {"trend_terms": int(trend.coefficients.count_nonzero()), "links": "dense"}
        return SmoothModel.of([trend]), SmoothModel.of([self.trial]), settings


def chunks(nodes: Nodes) -> Iterator[Nodes]:
    """Near-equal shares of the windows, each small enough to shoot."""
    count = min(-(-nodes.y.numel() // CELLS), len(nodes))
    return (nodes[windows] for windows in torch.arange(len(nodes)).tensor_split(count))
