"""Trajectories of any lengths and steps, as the windows that assimilation takes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchvf.data.trajectories import Trajectories
from torchvf.fields.forecasting.assimilation import LOG_TRUSTS, Paths, Windows, assimilate
from torchvf.fields.forecasting.background import Background
from torchvf.fields.forecasting.sensors import precisions
from torchvf.numerics.windows import cut_at_gaps, owners, parts_of, subdivided

CORE = 192  # nodes that one window answers for ...
MARGIN = 32  # ... and those it looks at on each side
MAX_TURN = 0.5  # over the data's rate: longer steps get nodes between, to keep them near linear
MAX_BRIDGE = 32  # such nodes; the field remembers nothing across a longer gap
CHUNK_VALUES = 2**22  # in one array of a chunk's matrices or states


class Timeline:
    """The samples of trajectories as nodes, with unobserved nodes added inside long steps."""

    def __init__(self, background: Background, data: Trajectories) -> None:
        self.background, self.data = background, data
        longest = MAX_TURN / float(background.field.chart.rate)
        runs = cut_at_gaps(data.t, owners(data.offsets), MAX_BRIDGE * longest)
        counts = (data.t.diff(append=data.t[-1:]) / longest).ceil().clamp(1, MAX_BRIDGE).long()
        counts[runs[1:] - 1] = 1
        edges = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        self.node, self.offsets = edges[:-1], edges[runs]  # of each sample, and of the runs
        self.sample, self.next, self.share = subdivided(counts)  # the samples around each node

    def paths(self, starts: Tensor, stops: Tensor) -> Iterator[tuple[Tensor, Tensor, Paths]]:
        """Assimilate ranges of nodes in chunks; yields which ranges, their nodes and paths."""
        lengths, order = (stops - starts).sort(descending=True)
        width = max(LOG_TRUSTS[2] * self.background.basis.shape[1] ** 2, self.data.dim, 64)
        while len(order):
            length = int(lengths[0])
            alike = int((2 * lengths >= length).sum())
            count = min(max(CHUNK_VALUES // (width * length), 1), alike)
            which, order, lengths = order[:count], order[count:], lengths[count:]
            nodes = starts[which, None] + torch.arange(length, device=starts.device)
            windows = self._windows(nodes, stops[which, None])
            paths = assimilate(self.background, windows)
            paths.states[~windows.weight.flatten(1).any(1)] = torch.nan
            yield which, nodes, paths

    def _windows(self, nodes: Tensor, stops: Tensor) -> Windows:
        data, held = self.data, nodes.minimum(stops - 1)
        before, after, share = self.sample[held], self.next[held], self.share[held]
        t = data.t[before].lerp(data.t[after], share)
        u = data.y[:, :0] if data.u is None else data.u
        ramps = ~timing.held.to(u.device) if (timing := self.background.field.timing) else 1
        u = u[before].double().lerp(u[after].double(), share[..., None] * ramps)
        y = self.background.whiten(data.y[before].to(self.background.unit.device))
        t, u = (t - t[:, :1]).to(y), u.to(y)
        weight = (y.isfinite() & ((share == 0) & (nodes < stops))[..., None].to(y.device)).to(y)
        if embedding := data.layout.embedding:  # delayed columns repeat the same samples
            weight /= (1 + t[:, -1:, None] / embedding.lag).clamp(max=embedding.delays)
        precision = precisions(self.background.field.chart, data.y[before]).to(y)
        return Windows(t, y.nan_to_num(), weight * precision, u, weight.sum((1, 2)))


def denoised(background: Background, data: Trajectories) -> Tensor:
    """The states ``(N, D)`` at all samples, in the dtype of the data."""
    line = Timeline(background, data)
    sizes = line.offsets.diff()
    pieces = -(-(sizes - 2 * MARGIN).clamp(min=1) // CORE)
    run, rank = parts_of(pieces)
    first, last = (line.offsets[run] + (rank + i) * sizes[run] // pieces[run] for i in (0, 1))
    starts = (first - MARGIN).maximum(line.offsets[run])
    stops = (last + MARGIN).minimum(line.offsets[run + 1])
    result = torch.empty_like(data.y)
    for which, nodes, paths in line.paths(starts, stops):
        wanted = (nodes >= first[which, None]) & (nodes < last[which, None])
        wanted &= line.share[nodes.clamp(max=len(line.share) - 1)] == 0
        result[line.sample[nodes[wanted]]] = background.states(paths.states[wanted]).to(result)
    return result
