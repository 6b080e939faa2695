"""The region that data support when they fill many dimensions, and each output reads a few."""

import torch
from torch import Tensor

from torchvf.model.chart import Chart
from torchvf.model.envelope import COVERAGE, Envelope
from torchvf.model.nodes import Nodes
from torchvf.numerics.coordinates import squared_distances

GROWTH = 1.15  # on the distance from held-out states to the others, which few trajectories show
MARGIN = 0.25  # of a column's range: among thousands, fresh states pass some column's own extremes


class FilledEnvelope(Envelope, tag="filled-envelope"):
    """No state has a near neighbour there, and laws in a few columns each need none.

    A state is inside if it is as near to the data as a fresh trajectory is, and no column is far
    beyond its own range. All directions are tangent.
    """

    bounds: Tensor  # (2, K) in working coordinates

    @classmethod
    def of(
        cls, nodes: Nodes, train: Nodes, held: Nodes, chart: Chart, channels: int
    ) -> "FilledEnvelope":
        """Columns share their range within each of the ``channels``."""
        plain, width = Envelope.around(nodes, chart), nodes.x.shape[2]
        known, fresh = (
            chart.lift(part.x[part.valid]) * plain.weight
            for part in (train.thinned(len(plain.points)), held.thinned(len(plain.points) // 4))
        )
        gap = squared_distances(fresh, known).amin(1).quantile(COVERAGE).clamp(min=0).sqrt()
        ends = (
            torch.stack([nodes.x.amin((0, 1)), nodes.x.amax((0, 1))]) * chart.scale + chart.centre
        )
        low, high = ends[0].view(channels, -1).amin(1), ends[1].view(channels, -1).amax(1)
        ends = torch.stack([low.lerp(high, -MARGIN), low.lerp(high, 1 + MARGIN)])
        bounds = (ends.repeat_interleave(width // channels, 1) - chart.centre) / chart.scale
        bounds[:, chart.angles] = bounds.new_tensor([[-1e30], [1e30]])
        kept = plain._describe()["numbers"] | dict(plain.named_buffers(recurse=False))
        changes = {"radii": plain.radii.maximum(GROWTH * gap), "bounds": bounds, "dimension": width}
        return cls(**kept | dict(plain.named_children()) | changes)

    def contains(self, chart: Chart, x: Tensor, u: Tensor | None) -> Tensor:
        w, (low, high) = chart.encode(x), self.bounds
        return super().contains(chart, x, u) & ((w >= low) & (w <= high)).all(1)

    def tangent(self, chart: Chart, x: Tensor) -> Tensor:
        axes = torch.nn.functional.normalize(
            chart.decode_change(torch.eye(self.dimension).to(x), x[:1])
        )
        return axes.T.expand(len(x), -1, -1)
